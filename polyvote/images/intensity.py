"""Fitting one intensity range to a data set, so that a dim cell stays dimmer than a bright one."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polyvote.images.reading import Reading, SampleKind

# The share of a file's pixels, and of a data set's files, that may be clipped at either end.
_OUTLIERS = 0.01


class Intensities(NamedTuple):
    """The darkest and brightest values of one file, leaving out dead and hot pixels."""

    low: float
    high: float
    kind: SampleKind = "integer"


def find_intensities(values: NDArray[Any], kind: SampleKind) -> Intensities:
    """Measure finite values [height, width, channels].

    A percentile alone would clip sparse signal, such as a few cells on a dark field. So a value
    also counts if a whole 3 x 3 patch reaches it, which a sensor defect does not.
    """
    low = np.quantile(values, _OUTLIERS, axis=(0, 1), method="higher").min()
    high = np.quantile(values, 1 - _OUTLIERS, axis=(0, 1), method="lower").max()
    darkest_patch = _over_patches(np.maximum, values).min(initial=low)
    brightest_patch = _over_patches(np.minimum, values).max(initial=high)
    darkest, brightest = sorted((float(darkest_patch), float(brightest_patch)))
    return Intensities(darkest, brightest, kind)


def fit_reading(reading: Reading, measured: Iterable[Intensities | None]) -> Reading:
    """Complete `reading` from `measure_intensity` of every file. A given range is kept."""
    files = list(measured)
    deep = [file for file in files if file is not None]
    if not deep:
        return reading.model_copy(update={"accepts_8bit": True})
    low = float(np.quantile([file.low for file in deep], _OUTLIERS, method="lower"))
    high = float(np.quantile([file.high for file in deep], 1 - _OUTLIERS, method="higher"))
    fitted = (low, high if high > low else low + max(abs(low), 1))
    kinds = {file.kind for file in deep}
    return reading.model_copy(
        update={
            "intensity_range": reading.intensity_range or fitted,
            "accepts_8bit": len(deep) < len(files),
            "sample_kind": kinds.pop() if len(kinds) == 1 else None,
        }
    )


def _over_patches(combine: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
    rows = combine(combine(values[:-2], values[1:-1]), values[2:])
    patches: NDArray[Any] = combine(combine(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])
    return patches
