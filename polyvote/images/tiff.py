"""TIFF, with the stacks and channels of ImageJ and OME.

tifffile parses the file. This module finds the pages that make the picture, checks that they are
whole and safe to decode, and applies the colour tags, which tifffile leaves to its caller.
"""

import io
import math
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tifffile import (
    COMPRESSION,
    EXTRASAMPLE,
    FILLORDER,
    PHOTOMETRIC,
    PLANARCONFIG,
    TIFF,
    TiffFile,
    TiffFrame,
    TiffPage,
    TiffPageSeries,
)

from polyvote.common.errors import ImageError
from polyvote.images.decoder import Decoder, Header, raise_logged_errors, upright_samples
from polyvote.images.raster import Raster, Reading, peak

# tifffile's letters: channels and samples of a pixel, then pages that nothing describes.
_CHANNEL_AXES, _UNNAMED_AXES = "CS", "IQ"


class Tiff(Decoder):
    def __init__(self, data: bytes, reading: Reading) -> None:
        self.data = data
        self.series = _find_series(data)
        first = self.series[0]
        page = first.keyframe
        if page.compression not in TIFF.DECOMPRESSORS:
            raise NotImplementedError(f"its compression is {page.compression!r}")
        if page.dtype is None or page.dtype.kind not in "buif":
            raise NotImplementedError("its samples are not integers or real numbers")

        axes, self.shape = "I" + first.axes, (len(self.series), *first.shape)
        self.order, slices, channels = _arrange(axes, self.shape, reading)
        self.colour_space = _ColourSpace(page, channels)
        self.header = Header(
            width=self.shape[axes.index("X")],
            height=self.shape[axes.index("Y")],
            channels=self.colour_space.channels,
            needs_channels=self.colour_space.needs_channels,
            slices=slices,
            sample_bytes=page.dtype.itemsize,
            is_8bit=self.colour_space.is_8bit,
        )

    def decode(self) -> Raster:
        header = self.header
        if self.colour_space.needs_libtiff:
            pages = [page.index for series in self.series for page in series.pages if page]
            return self.colour_space.from_libtiff(self.data, pages)
        for series in self.series:
            _check_embedded_images(series, self.data)
        parts = [_decode_series(series, self.data) for series in self.series]
        raise_logged_errors()
        samples = (np.stack(parts) if len(parts) > 1 else parts[0]).reshape(self.shape)
        shape = (header.slices, header.height, header.width, -1)
        return self.colour_space.from_samples(samples.transpose(self.order).reshape(shape))


def _arrange(axes: str, shape: tuple[int, ...], reading: Reading) -> tuple[list[int], int, int]:
    """The order of axes that gives [slices, height, width, channels], and the two counts."""
    plane = [axes.index("Y"), axes.index("X")]
    single = [at for at, size in enumerate(shape) if size == 1 and at not in plane]
    rest = [at for at in range(len(axes)) if at not in plane + single]
    channel = [at for at in rest if axes[at] in _CHANNEL_AXES]
    stack = [at for at in rest if at not in channel]
    # Pages that nothing describes are channels if that is the only way to meet the reading.
    spare = stack[1:] if reading.stack else stack
    if reading.channels and not channel and spare and axes[spare[-1]] in _UNNAMED_AXES:
        channel = [stack.pop()]
    if len(stack) > 1:
        sizes = " and ".join(f"{axes[at]}={shape[at]}" for at in stack)
        raise ImageError(
            "multi_page", f"the file is a stack along {sizes}; --stack projects only one axis"
        )
    slices, channels = (math.prod(shape[at] for at in group) for group in (stack, channel))
    return single + stack + plane + channel, slices, channels


MAX_PAGES = 10_000
# Writers pad even a tiny image to a whole tile of their usual size.
_USUAL_TILE_PIXELS = 4096 * 4096


def _find_series(data: bytes) -> list[TiffPageSeries]:
    """The pictures or stacks in the file, all of one form, without previews and masks."""
    file = _open(data)
    if not file.pages:
        raise EOFError("it has no pages")
    if _has_too_many_pages(file):
        raise ImageError("too_large", f"the file is over the limit of {MAX_PAGES:,} pages")
    if file.ome_metadata and (own := _own_ome_metadata(file.ome_metadata, len(file.pages))):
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


def _check_embedded_images(series: TiffPageSeries, data: bytes) -> None:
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


_FILE_REFERENCES = ".//{*}TiffData/{*}UUID"


def _own_ome_metadata(xml: str, pages: int) -> str | None:
    """The metadata of only the positions in this file, or None if there is nothing to narrow.

    Each file of a Micro-Manager acquisition describes all stage positions, and seldom says which
    file it is. tifffile would go by its name, which an upload lacks, so this goes by its `pages`.
    """
    root = ElementTree.fromstring(xml)
    images = root.findall("{*}Image")
    by_file: dict[str, list[Element]] = defaultdict(list)
    for image in images:
        files = {uuid.get("FileName", "") for uuid in image.iterfind(_FILE_REFERENCES)}
        if len(files) == 1:
            by_file[files.pop()].append(image)
    references = root.iterfind(_FILE_REFERENCES)
    named = {uuid.get("FileName", "") for uuid in references if uuid.text == root.get("UUID")}
    fitting = [name for name in named or list(by_file) if _count_planes(by_file[name]) == pages]
    # Where the positions are laid out alike, it does not matter which of them this file is.
    layouts = [[_layout(image) for image in by_file[name]] for name in fitting]
    if len(images) < 2 or not layouts or any(layout != layouts[0] for layout in layouts):
        return None
    root[:] = [each for each in root if each not in images or each in by_file[fitting[0]]]
    for part in root.findall(".//{*}TiffData"):
        del part[:]  # Planes that name no file are in this one.
    return ElementTree.tostring(root, encoding="unicode")


def _count_planes(images: list[Element]) -> int:
    parts = (part for image in images for part in image.iterfind(".//{*}TiffData"))
    return sum(int(part.get("PlaneCount", 1)) for part in parts)


def _layout(image: Element) -> list[dict[str, str]]:
    return [part.attrib for part in image.iterfind(".//{*}TiffData")]


_CCITT = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4)
# Their decoders refuse data that is longer than expected, where the others stop early.
_EXACT_SIZE_CODECS = (COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.PACKBITS)
# Writers pad even a tiny image to a whole strip of their usual size.
_USUAL_STRIP_ROWS = 512


def _decode_series(series: TiffPageSeries, data: bytes) -> NDArray[Any]:
    """Decode the strips or tiles, including the valid ones that tifffile gets wrong."""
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


_COLOUR_SAMPLES: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.ICCLAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_LAB = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB)
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
# libtiff applies orientations 1 to 4, and treats 5 to 8 as those, which leaves this to be done.
_ORIENTATION_AFTER_LIBTIFF = {5: 5, 6: 7, 7: 5, 8: 7}


class _ColourSpace:
    """How to show `stored_channels` samples a pixel, which may come from several pages."""

    def __init__(self, page: TiffPage, stored_channels: int) -> None:
        self.page = page
        self.photometric = (
            page.photometric if "PhotometricInterpretation" in page.tags else PHOTOMETRIC.MINISBLACK
        )
        self.orientation = page.tags.valueof("Orientation", 1)
        is_one_page = stored_channels == page.samplesperpixel
        if self.photometric == PHOTOMETRIC.PALETTE and not is_one_page:
            self.photometric = (
                PHOTOMETRIC.MINISBLACK
            )  # ImageJ's palette only tints a channel on screen.
        has_other_inks = (
            self.photometric == PHOTOMETRIC.SEPARATED and page.tags.valueof("InkSet", 1) != 1
        )
        if self.photometric not in _COLOUR_SAMPLES or has_other_inks:
            raise NotImplementedError(f"its photometric form is {self.photometric!r}")
        self.stored_colours = _COLOUR_SAMPLES[self.photometric]
        extras = stored_channels - self.stored_colours
        if extras < 0:
            raise NotImplementedError(f"it is {self.photometric!r} with {stored_channels} channels")

        is_grey = self.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        self.colours = 1 if is_grey else 3
        self.channels = self.colours + extras
        kinds = page.extrasamples[:extras] if is_one_page else ()
        self.alpha = next((self.colours + i for i, k in enumerate(kinds) if k in _ALPHAS), None)
        self.needs_channels = not is_one_page or (is_grey and extras > (self.alpha is not None))

        # RGB 565 has a depth for each sample, and tifffile widens them all to 8 bits.
        self.bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
        self.is_8bit = page.dtype in (np.bool, np.uint8) or self.photometric in (
            *_LAB,
            PHOTOMETRIC.PALETTE,
        )
        # tifffile turns YCbCr into RGB only inside ordinary JPEG data.
        is_jpeg = page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG
        self.needs_libtiff = self.photometric == PHOTOMETRIC.YCBCR and not is_jpeg
        if self.needs_libtiff and (extras or not self.is_8bit):
            raise NotImplementedError("it is YCbCr with more than three 8-bit samples")

    def from_libtiff(self, data: bytes, pages: list[int]) -> Raster:
        samples = np.stack([imagecodecs.tiff_decode(data, page, asrgb=True) for page in pages])
        orientation = _ORIENTATION_AFTER_LIBTIFF.get(self.orientation, 1)
        return Raster.stored(upright_samples(samples[..., :3], orientation), 3)

    def from_samples(self, samples: NDArray[Any]) -> Raster:
        """Show stored [slices, height, width, channels]."""
        samples = upright_samples(samples, self.orientation)
        if samples.dtype == np.bool:
            samples = samples.astype(np.uint8)
        bits = self.bits
        colour, extras = np.split(samples, [self.stored_colours], axis=-1)
        if self.photometric == PHOTOMETRIC.SEPARATED:
            samples = np.concatenate([_cmyk_to_rgb(colour, bits), extras], axis=-1)
        elif self.photometric == PHOTOMETRIC.PALETTE or self.photometric in _LAB:
            rgb = (
                self._lab_to_rgb(colour)
                if self.photometric in _LAB
                else self._look_up(colour[..., 0])
            )
            samples, bits = np.concatenate([rgb, _to_8bit(extras, bits)], axis=-1), 8
        premultiplied = EXTRASAMPLE.ASSOCALPHA in self.page.extrasamples
        raster = Raster.stored(
            samples, self.colours, bits=bits, alpha=self.alpha, premultiplied=premultiplied
        )
        return raster.inverted(bits) if self.photometric == PHOTOMETRIC.MINISWHITE else raster

    def _look_up(self, indices: NDArray[Any]) -> NDArray[np.uint8]:
        palette = np.asarray(self.page.colormap).T
        # Entries should be 16-bit, but some writers store 8-bit ones.
        colours = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        return colours.take(indices, axis=0)

    def _lab_to_rgb(self, samples: NDArray[Any]) -> NDArray[np.uint8]:
        lab = (samples >> self.bits - 8).astype(np.uint8)
        if self.photometric == PHOTOMETRIC.ICCLAB:
            lab[..., 1:] ^= 0x80  # Its a* and b* are offset by 128, where CIELAB's are signed.
        slices, height, width, _ = lab.shape
        image = Image.frombytes("LAB", (width, slices * height), lab.tobytes())
        return np.asarray(image.convert("RGB")).reshape(lab.shape)


def _cmyk_to_rgb(inks: NDArray[Any], bits: int) -> NDArray[Any]:
    full = peak(inks.dtype, bits)
    rgb: NDArray[Any] = (full - inks[..., :3]) * (1 - inks[..., 3:] / np.float32(full))
    return rgb.astype(inks.dtype)


def _to_8bit(samples: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    return np.asarray(np.rint(samples * (255 / peak(samples.dtype, bits))), np.uint8)
