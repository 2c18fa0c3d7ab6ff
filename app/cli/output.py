"""What commands print: results to standard output, everything else to standard error."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from polyvote.app.progress import ProgressDisplay as ProgressDisplay
from polyvote.app.progress import printable as printable
from polyvote.app.progress import say as say
from polyvote.common.errors import TrainingError

if TYPE_CHECKING:
    from polyvote.ensembling.metrics import Metrics
    from polyvote.models.manifest import Manifest
    from polyvote.registry import Registry


def print_json(value: object) -> None:
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(value), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (cell + " " * (w - cell_len(cell)) for cell, w in zip(line, widths, strict=True))
        print("  ".join(padded).rstrip())


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r", "\n"))
    return f"'{text}" if risky else text


def print_metrics(subject: str, metrics: "Metrics") -> None:
    print(f"{subject}: {metrics}")


def report_new_version(registry: "Registry", manifest: "Manifest", as_json: bool) -> None:
    live = registry.describe(manifest.name).aliases.get("live") == manifest.version
    promotion = f"run `polyvote ensembles promote {manifest.reference}`"
    if as_json:
        print_json(dict(manifest) | {"live": live})
    else:
        for part, metrics in manifest.metrics.items():
            print_metrics(f"The {part} split", metrics)
        status = (
            ", which is live" if live else f"; to serve it, {promotion}" * (not manifest.guesses)
        )
        print(f"Registered {manifest.reference}{status}.")
    refuse_guessing(manifest)


def refuse_guessing(manifest: "Manifest") -> None:
    if manifest.guesses:
        raise TrainingError(
            f"{manifest.reference} is no better than guessing, so it was not made live: "
            f"{manifest.baseline}. Give training more time or more images, and check the labels. "
            f"To serve it all the same, run `polyvote ensembles promote {manifest.reference}`."
        )
