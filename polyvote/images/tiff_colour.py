"""The tags that say how a TIFF's samples are shown, which tifffile leaves to its caller."""

from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffPage

from polyvote.images.orientation import upright_samples
from polyvote.images.raster import Raster, peak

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


class Colouring:
    """How to show `stored_channels` samples a pixel, which may come from several pages."""

    def __init__(self, page: TiffPage, stored_channels: int) -> None:
        self.page = page
        self.form = (
            page.photometric if "PhotometricInterpretation" in page.tags else PHOTOMETRIC.MINISBLACK
        )
        self.orientation = page.tags.valueof("Orientation", 1)
        is_one_page = stored_channels == page.samplesperpixel
        if self.form == PHOTOMETRIC.PALETTE and not is_one_page:
            self.form = PHOTOMETRIC.MINISBLACK  # ImageJ's palette only tints a channel on screen.
        has_other_inks = self.form == PHOTOMETRIC.SEPARATED and page.tags.valueof("InkSet", 1) != 1
        if self.form not in _COLOUR_SAMPLES or has_other_inks:
            raise NotImplementedError(f"its photometric form is {self.form!r}")
        self.stored_colours = _COLOUR_SAMPLES[self.form]
        extras = stored_channels - self.stored_colours
        if extras < 0:
            raise NotImplementedError(f"it is {self.form!r} with {stored_channels} channels")

        is_grey = self.form in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        self.colours = 1 if is_grey else 3
        self.channels = self.colours + extras
        kinds = page.extrasamples[:extras] if is_one_page else ()
        self.alpha = next((self.colours + i for i, k in enumerate(kinds) if k in _ALPHAS), None)
        self.needs_channels = not is_one_page or (is_grey and extras > (self.alpha is not None))

        # RGB 565 has a depth for each sample, and tifffile widens them all to 8 bits.
        self.bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
        self.is_8bit = page.dtype in (np.bool, np.uint8) or self.form in (
            *_LAB,
            PHOTOMETRIC.PALETTE,
        )
        # tifffile turns YCbCr into RGB only inside ordinary JPEG data.
        is_jpeg = page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG
        self.needs_libtiff = self.form == PHOTOMETRIC.YCBCR and not is_jpeg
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
        if self.form == PHOTOMETRIC.SEPARATED:
            samples = np.concatenate([_cmyk_to_rgb(colour, bits), extras], axis=-1)
        elif self.form == PHOTOMETRIC.PALETTE or self.form in _LAB:
            rgb = self._lab_to_rgb(colour) if self.form in _LAB else self._look_up(colour[..., 0])
            samples, bits = np.concatenate([rgb, _to_8bit(extras, bits)], axis=-1), 8
        premultiplied = EXTRASAMPLE.ASSOCALPHA in self.page.extrasamples
        raster = Raster.stored(
            samples, self.colours, bits=bits, alpha=self.alpha, premultiplied=premultiplied
        )
        return raster.inverted(bits) if self.form == PHOTOMETRIC.MINISWHITE else raster

    def _look_up(self, indices: NDArray[Any]) -> NDArray[np.uint8]:
        palette = np.asarray(self.page.colormap).T
        # Entries should be 16-bit, but some writers store 8-bit ones.
        colours = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        return colours.take(indices, axis=0)

    def _lab_to_rgb(self, samples: NDArray[Any]) -> NDArray[np.uint8]:
        lab = (samples >> self.bits - 8).astype(np.uint8)
        if self.form == PHOTOMETRIC.ICCLAB:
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
