import numpy as np
import pytest
from PIL import Image

from polyvote.images import IMAGE_SUFFIXES
from tests.images.files import (
    ALPHA,
    GREY,
    HEIGHT,
    RGB,
    WIDTH,
    as_viewed,
    assert_refused,
    assert_shows,
    deepen,
    exif,
    heic,
    on_white,
    saved,
)


@pytest.mark.parametrize(
    ("format_name", "options", "within"),
    [
        ("JPEG", {}, 20),
        ("JPEG", {"progressive": True}, 20),
        ("WEBP", {}, 16),
        ("WEBP", {"lossless": True}, 0),
        ("AVIF", {}, 16),
        ("BMP", {}, 0),
        ("GIF", {}, 24),
    ],
)
@pytest.mark.parametrize("pixels", [RGB, GREY], ids=["rgb", "grey"])
def test_reads_colour_and_grey(pixels, format_name, options, within):
    assert_shows(saved(pixels, format_name, **options), pixels, within=within)
    assert f".{format_name.lower()}" in IMAGE_SUFFIXES


def test_reads_cmyk_jpeg():
    inks = np.dstack([255 - RGB, GREY])
    image = Image.frombytes("CMYK", (WIDTH, HEIGHT), inks.tobytes())
    assert_shows(saved(image, "JPEG", quality=98), RGB * (1 - GREY[..., None] / 255), within=6)


def test_second_picture_of_a_phone_jpeg_is_passed_over():
    data = saved(RGB, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))], exif=exif(6))
    assert_shows(data, as_viewed(RGB, 6), within=20)


@pytest.mark.parametrize("format_name", ["PNG", "WEBP", "AVIF", "TIFF"])
def test_alpha_is_composited_on_white(format_name):
    data = saved(np.dstack([RGB, ALPHA]), format_name, lossless=True)
    assert_shows(data, on_white(RGB, ALPHA), within=20 if format_name == "AVIF" else 1)


def test_transparent_gif_colour_is_white():
    image = Image.fromarray(GREY).convert("P")
    assert_shows(saved(image, "GIF", transparency=0), np.where(GREY == 0, 255, GREY))


@pytest.mark.parametrize("format_name", ["GIF", "PNG", "WEBP", "AVIF"])
def test_animation_is_refused(format_name):
    data = saved(RGB, format_name, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    assert_refused(data, "multi_page", "animation")


@pytest.mark.parametrize(
    ("mode", "samples", "expected"),
    [
        ("RGB", RGB, RGB),
        ("L", GREY, GREY),
        ("RGBA", np.dstack([RGB, ALPHA]), on_white(RGB, ALPHA)),
        ("RGB;16", deepen(RGB), RGB),
        ("I;16", deepen(GREY), GREY),
    ],
)
def test_reads_heic(mode, samples, expected):
    assert_shows(heic(samples, mode=mode), expected, within=8)


@pytest.mark.parametrize("primary", [0, 1])
def test_spatial_heic_is_read_as_its_primary_picture(primary):
    pictures = RGB, 255 - RGB
    assert_shows(heic(*pictures, primary_index=primary), pictures[primary], within=8)


def test_heic_sequence_is_refused():
    data = heic(RGB, 255 - RGB)
    assert_refused(data[:8] + b"hevc" + data[12:], "multi_page", "2 pictures")
