"""The ways in which Python callers may give images."""

import os
from collections.abc import Iterable

from polyvote.arrays import Pixels
from polyvote.errors import ImageError
from polyvote.limits import MAX_PIXELS

ImageSource = bytes | str | os.PathLike[str] | Pixels
"""An encoded file, its path, or uint8 [height, width, 3] pixels."""


class EncodedArray(bytes):
    """An array on its way to a server, as a PNG. It is answered as the array, not as a file."""

    MEDIA_TYPE = "image/vnd.polyvote.array+png"


def listed(images: Iterable[ImageSource] | ImageSource) -> Iterable[ImageSource]:
    single = isinstance(images, bytes | str | os.PathLike) or getattr(images, "ndim", 4) < 4
    return [images] if single else images  # type: ignore[return-value,list-item]


def name_of(image: ImageSource, number: int) -> str:
    # A file's name need not be UTF-8, but a reply must be.
    is_path = isinstance(image, str | os.PathLike)
    return os.fsencode(image).decode(errors="replace") if is_path else str(number)  # type: ignore[arg-type]


def check_array(image: Pixels, max_pixels: int = MAX_PIXELS) -> Pixels:
    if image.dtype != "uint8" or image.shape[2:] != (3,) or not image.size:
        raise ImageError("unsupported", "an array must be uint8 [height, width, 3]")
    if image.shape[0] * image.shape[1] > max_pixels:
        raise ImageError("too_large", f"the array is over the limit of {max_pixels:,} pixels")
    return image
