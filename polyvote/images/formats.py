"""The fixed list of formats, told apart by content and never by name."""

import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import cast

from polyvote.common.errors import ImageError
from polyvote.images.allowance import DECODING
from polyvote.images.quiet import quietly
from polyvote.images.reading import Reading
from polyvote.images.source import Source

_Decoder = Callable[[bytes, Reading], Source]


class _Format:
    def __init__(self, name: str, suffixes: str, signature: bytes, decoder_name: str) -> None:
        self.name, self.suffixes = name, suffixes.split()
        self.signature = re.compile(signature, re.DOTALL)
        self.decoder_name = decoder_name

    @cached_property
    def decoder(self) -> _Decoder:
        """Imported on first use: most servers never need the scientific libraries."""
        module, name = self.decoder_name.split(".")
        return cast(_Decoder, getattr(importlib.import_module(f"polyvote.images.{module}"), name))


_DICOM_WITHOUT_PREAMBLE = (
    rb"(DICM)?\x02\0[\0-\x03\x10]\0(UL|OB|UI|.\0\0\0)"
    rb"|\x08\0[\0\x01\x05\x08\x12\x16]\0(CS|UL|DA|UI|.\0\0\0)"
    rb"|\0\x08\0[\0\x01\x05\x08\x12\x16](CS|UL|DA|UI)"
)
_FORMATS = (
    # First, since the preamble of a DICOM file may imitate any other format.
    _Format("DICOM", ".dcm .dicom", rb".{128}DICM", "dicom.Dicom"),
    _Format("JPEG", ".jpg .jpeg .jpe .jfif .mpo", rb"\xff\xd8\xff", "pillow.Jpeg"),
    _Format("PNG", ".png", rb"\x89PNG", "png.Png"),
    _Format("TIFF", ".tif .tiff .btf", rb"II[*+]\0(?!....CR\x02)|MM\0[*+]", "tiff.Tiff"),
    _Format("WebP", ".webp", rb"RIFF....WEBP", "pillow.WebP"),
    _Format("AVIF", ".avif", rb"....ftyp(....){0,8}avi[fs]", "pillow.Avif"),
    _Format("HEIC", ".heic .heif .hif", rb"....ftyp(he[iv][cxms]|m[is]f1)", "heic.Heic"),
    _Format("BMP", ".bmp", rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", "bmp.open_bmp"),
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

IMAGE_SUFFIXES = frozenset(suffix for known in _FORMATS for suffix in known.suffixes)


@contextmanager
def open_file(data: bytes, reading: Reading, max_pixels: int) -> Iterator[Source]:
    """Read and check the header. Whatever fails here or inside the block is an `ImageError`."""
    known = _recognise(data)
    decoder = known.decoder  # Outside the `try`: a broken installation is not the file's fault.
    try:
        with quietly():
            source = decoder(data, reading)
            source.header.check_size(max_pixels)
            source.header.check_reading(reading)
            with DECODING.holding(source.header.decoded_bytes):
                yield source
    except ImageError:
        raise
    except MemoryError as error:
        raise ImageError("too_large", f"the {known.name} file does not fit in memory") from error
    except NotImplementedError as error:
        message = f"this kind of {known.name} file cannot be read: {error!s:.200}"
        raise ImageError("unsupported", message) from error
    except Exception as error:  # Given bad bytes, decoders raise every type there is.
        message = f"the {known.name} file is cut short or damaged: {error!s:.200}"
        raise ImageError("truncated", message.strip()) from error


def looks_like_image(start: bytes) -> bool:
    """By a file's first bytes, whether or not its format is one that can be read."""
    signatures = *(known.signature.pattern for known in _FORMATS), *_OTHER_FORMATS.values()
    return any(re.match(signature, start, re.DOTALL) for signature in signatures)


def _recognise(data: bytes) -> _Format:
    if not data:
        raise ImageError("empty", "the file is empty")
    for known in _FORMATS:
        if known.signature.match(data):
            return known
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            raise ImageError("unsupported", f"{name} files are not read; convert to TIFF or PNG")
    names = ", ".join(dict.fromkeys(known.name for known in _FORMATS))
    raise ImageError("not_an_image", f"the file is not an image: it is none of {names}")
