"""Samples of any depth, slices and channels, and the settings that render them as 8-bit RGB."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, NonNegativeInt, field_validator

from polyvote.common.errors import ImageError, InvalidInputError
from polyvote.common.records import Record
from polyvote.images.defects import brightest_sample, find_extremes, max_defects, over_channels

IntensityRange = tuple[float, float]
SampleKind = Literal["integer", "float"]


class TrainingLevels(Record):
    """How far the training files' values went, so that files like them are never refused.

    floor, highlight: the lowest 1st and the highest 99th percentile of any file.
    faint_spans: the least and greatest contrast of files so faint as to seem in other units.
    """

    floor: float
    highlight: float
    faint_spans: tuple[float, float] | None = None


class Reading(Record):
    """How an ensemble turns stored samples into 8-bit RGB.

    intensity_range: the sample values of a high-bit-depth file that become 0 and 255.
    accepts_8bit: False where an 8-bit file is meaningless unless its range is stated.
    channels: the zero-based channels to show as grey (one) or as red, green and blue.
    stack: how the slices of a stack are projected onto one picture.
    sample_kind: what the range was fitted on, unless that was a mixture.
    training_levels: what tells a dark or bright file from one in other units.
    """

    intensity_range: IntensityRange | None = None
    accepts_8bit: bool = True
    channels: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, max_length=3)] | None = None
    stack: Literal["max", "mean"] | None = None
    sample_kind: SampleKind | None = None
    training_levels: TrainingLevels | None = None

    @field_validator("intensity_range")
    @classmethod
    def _rises(cls, value: IntensityRange | None) -> IntensityRange | None:
        check_range(value, ValueError)
        return value


def check_range(value: IntensityRange | None, error: type[Exception] = InvalidInputError) -> None:
    if value and not -math.inf < value[0] < value[1] < math.inf:
        raise error("an intensity range is two finite numbers LOW,HIGH with LOW < HIGH")


_CAMERA_DEPTHS = (8, 10, 12, 14, 16, 20, 24, 32, 64)
# Scaling works in float64, so it takes a band of rows at a time to stay small and in the cache.
_BAND_PIXELS = 1 << 15


@dataclass(frozen=True)
class Raster:
    """Upright samples [slices, height, width, channels], in which more means brighter."""

    samples: NDArray[Any]
    colours: int  # how many leading channels make the picture: 1 or 3
    full_scale: IntensityRange | None  # black and white, where the sample type implies them
    opacity: NDArray[np.float32] | None = None  # [height, width, 1], from 0 to 1
    premultiplied: bool = False
    padding: NDArray[np.bool] | None = None  # [height, width]: outside the picture, shown black

    @classmethod
    def of(cls, decoded: Image.Image | Raster) -> Raster:
        if isinstance(decoded, Raster):
            return decoded
        return cls.interleaved(np.atleast_3d(np.asarray(decoded))[None])

    @classmethod
    def interleaved(cls, samples: NDArray[Any]) -> Raster:
        """From grey or RGB, either of which may be followed by alpha."""
        colours = 1 if samples.shape[-1] < 3 else 3
        return cls.stored(samples, colours, alpha=colours if samples.shape[-1] > colours else None)

    @classmethod
    def stored(
        cls,
        samples: NDArray[Any],
        colours: int,
        *,
        bits: int | None = None,
        alpha: int | None = None,
        premultiplied: bool = False,
    ) -> Raster:
        """From samples with a declared depth of `bits`, of which channel `alpha` is opacity."""
        if samples.dtype.kind == "f" and not np.isfinite(samples).all():
            raise ImageError("unsupported", "some samples are NaN or infinite; replace them first")
        full_scale = _full_scale(samples if alpha is None else samples[..., :colours], bits)
        if alpha is None:
            return cls(samples, colours, full_scale)
        opacity = samples[..., [alpha]].max(axis=0) / np.float32(peak(samples.dtype, bits))
        opacity = opacity.clip(0, 1).astype(np.float32, copy=False)
        return cls(samples, colours, full_scale, opacity, premultiplied)

    @property
    def kind(self) -> SampleKind:
        return "float" if self.samples.dtype.kind == "f" else "integer"

    def inverted(self, bits: int) -> Raster:
        """The positive of a negative. The pivot is fixed by the type, so files stay comparable."""
        if self.samples.dtype.kind == "i":
            return replace(self, samples=~self.samples)
        pivot = peak(self.samples.dtype, bits)
        full_scale = self.full_scale and (pivot - self.full_scale[1], pivot - self.full_scale[0])
        return replace(self, samples=pivot - self.samples, full_scale=full_scale)

    def rescaled(self, slope: float, intercept: float) -> Raster:
        """In the units of the measurement, such as Hounsfield units."""
        samples = self.samples.astype(np.float32) * slope + intercept
        ends = [end * slope + intercept for end in self.full_scale or ()]
        full_scale = (min(ends), max(ends)) if ends else None
        return replace(Raster.stored(samples, self.colours), full_scale=full_scale)

    def project(self, reading: Reading) -> NDArray[Any]:
        """The chosen channels of one picture: [height, width, 1 to 3]."""
        chosen = list(reading.channels) if reading.channels else slice(self.colours)
        samples = self.samples[..., chosen]
        if len(samples) == 1:
            return samples[0, ...]
        return np.asarray(samples.max(0) if reading.stack == "max" else samples.mean(0, np.float64))

    def render(
        self, values: NDArray[Any], reading: Reading, window: IntensityRange | None
    ) -> Image.Image:
        """The projected `values` as L or RGB, with the ends of `window` as black and white."""
        low, high = window or self.full_scale or find_extremes(values)
        # Writers often label a fourth dye as alpha. Whoever picks channels knows better.
        opacity = None if reading.channels else self.opacity
        height, width, channels = values.shape
        pixels = np.zeros((height, width, 1 if channels == 1 else 3), np.uint8)
        rows = max(1, _BAND_PIXELS // width)
        for top in range(0, height, rows):
            band = slice(top, top + rows)
            levels = ((values[band].astype(np.float64) - low) / (high - low or 1)).clip(0, 1)
            if opacity is not None:
                ink = levels if self.premultiplied else levels * opacity[band]
                levels = np.minimum(ink + (1 - opacity[band]), 1)
            pixels[band, :, :channels] = np.rint(levels * 255)
        if self.padding is not None:
            pixels[self.padding] = 0
        return Image.fromarray(pixels[..., 0] if channels == 1 else pixels)


def peak(dtype: np.dtype[Any], bits: int | None = None) -> int:
    """The value that means full ink or full opacity."""
    if dtype.kind == "f":
        return 1
    return (1 << (bits or 8 * dtype.itemsize) - (dtype.kind == "i")) - 1


def _full_scale(samples: NDArray[Any], bits: int | None) -> IntensityRange | None:
    if samples.dtype.kind != "u":
        return None
    # A depth equal to the container's says nothing: 12-bit cameras write "16 bits" too.
    if bits is None or bits == 8 * samples.itemsize:
        bits = _depth_in_use(samples)
    return 0, peak(samples.dtype, bits)


def _depth_in_use(samples: NDArray[Any]) -> int:
    """The smallest depth that holds all unsigned samples but hot pixels."""
    depth = _depth_of(samples.max())
    if depth == _CAMERA_DEPTHS[0]:
        return depth
    plane = over_channels(np.maximum, samples.max(axis=0))
    next_smaller = _CAMERA_DEPTHS[_CAMERA_DEPTHS.index(depth) - 1]
    if np.count_nonzero(plane >= 1 << next_smaller) > max_defects(plane.size):
        return depth
    return _depth_of(brightest_sample(plane))


def _depth_of(value: int) -> int:
    return next(depth for depth in _CAMERA_DEPTHS if depth >= int(value).bit_length())
