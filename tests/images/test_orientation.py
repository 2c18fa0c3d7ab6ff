import pytest
from PIL import ExifTags, Image

from tests.images.files import (
    RGB,
    as_viewed,
    assert_shows,
    deepen,
    exif,
    heic,
    png,
    saved,
    tiff,
)


def _tag(orientation):
    return [(ExifTags.Base.Orientation, "H", 1, orientation)]


WRITERS = {
    "jpeg": lambda turn: saved(RGB, "JPEG", exif=exif(turn)),
    "webp": lambda turn: saved(RGB, "WEBP", exif=exif(turn)),
    "avif": lambda turn: saved(RGB, "AVIF", exif=exif(turn)),
    "heic": lambda turn: heic(RGB, exif=exif(turn)),
    "png": lambda turn: saved(RGB, "PNG", exif=exif(turn)),
    "png, exif last": lambda turn: png(RGB, 8, after=[(b"eXIf", exif(turn)[6:])]),
    "png, 16-bit": lambda turn: png(deepen(RGB), 16, after=[(b"eXIf", exif(turn)[6:])]),
    "tiff": lambda turn: tiff(RGB, extratags=_tag(turn)),
    "tiff, 16-bit": lambda turn: tiff(deepen(RGB), extratags=_tag(turn)),
    "tiff, ycbcr": lambda turn: saved(
        Image.fromarray(RGB).convert("YCbCr"), "TIFF", exif=exif(turn)
    ),
}


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", WRITERS)
def test_orientation_is_applied_once(kind, orientation):
    assert_shows(WRITERS[kind](orientation), as_viewed(RGB, orientation), within=20)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("broken", [exif(6)[:17], b"Exif\0\0nonsense", exif(0), exif(9)])
def test_photo_with_broken_exif_is_shown_as_stored(broken):
    assert_shows(saved(RGB, "JPEG", exif=broken), RGB, within=20)
