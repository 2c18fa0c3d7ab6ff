import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from polyvote.images import Reading
from tests.images.files import (
    ALPHA,
    GREY,
    HEIGHT,
    RGB,
    WIDTH,
    assert_refused,
    assert_shows,
    deepen,
    on_white,
    retagged,
    saved,
    tiff,
)

ENCODINGS = {
    "u1": lambda pixels: pixels,
    "u2": deepen,
    "u4": lambda pixels: deepen(pixels, 32, np.uint32),
    "i1": lambda pixels: pixels - 128.0,
    "i2": lambda pixels: pixels * 100.0 - 20_000,
    "i4": lambda pixels: pixels * 1e6 - 1e8,
    "f2": lambda pixels: pixels / 255,
    "f4": lambda pixels: pixels * 7.5 - 300,
    "f8": lambda pixels: pixels * 1e100,
}


@pytest.mark.parametrize("dtype", ENCODINGS)
@given(
    form=st.sampled_from(["minisblack", "miniswhite", "rgb", "planar rgb"]),
    byteorder=st.sampled_from("<>"),
    bigtiff=st.booleans(),
    compression=st.sampled_from([None, "lzw", "deflate", "packbits", "zstd", "lzma"]),
    layout=st.sampled_from([{}, {"tile": (16, 32)}, {"rowsperstrip": 5}]),
)
def test_every_way_of_storing_samples(dtype, form, byteorder, bigtiff, compression, layout):
    expected = RGB if "rgb" in form else GREY
    samples = ENCODINGS[dtype](255 - GREY if form == "miniswhite" else expected).astype(dtype)
    if form == "planar rgb":
        samples, layout = np.moveaxis(samples, -1, 0), {**layout, "planarconfig": "separate"}
    data = tiff(
        samples,
        photometric=form.split()[-1],
        byteorder=byteorder,
        bigtiff=bigtiff,
        compression=compression,
        predictor=compression in ("lzw", "deflate"),
        **layout,
    )
    assert_shows(data, expected)


@pytest.mark.parametrize("compression", ["jpeg", "png", "webp", "jpeg2000", "jpegxl", "lerc"])
@pytest.mark.parametrize("layout", [{"tile": (16, 16)}, {}])
def test_image_codecs(compression, layout):
    assert_shows(tiff(RGB, compression=compression, **layout), RGB, within=12)


@pytest.mark.parametrize("mode", ["L", "RGB", "YCbCr", "CMYK"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw", "jpeg"])
def test_colour_spaces_as_libtiff_writes_them(mode, compression):
    data = saved(Image.fromarray(RGB).convert(mode), "TIFF", compression=compression)
    assert_shows(
        data, np.asarray(Image.fromarray(RGB).convert("L")) if mode == "L" else RGB, within=14
    )


@pytest.mark.parametrize("compression", [None, "group3", "group4", "tiff_ccitt"])
@pytest.mark.parametrize("photometric", [0, 1])
def test_bilevel(compression, photometric):
    data = saved(GREY > 100, "TIFF", compression=compression, tiffinfo={262: photometric})
    assert_shows(data, (GREY > 100) * 255)


@pytest.mark.parametrize("bits", [2, 4, 10, 12, 14])
def test_packed_samples_are_scaled_by_their_declared_depth(bits):
    samples = deepen(GREY // 4, bits)
    planes = np.unpackbits(samples.astype(">u2")[..., None].view(np.uint8), axis=-1)
    packed = np.packbits(planes[..., -bits:].reshape(HEIGHT, -1), axis=-1)
    data = retagged(tiff(packed, metadata=None), ImageWidth=WIDTH, BitsPerSample=bits)
    assert_shows(data, samples / (2**bits - 1) * 255)


def test_12_bit_negative_in_16_bits():
    assert_shows(tiff(deepen(255 - GREY, 12), photometric="miniswhite"), GREY)


@pytest.mark.parametrize("scale", [1, 256, 257])
def test_palette(scale):
    palette = np.random.default_rng(0).integers(256, size=(3, 256), dtype=np.uint16)
    assert_shows(tiff(GREY, colormap=palette * scale), palette.T[GREY], within=0)


def test_16_bit_cmyk():
    data = tiff(deepen(np.dstack([255 - RGB, GREY])), photometric="separated")
    assert_shows(data, RGB * (1 - GREY[..., None] / 255))


@pytest.mark.parametrize(
    ("photometric", "red"), [("cielab", [138, 81, 70]), ("icclab", [138, 209, 198])]
)
def test_lab(photometric, red):
    data = tiff(np.full((4, 5, 3), red, np.uint8), photometric=photometric)
    assert_shows(data, np.full((4, 5, 3), [255, 0, 0]), within=6)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f2"])
@pytest.mark.parametrize("kind", ["assocalpha", "unassalpha"])
@pytest.mark.parametrize(("pixels", "photometric"), [(GREY, "minisblack"), (RGB, "rgb")])
def test_alpha(pixels, photometric, kind, dtype):
    alpha = np.where(GREY > 128, 255, ALPHA)
    stored = np.atleast_3d(pixels) * (alpha[..., None] / 255 if kind == "assocalpha" else 1)
    samples = ENCODINGS[dtype](np.dstack([stored, alpha])).astype(dtype)
    data = tiff(samples, photometric=photometric, extrasamples=[kind])
    assert_shows(data, on_white(pixels, alpha), within=1.5)


def test_extra_sample_is_not_taken_for_alpha():
    data = tiff(np.dstack([RGB, ALPHA]), photometric="rgb", extrasamples=["unspecified"])
    assert_shows(data, RGB, within=0)


@pytest.mark.parametrize("step", [1, -1], ids=["last", "first"])
def test_thumbnail_is_passed_over(step):
    assert_shows(tiff(*[RGB, (RGB[::4, ::4], {"subfiletype": 1})][::step]), RGB, within=0)


def test_shape_noted_before_cropping_is_ignored():
    assert_shows(saved(GREY, "TIFF", description='{"shape": [100, 90]}'), GREY, within=0)


def test_pyramid_is_read_at_full_size():
    data = tiff((RGB, {"subifds": 1}), (RGB[::2, ::2], {"subfiletype": 1}), ome=True)
    assert_shows(data, RGB, within=0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_samples_that_are_no_numbers_are_refused(value):
    assert_refused(tiff(np.where(GREY == 0, value, GREY)), "unsupported", "NaN or infinite")


@pytest.mark.parametrize(
    "data",
    [
        tiff(GREY.astype(np.complex64)),
        retagged(tiff(GREY), Compression=32809),
        retagged(tiff(GREY), PhotometricInterpretation=32803),
    ],
    ids=["complex", "thunderscan", "sensor mosaic"],
)
def test_unknown_kind_is_refused(data):
    assert_refused(data, "unsupported")


def test_strip_cannot_hold_a_larger_image_than_the_header_declares():
    strip = imagecodecs.png_encode(np.zeros((1000, 1000), np.uint8))
    data = tiff(iter([strip]), shape=GREY.shape, dtype=np.uint8, compression="png")
    assert_refused(data, "truncated")


def fax_page(seed):
    """Runs of every length, from speckle to more than the longest code stands for."""
    random = np.random.default_rng(seed)
    changes = random.random((60, 2700)) < np.geomspace(1e-4, 0.5, 60)[:, None]
    return random.permutation(np.cumsum(changes, axis=1) % 2 == 0)


@pytest.mark.parametrize(
    ("compression", "tags"),
    [
        ("tiff_ccitt", {}),
        ("group3", {}),
        ("group3", {292: 5}),
        ("group4", {}),
        ("group4", {262: 0, 266: 2, 278: 7}),
    ],
)
def test_fax_pages(compression, tags):
    first, second = fax_page(0), fax_page(1)
    options = {"compression": compression, "tiffinfo": tags}
    assert_shows(saved(first, "TIFF", **options), first * 255, within=0)
    both = saved(first, "TIFF", save_all=True, append_images=[Image.fromarray(second)], **options)
    assert_shows(both, (first | second) * 255, Reading(stack="max"), within=0)


def test_tiled_and_turned_fax_page():
    page = fax_page(0)[:32, :64]

    def encoded(tile):
        data = saved(tile, "TIFF", compression="group4")
        stored = tifffile.TiffFile(io.BytesIO(data)).pages.first
        return data[stored.dataoffsets[0] :][: stored.databytecounts[0]]

    tiles = map(encoded, np.hsplit(page, 2))
    turned = [(274, "H", 1, 3)]
    options = {"shape": (30, 60), "dtype": "u1", "tile": (32, 32), "compression": "lzw"}
    data = retagged(tiff(tiles, extratags=turned, **options), Compression=4, BitsPerSample=1)
    assert_shows(data, page[:30, :60][::-1, ::-1] * 255, within=0)


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "rgb"])
@pytest.mark.parametrize("encode", [ENCODINGS["u1"], deepen], ids=["8", "16"])
@pytest.mark.parametrize("compression", ["deflate", "lzw", "packbits"])
def test_last_strip_may_be_a_whole_one(pixels, encode, compression):
    data = tiff(encode(pixels), compression=compression, rowsperstrip=16, metadata=None)
    assert_shows(retagged(data, ImageLength=HEIGHT - 5), pixels[:-5], within=0)


def test_each_plane_may_end_in_a_whole_strip():
    options = {"planarconfig": "separate", "compression": "deflate", "predictor": True}
    planes = np.moveaxis(deepen(RGB), -1, 0)
    data = tiff(planes, photometric="rgb", rowsperstrip=16, byteorder=">", **options)
    assert_shows(retagged(data, ImageLength=HEIGHT - 5), RGB[:-5], within=0)


def test_child_images_are_passed_over():
    assert_shows(tiff((RGB, {"subifds": 2}), RGB[:9, :7], GREY[:5, :20]), RGB, within=0)


def test_ink_set_matters_only_for_inks():
    inks = [(332, "H", 1, 2)]
    assert_shows(tiff(RGB, extratags=inks), RGB, within=0)
    assert_refused(
        tiff(np.dstack([RGB, GREY]), photometric="separated", extratags=inks), "unsupported"
    )
