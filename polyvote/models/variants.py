"""A version compiled another way."""

from pathlib import Path
from typing import Self

import numpy as np
from pydantic import AliasChoices, Field

from polyvote.common.arrays import Pixels, Probabilities
from polyvote.common.records import Digest, Record
from polyvote.models.gate import Parity


class Variant(Record):
    """One that failed its gate keeps no files, and only says why."""

    precision: str
    method: str
    parity: Parity = Field(validation_alias=AliasChoices("parity", "drift"))
    files: dict[Digest, Digest] = Field(default_factory=dict)
    """For each member's file, the one that runs in its place. Other members stay as they are."""
    probes: Digest | None = None
    """The check split's images and float32's answers, for checking on another machine."""
    checked_on: str | None = None
    """Stands for the processor and the engine with which `parity` was measured."""

    @property
    def digests(self) -> set[str]:
        return {*self.files.values(), *filter(None, [self.probes])}

    @property
    def unchecked(self) -> Self:
        """For another version or another owner, who must repeat the check before it serves."""
        return self.model_copy(update={"checked_on": None})

    def passed_on(self, machine: str) -> bool:
        return self.checked_on == machine and self.parity.passes

    def __str__(self) -> str:
        verdict = "passed" if self.files else "failed its gate, and was discarded"
        return f"{self.precision} ({self.method}) {verdict}: {self.parity}"


def save_check(images: Pixels, expected: Probabilities, path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, images=images, expected=expected.astype(np.float32))


def load_check(path: Path) -> tuple[Pixels, Probabilities]:
    """The images, and the members' float32 answers on their augmented copies."""
    with np.load(path) as stored:
        return stored["images"], stored["expected"].astype(float)
