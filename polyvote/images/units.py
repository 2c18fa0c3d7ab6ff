"""Tells a file in other units than the training files from one that is merely dark or bright."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from polyvote.common.errors import ImageError
from polyvote.images.defects import DARK_COUNTS, find_extremes
from polyvote.images.reading import IntensityRange, Reading, SampleKind

# Exposure explains a file twice as bright, or half as bright, as any that training saw.
_EXPOSURE_MARGIN = 2
# Where only the highlights are clipped, it takes more to rule out a bright specimen.
_HIGHLIGHT_MARGIN = 6
# Four bits fewer divide by 16. Fractions in place of counts divide by 255 or more.
_FEWER_BITS, _FRACTIONS = 15, 100
_NOISE_COUNTS = 128
_SIDE_SAMPLED = 256


def check_units(
    values: NDArray[Any], kind: SampleKind, picture: Image.Image, reading: Reading
) -> None:
    """Refuse [height, width, channels] that the range, as in `picture`, cannot show."""
    if reading.intensity_range is None:
        return
    is_converted = reading.sample_kind not in (None, kind) and _lacks_mid_tones(picture)
    if is_converted or _is_out_of_scale(values, kind, reading.intensity_range, reading):
        (low, high), (least, greatest) = reading.intensity_range, find_extremes(values)
        raise ImageError(
            "intensity_mismatch",
            f"the ensemble reads samples from {low:g} to {high:g}, but this file's run from "
            f"{least:g} to {greatest:g}: it is in other units; send it as the training files were",
        )


def find_levels(values: NDArray[Any]) -> tuple[float, float, float]:
    """The 1st, 50th and 99th percentiles of [height, width, channels], from a grid of pixels."""
    down, across = (max(1, side // _SIDE_SAMPLED) for side in values.shape[:2])
    grid = np.sort(values[::down, ::across], axis=None)
    tail = -(-(grid.size - 1) // 100)
    floor, median, highlight = grid[[min(tail, grid.size // 2), grid.size // 2, -1 - tail]]
    return float(floor), float(median), float(highlight)


def is_collapsed(
    extremes: IntensityRange, floor: float, kind: SampleKind, window: IntensityRange
) -> bool:
    """Whether a file's values are so small beside `window` that they seem to be in other units."""
    (least, greatest), low = extremes, window[0]
    is_noise = kind == "integer" and greatest < DARK_COUNTS and greatest - floor < _NOISE_COUNTS
    # Less light leaves the camera's offset where it was, whereas other units scale it too.
    keeps_offset = low > 0 and low / _EXPOSURE_MARGIN <= floor <= low * _EXPOSURE_MARGIN
    if least == greatest or is_noise or keeps_offset:
        return False
    has_scale = low >= 0 if kind == "integer" else floor < low / _EXPOSURE_MARGIN and low > 0
    return _magnitude(extremes) < _magnitude(window) / (_FEWER_BITS if has_scale else _FRACTIONS)


def _is_out_of_scale(
    values: NDArray[Any], kind: SampleKind, window: IntensityRange, reading: Reading
) -> bool:
    floor, median, highlight = find_levels(values)
    seen, scale = reading.training_levels, _magnitude(window)
    brightest = max(scale, seen.highlight) if seen else scale
    if median > window[1] and highlight > _EXPOSURE_MARGIN * brightest:
        return True
    # A range alone may be a narrow window, chosen to clip much of each file.
    if seen and (
        highlight > _HIGHLIGHT_MARGIN * brightest or median < min(seen.floor, 0) - scale / 8
    ):
        return True
    if highlight >= scale / _FEWER_BITS:  # Spares most files the search for their extremes.
        return False
    extremes = find_extremes(values)
    if seen and seen.faint_spans:
        least, greatest = seen.faint_spans
        if least / _EXPOSURE_MARGIN <= extremes[1] - extremes[0] <= greatest * _EXPOSURE_MARGIN:
            return False
    return is_collapsed(extremes, floor, kind, window)


def _lacks_mid_tones(picture: Image.Image) -> bool:
    levels = np.asarray(picture)
    return bool(((levels > 1) & (levels < 255)).mean() < 0.01)


def _magnitude(span: IntensityRange) -> float:
    return max(abs(span[0]), abs(span[1]))
