"""How long work tells its caller what is going on."""

from typing import Protocol


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def update(self, stage: str, done: float, total: float, detail: str = "") -> None:
        """Calls that name the same stage belong to one bar."""
