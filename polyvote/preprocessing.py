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
    """Read, resize, scale to 0..1, subtract `mean` and divide by `std`."""

    height: Side
    width: Side
    resampling: Resampling = "bicubic"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    reading: Reading = Reading()
    crop_share: Annotated[float, Field(ge=0.1, le=1)] | None = None
    """Of the largest central box of the input's shape. None takes the whole image, stretched."""

    def decode(
        self,
        data: bytes,
        *,
        stated_range: IntensityRange | None = None,
        max_pixels: int = MAX_PIXELS,
    ) -> Pixels:
        """The bytes of a file as uint8 [height, width, 3] at this size. Raises `ImageError`."""
        scale = _OVERSAMPLING / (self.crop_share or 1)
        least_size = math.ceil(self.width * scale), math.ceil(self.height * scale)
        return self._resize(read_picture(data, self.reading, stated_range, max_pixels, least_size))

    def resize(self, pixels: Pixels) -> Pixels:
        """uint8 [any, any, 3] to uint8 [height, width, 3]."""
        return self._resize(Image.fromarray(pixels))

    def normalise(self, batch: Pixels | Floats) -> Floats:
        """[n, height, width, 3] on 0 to 255, to contiguous float32 [n, 3, height, width]."""
        scale, shift = self.scale_and_shift[..., None, None]
        planes = batch.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        planes *= scale
        planes += shift
        return planes

    @property
    def scale_and_shift(self) -> Floats:
        """[2, 3]: normalising multiplies each channel by the first row, and adds the second."""
        mean, std = np.array([self.mean, self.std], np.float32)
        return np.stack([1 / (255 * std), -mean / std])

    def _resize(self, picture: Image.Image) -> Pixels:
        method = Image.Resampling[self.resampling.upper()]
        box = self._crop(*picture.size, self.crop_share) if self.crop_share else None
        return to_pixels(picture.resize((self.width, self.height), method, box))

    def _crop(self, width: int, height: int, share: float) -> tuple[float, float, float, float]:
        """The box that torchvision keeps by resizing and then cropping, with the same rounding."""
        across, down = int(self.width / share), int(self.height / share)
        across, down = max(across, down * width // height), max(down, across * height // width)
        left, top = round((across - self.width) / 2), round((down - self.height) / 2)
        right, bottom = left + self.width, top + self.height
        return (
            left * width / across,
            top * height / down,
            right * width / across,
            bottom * height / down,
        )
