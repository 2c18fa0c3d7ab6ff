"""From the bytes of a file to upright 8-bit RGB pixels."""

from polyvote.images.intensity import Intensities, fit_reading
from polyvote.images.raster import IntensityRange, Reading, check_range
from polyvote.images.read import IMAGE_SUFFIXES, looks_like_image, measure_intensity, read_image

__all__ = [
    "IMAGE_SUFFIXES",
    "Intensities",
    "IntensityRange",
    "Reading",
    "check_range",
    "fit_reading",
    "looks_like_image",
    "measure_intensity",
    "read_image",
]
