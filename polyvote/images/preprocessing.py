"""From an image to a member's input. Training, evaluation and serving all come through here."""

import math
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveFloat

from polyvote.common.arrays import Floats, Pixels
from polyvote.common.options import MAX_INPUT_SIDE, MAX_PIXELS
from polyvote.common.records import Record
from polyvote.images.raster import IntensityRange, Reading
from polyvote.images.read import read_picture, to_pixels

Side = Annotated[int, Field(ge=1, le=MAX_INPUT_SIDE)]
Resampling = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Box = tuple[float, float, float, float]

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
    crop_share: Annotated[float, Field(ge=0.1, le=2)] | None = None
    """Of the largest central box of the input's shape. None takes the whole image, stretched.

    Above 1, what lies outside the image is black.
    """

    def decode(
        self,
        data: bytes,
        *,
        stated_range: IntensityRange | None = None,
        max_pixels: int = MAX_PIXELS,
    ) -> Pixels:
        """The bytes of a file as uint8 [height, width, 3] at this size. Raises `ImageError`."""
        scale = _OVERSAMPLING / (self.crop_share or 1)
        min_size = math.ceil(self.width * scale), math.ceil(self.height * scale)
        return self._resize(read_picture(data, self.reading, stated_range, max_pixels, min_size))

    def enlarged(self, data: bytes, side: int, max_pixels: int) -> Pixels:
        """What `decode` shows of a file, unstretched and with up to `side` pixels each way."""
        picture = read_picture(data, self.reading, None, max_pixels, (side, side))
        width, height = (self.width, self.height) if self.crop_share else picture.size
        scale = min(side, max(picture.size)) / max(width, height)
        size = {"width": math.ceil(width * scale), "height": math.ceil(height * scale)}
        return self.model_copy(update=size)._resize(picture)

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
        if not self.crop_share:
            return to_pixels(picture.resize((self.width, self.height), method))
        (across, down), box = self._crop(*picture.size, self.crop_share)
        left, top = (self.width - across) // 2, (self.height - down) // 2
        padded = -left, -top, self.width - left, self.height - top
        return to_pixels(picture.resize((across, down), method, box).crop(padded))

    def _crop(self, width: int, height: int, share: float) -> tuple[tuple[int, int], Box]:
        """The size and the box that torchvision keeps by resizing and cropping, rounded alike."""
        across, down = max(1, int(self.width / share)), max(1, int(self.height / share))
        across, down = max(across, down * width // height), max(down, across * height // width)
        size = min(across, self.width), min(down, self.height)
        left, top = round((across - size[0]) / 2), round((down - size[1]) / 2)
        right, bottom = left + size[0], top + size[1]
        return size, (
            left * width / across,
            top * height / down,
            right * width / across,
            bottom * height / down,
        )
