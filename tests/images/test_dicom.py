import io

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import Dataset, encaps, uid

from polyvote.images import Reading, measure_intensity, read_image
from tests.images.files import (
    GREY,
    RGB,
    assert_refused,
    assert_shows,
    deepen,
    dicom,
)

LOSSLESS = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
]


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
def test_lossless_transfer_syntaxes(syntax):
    assert_shows(dicom(deepen(GREY, 12), bits=12, syntax=syntax), GREY)
    assert_shows(dicom(deepen(GREY, 12, np.int16) - 2048, bits=12, syntax=syntax), GREY)
    assert_shows(dicom(RGB, "RGB", syntax=syntax), RGB, within=0)


def test_lossy_jpeg():
    assert_shows(dicom(RGB, "YBR_FULL_422", syntax=uid.JPEGBaseline8Bit), RGB, within=10)
    assert_shows(dicom(deepen(GREY, 12), bits=12, syntax=uid.JPEGExtended12Bit), GREY)


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless, uid.JPEGLosslessSV1]
)
def test_ybr(syntax):
    samples = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
    assert_shows(dicom(samples, "YBR_FULL", syntax=syntax), RGB, within=3)


def test_declared_depth_keeps_a_dim_image_dim():
    assert_shows(dicom(deepen(GREY // 8, 12), bits=12), GREY // 8)


@pytest.mark.parametrize("reading", [Reading(), Reading(intensity_range=(0, 4095))])
def test_negative_matches_its_positive(reading):
    assert_shows(dicom(deepen(255 - GREY // 2, 12), "MONOCHROME1", 12), GREY // 2, reading)


def test_fitted_range_is_in_rescaled_units():
    reading, stored = Reading(intensity_range=(-100, 410)), GREY.astype(np.uint16)
    assert_shows(dicom(stored, RescaleSlope=2, RescaleIntercept=-100), GREY, reading)
    assert_shows(dicom(stored * 2 + 924, RescaleSlope=1, RescaleIntercept=-1024), GREY, reading)
    rescaling, group = Dataset(), Dataset()
    rescaling.update({"RescaleSlope": 2, "RescaleIntercept": -100})
    group.PixelValueTransformationSequence = [rescaling]
    assert_shows(dicom(stored, SharedFunctionalGroupsSequence=[group]), GREY, reading)


def test_palette():
    palette = np.random.default_rng(0).integers(256, size=(3, 256), dtype=np.uint16)
    elements = {}
    for name, entries in zip(["Red", "Green", "Blue"], palette * 257, strict=True):
        elements[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        elements[f"{name}PaletteColorLookupTableData"] = entries.tobytes()
    assert_shows(dicom(GREY, "PALETTE COLOR", **elements), palette.T[GREY], within=0)


def test_video_is_refused():
    data = dicom(RGB, "RGB", syntax=uid.MPEG4HP41)
    assert_refused(data, "unsupported")


def test_deflated_file_is_not_inflated_without_limit(monkeypatch):
    monkeypatch.setattr("polyvote.images.dicom.MAX_INFLATED_BYTES", 1000)
    assert_refused(
        dicom(RGB, "RGB", syntax=uid.DeflatedExplicitVRLittleEndian), "too_large", "1,000"
    )


def padded_scan(corner, dtype, form="MONOCHROME2", **padding):
    samples = (GREY.astype(np.uint16) * 7 + 100).astype(dtype)
    samples[8:, 8:40] = corner
    dataset = pydicom.dcmread(io.BytesIO(dicom(samples, form)))
    for name, value in padding.items():
        dataset.add_new(f"PixelPadding{name}", "SS" if value < 0 else "US", value)
    return rewritten(dataset)


def rewritten(dataset, **options):
    file = io.BytesIO()
    dataset.save_as(file, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("corner", "dtype", "padding"),
    [
        (-2000, "i2", {"Value": -2000}),
        (-2000, "i2", {"Value": 63536}),
        (30000, "i2", {"Value": 30000}),
        (65535, "u2", {"Value": 65535}),
        (np.arange(-3000, -2968), "i2", {"Value": -3000, "RangeLimit": -2000}),
        (np.arange(60000, 60032), "u2", {"Value": 65535, "RangeLimit": 60000}),
    ],
)
@pytest.mark.parametrize("form", ["MONOCHROME1", "MONOCHROME2"])
def test_padding_is_black_and_takes_no_contrast(corner, dtype, padding, form):
    data = padded_scan(corner, dtype, form, **padding)
    expected = read_image(padded_scan(1000, dtype, form)).copy()
    expected[8:, 8:40] = 0
    assert_shows(data, expected, within=0)
    measured = measure_intensity(data, Reading())
    assert measured.high - measured.low == pytest.approx(255 * 7, rel=0.15)


def test_slice_of_nothing_but_padding_is_black():
    assert_shows(dicom(np.full((8, 8), 7, np.uint16), PixelPaddingValue=7), np.zeros((8, 8)))


@pytest.mark.parametrize("syntax", LOSSLESS[:4], ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("cut", [128, 132])
def test_file_without_its_preamble(syntax, cut):
    assert_shows(dicom(deepen(GREY), syntax=syntax)[cut:], GREY)


@pytest.mark.parametrize("syntax", [*LOSSLESS[:2], uid.ExplicitVRLittleEndian])
def test_file_without_its_meta_group(syntax):
    data = dicom(deepen(GREY, 12), syntax=syntax)
    assert_shows(data[144 + int.from_bytes(data[140:144], "little") :], GREY)


@pytest.mark.parametrize("syntax", [uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit])
def test_jpeg_labelled_rgb(syntax):
    dataset = pydicom.dcmread(io.BytesIO(dicom(RGB, "RGB", syntax=syntax)))
    assert_shows(rewritten(dataset), RGB, within=10)  # Its JFIF marker overrules the label.
    frame = imagecodecs.jpeg8_encode(
        RGB, level=100, colorspace="YCbCr", outcolorspace="YCbCr", subsampling="444"
    )
    after_jfif = 4 + int.from_bytes(frame[4:6])
    dataset.PixelData = encaps.encapsulate([frame[:2] + frame[after_jfif:]])
    assert_shows(rewritten(dataset), RGB, within=4)
