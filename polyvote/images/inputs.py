"""Images as callers give and get them: files, bytes, arrays and data URLs."""

import base64
import io
import os
from collections.abc import Iterable
from pathlib import Path
from stat import S_ISREG

from PIL import Image

from polyvote.common.arrays import Pixels
from polyvote.common.errors import ImageError
from polyvote.common.options import MAX_IMAGE_BYTES, MAX_PIXELS


def read_file(path: Path) -> bytes:
    """The bytes of an image file, or `ImageError` if it is missing, unreadable or too large."""
    try:
        status = path.stat()
        # Opening a pipe would wait for ever, and a device may never end.
        if not S_ISREG(status.st_mode):
            raise ImageError("unreadable", "this is not a regular file")
        if status.st_size > MAX_IMAGE_BYTES:
            raise ImageError(
                "too_large",
                f"the file has {status.st_size:,} bytes; the limit is {MAX_IMAGE_BYTES:,}",
            )
        return path.read_bytes()
    except FileNotFoundError as error:
        raise ImageError("unreadable", "the file is missing") from error
    except OSError as error:
        raise ImageError("unreadable", f"the file cannot be read: {error.strerror}") from error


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


def as_png(pixels: Pixels) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def data_url(pixels: Pixels) -> str:
    return f"data:image/png;base64,{base64.b64encode(as_png(pixels)).decode()}"
