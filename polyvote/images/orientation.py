"""The eight orientations that EXIF and TIFF share."""

from typing import Any

from numpy.typing import NDArray
from PIL import ExifTags, Image

# For each stored orientation, the move that makes it upright.
_MOVES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def exif_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken EXIF is common, and viewers show such a photo as it is stored.
        return 1


def is_sideways(orientation: int) -> bool:
    return orientation in (5, 6, 7, 8)


def upright_image(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_MOVES[orientation]) if orientation in _MOVES else image


def upright_samples(samples: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn [slices, height, width, channels] without copying."""
    down = -1 if orientation in (3, 4, 6, 7) else 1
    across = -1 if orientation in (2, 3, 7, 8) else 1
    samples = samples[:, ::down, ::across]
    return samples.swapaxes(1, 2) if is_sideways(orientation) else samples
