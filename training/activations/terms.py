"""The activations that add fixed shapes to a ReLU. `m` is the network's `max_input`."""

from torch import Tensor

from training.activations.layers import Terms
from training.activations.shapes import LEFT, RIGHT, Dome, Hat, Hinge

# Sign, centre and half-width, in units of m.
MELU_HATS = (-1, 2, 2), (1, 1, 1), (1, 3, 1)
_MELU8_HATS = *MELU_HATS, (1, 0.5, 0.5), (1, 1.5, 0.5), (1, 2.5, 0.5), (1, 3.5, 0.5)
# Centre and half-width of the crest. A trough of the same size follows it.
_GALU_WAVES = (1, 1), (0.5, 0.5), (2.5, 0.5)
# Centre and squared radius.
_DOMES = ((2, 2), 2), ((1, 1), 1), ((1, 3), 1), ((3, 1), 1), ((3, 3), 1)
_SPLASH_KNOTS = 1, 2, 2.5


def melu(m: float, a: Tensor, c: Tensor) -> Terms:
    """MeLU with k = 4 or k = 8, as `c` has three rows or seven."""
    return [(LEFT, -a), *_hats(m, c)]


def galu(m: float, a: Tensor, c: Tensor) -> Terms:
    """GaLU, or small GaLU if `c` has one row."""
    return [(LEFT, -a), *_waves(m, c)]


def symmetric_melu(m: float, r: Tensor, a: Tensor, c: Tensor, mirrored: Tensor) -> Terms:
    return [(RIGHT, r - 1), *melu(m, a, c), *_hats(-m, mirrored)]


def symmetric_galu(m: float, r: Tensor, a: Tensor, c: Tensor, mirrored: Tensor) -> Terms:
    return [(RIGHT, r - 1), *galu(m, a, c), *_waves(-m, mirrored)]


def melu_galu(m: float, p: Tensor, q: Tensor, galus: Tensor, melus: Tensor) -> Terms:
    """`galus` and `melus` each hold an `a` and then three rows of `c`."""
    galus, melus = p * galus, q * melus
    return [(RIGHT, p + q - 1), *galu(m, galus[0], galus[1:]), *melu(m, melus[0], melus[1:])]


def melu2d(m: float, a: Tensor, c: Tensor) -> Terms:
    return [(LEFT, -a), *zip((Dome(*dome, m) for dome in _DOMES), c, strict=True)]


def splash(m: float, z: Tensor, a: Tensor, b: Tensor) -> Terms:
    yield RIGHT, z - 1
    for knot, falling, rising in zip(_SPLASH_KNOTS, a, b, strict=True):
        yield Hinge(knot * m, -1), falling
        yield Hinge(-knot * m, 1), rising


def _hats(m: float, c: Tensor) -> Terms:
    for (sign, centre, width), weight in zip(_MELU8_HATS, c, strict=False):
        yield _hat(m, centre, width), sign * weight


def _waves(m: float, c: Tensor) -> Terms:
    for (centre, width), weight in zip(_GALU_WAVES, c, strict=False):
        yield _hat(m, centre, width), weight
        yield _hat(m, centre + 2 * width, width), -weight


def _hat(m: float, centre: float, width: float) -> Hat:
    """A negative `m` mirrors it."""
    return Hat(*sorted([(centre - width) * m, (centre + width) * m]))
