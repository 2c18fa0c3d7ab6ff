"""Notes and progress bars, on standard error."""

import sys
import time
from datetime import timedelta
from typing import Self

# File names and labels must not be able to steer the terminal.
_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}
_LOG_EVERY_S = 15


def printable(text: object) -> str:
    return str(text).translate(_CONTROL_CHARACTERS)


def say(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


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
