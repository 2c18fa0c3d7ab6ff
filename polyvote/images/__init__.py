"""From the bytes of a file to upright 8-bit RGB pixels."""

import io

import numpy as np
from PIL import Image, ImageOps

from polyvote.arrays import Pixels
from polyvote.errors import ImageError
from polyvote.images.intensity import Intensities, find_intensities, fit_reading
from polyvote.images.reading import IntensityRange, Reading
from polyvote.limits import MAX_PIXELS

__all__ = [
    "IMAGE_SUFFIXES",
    "Intensities",
    "IntensityRange",
    "Reading",
    "fit_reading",
    "measure_intensity",
    "read_image",
]

IMAGE_SUFFIXES = frozenset(
    {
        ".avif",
        ".bmp",
        ".dcm",
        ".gif",
        ".heic",
        ".heif",
        ".jpeg",
        ".jpg",
        ".png",
        ".tif",
        ".tiff",
        ".webp",
    }
)


def measure_intensity(data: bytes, reading: Reading) -> Intensities | None:
    """What `fit_reading` needs to know of one file: None if it is 8-bit. Raises `ImageError`."""
    read_image(data, reading)
    values = np.atleast_3d(np.asarray(Image.open(io.BytesIO(data))))
    return None if values.itemsize == 1 else find_intensities(values)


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
