"""HEIC, as phones save it. libheif applies the container's turn, which EXIF only repeats."""

import pi_heif
from PIL import Image

from polyvote.common.errors import ImageError
from polyvote.images.decoder import Decoder, Header
from polyvote.images.raster import Raster, Reading


class Heic(Decoder):
    def __init__(self, data: bytes, reading: Reading) -> None:
        self.file = pi_heif.open_heif(data, convert_hdr_to_8bit=True)
        # A still names its primary picture. Any others are previews or stereo pairs.
        count = sum(image.size == self.file.size for image in self.file)
        if count > 1 and self.file.mimetype.endswith("-sequence"):
            raise ImageError("multi_page", f"the file is a sequence of {count} pictures; send one")
        width, height = self.file.size
        channels = Image.getmodebands(self.file.mode)
        is_8bit = ";16" not in self.file.mode
        self.header = Header(
            width=width,
            height=height,
            channels=channels,
            sample_bytes=1 if is_8bit else 2,
            is_8bit=is_8bit,
        )

    def decode(self) -> Image.Image | Raster:
        file = self.file
        pixels = file.data  # Decoding settles the size and the stride, so it comes first.
        image = Image.frombytes(file.mode, file.size, pixels, "raw", file.mode, file.stride)
        if not self.header.is_8bit:  # Deep grey, which libheif does not bring down to 8 bits.
            return Raster.of(image)
        return image.convert(file.mode.upper()) if file.mode.endswith("a") else image
