"""The intensity range of high-bit-depth images.

One range is fitted to a whole data set, so that a dim cell stays dimmer than a bright one. Later
files are checked against it, to tell one in other units from one that is merely dark or bright.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from polyvote.common.errors import ImageError
from polyvote.images.defects import (
    DARK_COUNTS,
    MAX_LONE_DEFECTS,
    find_extremes,
    has_halo,
    is_empty_field,
    over_channels,
)
from polyvote.images.raster import IntensityRange, Reading, SampleKind, TrainingLevels

# The share of a file's pixels, and of a data set's files, that may be clipped at either end.
_OUTLIERS = 0.01
# Noise alone does not reach this many times the range that its percentiles span.
_SPOT_CONTRAST = 4
_MANY, _NEARLY_ALL = 0.2, 0.9  # shares of the files


class Intensities(NamedTuple):
    """The values of one file, leaving out dead and hot pixels."""

    low: float
    high: float
    kind: SampleKind
    extremes: IntensityRange
    floor: float  # the 1st percentile
    highlight: float  # the 99th percentile
    peak_has_halo: bool
    points: float | None  # the level that several points reach, if the rest is an empty field


def find_intensities(values: NDArray[Any], kind: SampleKind) -> Intensities:
    """Measure finite values [height, width, channels].

    A percentile alone would clip sparse signal, such as a few cells on a dark field. So a value
    also counts if a whole 3 x 3 patch reaches it, which a sensor defect does not.
    """
    extremes = find_extremes(values)
    floor, _, highlight = _find_levels(values)
    low = np.quantile(values, _OUTLIERS, axis=(0, 1), method="higher").min()
    high = np.quantile(values, 1 - _OUTLIERS, axis=(0, 1), method="lower").max()
    darkest_patch = _over_patches(np.maximum, values).min(initial=low)
    brightest_patch = _over_patches(np.minimum, values).max(initial=high)
    # In a small picture, a few defects are more than the percentiles leave out.
    ends = np.clip([float(darkest_patch), float(brightest_patch)], *extremes)
    darkest, brightest = sorted(ends.tolist())
    plane = over_channels(np.maximum, values)
    has_bright_patch = brightest - highlight > highlight - floor
    points = None if has_bright_patch else _level_of_points(plane, brightest)
    halo = has_halo(plane, extremes[1], noise=(highlight - floor) / 2)
    return Intensities(darkest, brightest, kind, extremes, floor, highlight, halo, points)


def fit_reading(reading: Reading, measured: Iterable[Intensities | None]) -> Reading:
    """Complete `reading` from `measure_intensity` of every file. A given range is kept."""
    files = list(measured)
    deep = [file for file in files if file is not None]
    if not deep:
        return reading.model_copy(update={"accepts_8bit": True})
    window = reading.intensity_range or _fit_range(deep)
    kinds = {file.kind for file in deep}
    return reading.model_copy(
        update={
            "intensity_range": window,
            "accepts_8bit": len(deep) < len(files),
            "sample_kind": kinds.pop() if len(kinds) == 1 else None,
            "training_levels": _training_levels(deep, window),
        }
    )


def _fit_range(files: list[Intensities]) -> IntensityRange:
    low = float(np.quantile([file.low for file in files], _OUTLIERS, method="lower"))
    high = _upper_percentile([file.high for file in files])
    # Spots too small to fill a patch count where they are what the data set shows. Bare points
    # could be hot pixels, so they count only if the files hold nothing else.
    least = low + _SPOT_CONTRAST * (high - low)
    are_empty = sum(file.points is not None for file in files) >= _NEARLY_ALL * len(files)
    spotted = [
        file
        for file in files
        if (file.peak_has_halo and file.extremes[1] > least)
        or (are_empty and (file.points or low) > least)
    ]
    if len(spotted) >= _MANY * len(files):
        high = _upper_percentile([file.extremes[1] for file in spotted])
    return low, high if high > low else low + max(abs(low), 1)


def _upper_percentile(levels: list[float]) -> float:
    return float(np.quantile(levels, 1 - _OUTLIERS, method="higher"))


def _level_of_points(plane: NDArray[Any], high: float) -> float | None:
    if plane.size <= MAX_LONE_DEFECTS or not is_empty_field(plane, high):
        return None
    return float(np.partition(plane, -MAX_LONE_DEFECTS - 1, axis=None)[-MAX_LONE_DEFECTS - 1])


def _training_levels(files: list[Intensities], window: IntensityRange) -> TrainingLevels:
    faint = [file for file in files if _is_collapsed(file.extremes, file.floor, file.kind, window)]
    spans = [file.extremes[1] - file.extremes[0] for file in faint]
    return TrainingLevels(
        floor=min(file.floor for file in files),
        highlight=max(file.highlight for file in files),
        faint_spans=(min(spans), max(spans)) if spans else None,
    )


def _over_patches(combine: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
    rows = combine(combine(values[:-2], values[1:-1]), values[2:])
    patches: NDArray[Any] = combine(combine(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])
    return patches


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


def _find_levels(values: NDArray[Any]) -> tuple[float, float, float]:
    """The 1st, 50th and 99th percentiles of [height, width, channels], from a grid of pixels."""
    down, across = (max(1, side // _SIDE_SAMPLED) for side in values.shape[:2])
    grid = np.sort(values[::down, ::across], axis=None)
    tail = -(-(grid.size - 1) // 100)
    floor, median, highlight = grid[[min(tail, grid.size // 2), grid.size // 2, -1 - tail]]
    return float(floor), float(median), float(highlight)


def _is_collapsed(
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
    floor, median, highlight = _find_levels(values)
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
    return _is_collapsed(extremes, floor, kind, window)


def _lacks_mid_tones(picture: Image.Image) -> bool:
    levels = np.asarray(picture)
    return bool(((levels > 1) & (levels < 255)).mean() < 0.01)


def _magnitude(span: IntensityRange) -> float:
    return max(abs(span[0]), abs(span[1]))
