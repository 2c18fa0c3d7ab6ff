"""Writes the reference pages that come from the code: the commands, Python and HTTP."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from unittest.mock import Mock

import typer
from numpy.typing import NDArray
from pydantic import BaseModel

import polyvote
from polyvote.app.cli import cli
from polyvote.app.server.application import create_app
from polyvote.app.server.middleware import needed_role
from polyvote.app.settings import Home, ServerSettings

FOLDER = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by docs/generate.py. Change the code, and then run `make docs`. -->"

CLI_INTRODUCTION = """# Commands

`polyvote COMMAND --help` prints the same as this page. Results go to standard output, and progress
to standard error.

A flag with a variable beside it can be set in the environment instead: `POLYVOTE_PORT=9000` does
what `--port 9000` does. If you give both, the flag wins."""

PYTHON_INTRODUCTION = """# Python API

These are the names in `import polyvote`, and the results that they return.
[The guide](../guides/python.md) has examples."""

HTTP_INTRODUCTION = """# HTTP API

A running server shows these routes at `/docs`, where you can try them, and describes every reply in
full at `/openapi.json`. [The guide](../guides/serve.md) has examples and explains the credentials.
There are separate pages on [errors](errors.md), [limits](server.md#limits) and
[the `/v2` routes](../guides/clients.md#from-tritons-or-kserves-clients)."""


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing if there are no rows, and no column that is empty in all of them."""
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    used = [index for index in range(len(headers)) if any(row[index] for row in cells)]
    lines = [headers, ["---"] * len(headers), *cells] if cells else []
    return "\n".join(f"| {' | '.join(line[index] for index in used)} |" for line in lines)


def code(value: object) -> str:
    return "" if value is None else f"`{value}`"


def cli_page() -> Iterator[str]:
    commands = dict(_commands("polyvote", typer.main.get_command(cli)))
    shared = {field.name for field in dataclasses.fields(Home)}
    yield CLI_INTRODUCTION
    yield table(
        ("Command", "What it does"),
        (
            (f"[`{name}`](#{name.replace(' ', '-')})", command.help.split("\n\n")[0])
            for name, command in commands.items()
        ),
    )
    yield "Every command also takes these:"
    yield _flags(commands["polyvote serve"], shared)
    for name, command in commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield f"## {name}"
        yield code(" ".join([name, *(each.metavar or each.name.upper() for each in arguments)]))
        yield inspect.cleandoc(command.help)
        yield _flags(command, {each.name for each in command.params} - shared)


def _commands(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def _flags(command: Any, names: set[str]) -> str:
    def row(flag: Any) -> Sequence[str]:
        usage, _ = flag.get_help_record(typer.Context(command))
        if flag.required:
            default = "required"
        elif isinstance(flag.show_default, str):
            default = flag.show_default
        elif isinstance(flag.default, bool):
            default = "on" if flag.default else "off"
        else:
            default = code(flag.default)
        return code(usage.replace(" range>", ">")), flag.help or "", default, code(flag.envvar)

    rows = (row(flag) for flag in command.params if flag.name in names)
    return table(("Argument or flag", "Meaning", "Default", "Variable"), rows)


def python_page() -> Iterator[str]:
    public = {name: getattr(polyvote, name) for name in polyvote.__all__}
    yield PYTHON_INTRODUCTION
    for name, thing in sorted(public.items(), key=lambda item: inspect.isclass(item[1])):
        yield f"## polyvote.{name}"
        yield from _class(thing) if inspect.isclass(thing) else _function(name, thing)


def _class(kind: type) -> Iterator[str]:
    # A field may be described by a string below it, which only the source shows.
    source = "".join(inspect.getsource(each) for each in kind.__mro__ if _is_ours(each))
    below = dict(re.findall(r'(?m)^    (\w+): .*\n    """(.*)"""', source))
    yield _docstring(kind)
    if issubclass(kind, BaseModel):
        rows = (
            (code(name), code(_short(field.annotation)), field.description or below.get(name, ""))
            for name, field in kind.model_fields.items()
        )
        yield table(("Field", "Type", "Meaning"), rows)
    elif dataclasses.is_dataclass(kind):
        rows = (
            (code(each.name), code(_short(each.type)), below.get(each.name, ""))
            for each in dataclasses.fields(kind)
        )
        yield table(("Field", "Type", "Meaning"), rows)
    elif kind is polyvote.Client:  # the only one that users construct themselves
        yield _signature("Client", kind)
    properties = {name: each for name, each in vars(kind).items() if isinstance(each, property)}
    rows = ((code(name), each.__doc__ or "") for name, each in properties.items() if name[0] != "_")
    yield table(("Property", "Meaning"), rows)
    for name in ("load", "predict", "close"):
        if name in vars(kind):
            yield f"### {kind.__name__}.{name}"
            yield from _function(name, getattr(kind, name))


def _function(name: str, function: Any) -> Iterator[str]:
    yield _signature(name, function)
    yield _docstring(function)


def _docstring(thing: Any) -> str:
    """Lines such as "top_k: List only..." become a list, or they would run together."""
    return re.sub(r"(?m)^(\w+): ", r"- `\1`: ", inspect.cleandoc(thing.__doc__ or ""))


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("polyvote.")


def _signature(name: str, function: Any) -> str:
    signature, lines = inspect.signature(function), []
    for each in signature.parameters.values():
        if each.kind == each.KEYWORD_ONLY and "*" not in lines:
            lines.append("*")
        if each.name != "self":
            default = "" if each.default is each.empty else f" = {each.default!r}"
            stars = "**" if each.kind == each.VAR_KEYWORD else ""
            lines.append(f"{stars}{each.name}: {_short(each.annotation)}{default}")
    parameters = "\n" + "".join(f"    {line},\n" for line in lines) if lines else ""
    returns = "" if inspect.isclass(function) else f" -> {_short(signature.return_annotation)}"
    return f"```text\n{name}({parameters}){returns}\n```"


def _short(annotation: Any) -> str:
    """A type without its modules."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _short(inner[0])
    if origin in (Union, UnionType):
        return " | ".join(map(_short, inner))
    if origin is Literal:
        return " | ".join(map(repr, inner))
    if origin is NDArray:
        return "ndarray"
    if origin:
        return f"{origin.__name__}[{', '.join(map(_short, inner))}]"
    if annotation in (..., None, NoneType):
        return "..." if annotation is ... else "None"
    return annotation if isinstance(annotation, str) else annotation.__name__


def http_page() -> Iterator[str]:
    # The description of the routes needs no running service.
    api: Any = create_app(Mock(), ServerSettings(), Mock(), Mock()).openapi()
    schemas, replies = api["components"]["schemas"], {}
    yield HTTP_INTRODUCTION
    for path, operations in api["paths"].items():
        if path.startswith("/v2"):  # it has its own specification
            continue
        for method, operation in operations.items():
            yield f"## {method.upper()} {path}"
            yield operation.get("description") or f"{operation['summary'].capitalize()}."
            if (role := needed_role(method.upper(), path)) != "api_key":
                yield f"It needs the {role} token."
            query = [each for each in operation.get("parameters", []) if each["in"] == "query"]
            yield _fields("Query", {each["name"]: each["schema"] | each for each in query})
            for media, body in operation.get("requestBody", {}).get("content", {}).items():
                schema = body["schema"].get("anyOf", [body["schema"]])[0]
                fields = schemas.get(_name(schema), schema).get("properties", {})
                yield _fields("JSON field" if "json" in media else "Form field", fields)
            for status, reply in operation["responses"].items():
                schema = reply.get("content", {}).get("application/json", {}).get("schema", {})
                if status.startswith("2") and (name := _name(schema)):
                    replies[name] = None
                    yield f"The reply has status {status}, and is {_type(schema)}."
    yield "## Replies"
    in_full = ["PredictReply"]
    for name in in_full:  # it grows as the parts of the reply are found
        yield f"### {name}"
        yield schemas[name].get("description", "")
        yield _fields("Field", schemas[name]["properties"])
        inner = re.findall(r"#/components/schemas/(\w+)", str(schemas[name]))
        in_full += [each for each in dict.fromkeys(inner) if each not in in_full]
    for name in (each for each in replies if each not in in_full):
        yield f"### {name}"
        yield f"It has {', '.join(map(code, schemas[name]['properties']))}."


def _name(schema: dict[str, Any]) -> str:
    return str(schema.get("$ref", "")).rpartition("/")[2]


def _fields(header: str, fields: dict[str, Any]) -> str:
    def row(name: str, field: dict[str, Any]) -> Sequence[str]:
        default = field.get("default")
        default = str(default).lower() if isinstance(default, bool) else default
        return code(name), _type(field), field.get("description", ""), code(default)

    return table((header, "Type", "Meaning", "Default"), (row(*item) for item in fields.items()))


def _type(schema: dict[str, Any]) -> str:
    if name := _name(schema):
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    if "enum" in schema:
        return " or ".join(map(code, schema["enum"]))
    if "items" in schema:
        return f"list of {_type(schema['items'])}"
    is_file = schema.get("format") == "binary" or "contentMediaType" in schema
    return "file" if is_file else str(schema.get("type", "any"))


def pages() -> dict[Path, str]:
    made = {"cli.md": cli_page(), "python.md": python_page(), "http.md": http_page()}
    return {
        FOLDER / name: "\n\n".join([NOTICE, *filter(None, parts)]) + "\n"
        for name, parts in made.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
        print(f"Wrote {path}.", file=sys.stderr)
