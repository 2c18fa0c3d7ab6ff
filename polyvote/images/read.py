"""From bytes to pixels: recognise the format, check the header, decode and render.

Formats are a fixed list, told apart by content and never by name.
"""

import importlib
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import cast

import numpy as np
from PIL import Image

from polyvote.common.arrays import Pixels
from polyvote.common.errors import ImageError
from polyvote.common.machine import usable_memory_bytes
from polyvote.common.options import MAX_PIXELS
from polyvote.images.decoder import Decoder, Size, capture_library_logs
from polyvote.images.intensity import Intensities, check_units, find_intensities
from polyvote.images.raster import IntensityRange, Raster, Reading, check_range

_DEFAULT_READING = Reading()


def read_image(
    data: bytes,
    reading: Reading | None = None,
    *,
    stated_range: IntensityRange | None = None,
    max_pixels: int = MAX_PIXELS,
) -> Pixels:
    """Decode a file to upright uint8 [height, width, 3] at full size, or raise `ImageError`.

    `stated_range` gives the sample values that 0 and 255 of an 8-bit copy stand for.
    """
    return to_pixels(read_picture(data, reading or _DEFAULT_READING, stated_range, max_pixels))


def measure_intensity(data: bytes, reading: Reading) -> Intensities | None:
    """What `fit_reading` needs to know of one file, or `ImageError`.

    An 8-bit file gives None, and only its header is read.
    """
    with _open(data, reading, MAX_PIXELS) as decoder:
        if decoder.header.is_8bit:
            return None
        raster = Raster.of(decoder.decode())
        return find_intensities(raster.project(reading), raster.kind)


def describe_file(data: bytes, reading: Reading) -> tuple[str, Size]:
    """Its format and its size, from the header alone, or `ImageError`."""
    with _open(data, reading, MAX_PIXELS) as decoder:
        name = next(each.name for each in _FORMATS if each.signature.match(data))
        return name, (decoder.header.width, decoder.header.height)


def read_picture(
    data: bytes,
    reading: Reading,
    stated_range: IntensityRange | None,
    max_pixels: int,
    min_size: Size | None = None,
) -> Image.Image:
    """Decode to an upright L or RGB image. A JPEG may come out reduced, down to `min_size`."""
    check_range(stated_range)
    with _open(data, reading, max_pixels) as decoder:
        is_8bit = decoder.header.is_8bit
        window = _window_for_8bit(reading, stated_range) if is_8bit else reading.intensity_range
        if min_size:
            decoder.reduce(min_size)
        decoded = decoder.decode()
        if isinstance(decoded, Image.Image) and not (window or reading.channels):
            return _composite_on_white(decoded)
        raster = Raster.of(decoded)
        values = raster.project(reading)
        picture = raster.render(values, reading, window)
        if not is_8bit:
            check_units(values, raster.kind, picture, reading)
        return picture


def to_pixels(picture: Image.Image) -> Pixels:
    """An L or RGB image as uint8 [height, width, 3]."""
    return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))


def _window_for_8bit(
    reading: Reading, stated_range: IntensityRange | None
) -> IntensityRange | None:
    """The levels of an 8-bit file at which the fitted range begins and ends, if that is known."""
    if stated_range is None and not reading.accepts_8bit:
        raise ImageError(
            "intensity_mismatch",
            "this is an 8-bit file, but the ensemble learned only from high-bit-depth files; "
            "send the original, or state the values that 0 and 255 stand for with "
            "--intensity-range LOW,HIGH (over HTTP, intensity_range=LOW,HIGH)",
        )
    if stated_range is None or reading.intensity_range is None:
        return None
    low, high = np.subtract(reading.intensity_range, stated_range[0]) * 255 / np.ptp(stated_range)
    return low, high


def _composite_on_white(image: Image.Image) -> Image.Image:
    if image.mode in ("L", "RGB"):
        return image
    canvas = Image.new(image.mode.removesuffix("A"), image.size, "white")
    canvas.paste(image, mask=image)
    return canvas


_DecoderFactory = Callable[[bytes, Reading], Decoder]


class _Format:
    def __init__(self, name: str, suffixes: str, signature: bytes, decoder_name: str) -> None:
        self.name, self.suffixes = name, suffixes.split()
        self.signature = re.compile(signature, re.DOTALL)
        self.decoder_name = decoder_name

    @cached_property
    def decoder(self) -> _DecoderFactory:
        """Imported on first use: most servers never need the scientific libraries."""
        module, name = self.decoder_name.split(".")
        return cast(
            _DecoderFactory, getattr(importlib.import_module(f"polyvote.images.{module}"), name)
        )


_DICOM_WITHOUT_PREAMBLE = (
    rb"(DICM)?\x02\0[\0-\x03\x10]\0(UL|OB|UI|.\0\0\0)"
    rb"|\x08\0[\0\x01\x05\x08\x12\x16]\0(CS|UL|DA|UI|.\0\0\0)"
    rb"|\0\x08\0[\0\x01\x05\x08\x12\x16](CS|UL|DA|UI)"
)
_FORMATS = (
    # First, since the preamble of a DICOM file may imitate any other format.
    _Format("DICOM", ".dcm .dicom", rb".{128}DICM", "dicom.Dicom"),
    _Format("JPEG", ".jpg .jpeg .jpe .jfif .mpo", rb"\xff\xd8\xff", "pillow.Jpeg"),
    _Format("PNG", ".png", rb"\x89PNG", "pillow.Png"),
    _Format("TIFF", ".tif .tiff .btf", rb"II[*+]\0(?!....CR\x02)|MM\0[*+]", "tiff.Tiff"),
    _Format("WebP", ".webp", rb"RIFF....WEBP", "pillow.WebP"),
    _Format("AVIF", ".avif", rb"....ftyp(....){0,8}avi[fs]", "pillow.Avif"),
    _Format("HEIC", ".heic .heif .hif", rb"....ftyp(he[iv][cxms]|m[is]f1)", "heic.Heic"),
    _Format("BMP", ".bmp", rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", "pillow.open_bmp"),
    _Format("GIF", ".gif", rb"GIF8[79]a", "pillow.Gif"),
    # Without its preamble, a file starts with the meta group or with the first group of data.
    _Format("DICOM", "", _DICOM_WITHOUT_PREAMBLE, "dicom.Dicom"),
)
# Images all the same, so their owners are told to convert them.
_OTHER_FORMATS = {
    "camera raw": rb"II\*\0....CR\x02|IIR[OS]|IIU\0|FUJIFILMCCD-RAW|....ftypcrx ",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
    "Netpbm": rb"P[1-6]\s+(#|\d+\s+\d)",
    "Nikon ND2": rb"\xda\xce\xbe\x0a",
    "Photoshop": rb"8BPS",
    "Zeiss CZI": rb"ZISRAWFILE",
}

IMAGE_SUFFIXES = frozenset(suffix for each in _FORMATS for suffix in each.suffixes)


@contextmanager
def _open(data: bytes, reading: Reading, max_pixels: int) -> Iterator[Decoder]:
    """Read and check the header. Whatever fails here or inside the block is an `ImageError`."""
    file_format = _recognise(data)
    # Outside the `try`: a broken installation is not the file's fault.
    create_decoder = file_format.decoder
    try:
        with capture_library_logs():
            decoder = create_decoder(data, reading)
            decoder.header.check_size(max_pixels)
            decoder.header.check_reading(reading)
            with _DECODE_BUDGET.reserve(decoder.header.decoded_bytes):
                yield decoder
    except ImageError:
        raise
    except MemoryError as error:
        raise ImageError(
            "too_large", f"the {file_format.name} file does not fit in memory"
        ) from error
    except NotImplementedError as error:
        message = f"this kind of {file_format.name} file cannot be read: {error!s:.200}"
        raise ImageError("unsupported", message) from error
    except Exception as error:  # Given bad bytes, decoders raise every type there is.
        message = f"the {file_format.name} file is cut short or damaged: {error!s:.200}"
        raise ImageError("truncated", message.strip()) from error


def looks_like_image(start: bytes) -> bool:
    """By a file's first bytes, whether or not its format is one that can be read."""
    signatures = *(each.signature.pattern for each in _FORMATS), *_OTHER_FORMATS.values()
    return any(re.match(signature, start, re.DOTALL) for signature in signatures)


def _recognise(data: bytes) -> _Format:
    if not data:
        raise ImageError("empty", "the file is empty")
    for file_format in _FORMATS:
        if file_format.signature.match(data):
            return file_format
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            raise ImageError("unsupported", f"{name} files are not read; convert to TIFF or PNG")
    names = ", ".join(dict.fromkeys(each.name for each in _FORMATS))
    raise ImageError("not_an_image", f"the file is not an image: it is none of {names}")


# Decoders, rotation and compositing each keep a copy for a moment.
_COPIES = 4
_SHARE_OF_MEMORY = 0.2
_NEGLIGIBLE_BYTES = 16 << 20


class MemoryBudget:
    """Bounds the memory that all threads together spend on decoding large images."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes, self._reserved_bytes = total_bytes, 0
        self._changed = threading.Condition()

    @contextmanager
    def reserve(self, decoded_bytes: int) -> Iterator[None]:
        """Wait until there is room. An image that is alone may always go ahead."""
        if decoded_bytes < _NEGLIGIBLE_BYTES:
            yield
            return
        needed = min(_COPIES * decoded_bytes, self._total_bytes)
        with self._changed:
            self._changed.wait_for(lambda: self._reserved_bytes + needed <= self._total_bytes)
            self._reserved_bytes += needed
        try:
            yield
        finally:
            with self._changed:
                self._reserved_bytes -= needed
                self._changed.notify_all()


_DECODE_BUDGET = MemoryBudget(int(_SHARE_OF_MEMORY * usable_memory_bytes()))
