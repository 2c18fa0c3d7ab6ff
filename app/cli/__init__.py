"""The `polyvote` command. Commands import what they need when they run, so `--help` is instant."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from polyvote.app.cli import (
    audit,
    compare,
    demo,
    ensembles,
    evaluate,
    feedback,
    models,
    optimize,
    predict,
    serve,
    train,
)
from polyvote.app.cli.flags import with_flags
from polyvote.app.progress import say
from polyvote.common.errors import PolyvoteError

cli = typer.Typer(
    help="Turn a folder of labelled images into an ensemble of CNNs, and serve it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: dict[str, Callable[..., None]] = {
    "audit": audit.audit,
    "train": train.train,
    "serve": serve.serve,
    "predict": predict.predict,
    "evaluate": evaluate.evaluate,
    "optimize": optimize.optimize,
    "compare": compare.compare,
    "augment": train.augment,
    "import": models.import_models,
    "export": models.export,
    "doctor": serve.doctor,
    "token": serve.token,
    "demo": demo.demo,
}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"polyvote {version('polyvote')}")
        raise typer.Exit


@cli.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


for name, command in COMMANDS.items():
    cli.command(name)(with_flags(command))
cli.add_typer(ensembles.commands, name="ensembles")
cli.add_typer(feedback.commands, name="feedback")


def main() -> None:
    try:
        cli(prog_name="polyvote")
    except (PolyvoteError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
