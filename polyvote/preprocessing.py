"""From an image to a member's input. Training, evaluation and serving all come through here."""

import math
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveFloat

from polyvote.arrays import Floats, Pixels
from polyvote.images import IntensityRange, Reading
from polyvote.images.read import read_picture, to_pixels
from polyvote.limits import MAX_INPUT_SIDE, MAX_PIXELS
from polyvote.record import Record

Side = Annotated[int, Field(ge=1, le=MAX_INPUT_SIDE)]
Resampling = Literal["nearest", "bilinear", "bicubic", "lanczos"]

# A JPEG is decoded at 1/2, 1/4 or 1/8 scale only while this many times the input size remains,
# so that the member's own resampling still decides how the result looks.
_OVERSAMPLING = 1.5


class Preprocessing(Record):
    """Read, resize without cropping, scale to 0..1, subtract `mean` and divide by `std`."""

    height: Side
    width: Side
    resampling: Resampling = "bicubic"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    reading: Reading = Reading()

    def decode(
        self,
        data: bytes,
        *,
        stated_range: IntensityRange | None = None,
        max_pixels: int = MAX_PIXELS,
    ) -> Pixels:
        """The bytes of a file as uint8 [height, width, 3] at this size. Raises `ImageError`."""
        least_size = math.ceil(self.width * _OVERSAMPLING), math.ceil(self.height * _OVERSAMPLING)
        return self._resize(read_picture(data, self.reading, stated_range, max_pixels, least_size))

    def resize(self, pixels: Pixels) -> Pixels:
        """uint8 [any, any, 3] to uint8 [height, width, 3]."""
        return self._resize(Image.fromarray(pixels))

    def normalise(self, batch: Pixels | Floats) -> Floats:
        """[n, height, width, 3] on 0 to 255, to contiguous float32 [n, 3, height, width]."""
        mean, std = (np.array(x, np.float32).reshape(3, 1, 1) for x in (self.mean, self.std))
        planes = batch.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        planes *= 1 / (255 * std)
        planes -= mean / std
        return planes

    def _resize(self, picture: Image.Image) -> Pixels:
        method = Image.Resampling[self.resampling.upper()]
        return to_pixels(picture.resize((self.width, self.height), method))
