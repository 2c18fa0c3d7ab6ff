"""New images made by disturbing an image's PCA or DCT coefficients."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.random import Generator

from polyvote.common.arrays import Floats
from polyvote.training.augmentations.bases import Basis
from polyvote.training.augmentations.maker import Order
from polyvote.training.imageset import ImageSet, Levels

_DONORS = 5


def _zero(own: Floats, donors: Iterator[Floats], random: Generator) -> Floats:
    return own * (random.random(own.shape, np.float32) >= 0.5)


def _noise(own: Floats, donors: Iterator[Floats], random: Generator) -> Floats:
    return own + (random.random(own.shape, np.float32) - 0.5) * float(own.std() / 2)


def _swap(own: Floats, donors: Iterator[Floats], random: Generator) -> Floats:
    for donor in donors:
        own = np.where(random.random(own.shape, np.float32) < 0.05, donor, own)
    return own


EDITS: dict[str, Callable[[Floats, Iterator[Floats], Generator], Floats]] = {
    "zero": _zero,
    "noise": _noise,
    "swap": _swap,
}


class Spectral:
    """A `Maker` that edits each colour channel with draws of its own."""

    def __init__(self, images: ImageSet, basis: Basis) -> None:
        self._targets = images.targets
        self._basis = basis

    def __call__(self, orders: Sequence[Order], originals: Levels) -> Levels:
        changed = np.array([[self._edit(o, channel) for channel in range(3)] for o in orders])
        return self._basis.invert(changed, np.array([o.original for o in orders]), originals)

    def _edit(self, order: Order, channel: int) -> Floats:
        own = self._basis.coefficients(order.original, channel)
        return EDITS[order.kind](own, self._donors(order, channel), order.random)

    def _donors(self, order: Order, channel: int) -> Iterator[Floats]:
        """Other images of the same class. Lazy, since only one edit has a use for them."""
        peers = np.flatnonzero(self._targets == self._targets[order.original])
        peers = peers[peers != order.original]
        for donor in order.random.choice(peers, min(_DONORS, len(peers)), replace=False):
            yield self._basis.coefficients(donor, channel)
