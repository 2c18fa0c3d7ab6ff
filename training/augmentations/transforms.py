"""Changes of geometry and colour, each of which needs one image and no other."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from polyvote.common.arrays import Pixels
from polyvote.training.datasets.dataset import Levels


class Draw(NamedTuple):
    """One augmented copy to be made: of which image, of what kind, and with what randomness."""

    original: int
    kind: str
    random: np.random.Generator
    """Its own, so that the image does not depend on the rest of the batch."""


BatchTransform = Callable[[Sequence[Draw], Levels], Levels]
"""Makes a batch of augmented copies, given their draws and the pixels of their originals."""


def saturate(levels: NDArray[Any]) -> Pixels:
    return levels if levels.dtype == np.uint8 else levels.round().clip(0, 255).astype(np.uint8)


_SMALLEST_CROP, _LIGHT_CHANGE, _TINT_CHANGE = 0.7, 0.2, 0.07
_CONTRAST_CURVE = saturate(255 * (np.arange(256) / 255 - 0.3) / 0.4)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_TINTS = np.array(
    [(20, -20, 20), (-20, 20, 20), (5, 0, 50), (50, 0, -10), (50, 0, -100)], np.float32
)


def _left_right(image: Pixels, random: Generator) -> Pixels:
    return image[:, ::-1] if random.random() < 0.5 else image


def _up_down(image: Pixels, random: Generator) -> Pixels:
    return image[::-1] if random.random() < 0.5 else image


def _flips(image: Pixels, random: Generator) -> Pixels:
    return _up_down(_left_right(image, random), random)


def _turns(image: Pixels, random: Generator) -> Pixels:
    """Any of the eight ways to lay a square down. Another shape has only the four of `flips`."""
    turned = random.random() < 0.5 and image.shape[0] == image.shape[1]
    return _flips(image.swapaxes(0, 1) if turned else image, random)


def _scale(image: Pixels, random: Generator) -> Pixels:
    return _warp(image, np.eye(2) * random.uniform(1, 1.2))


def _rotate(image: Pixels, random: Generator) -> Pixels:
    return _warp(image, _rotation(random.uniform(-10, 10)))


def _shift(image: Pixels, random: Generator) -> Pixels:
    return _warp(image, np.eye(2), random.uniform(-5, 5, 2))


def _shear(image: Pixels, random: Generator) -> Pixels:
    return _warp(image, _shearing(*random.uniform(0, 30, 2)))


def _affine(image: Pixels, random: Generator) -> Pixels:
    turn, slant = random.uniform(-30, 30, 2)
    shift = random.uniform(-2, 2, 2) * image.shape[1::-1] / 32
    return _warp(image, _rotation(turn) @ _shearing(slant, 0), shift)


def _jitter(image: Pixels, random: Generator) -> Pixels:
    """A crop, and the changes of light and stain that lie between one day and the next."""
    source, share = Image.fromarray(image), random.uniform(_SMALLEST_CROP, 1)
    corner = random.uniform(0, 1 - share, 2) * source.size
    box = *corner, *np.minimum(corner + np.multiply(share, source.size), source.size)
    cropped = np.asarray(source.resize(source.size, Image.Resampling.BICUBIC, box), np.float32)
    contrast, brightness = 1 + random.uniform(-_LIGHT_CHANGE, _LIGHT_CHANGE, 2)
    # Grey images stay grey, since no colour will ever be seen in them.
    is_grey = bool((image == image[..., :1]).all())
    tint = 1 + random.uniform(-_TINT_CHANGE, _TINT_CHANGE, 1 if is_grey else 3)
    gain, mean = (brightness * tint).astype(np.float32), cropped.mean()
    return saturate(((cropped - mean) * np.float32(contrast) + mean) * gain)


def _contrast(image: Pixels, random: Generator) -> Pixels:
    return _CONTRAST_CURVE.take(image)


def _sharpen(image: Pixels, random: Generator) -> Pixels:
    """Only the brightness, so that edges get no coloured fringes."""
    luma = image @ _LUMA
    detail = luma - gaussian_filter(luma, sigma=1, mode="nearest", radius=2)
    return saturate(image + 2 * detail[..., None])


def _tint(image: Pixels, random: Generator) -> Pixels:
    return saturate(image + random.choice(_TINTS))


def _rotation(degrees: float) -> NDArray[np.float64]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])


def _shearing(x_degrees: float, y_degrees: float) -> NDArray[np.float64]:
    x_slope, y_slope = np.tan(np.radians([x_degrees, y_degrees]))
    return np.array([[1, x_slope], [y_slope, 1]])


def _warp(image: Pixels, matrix: NDArray[np.float64], shift: ArrayLike = 0) -> Pixels:
    """Apply `matrix` about the centre and then `shift`, both in (x, y). Gaps are black."""
    source = Image.fromarray(image)
    centre = np.array(source.size) / 2
    # Pillow wants the map from each new pixel back to where it came from.
    back = np.linalg.inv(matrix)
    terms = np.column_stack([back, centre - back @ (centre + shift)]).ravel().tolist()
    warped = source.transform(source.size, Image.Transform.AFFINE, terms, Image.Resampling.BILINEAR)
    return np.asarray(warped)


_TRANSFORMS: dict[str, Callable[[Pixels, Generator], Pixels]] = {
    "left-right": _left_right,
    "up-down": _up_down,
    "flips": _flips,
    "turns": _turns,
    "scale": _scale,
    "rotate": _rotate,
    "shift": _shift,
    "shear": _shear,
    "affine": _affine,
    "jitter": _jitter,
    "contrast": _contrast,
    "sharpen": _sharpen,
    "tint": _tint,
}
MIRRORING = frozenset({"left-right", "up-down", "flips", "turns", "auto"})


def transform(draws: Sequence[Draw], originals: Levels) -> Levels:
    pairs = zip(draws, saturate(originals), strict=True)
    return np.stack([_TRANSFORMS[draw.kind](image, draw.random) for draw, image in pairs])
