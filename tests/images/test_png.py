import numpy as np
import pytest

from tests.images.files import (
    ALPHA,
    GREY,
    RGB,
    assert_refused,
    assert_shows,
    deepen,
    on_white,
    png,
)


@pytest.mark.parametrize("depth", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("is_keyed", [False, True])
def test_grey_of_every_depth(depth, is_keyed):
    samples = deepen(GREY, depth)
    expected, key = samples / (2**depth - 1) * 255, int(samples[10, 10])
    chunks = [(b"tRNS", key.to_bytes(2))] if is_keyed else []
    expected[(samples == key) & is_keyed] = 255
    assert_shows(png(samples, depth, before=chunks), expected)


@pytest.mark.parametrize("depth", [8, 16])
def test_transparent_colour(depth):
    samples, expected = deepen(RGB, depth), RGB.copy()
    expected[5, 5] = 255
    key = samples[5, 5].astype(">u2").tobytes()
    assert_shows(png(samples, depth, before=[(b"tRNS", key)]), expected)


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "rgb"])
def test_alpha(pixels, depth):
    assert_shows(png(deepen(np.dstack([pixels, ALPHA]), depth), depth), on_white(pixels, ALPHA))


@pytest.mark.parametrize("depth", [1, 2, 4, 8])
def test_palette_with_an_alpha_for_each_entry(depth):
    indices = deepen(GREY, depth)
    palette = np.random.default_rng(0).integers(256, size=(2**depth, 4), dtype=np.uint8)
    chunks = [(b"PLTE", palette[:, :3].tobytes()), (b"tRNS", palette[:, 3].tobytes())]
    assert_shows(
        png(indices, depth, before=chunks), on_white(palette[indices, :3], palette[indices, 3])
    )


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "rgb"])
def test_12_bit_data_keeps_its_low_byte(pixels):
    assert_shows(png(deepen(pixels, 12), 16), pixels)


def test_changed_pixel_data_fails_its_checksum():
    data = bytearray(png(RGB, 8))
    data[-100] ^= 1
    assert_refused(bytes(data), "truncated", "checksum")
