"""A version compiled another way, and the gate that it must pass to serve."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field

from polyvote.arrays import Pixels, Probabilities
from polyvote.fusion import Fused
from polyvote.names import Digest
from polyvote.record import Record

MAX_MEAN_CHANGE = 0.005
MIN_AGREEMENT = 0.99
MIN_IMAGES = 50
VIEWS = 4


class Drift(Record):
    """How far the answers that callers get stray from float32's."""

    views: int
    mean_change: float
    """Of each view's largest change in a probability."""
    agreement: float
    """The share of labels that are the same."""

    @classmethod
    def between(cls, expected: Fused, found: Fused) -> Self:
        change = np.nan_to_num(abs(found.probabilities - expected.probabilities).max(axis=1), nan=1)
        same = found.winners == expected.winners
        return cls(views=len(same), mean_change=change.mean(), agreement=same.mean())

    @property
    def passes(self) -> bool:
        return self.mean_change <= MAX_MEAN_CHANGE and self.agreement >= MIN_AGREEMENT

    def __str__(self) -> str:
        return (
            f"on {self.views} views, {self.agreement:.1%} of labels are float32's (at least "
            f"{MIN_AGREEMENT:.0%} must be), and the largest change in a probability averages "
            f"{self.mean_change:.4f} (at most {MAX_MEAN_CHANGE})"
        )


class Variant(Record):
    """One that failed its gate keeps no files, and only says why."""

    precision: str
    method: str
    drift: Drift
    files: dict[Digest, Digest] = Field(default_factory=dict)
    """For each member's file, the one that runs in its place. Other members stay as they are."""
    probes: Digest | None = None
    """The check split's images and float32's answers, for checking on another machine."""
    checked_on: str | None = None
    """Stands for the processor and the engine with which `drift` was measured."""

    @property
    def digests(self) -> set[str]:
        return {*self.files.values(), *filter(None, [self.probes])}

    @property
    def unchecked(self) -> Self:
        """For another version or another owner, who must repeat the check before it serves."""
        return self.model_copy(update={"checked_on": None})

    def __str__(self) -> str:
        verdict = "passed" if self.files else "failed its gate, and is not served"
        return f"{self.precision} ({self.method}) {verdict}: {self.drift}"


def views(images: Pixels, count: int) -> Iterator[Pixels]:
    """The images as they are, then mirrored, then shifted each way: `count` pictures in all."""
    for number in range(count):
        kind, index = divmod(number, len(images))
        image = images[index][:, ::-1] if kind % 2 else images[index]
        if kind >= 2:
            height, width, _ = image.shape
            step = max(1, min(height, width) // 20)
            corner = 2 * step * (kind % 2)
            padded = np.pad(image, ((step, step), (step, step), (0, 0)), "reflect")
            image = padded[corner : corner + height, corner : corner + width]
        yield image


def save_check(images: Pixels, expected: Probabilities, path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, images=images, expected=expected.astype(np.float32))


def load_check(path: Path) -> tuple[Pixels, Probabilities]:
    """The images, and the members' float32 answers on their views."""
    with np.load(path) as stored:
        return stored["images"], stored["expected"].astype(float)
