"""From the bytes of a file to upright 8-bit RGB pixels."""

import io
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from polyvote.arrays import Pixels
from polyvote.errors import ImageError
from polyvote.limits import MAX_PIXELS
from polyvote.record import Record

IntensityRange = tuple[float, float]


class Reading(Record):
    """How an ensemble turns stored samples into 8-bit RGB."""

    intensity_range: IntensityRange | None = None
    accepts_8bit: bool = True
    channels: tuple[int, ...] | None = None
    stack: Literal["max", "mean"] | None = None


def read_image(
    data: bytes,
    reading: Reading | None = None,
    *,
    stated_range: IntensityRange | None = None,
    max_pixels: int = MAX_PIXELS,
) -> Pixels:
    """Decode a file to upright uint8 [height, width, 3] at full size, or raise `ImageError`."""
    if not data:
        raise ImageError("empty", "the file is empty")
    try:
        return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))
    except Image.UnidentifiedImageError as error:
        raise ImageError("not_an_image", "the file is not an image") from error
    except OSError as error:
        raise ImageError("truncated", str(error)) from error
