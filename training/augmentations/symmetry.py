"""Finds the ways in which a data set's images can be mirrored without looking out of place.

Cells lie every way up, but scans, digits and landscapes do not. If a mirror suits a class, then
what it changes in one image says nothing about what it changes in the others.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from polyvote.common.arrays import Indices
from polyvote.training.datasets.dataset import ImageSet

Array = NDArray[Any]

# Each takes an array whose first two axes run down and across.
MIRRORS: dict[str, Callable[[Array], Array]] = {
    "left-right": lambda image: image[:, ::-1],
    "up-down": lambda image: image[::-1],
    "diagonal": lambda image: image.swapaxes(0, 1),
}

_MOST_IMAGES = 600
_SIDE, _CELLS = 32, 8
_MOST_TOLD_APART = 0.8  # chance is a half, and uneven lighting alone can give three quarters


def find_symmetries(images: ImageSet) -> list[str]:
    """The names of the mirrors that suit these images."""
    chosen = np.random.default_rng(0).permutation(len(images.targets))[:_MOST_IMAGES]
    grey = np.stack([_thumbnail(images.pixels(index[None])[0]) for index in chosen], axis=-1)
    layout, targets = _layout(grey), images.targets[chosen]
    suited = []
    for name, mirror in MIRRORS.items():
        changes = layout - _layout(mirror(grey))
        # Few images of each class say more together, if the classes share a layout.
        told_apart = max(_share_told_apart(changes, own) for own in (targets, 0 * targets))
        if told_apart <= _MOST_TOLD_APART:
            suited.append(name)
    # The diagonal turns each of the other two into the other, and needs a square.
    _, height, width, _ = images.pixels(chosen[:1]).shape
    turnable = len(suited) == len(MIRRORS) and height == width
    return [name for name in suited if turnable or name != "diagonal"]


def _thumbnail(pixels: Array) -> Array:
    grey = Image.fromarray(pixels.mean(axis=2, dtype=np.float32))
    return np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BOX))


def _layout(grey: Array) -> Array:
    """[images, features]: the brightness and the edges in each cell, of [down, across, images]."""
    step, maps = _SIDE // _CELLS, np.stack([grey / 4, *np.abs(np.gradient(grey, axis=(0, 1)))])
    cells = maps.reshape(len(maps), _CELLS, step, _CELLS, step, -1).mean(axis=(2, 4))
    return np.asarray(cells.reshape(-1, grey.shape[-1]).T)


def _share_told_apart(changes: Array, classes: Indices) -> float:
    """How often the other images of its class tell an image from its mirror image."""
    changes = changes / (np.linalg.norm(changes, axis=1, keepdims=True) + 1e-3)
    others = (classes[:, None] == classes) & ~np.eye(len(classes), dtype=bool)
    return float(np.sign((changes * (others @ changes)).sum(axis=1)).mean() + 1) / 2
