"""PNG: Pillow where it keeps every bit, and libpng where it does not."""

import struct
import zlib
from dataclasses import replace

import numpy as np
from PIL import Image, PngImagePlugin

from polyvote.images.orientation import exif_orientation, upright_samples
from polyvote.images.pillow import PillowSource
from polyvote.images.raster import Raster
from polyvote.images.reading import Reading

_SIGNATURE_BYTES = 8
_DEPTH_AT, _COLOUR_TYPE_AT = 24, 25
_GREY_WITH_ALPHA = 4


class Png(PillowSource):
    plugin = PngImagePlugin.PngImageFile

    def __init__(self, data: bytes, reading: Reading) -> None:
        super().__init__(data, reading)
        self.depth = data[_DEPTH_AT]
        if self.depth == 16:
            channels = 2 if data[_COLOUR_TYPE_AT] == _GREY_WITH_ALPHA else self.header.channels
            self.header = replace(self.header, channels=channels, sample_bytes=2, is_8bit=False)

    def decode(self) -> Image.Image | Raster:
        _check_chunks(self.data)
        if self.depth == 16 and self.mode == "L":
            samples = np.asarray(self.image)
        elif self.depth == 16 or (self.depth < 8 and self.mode == "LA"):
            # Pillow drops the low byte of 16-bit colour, and misses these depths' transparent grey.
            import imagecodecs

            samples = imagecodecs.png_decode(self.data)
        else:
            return super().decode()
        orientation = exif_orientation(self.image)
        return Raster.interleaved(upright_samples(np.atleast_3d(samples)[None], orientation))


def _check_chunks(data: bytes) -> None:
    """Pillow skips the checksums of pixel data, and accepts a file without its last chunks."""
    view, start = memoryview(data), _SIGNATURE_BYTES
    while start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + 8 + length
        if kind == b"IEND":
            return
        if kind == b"IDAT" and zlib.crc32(view[start + 4 : end]).to_bytes(4) != data[end : end + 4]:
            raise ValueError("its pixel data fails the checksum")
        start = end + 4
    raise EOFError("its end marker is missing")
