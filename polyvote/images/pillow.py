"""The everyday formats, which Pillow decodes."""

import io
from typing import ClassVar

from PIL import (
    AvifImagePlugin,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    WebPImagePlugin,
)

from polyvote.common.errors import ImageError
from polyvote.images.orientation import exif_orientation, is_sideways, upright_image
from polyvote.images.raster import Raster
from polyvote.images.reading import Reading
from polyvote.images.source import Header, Size, Source


class PillowSource(Source):
    # Calling the plugin, not `Image.open`, rules out other formats and Pillow's own size limit.
    plugin: ClassVar[type[ImageFile.ImageFile]]

    def __init__(self, data: bytes, reading: Reading) -> None:
        self.data, file = data, io.BytesIO(data)
        try:
            self.image = image = self.plugin(file)
        except Image.DecompressionBombError as error:
            raise ImageError("too_large", str(error)) from error
        except (OSError, SyntaxError) as error:
            if str(error).startswith(("cannot handle", "Unsupported")):
                raise NotImplementedError(error) from error
            raise
        self.header_bytes = file.tell()
        if getattr(image, "is_animated", False):
            raise ImageError("multi_page", "the file is an animation; send one frame of it")
        colours = "L" if image.mode in ("1", "L", "LA", "I;16") else "RGB"
        self.mode = colours + "A" if image.has_transparency_data else colours
        self.header = Header(width=image.width, height=image.height, channels=len(self.mode))

    def decode(self) -> Image.Image | Raster:
        self.image.decodermaxblock = len(self.data)
        self.image.load()
        image = self.image if self.image.mode == self.mode else self.image.convert(self.mode)
        return upright_image(image, exif_orientation(self.image))


class Jpeg(PillowSource):
    """Further pictures in the file (MPO) are previews and gain maps, and are passed over."""

    plugin = JpegImagePlugin.JpegImageFile

    def reduce(self, least_size: Size) -> None:
        width, height = least_size
        sideways = is_sideways(exif_orientation(self.image))
        self.image.draft(None, (height, width) if sideways else (width, height))

    def decode(self) -> Image.Image | Raster:
        # An unfinished copy may be padded with zeros, which libjpeg would decode as pixels.
        if self.data.rfind(b"\xff\xd9", self.header_bytes) < 0:
            raise EOFError("its end marker is missing")
        return super().decode()


class Gif(PillowSource):
    plugin = GifImagePlugin.GifImageFile

    def decode(self) -> Image.Image | Raster:
        # An animation that was cut after its first frame would pass for a still.
        if not self.data.rstrip(b"\0\r\n").endswith(b"\0;"):
            raise EOFError("its end marker is missing")
        return super().decode()


class Avif(PillowSource):
    plugin = AvifImagePlugin.AvifImageFile


class WebP(PillowSource):
    plugin = WebPImagePlugin.WebPImageFile
