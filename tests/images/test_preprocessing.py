import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from polyvote.common.errors import ImageError
from polyvote.images import read_image
from polyvote.images.preprocessing import Preprocessing
from tests.images.files import (
    ALPHA,
    GREY,
    RGB,
    deepen,
    exif,
    saved,
    tiff,
)

SQUARE = Preprocessing(height=224, width=224)


def photo(width, height):
    smooth = np.asarray(Image.fromarray(RGB).resize((width, height)))
    grain = np.random.default_rng(0).integers(40, size=smooth.shape)
    return (smooth * 0.8 + grain).astype(np.uint8)


def difference_from_full_decode(preprocessing, data):
    full = preprocessing.resize(read_image(data))
    return np.abs(preprocessing.decode(data).astype(int) - full).mean()


@pytest.mark.parametrize(
    "data",
    [
        saved(photo(500, 500), "JPEG", exif=exif(6)),
        saved(photo(671, 700), "JPEG"),
        saved(GREY, "JPEG"),
        saved(np.dstack([RGB, ALPHA]), "PNG"),
        tiff(deepen(GREY)),
    ],
    ids=["turned jpeg", "largest unreduced jpeg", "grey", "alpha", "16-bit"],
)
def test_decode_is_read_then_resize(data):
    assert difference_from_full_decode(SQUARE, data) == 0


@pytest.mark.parametrize("size", [(672, 672), (1401, 1403)])
def test_large_jpeg_is_decoded_at_reduced_scale_to_nearly_the_same_pixels(size):
    assert 0 < difference_from_full_decode(SQUARE, saved(photo(*size), "JPEG")) < 1.5


def test_scale_is_chosen_for_the_upright_picture():
    wide, pixels = Preprocessing(height=20, width=100), photo(400, 80)
    assert difference_from_full_decode(wide, saved(pixels, "JPEG")) > 0
    assert difference_from_full_decode(wide, saved(pixels, "JPEG", exif=exif(6))) == 0


def test_normalise_gives_contiguous_planes():
    planes = SQUARE.normalise(RGB[None])
    assert planes.dtype == np.float32
    assert planes.flags.c_contiguous
    expected = (RGB / 255 - SQUARE.mean) / SQUARE.std
    np.testing.assert_allclose(planes[0], expected.transpose(2, 0, 1), atol=1e-5)


def test_damage_in_one_thread_is_not_blamed_on_another():
    def is_read(data):
        try:
            return SQUARE.decode(data).any()
        except ImageError:
            return False

    whole, stack = tiff(GREY), tiff(GREY, GREY, metadata=None)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_read, [whole, stack[: len(whole)]] * 50)) == [True, False] * 50


@pytest.mark.parametrize("format_name", ["JPEG", "PNG"])
def test_everyday_files_load_no_scientific_library(format_name):
    script = (
        "import sys; from polyvote.images import read_image; read_image(sys.stdin.buffer.read());"
        "print(*{'imagecodecs', 'pi_heif', 'pydicom', 'tifffile'} & set(sys.modules), end='')"
    )
    data = saved(RGB, format_name)
    assert subprocess.check_output([sys.executable, "-c", script], input=data) == b""
