"""Probes: the images on which an engine must match float32 before it serves."""

from pathlib import Path

import numpy as np
from PIL import Image

from polyvote.arrays import Indices, Pixels, Probabilities

MAX_PROBES = 100
_CLOSE_CALLS, _CANDIDATES = 20, 500
PROBES_ELSEWHERE = (
    "its probes are not on this machine: they reach other machines only with --share-probes"
)


def choose_probes(members: Probabilities) -> Indices:
    """Of held-out images in no telling order, given their answers [members, images, classes].

    The closest calls are among them, since those are the labels that rounding changes.
    """
    second, first = np.sort(members[:, :_CANDIDATES].mean(axis=0))[:, -2:].T
    ordinary = np.ones(len(first), bool)
    ordinary[np.argsort(first - second)[:_CLOSE_CALLS]] = False
    return np.argsort(ordinary, kind="stable")[:MAX_PROBES]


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
