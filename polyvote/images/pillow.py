"""The everyday formats, which Pillow decodes: JPEG, PNG, BMP, GIF, WebP and AVIF."""

import io
import struct
import zlib
from dataclasses import replace
from typing import ClassVar

import numpy as np
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from polyvote.common.errors import ImageError
from polyvote.images.decoder import (
    Decoder,
    Header,
    Size,
    exif_orientation,
    is_sideways,
    upright_image,
    upright_samples,
)
from polyvote.images.raster import Raster, Reading


class PillowDecoder(Decoder):
    # Calling the plugin, not `Image.open`, rules out other formats and Pillow's own size limit.
    plugin: ClassVar[type[ImageFile.ImageFile]]

    def __init__(self, data: bytes, reading: Reading) -> None:
        self.data, file = data, io.BytesIO(data)
        try:
            self.image = image = self.plugin(file)
        except Image.DecompressionBombError as error:
            raise ImageError("too_large", str(error)) from error
        except (OSError, SyntaxError) as error:
            if str(error).startswith(("cannot handle", "Unsupported")):
                raise NotImplementedError(error) from error
            raise
        self.header_bytes = file.tell()
        if getattr(image, "is_animated", False):
            raise ImageError("multi_page", "the file is an animation; send one frame of it")
        colours = "L" if image.mode in ("1", "L", "LA", "I;16") else "RGB"
        self.mode = colours + "A" if image.has_transparency_data else colours
        self.header = Header(width=image.width, height=image.height, channels=len(self.mode))

    def decode(self) -> Image.Image | Raster:
        self.image.decodermaxblock = len(self.data)
        self.image.load()
        image = self.image if self.image.mode == self.mode else self.image.convert(self.mode)
        return upright_image(image, exif_orientation(self.image))


class Jpeg(PillowDecoder):
    """Further pictures in the file (MPO) are previews and gain maps, and are passed over."""

    plugin = JpegImagePlugin.JpegImageFile

    def reduce(self, min_size: Size) -> None:
        width, height = min_size
        sideways = is_sideways(exif_orientation(self.image))
        self.image.draft(None, (height, width) if sideways else (width, height))

    def decode(self) -> Image.Image | Raster:
        # An unfinished copy may be padded with zeros, which libjpeg would decode as pixels.
        if self.data.rfind(b"\xff\xd9", self.header_bytes) < 0:
            raise EOFError("its end marker is missing")
        return super().decode()


class Gif(PillowDecoder):
    plugin = GifImagePlugin.GifImageFile

    def decode(self) -> Image.Image | Raster:
        # An animation that was cut after its first frame would pass for a still.
        if not self.data.rstrip(b"\0\r\n").endswith(b"\0;"):
            raise EOFError("its end marker is missing")
        return super().decode()


class Avif(PillowDecoder):
    plugin = AvifImagePlugin.AvifImageFile


class WebP(PillowDecoder):
    plugin = WebPImagePlugin.WebPImageFile


_PNG_SIGNATURE_BYTES = 8
_PNG_DEPTH_AT, _PNG_COLOUR_TYPE_AT = 24, 25
_GREY_WITH_ALPHA = 4


class Png(PillowDecoder):
    """Pillow where it keeps every bit, and libpng where it does not."""

    plugin = PngImagePlugin.PngImageFile

    def __init__(self, data: bytes, reading: Reading) -> None:
        super().__init__(data, reading)
        self.depth = data[_PNG_DEPTH_AT]
        if self.depth == 16:
            channels = 2 if data[_PNG_COLOUR_TYPE_AT] == _GREY_WITH_ALPHA else self.header.channels
            self.header = replace(self.header, channels=channels, sample_bytes=2, is_8bit=False)

    def decode(self) -> Image.Image | Raster:
        _check_png_chunks(self.data)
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


def _check_png_chunks(data: bytes) -> None:
    """Pillow skips the checksums of pixel data, and accepts a file without its last chunks."""
    view, start = memoryview(data), _PNG_SIGNATURE_BYTES
    while start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + 8 + length
        if kind == b"IEND":
            return
        if kind == b"IDAT" and zlib.crc32(view[start + 4 : end]).to_bytes(4) != data[end : end + 4]:
            raise ValueError("its pixel data fails the checksum")
        start = end + 4
    raise EOFError("its end marker is missing")


# Where the pixels start, the header's size, width, height, bits a pixel and compression.
_BMP_HEADER = struct.Struct("<10xIIii2xHI")
_BMP_MASKS_AT = 54
_INFO_HEADERS, _MIN_HEADER_WITH_ALPHA = (40, 52, 56, 108, 124), 56
_BIT_FIELDS, _ALPHA_BIT_FIELDS = 3, 6


def open_bmp(data: bytes, reading: Reading) -> Decoder:
    """Pillow, except for bit fields, of which it knows only a few layouts."""
    _, header_bytes, _, _, bits, compression = _BMP_HEADER.unpack_from(data.ljust(_BMP_HEADER.size))
    has_fields = header_bytes in _INFO_HEADERS and compression in (_BIT_FIELDS, _ALPHA_BIT_FIELDS)
    if has_fields and bits in (16, 32) and any(struct.unpack_from("<3I", data, _BMP_MASKS_AT)):
        return _BitFieldBmp(data)
    return _Bmp(data, reading)


class _Bmp(PillowDecoder):
    plugin = BmpImagePlugin.BmpImageFile


class _BitFieldBmp(Decoder):
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.start, header_bytes, width, height, self.bits, compression = _BMP_HEADER.unpack_from(
            data
        )
        has_alpha = header_bytes >= _MIN_HEADER_WITH_ALPHA or compression == _ALPHA_BIT_FIELDS
        masks = struct.unpack_from("<4I" if has_alpha else "<3I", data, _BMP_MASKS_AT)
        self.masks = masks if masks[-1] else masks[:3]
        self.is_top_down = height < 0
        self.header = Header(width=width, height=abs(height), channels=len(self.masks))

    def decode(self) -> Image.Image:
        width, height = self.header.width, self.header.height
        stride = width + width % 2 if self.bits == 16 else width  # Rows fill whole 32-bit words.
        rows = np.frombuffer(self.data, f"<u{self.bits // 8}", stride * height, self.start)
        packed = rows.reshape(height, stride)[:: 1 if self.is_top_down else -1, :width]
        pixels = np.empty((height, width, len(self.masks)), np.uint8)
        for channel, mask in enumerate(self.masks):
            pixels[..., channel] = (packed & np.uint64(mask)) * 255 // (mask or 1)
        if len(self.masks) == 4 and not pixels[..., 3].any():
            pixels[..., 3] = 255  # Some writers declare alpha and never fill it in.
        return Image.fromarray(pixels)
