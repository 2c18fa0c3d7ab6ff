"""New images made by disturbing the PCA or DCT coefficients of an image's colour channels."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.random import Generator
from scipy.fft import dctn, idctn

from polyvote.common.arrays import Floats, Indices
from polyvote.training.augmentations.transforms import Draw, saturate
from polyvote.training.datasets.dataset import ImageSet, Levels

MAX_PCA_BYTES = 512 << 20
MAX_PCA_IMAGES = 2000
_IMAGES_PER_READ = 64

_DONORS = 5


class Basis(Protocol):
    def coefficients(self, index: int, channel: int) -> Floats:
        """Of one channel of one of the set's images, flat."""

    def invert(self, changed: Floats, indices: Indices, originals: Levels) -> Levels:
        """The images whose coefficients have become `changed`, [n, 3, coefficients]."""


class DctBasis:
    """The two-dimensional DCT of the whole channel."""

    def __init__(self, images: ImageSet) -> None:
        self._images = images

    def coefficients(self, index: int, channel: int) -> Floats:
        plane = self._images.pixels(np.array([index]))[0, ..., channel].astype(np.float32)
        return np.ravel(dctn(plane, norm="ortho", overwrite_x=True))

    def invert(self, changed: Floats, indices: Indices, originals: Levels) -> Levels:
        count, height, width, _ = originals.shape
        # The DC term, which is the channel's mean, is never changed.
        sums = originals.sum(axis=1, dtype=np.float32).sum(axis=1)
        changed[..., 0] = sums / np.sqrt(height * width)
        spectra = changed.reshape(count, 3, height, width)
        planes = idctn(spectra, axes=(2, 3), norm="ortho", overwrite_x=True)
        return np.moveaxis(saturate(planes), 1, -1)


class PcaBasis:
    """Each channel's principal components, of as many images as the limits allow."""

    def __init__(self, images: ImageSet, seed: int) -> None:
        total = len(images.targets)
        area = images.pixels(np.array([0]))[0, ..., 0].size
        # A component holds, for each channel, a float for each pixel and one for each image.
        affordable = max(1, MAX_PCA_BYTES // (3 * 4 * (area + total)))
        fitted = np.random.default_rng(seed).permutation(total)[: min(affordable, MAX_PCA_IMAGES)]
        self._sampled = len(fitted) < total
        self._means, self._axes = _fit(images.pixels(np.sort(fitted)))
        self._coefficients = np.empty((3, total, self._axes.shape[1]), np.float32)
        for start in range(0, total, _IMAGES_PER_READ):
            chosen = np.arange(start, min(start + _IMAGES_PER_READ, total))
            centred = _rows(images.pixels(chosen)) - self._means
            self._coefficients[:, chosen] = centred @ self._axes.mT

    def coefficients(self, index: int, channel: int) -> Floats:
        return np.asarray(self._coefficients[channel, index])

    def invert(self, changed: Floats, indices: Indices, originals: Levels) -> Levels:
        changed = changed.swapaxes(0, 1)
        if self._sampled:
            # Other images' components would rebuild only a blur, so keep what they cannot express.
            rows = _rows(originals) + (changed - self._coefficients[:, indices]) @ self._axes
        else:
            rows = self._means + changed @ self._axes
        return np.moveaxis(rows, 0, -1).reshape(originals.shape)


def _rows(images: Levels) -> Floats:
    """[3, n, pixels]"""
    return np.moveaxis(images, -1, 0).astype(np.float32, order="C").reshape(3, len(images), -1)


def _fit(images: Levels) -> tuple[Floats, Floats]:
    """Means [3, 1, pixels] and unit axes [3, components, pixels], by way of the Gram matrix."""
    count, height, width, _ = images.shape
    kept = max(1, int(0.95 * count))
    means = np.empty((3, 1, height * width), np.float32)
    axes = np.empty((3, kept, height * width), np.float32)
    rows = np.empty((count, height * width), np.float32)
    for channel in range(3):
        rows[:] = images[..., channel].reshape(count, -1)
        means[channel] = rows.mean(axis=0)
        rows -= means[channel]
        energies, mixes = np.linalg.eigh(rows @ rows.T)
        # Where the images do not vary there is only rounding noise, and the axis is left zero.
        lengths = np.sqrt(np.where(energies > 1e-6 * energies[-1].clip(1), energies, np.inf))
        np.matmul((mixes / lengths).T[-kept:], rows, out=axes[channel])
    return means, axes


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


class SpectralTransform:
    """A `BatchTransform` that edits each colour channel with draws of its own."""

    def __init__(self, images: ImageSet, basis: Basis) -> None:
        self._targets = images.targets
        self._basis = basis

    def __call__(self, draws: Sequence[Draw], originals: Levels) -> Levels:
        changed = np.array([[self._edit(draw, channel) for channel in range(3)] for draw in draws])
        return self._basis.invert(changed, np.array([draw.original for draw in draws]), originals)

    def _edit(self, draw: Draw, channel: int) -> Floats:
        own = self._basis.coefficients(draw.original, channel)
        return EDITS[draw.kind](own, self._donors(draw, channel), draw.random)

    def _donors(self, draw: Draw, channel: int) -> Iterator[Floats]:
        """Other images of the same class. Lazy, since only one edit has a use for them."""
        peers = np.flatnonzero(self._targets == self._targets[draw.original])
        peers = peers[peers != draw.original]
        for donor in draw.random.choice(peers, min(_DONORS, len(peers)), replace=False):
            yield self._basis.coefficients(donor, channel)
