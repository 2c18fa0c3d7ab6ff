"""What is stored as JSON: the base of every record, and the names that records may hold."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from polyvote.common.errors import InvalidInputError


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


LIVE = "live"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
MAX_VERSION = 999_999_999

Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


def check_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidInputError(
            f"{name[:80]!r} is not a valid name: use up to 64 of A-Z, a-z, 0-9, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    return name


def check_alias(alias: str) -> str:
    if check_name(alias).isdigit():
        raise InvalidInputError(f"an alias cannot be a number: NAME@{alias} means version {alias}")
    return alias


def name_from(text: str) -> str:
    """The nearest valid name to a file's."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:56] or "member"


def distinct_names(names: Iterable[str]) -> list[str]:
    """Number the repeats. Case does not count, since it does not on every file system."""
    chosen: dict[str, str] = {}
    for name in names:
        candidate, count = name, 1
        while candidate.lower() in chosen:
            count += 1
            candidate = f"{name[:56]}-{count}"
        chosen[candidate.lower()] = candidate
    return list(chosen.values())


@dataclass(frozen=True)
class Reference:
    """`NAME@3` or `NAME@alias`. A bare name means `NAME@live`."""

    name: str
    target: int | str = LIVE

    @classmethod
    def parse(cls, text: str) -> Self:
        name, at, target = text.partition("@")
        if not at:
            return cls(check_name(name))
        if re.fullmatch(r"[0-9]{1,9}", target):
            return cls(check_name(name), int(target))
        return cls(check_name(name), check_alias(target))

    def __str__(self) -> str:
        return f"{self.name}@{self.target}"
