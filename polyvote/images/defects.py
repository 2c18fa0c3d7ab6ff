"""Tells a sensor's hot and dead pixels from small real features, such as fluorescent spots."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Cameras add an offset of up to a few hundred counts to a field that receives no light.
DARK_COUNTS = 512
# More bright points than this, on an otherwise empty field, are what the picture shows.
MAX_LONE_DEFECTS = 8
_INT16_MAX, _UINT16_MAX = 32767, 65535
# Optics spill at least this share of a point's light into the pixels around it.
_MIN_HALO = 0.05
_ROWS_SAMPLED = 64
_DOWN, _ACROSS = np.mgrid[:5, :5].reshape(2, -1)
_DISTANCE = np.maximum(abs(_DOWN - 2), abs(_ACROSS - 2))


def max_defects(pixels: int) -> int:
    return min(max(32, pixels // 5000), pixels // 20)


def find_extremes(values: NDArray[Any]) -> tuple[float, float]:
    """The least and greatest of [height, width, channels], leaving out dead and hot pixels."""
    darkest = _negative(brightest_sample(_negative(over_channels(np.minimum, values))))
    return float(darkest), float(brightest_sample(over_channels(np.maximum, values)))


def over_channels(combine: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
    """Channel by channel, which is many times faster than reducing along a short last axis."""
    plane = values[..., 0]
    for channel in range(1, values.shape[-1]):
        plane = combine(plane, values[..., channel])
    return plane


def brightest_sample(plane: NDArray[Any]) -> Any:
    """The greatest of [height, width] that is no hot pixel.

    Hot pixels are few, have no halo, and are far brighter than everything else in the picture.
    """
    flat, count = plane.ravel(), max_defects(plane.size)
    if min(plane.shape) < 5:
        return flat.max()
    ordered = np.partition(flat, -count - 1)
    top = np.sort(ordered[-count - 1 :])[::-1]
    levels = top.astype(np.float64)
    rows = _sample_rows(plane).clip(max=levels[-1])
    usual_low, usual_high = np.quantile(rows, [0.01, 0.99])
    usual_step = float(np.quantile(abs(np.diff(rows)), 0.99))
    points = np.flatnonzero(flat > top[-1])
    points = points[np.argsort(flat[points])[::-1]]
    isolated = int(np.cumprod(_are_isolated(plane, points, usual_step)).sum())
    for hot in range(isolated, 0, -1):
        rest = levels[hot]
        span = rest - usual_low
        # The smoother the picture and the broader its highlights, the less is out of place in it.
        min_gap = np.clip(4 * max(usual_step, rest - usual_high), span / 20, 3 * span)
        if levels[hot - 1] - rest > min_gap and not _are_spots(plane, levels[:hot], rest):
            return top[hot]
    return top[0]


def is_empty_field(plane: NDArray[Any], high: float) -> bool:
    """Whether [height, width] holds nothing up to `high` but the noise of a dark ground."""
    if min(plane.shape) < 2 or (plane.dtype.kind != "f" and high >= DARK_COUNTS):
        return False
    rows = _sample_rows(plane).clip(max=high)
    # Neighbours in pure noise differ by twice its variance, and in a picture by far less.
    return bool(np.square(np.diff(rows)).mean() >= 1.5 * (rows - high).var())


def has_halo(plane: NDArray[Any], level: float, noise: float) -> bool:
    """Whether the first pixel at `level` lights up its neighbours beyond `noise`."""
    return not _are_isolated(plane, np.flatnonzero(plane == level)[:1], noise).all()


def _are_spots(plane: NDArray[Any], levels: NDArray[np.float64], rest: float) -> bool:
    is_moderate = plane.dtype.kind != "f" and levels[-1] < _INT16_MAX
    return (is_moderate or len(levels) > MAX_LONE_DEFECTS) and is_empty_field(plane, rest)


def _are_isolated(plane: NDArray[Any], points: NDArray[np.intp], noise: float) -> NDArray[np.bool]:
    """Whether the neighbours of each point are no brighter than the pixels beyond them."""
    down, across = np.divmod(points[:, None], plane.shape[1])
    around = np.pad(plane, 2, "reflect")[down + _DOWN, across + _ACROSS].astype(np.float64)
    centre = around[:, _DISTANCE == 0][:, 0]
    near, far = (np.sort(around[:, distance == _DISTANCE]) for distance in (1, 2))
    # Defects come in clusters of up to three, or four if they are stuck at full scale.
    neighbour = np.where(np.isin(centre, (_INT16_MAX, _UINT16_MAX)), near[:, -4], near[:, -3])
    ground = far[:, -5]
    min_halo = np.maximum(_MIN_HALO * (centre - ground), noise)
    return np.asarray((centre > neighbour) & (neighbour - ground < min_halo))


def _sample_rows(plane: NDArray[Any]) -> NDArray[np.float64]:
    return plane[:: max(1, len(plane) // _ROWS_SAMPLED)].astype(np.float64)


def _negative(samples: Any) -> Any:
    return -samples if samples.dtype.kind == "f" else ~samples
