"""Fitting one intensity range to a data set, so that a dim cell stays dimmer than a bright one."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polyvote.images.defects import (
    MAX_LONE_DEFECTS,
    find_extremes,
    has_halo,
    is_empty_field,
    over_channels,
)
from polyvote.images.reading import IntensityRange, Reading, SampleKind, TrainingLevels
from polyvote.images.units import find_levels, is_collapsed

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
    floor, _, highlight = find_levels(values)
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
    high = _nearly_greatest([file.high for file in files])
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
        high = _nearly_greatest([file.extremes[1] for file in spotted])
    return low, high if high > low else low + max(abs(low), 1)


def _nearly_greatest(levels: list[float]) -> float:
    return float(np.quantile(levels, 1 - _OUTLIERS, method="higher"))


def _level_of_points(plane: NDArray[Any], high: float) -> float | None:
    if plane.size <= MAX_LONE_DEFECTS or not is_empty_field(plane, high):
        return None
    return float(np.partition(plane, -MAX_LONE_DEFECTS - 1, axis=None)[-MAX_LONE_DEFECTS - 1])


def _training_levels(files: list[Intensities], window: IntensityRange) -> TrainingLevels:
    faint = [file for file in files if is_collapsed(file.extremes, file.floor, file.kind, window)]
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
