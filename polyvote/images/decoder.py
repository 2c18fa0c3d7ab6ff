"""What a format's decoder provides, and what all decoders share.

A decoder gives first a header, which is checked, and only then the pixels. It turns them upright,
and the library behind it writes nothing about users' files to standard error.
"""

import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from polyvote.common.errors import ImageError
from polyvote.images.raster import Raster, Reading

Size = tuple[int, int]  # width, height

# Decoders and resampling spend memory on each row and column, however few pixels those hold.
MAX_SIDE = 100_000
# A picture of `max_pixels` may be as deep as 16-bit RGBA. Stacks get the same number of bytes.
MAX_BYTES_PER_PIXEL = 8


@dataclass(frozen=True, kw_only=True)
class Header:
    """What a file holds, as far as can be told without decoding it."""

    width: int
    height: int
    channels: int
    needs_channels: bool = False  # the file does not say which channels make the picture
    slices: int = 1
    sample_bytes: int = 1
    is_8bit: bool = True

    @property
    def decoded_bytes(self) -> int:
        return self.width * self.height * self.slices * self.channels * self.sample_bytes

    def check_size(self, max_pixels: int) -> None:
        size = f"{self.width} x {self.height} pixels"
        if min(self.width, self.height, self.channels, self.slices) < 1:
            raise ImageError("truncated", "the file is damaged: its header declares no pixels")
        if self.width * self.height > max_pixels:
            raise ImageError("too_large", f"{size} is over the limit of {max_pixels:,} pixels")
        if max(self.width, self.height) > MAX_SIDE:
            raise ImageError("too_large", f"{size} is over the limit of {MAX_SIDE:,} a side")
        planes, needed = self.slices * self.channels, self.decoded_bytes
        if needed > (max_bytes := max_pixels * MAX_BYTES_PER_PIXEL):
            raise ImageError(
                "too_large",
                f"{planes} planes of {size} take {needed:,} bytes, over the limit of {max_bytes:,}",
            )

    def check_reading(self, reading: Reading) -> None:
        if self.slices > 1 and reading.stack is None:
            raise ImageError(
                "multi_page",
                f"the file is a stack of {self.slices} slices; send one of them, or use "
                "`train --stack max|mean` to project stacks (`--channels` if pages are channels)",
            )
        if self.needs_channels and reading.channels is None:
            raise ImageError(
                "multi_page",
                f"the file has {self.channels} separate channels; "
                "choose up to three with `train --channels`, such as `--channels 0,1`",
            )
        if reading.channels and max(reading.channels) >= self.channels:
            raise ImageError(
                "unsupported",
                f"--channels asks for channel {max(reading.channels)}, counting from 0, "
                f"but the file has only {self.channels}",
            )


class Decoder(ABC):
    """An opened file. A constructor takes the bytes and a `Reading`, and sets `header`."""

    header: Header

    def reduce(self, min_size: Size) -> None:  # noqa: B027 (optional for a decoder)
        """Allow `decode` to give as little as this upright size, where that saves time."""

    @abstractmethod
    def decode(self) -> Image.Image | Raster:
        """The upright picture: an L, LA, RGB or RGBA image, or a raster for anything more."""


# EXIF and TIFF share eight orientations. For each, the transpose that makes it upright.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def exif_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken EXIF is common, and viewers show such a photo as it is stored.
        return 1


def is_sideways(orientation: int) -> bool:
    return orientation in (5, 6, 7, 8)


def upright_image(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image


def upright_samples(samples: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn [slices, height, width, channels] without copying."""
    down = -1 if orientation in (3, 4, 6, 7) else 1
    across = -1 if orientation in (2, 3, 7, 8) else 1
    samples = samples[:, ::down, ::across]
    return samples.swapaxes(1, 2) if is_sideways(orientation) else samples


_captured: ContextVar[list[logging.LogRecord] | None] = ContextVar("logged", default=None)


@contextmanager
def capture_library_logs() -> Iterator[None]:
    """Capture what the libraries log in this thread, and drop their warnings."""
    # `warnings.catch_warnings` is not thread-safe, so this filter is left in place.
    warnings.filterwarnings("ignore", module=r"(PIL|pydicom|tifffile)\.")
    token = _captured.set([])
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _captured.reset(token)


def raise_logged_errors() -> None:
    """Fail on damage that a library only logged before carrying on without the damaged part."""
    for record in _captured.get() or ():
        if record.levelno >= logging.ERROR:
            raise ValueError(record.getMessage())


def _capture_record(record: logging.LogRecord) -> bool:
    records = _captured.get()
    if records is not None:
        records.append(record)
    return records is None


for _name in (
    "imagecodecs",
    "pydicom",
    "pydicom.pixels.decoders.base",
    "pydicom.pixels.utils",
    "tifffile",
):
    logging.getLogger(_name).addFilter(_capture_record)
