"""What commands print: results to standard output, everything else to standard error."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from polyvote.common.errors import TrainingError

if TYPE_CHECKING:
    from polyvote.ensembling.metrics import Metrics
    from polyvote.models.manifest import Manifest
    from polyvote.registry import Registry

# File names and labels must not be able to steer the terminal.
_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}
_LOG_EVERY_S = 15


def printable(text: object) -> str:
    return str(text).translate(_CONTROL_CHARACTERS)


def say(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def warn_of_unrecorded(members: int) -> None:
    if members:
        say(
            f"{members} imported member(s) do not record what they learned from, so their training "
            "images cannot be left out. Any that are among these make the figures too good."
        )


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
    low, high = metrics.accuracy_interval
    print(
        f"{subject}: accuracy {metrics.accuracy:.1%} on {metrics.images:,} images "
        f"(95% interval {low:.1%} to {high:.1%}), log loss {metrics.log_loss:.3f}"
    )
    print_table(
        ("  member", "accuracy", "log loss"),
        ((f"  {m.member}", f"{m.accuracy:.1%}", f"{m.log_loss:.3f}") for m in metrics.members),
    )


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


class ProgressDisplay:
    """A bar with the time left on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[status]}"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", status="", visible=False)
        self._stage = ""
        self._started = self._logged = 0.0
        self._interactive = sys.stderr.isatty()

    def note(self, text: str) -> None:
        say(text)

    def update(self, stage: str, done: float, total: float, detail: str = "") -> None:
        now = time.monotonic()
        if stage != self._stage:
            # The first line comes early, to give an idea of the whole.
            self._stage, self._started, self._logged = stage, now, now - _LOG_EVERY_S + 2
        if not done:
            return
        left = timedelta(seconds=round((now - self._started) * (total - done) / done))
        status = ", ".join(filter(None, (f"{done / total:.0%}", detail, f"{left} left")))
        if self._interactive:
            self._bar.update(
                self._task,
                description=stage,
                completed=done,
                total=total,
                status=status,
                visible=True,
            )
        elif now - self._logged >= _LOG_EVERY_S:
            self._logged = now
            say(f"{stage}: {status}")

    def __enter__(self) -> Self:
        if self._interactive:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._interactive:
            self._bar.stop()
