"""The named augmentations, and the image set that makes their images on demand."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from polyvote.common.arrays import Indices
from polyvote.common.errors import InvalidInputError
from polyvote.training.augmentations.bases import Components, Cosines
from polyvote.training.augmentations.maker import Maker, Order
from polyvote.training.augmentations.spectral import EDITS, Spectral
from polyvote.training.augmentations.transforms import MIRRORING, transform
from polyvote.training.imageset import ImageSet, Levels

ORIGINAL = "original"


def _plain(images: ImageSet, seed: int) -> Maker:
    return transform


def _pca(images: ImageSet, seed: int) -> Maker:
    return Spectral(images, Components(images, seed))


def _dct(images: ImageSet, seed: int) -> Maker:
    return Spectral(images, Cosines(images))


@dataclass(frozen=True)
class Augmentation:
    kinds: tuple[str, ...]
    """What training sees of each image."""
    prepare: Callable[[ImageSet, int], Maker] = _plain
    fresh: bool = False
    """Whether the images are drawn afresh in each epoch."""
    dtype: type[np.uint8 | np.float32] = np.uint8


AUGMENTATIONS = {
    "none": Augmentation((ORIGINAL,)),
    "flips": Augmentation(("flips",), fresh=True),
    "turns": Augmentation(("turns",), fresh=True),
    "app1": Augmentation((ORIGINAL, "left-right", "up-down", "scale")),
    "app2": Augmentation((ORIGINAL, "left-right", "up-down", "scale", "rotate", "shift", "shear")),
    "app3": Augmentation((ORIGINAL, "left-right", "up-down", "rotate", "shift")),
    "app4": Augmentation((ORIGINAL, *EDITS), _pca, dtype=np.float32),
    "app5": Augmentation((ORIGINAL, *EDITS), _dct),
    "app6": Augmentation((ORIGINAL, "contrast", "sharpen", "tint")),
    "affine": Augmentation(("affine",), fresh=True),
}


def look_up(name: str, flips: bool) -> Augmentation:
    if name not in AUGMENTATIONS:
        raise InvalidInputError(
            f"there is no augmentation {name[:40]!r}; choose from {', '.join(AUGMENTATIONS)}"
        )
    found = AUGMENTATIONS[name]
    kinds = tuple(kind for kind in found.kinds if flips or kind not in MIRRORING)
    return replace(found, kinds=kinds) if kinds else AUGMENTATIONS["none"]


def growth(name: str, flips: bool = True) -> int:
    """How many times larger the set becomes."""
    return len(look_up(name, flips).kinds)


def augment(images: ImageSet, name: str, *, seed: int, flips: bool = True) -> ImageSet:
    """What training sees of `images`. Of n originals, number `index % n` gives image `index`.

    Give training images only: some augmentations mix the images with one another.
    """
    return _Augmented(images, look_up(name, flips), seed)


class _Augmented:
    def __init__(self, images: ImageSet, augmentation: Augmentation, seed: int) -> None:
        self.targets: Indices = np.tile(images.targets, len(augmentation.kinds))
        self._images = images
        self._count = len(images.targets)
        self._augmentation = augmentation
        self._seed = seed
        self._make = augmentation.prepare(images, seed)

    def pixels(self, indices: Indices, epoch: int = 0) -> Levels:
        originals = self._images.pixels(indices % self._count)
        batch = originals.astype(np.result_type(originals, self._augmentation.dtype), copy=False)
        new = np.take(self._augmentation.kinds, indices // self._count) != ORIGINAL
        if orders := [self._order(index, epoch) for index in indices[new].tolist()]:
            batch[new] = self._make(orders, originals[new])
        return batch

    def _order(self, index: int, epoch: int) -> Order:
        kind, original = divmod(index, self._count)
        draw = (index, epoch if self._augmentation.fresh else 0)
        random = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=draw))
        return Order(original, self._augmentation.kinds[kind], random)
