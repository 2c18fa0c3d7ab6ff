"""What each decoder provides: first a header, which is checked, and only then the pixels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from PIL import Image

from polyvote.common.errors import ImageError
from polyvote.images.raster import Raster
from polyvote.images.reading import Reading

Size = tuple[int, int]  # width, height

# Decoders and resampling spend memory on each row and column, however few pixels those hold.
MAX_SIDE = 100_000
# A picture of `max_pixels` may be as deep as 16-bit RGBA. Stacks get the same number of bytes.
MAX_BYTES_PER_PIXEL = 8


@dataclass(frozen=True, kw_only=True)
class Header:
    """What a file holds, as far as can be told without decoding it."""

    width: int
    height: int
    channels: int
    needs_channels: bool = False  # the file does not say which channels make the picture
    slices: int = 1
    sample_bytes: int = 1
    is_8bit: bool = True

    @property
    def decoded_bytes(self) -> int:
        return self.width * self.height * self.slices * self.channels * self.sample_bytes

    def check_size(self, max_pixels: int) -> None:
        size = f"{self.width} x {self.height} pixels"
        if min(self.width, self.height, self.channels, self.slices) < 1:
            raise ImageError("truncated", "the file is damaged: its header declares no pixels")
        if self.width * self.height > max_pixels:
            raise ImageError("too_large", f"{size} is over the limit of {max_pixels:,} pixels")
        if max(self.width, self.height) > MAX_SIDE:
            raise ImageError("too_large", f"{size} is over the limit of {MAX_SIDE:,} a side")
        planes, needed = self.slices * self.channels, self.decoded_bytes
        if needed > (max_bytes := max_pixels * MAX_BYTES_PER_PIXEL):
            raise ImageError(
                "too_large",
                f"{planes} planes of {size} take {needed:,} bytes, over the limit of {max_bytes:,}",
            )

    def check_reading(self, reading: Reading) -> None:
        if self.slices > 1 and reading.stack is None:
            raise ImageError(
                "multi_page",
                f"the file is a stack of {self.slices} slices; send one of them, or use "
                "`train --stack max|mean` to project stacks (`--channels` if pages are channels)",
            )
        if self.needs_channels and reading.channels is None:
            raise ImageError(
                "multi_page",
                f"the file has {self.channels} separate channels; "
                "choose up to three with `train --channels`, such as `--channels 0,1`",
            )
        if reading.channels and max(reading.channels) >= self.channels:
            raise ImageError(
                "unsupported",
                f"--channels asks for channel {max(reading.channels)}, counting from 0, "
                f"but the file has only {self.channels}",
            )


class Source(ABC):
    """An opened file. A constructor takes the bytes and a `Reading`, and sets `header`."""

    header: Header

    def reduce(self, least_size: Size) -> None:  # noqa: B027 (optional for a decoder)
        """Allow `decode` to give as little as this upright size, where that saves time."""

    @abstractmethod
    def decode(self) -> Image.Image | Raster:
        """The upright picture: an L, LA, RGB or RGBA image, or a raster for anything more."""
