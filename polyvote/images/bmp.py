"""BMP: Pillow, except for bit fields, of which it knows only a few layouts."""

import struct

import numpy as np
from PIL import BmpImagePlugin, Image

from polyvote.images.pillow import PillowSource
from polyvote.images.reading import Reading
from polyvote.images.source import Header, Source

# Where the pixels start, the header's size, width, height, bits a pixel and compression.
_HEADER = struct.Struct("<10xIIii2xHI")
_MASKS_AT = 54
_INFO_HEADERS, _LEAST_HEADER_WITH_ALPHA = (40, 52, 56, 108, 124), 56
_BIT_FIELDS, _ALPHA_BIT_FIELDS = 3, 6


def open_bmp(data: bytes, reading: Reading) -> Source:
    _, header_bytes, _, _, bits, compression = _HEADER.unpack_from(data.ljust(_HEADER.size))
    has_fields = header_bytes in _INFO_HEADERS and compression in (_BIT_FIELDS, _ALPHA_BIT_FIELDS)
    if has_fields and bits in (16, 32) and any(struct.unpack_from("<3I", data, _MASKS_AT)):
        return _BitFields(data)
    return _Plain(data, reading)


class _Plain(PillowSource):
    plugin = BmpImagePlugin.BmpImageFile


class _BitFields(Source):
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.start, header_bytes, width, height, self.bits, compression = _HEADER.unpack_from(data)
        has_alpha = header_bytes >= _LEAST_HEADER_WITH_ALPHA or compression == _ALPHA_BIT_FIELDS
        masks = struct.unpack_from("<4I" if has_alpha else "<3I", data, _MASKS_AT)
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
