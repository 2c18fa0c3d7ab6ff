"""Labelled images as the training loop sees them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from polyvote.common.arrays import Indices
from polyvote.training.datasets import Dataset

Levels = NDArray[np.uint8] | NDArray[np.float32]
"""Images [n, height, width, 3] on a scale of 0 to 255. Floats may stray outside it."""


class ImageSet(Protocol):
    @property
    def targets(self) -> Indices:
        """Each image's class."""

    def pixels(self, indices: Indices, epoch: int = 0) -> Levels:
        """A new array, always the same for one index and epoch. Safe to call from threads."""


@dataclass(frozen=True)
class Subset:
    """Some of a data set's images, as they were decoded."""

    dataset: Dataset
    chosen: Indices

    @property
    def targets(self) -> Indices:
        return self.dataset.targets[self.chosen]

    def pixels(self, indices: Indices, epoch: int = 0) -> Levels:
        return self.dataset.pixels(self.chosen[indices])
