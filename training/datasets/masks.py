"""Finds the segmentation masks that many data sets keep beside their images.

A name alone would take photos of face masks, and the pixels alone would take drawings. So a mask
has to be named like one and look like one, among images that do not.
"""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from polyvote.common.concurrency import map_ahead
from polyvote.common.errors import ImageError
from polyvote.common.options import MAX_PIXELS
from polyvote.images import Reading, measure_intensity
from polyvote.images.inputs import read_file
from polyvote.images.read import read_picture

MASK_WORD = re.compile(
    r"mask|segment|annot|ground.?truth|(?<![a-z])(seg|gt|anno|roi|label|lbl)s?(?![a-z])",
    re.IGNORECASE,
)
_OVERLAY = re.compile("overla(y|id)", re.IGNORECASE)
_SUFFIX = re.compile(r"[-_. ]+(?=[a-z])", re.IGNORECASE)
_SIDE = 256  # to which a JPEG may be reduced
_FEW_LEVELS = 16
_NOISE = 24  # of a JPEG, around black and white
_MOST_MIDTONES = 0.05
_FLAT_SHARE = 0.8
_IMAGES_COMPARED = 9


def find_masks(paths: Sequence[Path]) -> set[Path]:
    """With them, the overlays that show a mask on top of an image that is there too."""
    stems = {(path.parent, path.stem) for path in paths}
    overlays = {x for x in paths if _OVERLAY.search(x.stem) and _extends_another(x, stems)}
    return overlays | _plain_masks([path for path in paths if path not in overlays], stems)


def _plain_masks(paths: Sequence[Path], stems: Collection[tuple[Path, str]]) -> set[Path]:
    absolute = [os.fspath(path.absolute()) for path in paths]
    # Not `commonpath`, which refuses paths on different drives.
    shared = len(os.path.commonprefix(absolute).rpartition(os.sep)[0])  # noqa: RUF071
    named = [
        path
        for path, text in zip(paths, absolute, strict=True)
        if MASK_WORD.search(text, shared) or _extends_another(path, stems)
    ]
    masks = {path for path, flat in zip(named, map_ahead(_is_flat, named), strict=True) if flat}
    rest = [path for path in paths if path not in masks] if masks else []
    # Where every name has such a word, the few shapes that are not flat must not oust the others.
    if len(masks) > 2 * len(rest) and set(rest) <= set(named):
        return set()
    sample = rest[:: max(1, len(rest) // _IMAGES_COMPARED)]
    return masks if 2 * sum(map_ahead(_is_flat, sample)) < len(sample) else set()


def _extends_another(path: Path, stems: Collection[tuple[Path, str]]) -> bool:
    """As `scan7_lesion.png` does `scan7.jpg`."""
    cuts = _SUFFIX.finditer(path.stem)
    return any((path.parent, path.stem[: cut.start()]) in stems for cut in cuts)


def _is_flat(path: Path) -> bool:
    """Whether it is made of areas of one colour each."""
    try:
        data = read_file(path)
        reading = Reading()
        if deep := measure_intensity(data, reading):  # a fitted range would clip sparse cells flat
            low, high = deep.extremes
            reading = Reading(intensity_range=(low, high if high > low else low + 1))
        picture = read_picture(data, reading, None, MAX_PIXELS, (_SIDE, _SIDE))
    except ImageError:  # the data check reports it
        return False
    levels = np.asarray(picture.convert("L"))
    counts = np.bincount(levels.ravel(), minlength=256)
    if picture.getcolors(_FEW_LEVELS):
        return True
    # Black and white, but blurred by JPEG or by resizing.
    black, midtones, white = (int(part.sum()) for part in np.split(counts, [_NOISE, -_NOISE]))
    if midtones < min(_MOST_MIDTONES * levels.size, white) and counts[0] > black / 2:
        return True
    # A level for each of many objects.
    objects = levels[:, 1:] != counts.argmax()
    same = (levels[:, 1:] == levels[:, :-1]) & objects
    return bool(same.sum() > _FLAT_SHARE * objects.sum() and counts.max() > levels.size / 10)
