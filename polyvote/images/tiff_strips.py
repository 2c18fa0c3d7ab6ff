"""Decoding a TIFF's strips and tiles, including the valid ones that tifffile gets wrong."""

import math
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, FILLORDER, TIFF, TiffFrame, TiffPage, TiffPageSeries

_CCITT = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4)
# Their decoders refuse data that is longer than expected, where the others stop early.
_EXACT_SIZE_CODECS = (COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.PACKBITS)
# Writers pad even a tiny image to a whole strip of their usual size.
_USUAL_STRIP_ROWS = 512


def decode_series(series: TiffPageSeries, data: bytes) -> NDArray[Any]:
    first, pages = series.keyframe, filter(None, series.pages)
    if first.compression in _CCITT:  # tifffile's own decoder loses its place in some Group 4 data.
        decoded = [imagecodecs.tiff_decode(data, page.index) for page in pages]
    elif _has_padded_last_strip(first, data):
        decoded = [_decode_without_padding(page, first, data) for page in pages]
    else:
        return series.asarray(maxworkers=1)
    return np.stack(decoded).reshape(series.shape)


def _has_padded_last_strip(page: TiffPage, data: bytes) -> bool:
    """Whether compressed data goes on below the last row, as if the last strip were a whole one."""
    if page.is_tiled or page.compression not in _EXACT_SIZE_CODECS:
        return False
    whole_bytes, used_bytes = _last_strip_sizes(page)
    if whole_bytes == used_bytes or page.fillorder != FILLORDER.MSB2LSB:
        return False
    strip = data[page.dataoffsets[-1] :][: page.databytecounts[-1]]
    return len(TIFF.DECOMPRESSORS[page.compression](strip, out=whole_bytes)) > used_bytes


def _decode_without_padding(
    page: TiffPage | TiffFrame, first: TiffPage, data: bytes
) -> NDArray[Any]:
    # libtiff accepts such a strip, but may leave its last pixels unwritten.
    decompress, compress = (
        TIFF.DECOMPRESSORS[first.compression],
        TIFF.COMPRESSORS[first.compression],
    )
    whole_bytes, used_bytes = _last_strip_sizes(first)
    strips_per_plane = math.ceil(first.imagelength / first.rowsperstrip)
    parts = []
    for index, (start, count) in enumerate(zip(page.dataoffsets, page.databytecounts, strict=True)):
        strip = data[start : start + count]
        if (index + 1) % strips_per_plane == 0:
            strip = compress(decompress(strip, out=whole_bytes)[:used_bytes])
        parts.append(np.asarray(first.decode(strip, index)[0]).ravel())
    return np.concatenate(parts)


def _last_strip_sizes(page: TiffPage) -> tuple[int, int]:
    """The decoded bytes of a whole strip, and of the image's rows in the last one."""
    rows = page.tags.valueof("RowsPerStrip")
    if not isinstance(rows, int) or not 0 < rows <= max(page.imagelength, _USUAL_STRIP_ROWS):
        rows = page.imagelength
    row_bytes = math.ceil(page.imagewidth * page.shaped[-1] * np.max(page.bitspersample) / 8)
    return rows * row_bytes, (page.imagelength % rows or rows) * row_bytes
