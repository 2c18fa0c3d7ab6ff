"""Offers a dataclass of settings as a function's keywords, as `cli.flags` offers it as flags."""

import inspect
import os
from collections.abc import Callable, Set
from dataclasses import fields
from typing import Any

from polyvote.app.settings import Home
from polyvote.common.errors import InvalidInputError

_REPEATED = list[str] | None  # a flag that is given once for each value


def show_keywords(function: Any, model: Callable[..., object], omitted: Set[str] = set()) -> Any:
    """Put the dataclass's fields in place of `**keywords`, for `help()` and notebooks.

    Reading the signature evaluates it, so a type that is imported lazily must be quoted there.
    """
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    keywords = inspect.signature(model).parameters.values()
    named += [each.replace(kind=each.KEYWORD_ONLY) for each in keywords if each.name not in omitted]
    function.__signature__ = signature.replace(parameters=named)
    return function


def read_keywords[Options](
    function: Any, model: type[Options], keywords: dict[str, Any]
) -> Options:
    """Do for a function's keywords what the command line does for flags."""
    from pydantic import TypeAdapter

    from polyvote.common.records import validating

    if unknown := keywords.keys() - inspect.signature(function).parameters.keys():
        raise TypeError(
            f"{function.__name__}() got an unexpected keyword argument {min(unknown)!r}"
        )
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in keywords.items()
        if value is not None
    }
    variables = {each.name: os.getenv(f"POLYVOTE_{each.name.upper()}") for each in fields(Home)}
    values = {name: value for name, value in variables.items() if value} | given
    flags = {each.name: each.metadata for each in fields(model)}  # type: ignore[arg-type]
    for name, value in given.items():
        if "parser" in flags[name] and isinstance(value, str | int):  # as in activations="all"
            values[name] = flags[name]["parser"](str(value))
        elif (
            isinstance(value, str)
            and inspect.signature(model).parameters[name].annotation == _REPEATED
        ):
            values[name] = [value]
    with validating(f"cannot {function.__name__} with these options"):
        options = TypeAdapter(model).validate_python(values)
    for name in given:
        if "min" in flags[name] and not getattr(options, name) >= flags[name]["min"]:
            raise InvalidInputError(f"{name} must be at least {flags[name]['min']}")
    return options
