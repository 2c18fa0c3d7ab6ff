"""From an image to a member's input. Training, evaluation and serving all come through here."""

from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveFloat

from polyvote.arrays import Floats, Pixels
from polyvote.images import IntensityRange, Reading, read_image
from polyvote.limits import MAX_INPUT_SIDE, MAX_PIXELS
from polyvote.record import Record

Side = Annotated[int, Field(ge=1, le=MAX_INPUT_SIDE)]
Resampling = Literal["nearest", "bilinear", "bicubic", "lanczos"]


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
        return self.resize(
            read_image(data, self.reading, stated_range=stated_range, max_pixels=max_pixels)
        )

    def resize(self, pixels: Pixels) -> Pixels:
        """uint8 [any, any, 3] to uint8 [height, width, 3]."""
        method = Image.Resampling[self.resampling.upper()]
        return np.asarray(Image.fromarray(pixels).resize((self.width, self.height), method))

    def normalise(self, batch: Pixels) -> Floats:
        """uint8 [n, height, width, 3] to contiguous float32 [n, 3, height, width]."""
        mean, std = (np.array(x, np.float32).reshape(3, 1, 1) for x in (self.mean, self.std))
        planes = batch.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        planes *= 1 / (255 * std)
        planes -= mean / std
        return planes
