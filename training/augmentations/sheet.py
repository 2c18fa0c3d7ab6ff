"""A picture of what training will see."""

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from polyvote.common.arrays import Indices
from polyvote.common.errors import InvalidInputError
from polyvote.training.augmentations.augmented import ORIGINAL, augment, look_up
from polyvote.training.augmentations.maker import saturate
from polyvote.training.imageset import ImageSet

_EPOCHS = 5
_CELL_PX = 160
_GAP_PX = 4
_CAPTION_PX = 28


def contact_sheet(
    images: ImageSet, name: str, *, seed: int, flips: bool = True, rows: int = 8
) -> Image.Image:
    """A row for each of a few originals, and a captioned column for each image made from them."""
    if rows < 1:
        raise InvalidInputError(f"a contact sheet needs at least one row, not {rows}")
    augmentation, seen = look_up(name, flips), augment(images, name, seed=seed, flips=flips)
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
    turns = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    return order[np.sort(np.argsort(turns, kind="stable")[:count])]
