"""The named augmentations, the image set that applies one on demand, and a picture of that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from polyvote.common.arrays import Indices, Pixels
from polyvote.common.errors import InvalidInputError
from polyvote.training.augmentations.spectral import EDITS, DctBasis, PcaBasis, SpectralTransform
from polyvote.training.augmentations.symmetry import MIRRORS, find_symmetries
from polyvote.training.augmentations.transforms import (
    MIRRORING,
    BatchTransform,
    Draw,
    saturate,
    transform,
)
from polyvote.training.datasets.dataset import ImageSet, Levels, by_turns

ORIGINAL = "original"

# The contact sheet.
_EPOCHS = 5
_CELL_PX = 160
_GAP_PX = 4
_CAPTION_PX = 28


def _plain(images: ImageSet, seed: int) -> BatchTransform:
    return transform


def _pca(images: ImageSet, seed: int) -> BatchTransform:
    return SpectralTransform(images, PcaBasis(images, seed))


def _dct(images: ImageSet, seed: int) -> BatchTransform:
    return SpectralTransform(images, DctBasis(images))


def _auto(images: ImageSet, seed: int) -> BatchTransform:
    mirrors = [MIRRORS[name] for name in find_symmetries(images)]

    def mirrored(image: Pixels, draw: Draw) -> Pixels:
        for mirror in mirrors:
            image = mirror(image) if draw.random.random() < 0.5 else image
        return image

    def apply(draws: Sequence[Draw], originals: Levels) -> Levels:
        batch = np.stack(list(map(mirrored, saturate(originals), draws, strict=True)))
        return transform([draw._replace(kind="jitter") for draw in draws], batch)

    return apply


@dataclass(frozen=True)
class Augmentation:
    kinds: tuple[str, ...]
    """What training sees of each image."""
    prepare: Callable[[ImageSet, int], BatchTransform] = _plain
    fresh: bool = False
    """Whether the images are drawn afresh in each epoch."""
    dtype: type[np.uint8 | np.float32] = np.uint8
    repeats: bool = True
    """Whether the very same image comes back in other epochs."""
    unmirrored: str = "none"
    """What stands in for it, if it is nothing but mirroring and that is turned off."""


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
    "affine": Augmentation(("affine",), fresh=True, repeats=False),
    "jitter": Augmentation(("jitter",), fresh=True, repeats=False),
    "auto": Augmentation(("auto",), _auto, fresh=True, repeats=False, unmirrored="jitter"),
}


def find_augmentation(name: str, flips: bool) -> Augmentation:
    if name not in AUGMENTATIONS:
        raise InvalidInputError(
            f"there is no augmentation {name[:40]!r}; choose from {', '.join(AUGMENTATIONS)}"
        )
    found = AUGMENTATIONS[name]
    kinds = tuple(kind for kind in found.kinds if flips or kind not in MIRRORING)
    return replace(found, kinds=kinds) if kinds else AUGMENTATIONS[found.unmirrored]


def for_fine_tuning(name: str, flips: bool, images: ImageSet) -> str:
    """Where every mirror suits the images, `auto` becomes `turns`.

    Crops and colours then gain nothing, and they would keep frozen stages from being cached.
    """
    all_suit = name == "auto" and flips and len(find_symmetries(images)) == len(MIRRORS)
    return "turns" if all_suit else name


def growth(name: str, flips: bool = True) -> int:
    """How many times larger the set becomes."""
    return len(find_augmentation(name, flips).kinds)


def augment(images: ImageSet, name: str, *, seed: int, flips: bool = True) -> ImageSet:
    """What training sees of `images`. Of n originals, number `index % n` gives image `index`.

    Give training images only: some augmentations mix the images with one another.
    """
    return _Augmented(images, find_augmentation(name, flips), seed)


class _Augmented:
    def __init__(self, images: ImageSet, augmentation: Augmentation, seed: int) -> None:
        self.targets: Indices = np.tile(images.targets, len(augmentation.kinds))
        self._images = images
        self._count = len(images.targets)
        self._augmentation = augmentation
        self._seed = seed
        self._transform = augmentation.prepare(images, seed)

    def pixels(self, indices: Indices, epoch: int = 0) -> Levels:
        originals = self._images.pixels(indices % self._count)
        batch = originals.astype(np.result_type(originals, self._augmentation.dtype), copy=False)
        new = np.take(self._augmentation.kinds, indices // self._count) != ORIGINAL
        if draws := [self._draw(index, epoch) for index in indices[new].tolist()]:
            batch[new] = self._transform(draws, originals[new])
        return batch

    def _draw(self, index: int, epoch: int) -> Draw:
        kind, original = divmod(index, self._count)
        key = (index, epoch if self._augmentation.fresh else 0)
        random = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))
        return Draw(original, self._augmentation.kinds[kind], random)


def contact_sheet(
    images: ImageSet, name: str, *, seed: int, flips: bool = True, rows: int = 8
) -> Image.Image:
    """A row for each of a few originals, and a captioned column for each image made from them."""
    if rows < 1:
        raise InvalidInputError(f"a contact sheet needs at least one row, not {rows}")
    augmentation = find_augmentation(name, flips)
    seen = augment(images, name, seed=seed, flips=flips)
    shown = _spread(images.targets, rows, seed)
    columns = {ORIGINAL: images.pixels(shown)}
    for place, kind in enumerate(augmentation.kinds):
        indices = shown + place * len(images.targets)
        if augmentation.fresh:
            columns |= {f"{kind}, epoch {e + 1}": seen.pixels(indices, e) for e in range(_EPOCHS)}
        else:
            columns[kind] = seen.pixels(indices)

    pitch = _CELL_PX + _GAP_PX
    size = (_GAP_PX + len(columns) * pitch, _CAPTION_PX + len(shown) * pitch)
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    for column, (caption, batch) in enumerate(columns.items()):
        left = _GAP_PX + column * pitch
        draw.text(
            (left + _CELL_PX / 2, _CAPTION_PX / 2), caption, "black", anchor="mm", font_size=16
        )
        for row, pixels in enumerate(saturate(batch)):
            cell = ImageOps.pad(Image.fromarray(pixels), (_CELL_PX, _CELL_PX), color="white")
            sheet.paste(cell, (left, _CAPTION_PX + row * pitch))
    return sheet


def _spread(targets: Indices, count: int, seed: int) -> Indices:
    """One image of each class before a second of any, grouped by class."""
    order = np.random.default_rng(seed).permutation(len(targets))
    order = order[np.argsort(targets[order], kind="stable")]
    return order[np.sort(by_turns(targets[order])[:count])]
