import struct

import numpy as np
import pytest

from tests.images.files import ALPHA, RGB, assert_refused, assert_shows, on_white


def bit_fields(pixels, masks, bits=32, header_bytes=108, top_down=False):
    height, width, _ = pixels.shape
    packed = np.zeros((height, width + width % 2 * (bits == 16)), f"<u{bits // 8}")
    for channel, mask in zip(np.moveaxis(pixels, -1, 0), masks, strict=True):
        unit = mask & -mask
        packed[:, :width] |= np.rint(channel / 255 * (mask // unit)).astype(packed.dtype) * unit
    info = struct.pack(
        "<IiiHHI20x", header_bytes, width, -height if top_down else height, 1, bits, 3
    )
    info = (info + struct.pack(f"<{len(masks)}I", *masks)).ljust(header_bytes, b"\0")
    rows = (packed if top_down else packed[::-1]).tobytes()
    return b"BM" + struct.pack("<I4xI", 14 + len(info) + len(rows), 14 + len(info)) + info + rows


@pytest.mark.parametrize(
    ("bits", "masks", "within"),
    [
        (32, (0xFF0000, 0xFF00, 0xFF), 0),
        (32, (0xFF, 0xFF00, 0xFF0000), 0),
        (32, (0xFF00, 0xFF0000, 0xFF000000), 0),
        (32, (0x3FF00000, 0xFFC00, 0x3FF), 1),
        (16, (0xF800, 0x7E0, 0x1F), 5),
        (16, (0xF00, 0xF0, 0xF), 9),
    ],
)
@pytest.mark.parametrize("layout", [{}, {"header_bytes": 40}, {"top_down": True}])
def test_any_bit_fields(bits, masks, within, layout):
    data = bit_fields(RGB[:, 1:], masks, bits, **layout)
    assert_shows(data, RGB[:, 1:], within=within)
    assert_refused(data[:-10], "truncated")


def test_alpha_field_counts_unless_it_was_left_empty():
    masks = 0xFF00, 0xFF0000, 0xFF000000, 0xFF
    assert_shows(bit_fields(np.dstack([RGB, ALPHA]), masks), on_white(RGB, ALPHA))
    assert_shows(bit_fields(np.dstack([RGB, 0 * ALPHA]), masks), RGB)
