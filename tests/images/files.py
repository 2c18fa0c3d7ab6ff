"""One small picture, and the means to save it in every way that users do."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps
from pydicom import Dataset, FileMetaDataset, encaps, uid

from polyvote.common.errors import ImageError
from polyvote.images import read_image

HEIGHT, WIDTH = 32, 48
_down, _across = np.meshgrid(np.linspace(0, 1, HEIGHT), np.linspace(0, 1, WIDTH), indexing="ij")
# Smooth, so that lossy formats keep it, and unlike each of its turns and mirror images.
RGB = np.rint(255 * np.dstack([_across, _down, (1 - _across) * (1 - _down)])).astype(np.uint8)
GREY = np.rint(255 * (0.7 * _across + 0.3 * _down)).astype(np.uint8)
ALPHA = GREY[::-1]


def deepen(pixels, bits=16, dtype=np.uint16):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(dtype)


def on_white(pixels, alpha):
    opacity = np.atleast_3d(alpha) / 255
    return np.atleast_3d(pixels) * opacity + 255 * (1 - opacity)


def as_viewed(pixels, orientation):
    image = Image.fromarray(pixels)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags.tobytes()


def assert_shows(data, expected, reading=None, *, within=1, **options):
    """No sample of the decoded file is further than `within` from grey or RGB `expected`."""
    pixels = read_image(data, reading, **options)
    assert (pixels.dtype, pixels.shape) == (np.uint8, (*expected.shape[:2], 3))
    np.testing.assert_allclose(pixels.astype(float) - np.atleast_3d(expected), 0, atol=within)


def assert_refused(data, code, match=None, reading=None, **options):
    with pytest.raises(ImageError, match=match) as caught:
        read_image(data, reading, **options)
    assert caught.value.code == code


def saved(picture, format_name, **options):
    file = io.BytesIO()
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    image.save(file, format_name, **options)
    return file.getvalue()


def tiff(*pages, byteorder=None, bigtiff=False, imagej=False, ome=False, **options):
    """Each of `pages` is an array, or an array and options of its own."""
    file = io.BytesIO()
    with tifffile.TiffWriter(
        file, byteorder=byteorder, bigtiff=bigtiff, imagej=imagej, ome=ome
    ) as writer:
        for page in pages:
            samples, own = page if isinstance(page, tuple) else (page, {})
            writer.write(samples, **options, **own)
    return file.getvalue()


def retagged(data, **values):
    file = io.BytesIO(data)
    with tifffile.TiffFile(file) as opened:
        for name, value in values.items():
            opened.pages.first.tags[name].overwrite(value)
    return file.getvalue()


def png(samples, depth, *, before=(), after=(), size=None):
    """Pillow writes few of PNG's forms. `before` and `after` are chunks around the pixels."""
    height, width, channels = np.atleast_3d(samples).shape
    bits = np.unpackbits(samples.astype(">u2").reshape(height, -1, 1).view(np.uint8), axis=-1)
    rows = np.packbits(bits[..., -depth:].reshape(height, -1), axis=-1)
    colour_type = 3 if b"PLTE" in dict(before) else {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBB3x", *(size or (width, height)), depth, colour_type)
    pixels = zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes())
    chunks = [(b"IHDR", header), *before, (b"IDAT", pixels), *after, (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)
        for kind, body in chunks
    )


def heic(*pictures, mode="RGB", **options):
    file, heif = io.BytesIO(), pillow_heif.HeifFile()
    for pixels in pictures:
        heif.add_frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    heif.save(file, quality=95, chroma=444, **options)
    return file.getvalue()


def dicom(samples, form="MONOCHROME2", bits=None, syntax=uid.ExplicitVRLittleEndian, **elements):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    bits = bits or 8 * samples.itemsize
    dataset.set_pixel_data(samples, form, bits, generate_instance_uid=False)
    if syntax == uid.RLELossless:
        dataset.compress(syntax, generate_instance_uid=False)
    elif syntax == uid.ExplicitVRBigEndian:
        dataset.PixelData = samples.byteswap().tobytes()
    elif syntax.is_compressed:
        dataset.PixelData = encaps.encapsulate([_compress(samples, bits, syntax)])
        dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.update(elements)
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def _compress(samples, bits, syntax):
    if syntax in uid.JPEG2000TransferSyntaxes:
        return imagecodecs.jpeg2k_encode(samples, codecformat="j2k", bitspersample=bits, mct=False)
    stored = samples.view(f"u{samples.itemsize}") & (2**bits - 1)
    if syntax in uid.JPEGLSTransferSyntaxes:
        return imagecodecs.jpegls_encode(stored)
    if syntax == uid.JPEGLosslessSV1:
        return imagecodecs.jpeg8_encode(stored, lossless=True, bitspersample=bits)
    return imagecodecs.jpeg8_encode(stored, level=100, bitspersample=bits)
