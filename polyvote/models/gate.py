"""The test that every engine and precision must pass before it serves, and its probe images."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image
from pydantic import AliasChoices, Field

from polyvote.common.arrays import Indices, Pixels, Probabilities
from polyvote.common.records import Record
from polyvote.ensembling.calibration import margins
from polyvote.ensembling.fusion import Fused

# The change of an image is the largest change in any of its probabilities.
MAX_MEAN_CHANGE = 0.005
MAX_WORST_CHANGE = 0.05
MAX_MEMBER_CHANGE = 0.05  # on average; among many members, a broken one hardly moves the answer
MIN_AGREEMENT = 0.99
LIMITS = MAX_MEAN_CHANGE, MAX_WORST_CHANGE, MAX_MEMBER_CHANGE, MIN_AGREEMENT
# For any precision below float32: this many held-out images, each in this many augmented copies.
MIN_IMAGES = 50
COPIES = 4
MIN_ORIGINALS = 20  # from which `with_composites` may make up the rest

_FLOAT32_NOISE = 1e-5
_CROP_SHARE = 0.8


class Parity(Record):
    """How far some answers differ from float32's."""

    images: int = Field(validation_alias=AliasChoices("images", "views"))
    mean_change: float
    agreement: float
    """The share of labels that are the same, however close the call."""
    worst_change: float | None = None
    """None in variants from before it was measured, which must be checked again."""
    member_change: float = 0
    """The mean change of the member that differs most."""

    @classmethod
    def between(
        cls, expected: Fused, found: Fused, members: tuple[Probabilities, Probabilities]
    ) -> Self:
        """`members` has their own answers on each side, of shape [members, images, classes]."""
        change = changes(expected.probabilities, found.probabilities)
        # An exact tie falls either way in float32 too.
        same = (found.winners == expected.winners) | (change < _FLOAT32_NOISE)
        return cls(
            images=len(same),
            mean_change=change.mean(),
            agreement=same.mean(),
            worst_change=change.max(),
            member_change=changes(*members).mean(axis=1).max(),
        )

    @property
    def share_of_limits(self) -> float:
        """The largest share of any limit that is used. Past 1, the gate is failed."""
        return max(
            self.mean_change / MAX_MEAN_CHANGE,
            (1 if self.worst_change is None else self.worst_change) / MAX_WORST_CHANGE,
            self.member_change / MAX_MEMBER_CHANGE,
            round((1 - self.agreement) / (1 - MIN_AGREEMENT), 9),
        )

    @property
    def passes(self) -> bool:
        return self.share_of_limits <= 1

    def __str__(self) -> str:
        text = (
            f"on {self.images} images (augmented copies included), {self.agreement:.1%} of labels "
            f"match float32 (at least {MIN_AGREEMENT:.0%} must), and probabilities differ by "
            f"{self.mean_change:.4f} on average (at most {MAX_MEAN_CHANGE})"
        )
        if self.worst_change is not None:
            text += f" and {self.worst_change:.3f} at worst (at most {MAX_WORST_CHANGE})"
        if self.member_change > MAX_MEMBER_CHANGE:
            text += f"; one member's differ by {self.member_change:.3f} on average"
        return text


def changes(expected: Probabilities, found: Probabilities) -> Probabilities:
    """The largest along the last axis. An answer that is not a number has changed wholly."""
    return np.asarray(np.nan_to_num(abs(found - expected).max(axis=-1), nan=1))


def augmented(images: Sequence[Pixels] | Pixels, count: int) -> Iterator[Pixels]:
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


def with_composites(images: Pixels) -> Pixels:
    """The images, and as many halves of two side by side as it takes to have enough for the gate.

    A few images may hold no close call, and it is those that rounding changes. Halves of two
    classes make close calls.
    """
    count, half = len(images), images.shape[2] // 2
    made = np.arange(max(0, MIN_IMAGES - count))
    offsets = np.random.default_rng(0).integers(1, max(2, count), len(made))
    left, right = made % count, (made + offsets) % count
    composites = np.concatenate([images[left, :, :half], images[right, :, half:]], axis=2)
    return np.concatenate([images, composites])


MAX_PROBES = 100
_CLOSE_CALLS, _CANDIDATES = 20, 500
PROBES_ELSEWHERE = (
    "its probes are not on this machine: they reach other machines only with --share-probes"
)


def choose_probes(members: Probabilities) -> Indices:
    """Of held-out images in no telling order, given their answers [members, images, classes].

    The closest calls are among them, since those are the labels that rounding changes.
    """
    leads = margins(members[:, :_CANDIDATES].mean(axis=0))
    ordinary = np.ones(len(leads), bool)
    ordinary[np.argsort(leads)[:_CLOSE_CALLS]] = False
    return np.argsort(ordinary, kind="stable")[:MAX_PROBES]


def unlearned_views(images: Pixels) -> Pixels:
    """Stand-ins for images that a member learned, and is so sure of that rounding cannot show."""
    _, height, width, _ = images.shape
    box = 0, 0, _CROP_SHARE * width, _CROP_SHARE * height
    crops = (
        Image.fromarray(x).resize((width, height), Image.Resampling.BICUBIC, box) for x in images
    )
    return np.stack([np.asarray(crop)[:, ::-1] for crop in crops])


def save_probes(pixels: Pixels, path: Path) -> None:
    """Keep uint8 [n, height, width, 3] held-out images."""
    with path.open("wb") as file:
        np.save(file, pixels)


def load_probes(path: Path | None) -> list[Pixels]:
    """A version's own probes, if it has any on this machine."""
    return list(np.load(path)) if path and path.is_file() else []


def synthetic_probes(count: int = 8, side: int = 224) -> Pixels:
    """Seeded coloured clouds. Like photos, and unlike white noise, they vary at every scale."""
    random = np.random.default_rng(0)

    def layer(cells: int) -> Pixels:
        coarse = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
        return np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC))

    weights = {1: 0.35, 3: 0.3, 9: 0.2, 27: 0.1, 81: 0.05}
    clouds = [sum(weight * layer(cells) for cells, weight in weights.items()) for _ in range(count)]
    return np.array(clouds).astype(np.uint8)
