"""What commands print: results to standard output, everything else to standard error."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from polyvote.app.api.training import refuse_guessing
from polyvote.app.progress import printable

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


def print_metrics(subject: str, metrics: Metrics) -> None:
    print(f"{subject}: {metrics}")


def print_figures(manifest: Manifest) -> None:
    from polyvote.ensembling.metrics import TITLES

    detailed = {"test", next(iter(manifest.metrics), None)}  # the first covers the most images
    for part, metrics in manifest.metrics.items():
        print(f"{TITLES[part]}: {metrics if part in detailed else metrics.summary()}")
    if manifest.scope_note:
        print(manifest.scope_note)
    if note := manifest.operating_point_note:
        print(note)


def report_new_version(registry: Registry, manifest: Manifest, as_json: bool) -> None:
    live = registry.is_live(manifest)
    promotion = f"run `polyvote ensembles promote {manifest.reference}`"
    if as_json:
        print_json(dict(manifest) | {"live": live})
    else:
        print_figures(manifest)
        status = (
            ", which is live"
            if live
            else f"; to serve it, {promotion}" * (not manifest.failed_checks)
        )
        print(f"Registered {manifest.reference}{status}.")
    refuse_guessing(manifest)
