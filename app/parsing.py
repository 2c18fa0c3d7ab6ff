"""Comma-separated values, as typed in a flag, a query or a form."""

import csv
from collections.abc import Callable
from typing import TypeVar

from polyvote.errors import InvalidInputError

Value = TypeVar("Value")


def parse_list(text: str | None, kind: Callable[[str], Value], name: str) -> list[Value] | None:
    """A value that holds a comma goes in double quotes."""
    if text is None:
        return None
    try:
        return [kind(value) for value in next(csv.reader([text], skipinitialspace=True))]
    except (ValueError, csv.Error) as error:
        raise InvalidInputError(f"cannot read {name} from {text[:80]!r}: {error}") from error


def parse_range(text: str | None) -> tuple[float, float] | None:
    match parse_list(text, float, "an intensity range"):
        case None:
            return None
        case [low, high]:
            return low, high
        case _:
            raise InvalidInputError("an intensity range is two numbers: LOW,HIGH")
