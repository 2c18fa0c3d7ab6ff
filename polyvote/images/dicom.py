"""DICOM: stored values in the units of the modality. Display windows are left out of it."""

import io
import re
import zlib
from dataclasses import replace
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import Dataset, encaps, filereader, uid
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut, convert_color_space
from pydicom.pixels.utils import pixel_array

from polyvote.common.errors import ImageError
from polyvote.images.decoder import Decoder, Header
from polyvote.images.raster import Raster, Reading

MAX_INFLATED_BYTES = 256 << 20
_META_GROUP = 2
_PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# What pydicom cannot decode without further packages, some of them under the GPL.
_CODECS: dict[str, Any] = {
    uid.JPEGExtended12Bit: imagecodecs.jpeg8_decode,
    uid.JPEGLossless: imagecodecs.jpeg8_decode,
    uid.JPEGLosslessSV1: imagecodecs.jpeg8_decode,
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
}
# For data without a meta group, by whether its VRs are implicit and it is little-endian.
_PLAIN_SYNTAXES: dict[tuple[bool | None, bool | None], uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_JPEG_COLOUR_MARKER = re.compile(rb"\xff\xe0..JFIF|\xff\xee..Adobe", re.DOTALL)
_JPEG_START_OF_SCAN = b"\xff\xda"


class Dicom(Decoder):
    def __init__(self, data: bytes, reading: Reading) -> None:
        if data[128:132] != b"DICM":
            data = data.removeprefix(b"DICM")
        _check_inflated_size(data)
        self.dataset = dataset = pydicom.dcmread(io.BytesIO(data), force=True)
        if not dataset.file_meta.get("TransferSyntaxUID"):
            dataset.file_meta.TransferSyntaxUID = _PLAIN_SYNTAXES[dataset.original_encoding]
        if not any(name in dataset for name in _PIXEL_ELEMENTS):
            kind = uid.UID(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.SOPClassUID)
            if dataset and "Rows" not in dataset and "Image" not in kind.name:
                raise ImageError("not_an_image", f"the DICOM file holds no image: {kind.name:.80}")
            raise EOFError("its pixel data is missing")
        self.photometric = dataset.PhotometricInterpretation
        self.bits = int(dataset.get("BitsStored", dataset.BitsAllocated))
        self.is_signed = bool(dataset.get("PixelRepresentation"))
        is_palette = self.photometric == "PALETTE COLOR"
        if dataset.SamplesPerPixel != (3 if self.photometric.startswith(("RGB", "YBR")) else 1):
            raise NotImplementedError(
                f"it is {self.photometric} with {dataset.SamplesPerPixel} samples"
            )
        self.header = Header(
            width=int(dataset.Columns),
            height=int(dataset.Rows),
            channels=3 if is_palette else int(dataset.SamplesPerPixel),
            slices=int(dataset.get("NumberOfFrames") or 1),
            sample_bytes=max(1, int(dataset.BitsAllocated) // 8),
            is_8bit=is_palette or (self.bits <= 8 and not self.is_signed),
        )

    def decode(self) -> Raster:
        header, dataset = self.header, self.dataset
        codec = _CODECS.get(dataset.file_meta.TransferSyntaxUID)
        samples = self._decode_frames(codec) if codec else pixel_array(dataset)
        samples = samples.reshape(
            header.slices, header.height, header.width, dataset.SamplesPerPixel
        )
        if self.photometric == "PALETTE COLOR":
            rgb = apply_color_lut(samples[..., 0], dataset)[..., :3]
            return Raster.stored((rgb >> 8 if rgb.max() > 255 else rgb).astype(np.uint8), 3)
        padded = _find_padding(samples, dataset)
        if not padded.any():
            return self._in_modality_units(samples)
        outside = np.asarray(padded.all(axis=(0, 3)))
        raster = self._in_modality_units(self._fill_padding(samples, padded, outside))
        return replace(raster, padding=outside)

    def _fill_padding(
        self, samples: NDArray[Any], padded: NDArray[np.bool], outside: NDArray[np.bool]
    ) -> NDArray[Any]:
        """Replace padding with values that move neither the range nor a projection's maximum."""
        real = samples[~padded]
        if not real.size:
            return np.zeros_like(samples)
        is_negative = (self.photometric == "MONOCHROME1") != (_rescaling(self.dataset)[0] < 0)
        filled = np.where(padded, real.max() if is_negative else real.min(), samples)
        filled[:, outside] = np.quantile(real, 0.5, method="lower")
        return filled

    def _in_modality_units(self, samples: NDArray[Any]) -> Raster:
        header, dataset, bits = self.header, self.dataset, self.bits
        if dataset.get("ModalityLUTSequence") and not header.is_8bit:
            samples = apply_modality_lut(samples, dataset)
            bits = dataset.ModalityLUTSequence[0].LUTDescriptor[2]
        raster = Raster.stored(samples, header.channels, bits=bits)
        if self.photometric == "MONOCHROME1":
            raster = raster.inverted(bits)
        slope, intercept = _rescaling(dataset)
        if header.is_8bit or (slope, intercept) == (1, 0):
            return raster
        return raster.rescaled(slope, intercept)

    def _decode_frames(self, codec: Any) -> NDArray[Any]:
        header, dataset = self.header, self.dataset
        frames = encaps.generate_frames(dataset.PixelData, number_of_frames=header.slices)
        # A buffer of the declared size refuses a frame that claims to be larger.
        frame_bytes = header.width * header.height * dataset.SamplesPerPixel * header.sample_bytes
        numbered = zip(range(header.slices), frames, strict=True)
        samples = np.stack(
            [
                codec(frame, out=bytearray(frame_bytes), **self._colour_options(frame))
                for _, frame in numbered
            ]
        )
        samples = samples.astype(f"{'i' if self.is_signed else 'u'}{header.sample_bytes}")
        unused = 8 * samples.itemsize - self.bits
        samples = samples << unused >> unused  # Extends the sign, which JPEG knows nothing of.
        if (
            self.photometric.startswith("YBR_FULL")
            and dataset.file_meta.TransferSyntaxUID != uid.JPEGExtended12Bit
        ):
            samples = convert_color_space(samples, "YBR_FULL", "RGB")
        return np.asarray(samples)

    def _colour_options(self, frame: bytes) -> dict[str, str]:
        """libjpeg assumes YCbCr where no marker says otherwise, but there the label decides."""
        if (
            self.photometric != "RGB"
            or self.dataset.file_meta.TransferSyntaxUID != uid.JPEGExtended12Bit
        ):
            return {}
        if _JPEG_COLOUR_MARKER.search(frame, 0, frame.find(_JPEG_START_OF_SCAN)):
            return {}
        return {"colorspace": "RGB", "outcolorspace": "RGB"}


def _find_padding(samples: NDArray[Any], dataset: Dataset) -> NDArray[np.bool]:
    """Which stored grey samples only fill the rectangle around the field of view."""
    is_float = samples.dtype.kind == "f"
    prefix = {4: "Float", 8: "DoubleFloat"}[samples.itemsize] if is_float else ""
    value = dataset.get(f"{prefix}PixelPaddingValue")
    if value is None or dataset.SamplesPerPixel != 1:
        return np.zeros((), np.bool)
    limit = dataset.get(f"{prefix}PixelPaddingRangeLimit")
    ends = np.array([value, value if limit is None else limit])
    if np.isnan(ends).any():
        return np.asarray(np.isnan(samples))
    if not is_float:  # Writers confuse the signed and unsigned forms of these 16-bit elements.
        ends = ends.astype(f"{samples.dtype.kind}2")
    return np.asarray((samples >= ends.min()) & (samples <= ends.max()))


def _rescaling(dataset: Dataset) -> tuple[float, float]:
    """The slope and intercept, which an enhanced file keeps in its functional groups."""
    groups = [
        *dataset.get("SharedFunctionalGroupsSequence", ()),
        *dataset.get("PerFrameFunctionalGroupsSequence", ()),
    ]
    items = [item for each in groups for item in each.get("PixelValueTransformationSequence", ())]
    found = {
        (float(item.get("RescaleSlope") or 1), float(item.get("RescaleIntercept") or 0))
        for item in items or [dataset]
    }
    if len(found) > 1:
        raise NotImplementedError("each of its frames has a rescale slope of its own")
    return found.pop()


def _check_inflated_size(data: bytes) -> None:
    """A deflated file hides its header, and pydicom would inflate it without limit."""
    file = io.BytesIO(data)
    filereader.read_preamble(file, force=True)
    meta = filereader.read_dataset(
        file, False, True, stop_when=lambda tag, *_: tag.group != _META_GROUP
    )
    if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return
    inflater, inflated = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while block := file.read(1 << 13):
        inflated += len(inflater.decompress(block))
        if inflated > MAX_INFLATED_BYTES:
            raise ImageError(
                "too_large", f"it inflates to over the limit of {MAX_INFLATED_BYTES:,} bytes"
            )
