import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, uid

from polyvote.images import Reading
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
