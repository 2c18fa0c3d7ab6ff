"""The base of everything that is stored as JSON."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from polyvote.errors import InvalidInputError


class Record(BaseModel):
    """Immutable and hashable. An unknown field is refused, since ignoring it may change answers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


@contextmanager
def validating(subject: str) -> Iterator[None]:
    """Turn a failed validation of users' input into a one-line `InvalidInputError`."""
    try:
        yield
    except ValidationError as error:
        raise InvalidInputError(f"{subject}: {describe_problems(error.errors())}") from error


def describe_problems(problems: Iterable[Mapping[str, Any]]) -> str:
    def describe(problem: Mapping[str, Any]) -> str:
        place = ".".join(map(str, problem["loc"]))
        message = str(problem["msg"]).removeprefix("Value error, ")
        return f"{place}: {message}" if place else message

    return "; ".join(map(describe, list(problems)[:5]))
