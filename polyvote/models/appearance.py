"""How bright, colourful and sharp images are.

Networks learn to ignore much of that, so their features need not show that a camera has changed.
"""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from polyvote.common.arrays import Indices, Pixels, Probabilities
from polyvote.common.records import Record

MAX_IMAGES = 1000
_LINES = 32  # of an image are enough
_NOISE_LEVELS = 0.1


class Appearance(Record):
    """The means of `measure`, on images as the first member gets them."""

    by_class: tuple[tuple[float, float, float], ...]

    @classmethod
    def of(cls, images: Iterable[Pixels], targets: Indices, classes: int) -> Self:
        measures = np.array([measure([image])[0] for image in images])
        # Each class starts with one average image, so that a rare or missing one has a figure.
        sums = np.tile(measures.mean(axis=0), (classes, 1))
        np.add.at(sums, targets, measures)
        means = sums / (np.bincount(targets, minlength=classes)[:, None] + 1)
        return cls(by_class=means.round(3).tolist())


def measure(images: Sequence[Pixels]) -> Probabilities:
    """[images, 3]: the mean level, the mean spread of the channels, and the log of the detail."""
    height, width, _ = images[0].shape
    rows = np.array([image[:: max(1, height // _LINES)] for image in images], np.int16)
    red, green, blue = np.moveaxis(rows[:, :, :: max(1, width // _LINES)], 3, 0)
    spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    detail = abs(np.diff(rows, 2, axis=2)).sum(axis=(1, 2, 3)) / rows[0].size
    levels = (red + green + blue).mean(axis=(1, 2)) / 3
    return np.stack([levels, spread.mean(axis=(1, 2)), np.log(detail + _NOISE_LEVELS)], axis=1)
