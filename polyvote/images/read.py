"""The one way from bytes to pixels: recognise, check the header, decode, and show."""

import numpy as np
from PIL import Image

from polyvote.common.arrays import Pixels
from polyvote.common.errors import ImageError
from polyvote.common.options import MAX_PIXELS
from polyvote.images.formats import open_file
from polyvote.images.intensity import Intensities, find_intensities
from polyvote.images.raster import Raster
from polyvote.images.reading import IntensityRange, Reading, check_range
from polyvote.images.source import Size
from polyvote.images.units import check_units

_DEFAULT_READING = Reading()


def read_image(
    data: bytes,
    reading: Reading | None = None,
    *,
    stated_range: IntensityRange | None = None,
    max_pixels: int = MAX_PIXELS,
) -> Pixels:
    """Decode a file to upright uint8 [height, width, 3] at full size, or raise `ImageError`.

    `stated_range` gives the sample values that 0 and 255 of an 8-bit copy stand for.
    """
    return to_pixels(read_picture(data, reading or _DEFAULT_READING, stated_range, max_pixels))


def measure_intensity(data: bytes, reading: Reading) -> Intensities | None:
    """What `fit_reading` needs to know of one file, or `ImageError`.

    An 8-bit file gives None, and only its header is read.
    """
    with open_file(data, reading, MAX_PIXELS) as source:
        if source.header.is_8bit:
            return None
        raster = Raster.of(source.decode())
        return find_intensities(raster.project(reading), raster.kind)


def read_picture(
    data: bytes,
    reading: Reading,
    stated_range: IntensityRange | None,
    max_pixels: int,
    least_size: Size | None = None,
) -> Image.Image:
    """Decode to an upright L or RGB image. A JPEG may come out reduced, down to `least_size`."""
    check_range(stated_range)
    with open_file(data, reading, max_pixels) as source:
        is_8bit = source.header.is_8bit
        window = _window_of_copy(reading, stated_range) if is_8bit else reading.intensity_range
        if least_size:
            source.reduce(least_size)
        decoded = source.decode()
        if isinstance(decoded, Image.Image) and not (window or reading.channels):
            return _on_white(decoded)
        raster = Raster.of(decoded)
        values = raster.project(reading)
        picture = raster.show(values, reading, window)
        if not is_8bit:
            check_units(values, raster.kind, picture, reading)
        return picture


def to_pixels(picture: Image.Image) -> Pixels:
    """An L or RGB image as uint8 [height, width, 3]."""
    return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))


def _window_of_copy(reading: Reading, stated_range: IntensityRange | None) -> IntensityRange | None:
    """The levels of an 8-bit file at which the fitted range begins and ends, if that is known."""
    if stated_range is None and not reading.accepts_8bit:
        raise ImageError(
            "intensity_mismatch",
            "this is an 8-bit file, but the ensemble learned only from high-bit-depth files; "
            "send the original, or state the values that 0 and 255 stand for with "
            "--intensity-range LOW,HIGH (over HTTP, intensity_range=LOW,HIGH)",
        )
    if stated_range is None or reading.intensity_range is None:
        return None
    low, high = np.subtract(reading.intensity_range, stated_range[0]) * 255 / np.ptp(stated_range)
    return low, high


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode in ("L", "RGB"):
        return image
    sheet = Image.new(image.mode.removesuffix("A"), image.size, "white")
    sheet.paste(image, mask=image)
    return sheet
