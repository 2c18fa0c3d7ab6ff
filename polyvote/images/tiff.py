"""TIFF, with the stacks and channels of ImageJ and OME."""

import math

import numpy as np
import tifffile

from polyvote.common.errors import ImageError
from polyvote.images.quiet import raise_logged_errors
from polyvote.images.raster import Raster
from polyvote.images.reading import Reading
from polyvote.images.source import Header, Source
from polyvote.images.tiff_colour import Colouring
from polyvote.images.tiff_pages import check_embedded_images, find_series
from polyvote.images.tiff_strips import decode_series

# tifffile's letters: channels and samples of a pixel, then pages that nothing describes.
_CHANNEL_AXES, _UNNAMED_AXES = "CS", "IQ"


class Tiff(Source):
    def __init__(self, data: bytes, reading: Reading) -> None:
        self.data = data
        self.series = find_series(data)
        first = self.series[0]
        page = first.keyframe
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise NotImplementedError(f"its compression is {page.compression!r}")
        if page.dtype is None or page.dtype.kind not in "buif":
            raise NotImplementedError("its samples are not integers or real numbers")

        axes, self.shape = "I" + first.axes, (len(self.series), *first.shape)
        self.order, slices, channels = _arrange(axes, self.shape, reading)
        self.colouring = Colouring(page, channels)
        self.header = Header(
            width=self.shape[axes.index("X")],
            height=self.shape[axes.index("Y")],
            channels=self.colouring.channels,
            needs_channels=self.colouring.needs_channels,
            slices=slices,
            sample_bytes=page.dtype.itemsize,
            is_8bit=self.colouring.is_8bit,
        )

    def decode(self) -> Raster:
        header = self.header
        if self.colouring.needs_libtiff:
            pages = [page.index for series in self.series for page in series.pages if page]
            return self.colouring.from_libtiff(self.data, pages)
        for series in self.series:
            check_embedded_images(series, self.data)
        parts = [decode_series(series, self.data) for series in self.series]
        raise_logged_errors()
        samples = (np.stack(parts) if len(parts) > 1 else parts[0]).reshape(self.shape)
        shape = (header.slices, header.height, header.width, -1)
        return self.colouring.from_samples(samples.transpose(self.order).reshape(shape))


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
