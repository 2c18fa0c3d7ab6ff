"""The activations that add fixed shapes to a ReLU. `m` is the network's `max_input`."""

import math

from torch import Tensor

from polyvote.training.activations.layers import Terms
from polyvote.training.activations.shapes import NEGATIVE, POSITIVE, Dome, hat, hinge

# Sign, centre and half-width, in units of m.
MELU_HATS = (-1, 2, 2), (1, 1, 1), (1, 3, 1)
_MELU8_HATS = *MELU_HATS, (1, 0.5, 0.5), (1, 1.5, 0.5), (1, 2.5, 0.5), (1, 3.5, 0.5)
# Centre and half-width of the crest. A trough of the same size follows it.
_GALU_WAVES = (1, 1), (0.5, 0.5), (2.5, 0.5)
# The centre's two coordinates, and the squared radius.
_DOMES = (2, 2, 2), (1, 1, 1), (1, 3, 1), (3, 1, 1), (3, 3, 1)
_SPLASH_KNOTS = 1, 2, 2.5


def prelu(m: float, a: Tensor) -> Terms:
    yield [(NEGATIVE, 1)], a


def melu(m: float, a: Tensor, c: Tensor) -> Terms:
    """MeLU with k = 4 or k = 8, as `c` has three rows or seven."""
    return [*prelu(m, a), *_hats(m, c)]


def galu(m: float, a: Tensor, c: Tensor) -> Terms:
    """GaLU, or small GaLU if `c` has one row."""
    return [*prelu(m, a), *_waves(m, c)]


def symmetric_melu(m: float, r: Tensor, a: Tensor, c: Tensor, mirrored: Tensor) -> Terms:
    return [*_scaled_relu(r), *melu(m, a, c), *_hats(-m, mirrored)]


def symmetric_galu(m: float, r: Tensor, a: Tensor, c: Tensor, mirrored: Tensor) -> Terms:
    return [*_scaled_relu(r), *galu(m, a, c), *_waves(-m, mirrored)]


def melu_galu(m: float, p: Tensor, q: Tensor, galus: Tensor, melus: Tensor) -> Terms:
    """`galus` and `melus` each hold an `a` and then three rows of `c`."""
    galus, melus = p * galus, q * melus
    return [*_scaled_relu(p + q), *galu(m, galus[0], galus[1:]), *melu(m, melus[0], melus[1:])]


def melu2d(m: float, a: Tensor, c: Tensor) -> Terms:
    yield from prelu(m, a)
    for (p, q, square), weight in zip(_DOMES, c, strict=True):
        yield [(Dome((p * m, q * m), math.sqrt(square) * m), 1)], weight


def splash(m: float, z: Tensor, a: Tensor, b: Tensor) -> Terms:
    yield from _scaled_relu(z)
    for knot, falling, rising in zip(_SPLASH_KNOTS, a, b, strict=True):
        yield hinge(knot * m), falling
        yield hinge(-knot * m), rising


def _scaled_relu(slope: Tensor) -> Terms:
    yield [(POSITIVE, 1)], slope - 1


def _hats(m: float, c: Tensor) -> Terms:
    """A negative `m` mirrors them, as it does the waves."""
    for (sign, centre, width), weight in zip(_MELU8_HATS, c, strict=False):
        yield hat(centre * m, width * abs(m)), sign * weight


def _waves(m: float, c: Tensor) -> Terms:
    for (centre, width), weight in zip(_GALU_WAVES, c, strict=False):
        yield hat(centre * m, width * abs(m)), weight
        yield hat((centre + 2 * width) * m, width * abs(m)), -weight
