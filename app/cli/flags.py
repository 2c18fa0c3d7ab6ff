"""Turns dataclasses of settings into flags and `POLYVOTE_*` variables, so each is defined once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from polyvote.app.api.evaluation import REPORT
from polyvote.common.errors import InvalidInputError

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Data = Annotated[
    Path,
    typer.Argument(
        metavar="DATA",
        help="A folder of class folders or of splits of those, a table, or a zip.",
    ),
]
Promote = Annotated[bool, typer.Option("--promote", help="Make the new version live at once.")]
Report = Annotated[Path | None, typer.Option(metavar="FILE", help=REPORT)]
Version = Annotated[str, typer.Argument(metavar="NAME", help="NAME, NAME@VERSION or NAME@ALIAS.")]


def one_format(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise InvalidInputError("choose one of --json and --csv")


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter that is a dataclass with one option for each of its fields.

    `Annotated[Group, names]` leaves the fields with those names at their defaults.
    """
    signature = inspect.signature(command)
    groups: dict[str, tuple[Any, list[dataclasses.Field[Any]]]] = {}
    for name, parameter in signature.parameters.items():
        annotated = get_origin(parameter.annotation) is Annotated
        group, omitted, *_ = (
            get_args(parameter.annotation) if annotated else (parameter.annotation, ())
        )
        if dataclasses.is_dataclass(group):
            groups[name] = group, [f for f in dataclasses.fields(group) if f.name not in omitted]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, (group, fields) in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields})
        command(**values)

    plain = [parameter for name, parameter in signature.parameters.items() if name not in groups]
    flags = [_flag(field) for _, fields in groups.values() for field in fields]
    run.__signature__ = signature.replace(parameters=plain + flags)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in plain + flags}
    return run


def _flag(field: dataclasses.Field[Any]) -> inspect.Parameter:
    settings = {"envvar": f"POLYVOTE_{field.name.upper()}", **field.metadata}
    short = [settings.pop("short")] if "short" in settings else []
    # A switch that is off by default needs no --no- form.
    named = short or field.default is False
    names = [f"--{field.name.replace('_', '-')}", *short] if named else []
    settings.pop("schema", None)
    if settings.pop("json_only", False):
        settings["help"] += " Only with --json."
    # Typer would take a tuple as several words.
    kind = str | None if "parser" in settings else field.type
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=Annotated[kind, typer.Option(*names, **settings)],
    )
