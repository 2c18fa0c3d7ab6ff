"""Finds images that were saved again, resized, slightly cropped, or taken a moment apart.

An image's perceptual hash is the signs of 256 cosine coefficients of its central window. In a
cropped copy that window lies elsewhere, so a query tries many windows. Locality-sensitive hashing
keeps the work for each query the same however many images there are.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from polyvote.common.arrays import Floats, Indices, Pixels
from polyvote.common.concurrency import map_ahead

_Hashes = NDArray[np.uint64]  # [hashes, 4]

_SIDE, _FREQUENCIES = 64, 16
_MARGIN = 0.12
_MARGINS = 0.03, 0.06, 0.09, _MARGIN, 0.15, 0.18
_MOST_DIFFERENT_BITS = 58
_TABLES, _BUCKET_SIZE = 8, 4
_KEY_FREQUENCIES = 8  # keys come from the lowest, which a small shift changes least
# Digits and plain shapes can be all but identical without being copies.
_MOST_BACKGROUND, _MIN_SIDE = 0.3, 48
# More images than this that all match show one fixed scene, as on a production line.
FIXED_SCENE_IMAGES, _FIXED_SCENE_SHARE = 12, 0.1


def thumbnail(pixels: Pixels) -> Pixels | None:
    """None for an image with too little detail to tell a copy from a look-alike."""
    grey = Image.fromarray(pixels).convert("L")
    small = np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))
    edge = round(_MARGIN * _SIDE)
    window = small[edge:-edge, edge:-edge]
    plain = np.bincount(window.ravel()).max() > _MOST_BACKGROUND * window.size
    return None if plain or min(grey.size) < _MIN_SIDE else small


def perceptual_hash(small: Pixels) -> str:
    return _hash_windows(small, _cosines((_MARGIN,))).tobytes().hex()


class HashIndex:
    def __init__(self, hashes: Sequence[str]) -> None:
        self._hashes = np.frombuffer(bytes.fromhex("".join(hashes)), np.uint64).reshape(-1, 4)
        bits, random = min(20, len(hashes).bit_length() + 3), np.random.default_rng(0)
        self._key_bits = [random.permutation(_KEY_FREQUENCIES**2)[:bits] for _ in range(_TABLES)]
        self._buckets = np.full((_TABLES, 1 << bits, _BUCKET_SIZE), -1, np.int32)
        for buckets, keys in zip(self._buckets, self._keys(self._hashes), strict=True):
            # A full bucket keeps a random few. Other tables link the rest to them.
            order = random.permutation(len(keys))
            order = order[np.argsort(keys[order], kind="stable")]
            turns = np.arange(len(order)) - keys[order].searchsorted(keys[order])
            buckets[keys[order], turns % _BUCKET_SIZE] = order

    def matches(self, small: Pixels) -> Indices:
        """The positions of the hashes of which this thumbnail is a near-duplicate."""
        windows = _hash_windows(small, _cosines(_MARGINS))
        found = self._buckets[np.arange(_TABLES)[:, None], self._keys(windows)]
        window, candidates = np.nonzero(found >= 0)[1], found[found >= 0]
        distances = np.bitwise_count(windows[window] ^ self._hashes[candidates]).sum(axis=1)
        return np.unique(candidates[distances <= _MOST_DIFFERENT_BITS]).astype(np.intp)

    def _keys(self, hashes: _Hashes) -> Indices:
        """[tables, hashes]."""
        rows = np.unpackbits(hashes.view(np.uint8), axis=1).reshape(-1, _FREQUENCIES, _FREQUENCIES)
        lowest = rows[:, :_KEY_FREQUENCIES, :_KEY_FREQUENCIES].reshape(-1, _KEY_FREQUENCIES**2)
        powers = np.zeros((_TABLES, _KEY_FREQUENCIES**2), np.float32)
        for row, bits in zip(powers, self._key_bits, strict=True):
            row[bits] = 2.0 ** np.arange(len(bits))
        return (powers @ lowest.T.astype(np.float32)).astype(np.intp)


def find_near_duplicates(thumbnails: Sequence[Pixels | None]) -> list[list[int]]:
    """Sets of positions, linked at any remove. An image with no copy is a set by itself.

    Those with no thumbnail, and those of a fixed scene, are in no set.
    """
    usable = {n: small for n, small in enumerate(thumbnails) if small is not None}
    positions, index = list(usable), HashIndex(list(map(perceptual_hash, usable.values())))
    links = (
        (positions[own], positions[other])
        for own, found in enumerate(map_ahead(index.matches, usable.values()))
        for other in found.tolist()
    )
    most = max(FIXED_SCENE_IMAGES, _FIXED_SCENE_SHARE * len(thumbnails))
    return [each for each in connect(positions, links) if len(each) <= most]


def connect(nodes: Iterable[int], links: Iterable[tuple[int, int]]) -> list[list[int]]:
    """The connected components, in the order of the nodes."""
    parents = {node: node for node in nodes}

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for one, other in links:
        parents[root(one)] = root(other)
    components: dict[int, list[int]] = {}
    for node in parents:
        components.setdefault(root(node), []).append(node)
    return list(components.values())


@functools.cache
def _cosines(margins: tuple[float, ...]) -> Floats:
    """[windows x frequencies, pixels] along one axis, for each two margins.

    Frequency 0 is left out, and with it the straight lines that a whole data set may share.
    """
    centres, waves = (np.arange(_SIDE) + 0.5) / _SIDE, np.arange(1, _FREQUENCIES + 1)[:, None]
    rows = []
    for before, after in itertools.product(margins, repeat=2):
        place = ((centres - before) / (1 - before - after)).clip(0, 1)
        taper = np.sin(np.pi * place) ** 0.5  # so that what crosses an edge changes little
        own = taper * np.cos(np.pi * waves * place)
        rows.append(own - taper * own.sum(axis=1, keepdims=True) / taper.sum())
    return np.concatenate(rows, dtype=np.float32)


def _hash_windows(small: Pixels, cosines: Floats) -> _Hashes:
    signs = np.packbits(cosines @ small.astype(np.float32) @ cosines.T > 0, axis=1).view(np.uint16)
    by_window = signs.reshape(-1, _FREQUENCIES, signs.shape[1]).swapaxes(1, 2)
    return np.ascontiguousarray(by_window).view(np.uint64).reshape(-1, 4)
