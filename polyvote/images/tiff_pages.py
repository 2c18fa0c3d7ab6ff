"""Which pages of a TIFF make its picture, and whether they are whole and safe to decode."""

import io
import math
import re
from contextlib import suppress

from tifffile import COMPRESSION, TIFF, TiffFile, TiffPageSeries

from polyvote.common.errors import ImageError
from polyvote.images.ome import own_metadata
from polyvote.images.quiet import raise_logged_errors

MAX_PAGES = 10_000
# Writers pad even a tiny image to a whole tile of their usual size.
_USUAL_TILE_PIXELS = 4096 * 4096


def find_series(data: bytes) -> list[TiffPageSeries]:
    """The pictures or stacks in the file, all of one form, without previews and masks."""
    file = _open(data)
    if not file.pages:
        raise EOFError("it has no pages")
    if _has_too_many_pages(file):
        raise ImageError("too_large", f"the file is over the limit of {MAX_PAGES:,} pages")
    if file.ome_metadata and (own := own_metadata(file.ome_metadata, len(file.pages))):
        file = _open(data, own)
    # Counting pages also finds any break in their chain. A lone page speaks for itself, whereas
    # the shape that tifffile once noted in it outlives cropping by other programs.
    if len(file.pages) == 1 and '"truncated"' not in file.pages.first.description:
        file.is_shaped = False  # type: ignore[attr-defined]
    levels = [level for series in file.series for level in series.levels]
    raise_logged_errors()
    found = [each for each in levels if not (each.keyframe.is_reduced or each.keyframe.is_mask)]
    if not found:
        raise NotImplementedError("it holds only previews")
    # A child of a page is a preview too, whether or not it is flagged as one.
    main = [each for each in found if not each.keyframe.is_subifd]
    if main and all(
        each.keyframe.size < main[0].keyframe.size for each in found if each.keyframe.is_subifd
    ):
        found = main
    forms = {(each.shape, each.keyframe.hash) for each in found}
    if len(forms) > 1 or (len(found) > 1 and file.is_ome):
        raise ImageError("multi_page", f"the file holds {len(found)} separate images; send one")
    for series in found:
        _check_segments(series, len(data))
    return found


def check_embedded_images(series: TiffPageSeries, data: bytes) -> None:
    """A JPEG, PNG or the like inside a strip has a size of its own, which tifffile would trust.

    Decoding it once into a buffer that suits the strip refuses one that claims far more.
    """
    first = series.keyframe
    if first.compression not in TIFF.IMAGE_COMPRESSIONS:
        return
    decode = TIFF.DECOMPRESSORS[first.compression]
    options = {"tables": first.jpegtables} if first.compression == COMPRESSION.JPEG else {}
    buffer = bytearray(2 * math.prod(first.chunks) * series.dtype.itemsize)
    for page in filter(None, series.pages):
        for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True):
            if count:
                decode(data[offset : offset + count], out=buffer, **options)


def _open(data: bytes, ome_metadata: str | None = None) -> TiffFile:
    # These options keep tifffile from looking on the disk for files that the metadata names.
    return TiffFile(
        io.BytesIO(data), omexml=ome_metadata, _multifile=False, is_mmstack=False, is_ndtiff=False
    )


def _has_too_many_pages(file: TiffFile) -> bool:
    with suppress(IndexError):
        return file.pages[MAX_PAGES] is not None
    # tifffile makes a list of every page that OME metadata declares, present or not.
    counts = re.finditer(r"<(?:\w+:)?(?:Pixels|TiffData)\b[^<>]*>", file.ome_metadata or "")
    pattern = r"""(?:Size[CTZ]|PlaneCount|NumPlanes)=["'](\d+)"""
    return any(math.prod(map(int, re.findall(pattern, tag[0]))) > MAX_PAGES for tag in counts)


def _check_segments(series: TiffPageSeries, file_bytes: int) -> None:
    """tifffile would fill in missing pages and strips with zeros."""
    first = series.keyframe
    if math.prod(first.tile or ()) > max(first.size, _USUAL_TILE_PIXELS):
        raise ImageError("too_large", f"its tiles of {first.tile} are far larger than the image")
    for page in series.pages:
        if page is None:
            raise EOFError("some of its pages are missing, or are in other files")
        counts = page.databytecounts
        # Only tiled files leave out blank parts on purpose.
        if len(counts) < math.prod(first.chunked) or not (first.is_tiled or all(counts)):
            raise EOFError("some of its strips or tiles are missing")
        if max(map(sum, zip(page.dataoffsets, counts, strict=True))) > file_bytes:
            raise EOFError("its pixel data runs past its end")
