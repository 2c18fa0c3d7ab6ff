import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

from polyvote.common.errors import ImageError
from polyvote.images import Reading, read_image
from tests.images.files import (
    ALPHA,
    GREY,
    HEIGHT,
    RGB,
    WIDTH,
    assert_refused,
    deepen,
    dicom,
    exif,
    heic,
    png,
    retagged,
    saved,
    tiff,
)

pytestmark = pytest.mark.filterwarnings("error")

READING = Reading(stack="max")
STACK = np.stack([GREY // 4, ALPHA])
FILES = {
    **{name: saved(RGB, name, exif=exif(6)) for name in ["JPEG", "PNG", "WEBP", "AVIF"]},
    **{name: saved(RGB, name) for name in ["BMP", "GIF"]},
    "progressive jpeg": saved(RGB, "JPEG", progressive=True),
    "16-bit png": png(deepen(RGB), 16, after=[(b"eXIf", exif(6)[6:])]),
    "heic": heic(RGB),
    "tiff": tiff(deepen(RGB)),
    "tiled tiff": tiff(RGB, tile=(16, 16), compression="jpeg"),
    "tiff, header last": saved(RGB, "TIFF", compression="tiff_lzw"),
    "ycbcr tiff": saved(Image.fromarray(RGB).convert("YCbCr"), "TIFF", compression="tiff_lzw"),
    "tiff stack": tiff(*STACK, metadata=None),
    "imagej stack": tiff(STACK, imagej=True, metadata={"axes": "ZYX"}),
    "ome stack": tiff(STACK, ome=True, metadata={"axes": "ZYX", "UUID": "urn:uuid:0"}),
    "dicom": dicom(deepen(STACK)),
    "rle dicom": dicom(deepen(GREY), syntax=uid.RLELossless),
    "jpeg dicom": dicom(deepen(GREY), syntax=uid.JPEGLosslessSV1),
    "deflated dicom": dicom(GREY, syntax=uid.DeflatedExplicitVRLittleEndian),
}


@pytest.fixture(autouse=True)
def _nothing_is_printed_or_logged(capfd, caplog):
    yield
    assert capfd.readouterr() == ("", "")
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.WARNING]


def outcome(data):
    try:
        return read_image(data, READING, max_pixels=1_000_000)
    except ImageError as error:
        return error.code


@pytest.mark.parametrize("kind", FILES)
def test_cut_file_is_refused_unless_the_picture_is_whole(kind):
    data = FILES[kind]
    whole = read_image(data, READING)
    for length in [*range(140, len(data), len(data) // 40), *range(len(data) - 20, len(data))]:
        result = outcome(data[:length])
        assert np.array_equal(result, whole) or np.array_equal(result, "truncated"), length


@pytest.mark.parametrize("kind", FILES)
@given(
    changes=st.dictionaries(
        st.integers(0, 400) | st.integers(0), st.integers(0, 255), min_size=1, max_size=6
    )
)
def test_changed_bytes_give_pixels_or_an_image_error(kind, changes):
    data = bytearray(FILES[kind])
    for position, value in changes.items():
        data[position % len(data)] = value
    result = outcome(bytes(data))
    assert isinstance(result, str) or (result.dtype, result.shape[2:]) == (np.uint8, (3,))


@pytest.mark.parametrize("kind", ["JPEG", "progressive jpeg", "PNG", "GIF"])
def test_unfinished_copy_padded_with_zeros_is_refused(kind):
    data = FILES[kind]
    assert_refused(data[:-50] + bytes(5000), "truncated")


def test_animation_cut_after_its_first_frame_is_no_still():
    data = saved(RGB, "GIF", save_all=True, append_images=[Image.fromarray(255 - RGB)])
    codes = {str(outcome(data[:length])) for length in range(800, len(data))}
    assert codes == {"truncated", "multi_page"}


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"", "empty"),
        (b"<!doctype html><title>Sign in</title>", "not_an_image"),
        (b"BMW service history, page 1 of 3", "not_an_image"),
        (saved(RGB, "PDF"), "not_an_image"),
        (saved(RGB, "EPS"), "not_an_image"),
        (saved(RGB, "JPEG2000"), "unsupported"),
        (saved(RGB, "PPM"), "unsupported"),
    ],
    ids=["empty", "html", "text", "pdf", "eps", "jpeg 2000", "ppm"],
)
def test_other_files_are_refused(data, code):
    assert_refused(data, code)


@pytest.mark.parametrize("kind", FILES)
def test_pixel_limit_holds_in_every_format(kind):
    limit = HEIGHT * WIDTH
    assert read_image(FILES[kind], READING, max_pixels=limit).size == limit * 3
    assert_refused(FILES[kind], "too_large", f"{limit - 1:,}", READING, max_pixels=limit - 1)


@pytest.mark.parametrize(
    "data",
    [
        png(GREY, 8, size=(60_000, 40_000)),
        png(GREY, 8, size=(1, 100_000_000)),
        retagged(
            tiff(GREY, metadata=None), ImageWidth=50_000, ImageLength=50_000, RowsPerStrip=50_000
        ),
        retagged(tiff(GREY, tile=(64, 64)), TileWidth=60_000, TileLength=60_000),
        retagged(
            FILES["ome stack"],
            ImageDescription='<OME><Image><Pixels SizeZ="900000000"/></Image></OME>',
        ),
        dicom(GREY, NumberOfFrames=10_000_000),
    ],
    ids=["area", "side", "tiff", "tile", "pages", "frames"],
)
def test_size_is_judged_from_the_header(data):
    assert_refused(data, "too_large", reading=READING)


def test_slices_and_sample_width_count_towards_the_limit():
    data = tiff(STACK.astype(np.float64))
    assert_refused(data, "too_large", "2 planes", READING, max_pixels=HEIGHT * WIDTH)
