"""Pictures for a page to show."""

import base64
import io

from PIL import Image

from polyvote.arrays import Pixels


def as_png(pixels: Pixels) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def data_url(pixels: Pixels) -> str:
    return f"data:image/png;base64,{base64.b64encode(as_png(pixels)).decode()}"
