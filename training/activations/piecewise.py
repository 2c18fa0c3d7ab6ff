"""MeLU and its relatives: a ReLU plus fixed shapes, each a sum of a few kinds of piece.

Every hat, wave and hinge is a sum of ramps, so those that share a knot merge into one `Ramp`.
Ramps also suit the engines. They need no large offsets, which bf16 would round, and no scalar
operands, each of which takes one of the few registers that OpenVINO's fused kernels have.

`m` is the network's `max_input`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import hardtanh

# The share of a dome's squared radius, at the rim, where the root gives way to a straight line.
_RIM = 1e-4

# Sign, centre and half-width, in units of m.
MELU_HATS = (-1, 2, 2), (1, 1, 1), (1, 3, 1)
_MELU8_HATS = *MELU_HATS, (1, 0.5, 0.5), (1, 1.5, 0.5), (1, 2.5, 0.5), (1, 3.5, 0.5)
# Centre and half-width of the crest. A trough of the same size follows it.
_GALU_WAVES = (1, 1), (0.5, 0.5), (2.5, 0.5)
# The centre's two coordinates, and the squared radius.
_DOMES = (2, 2, 2), (1, 1, 1), (1, 3, 1), (3, 1, 1), (3, 3, 1)
_SPLASH_KNOTS = 1, 2, 2.5


@dataclass(frozen=True)
class Ramp:
    """x, clipped to lie between zero and `end`."""

    end: float

    def __call__(self, x: Tensor) -> Tensor:
        if self == POSITIVE:
            return torch.relu(x)
        return hardtanh(x, min(0, self.end), max(0, self.end))

    def within(self, low: float, high: float) -> Piece | None:
        """The simplest piece that equals this one from `low` to `high`, or None for zero."""
        if self.end > 0:
            return POSITIVE if high <= self.end else self
        return NEGATIVE if low >= self.end else self


@dataclass(frozen=True)
class Dome:
    """Half a ball over the plane of a channel and the next one."""

    centre: tuple[float, float]
    radius: float

    def __call__(self, x: Tensor) -> Tensor:
        own, following = ((x - each).square() for each in self.centre)
        top = self.radius**2
        square = torch.relu(top - own - following.roll(-1, 1))
        # The root, except at the very rim, where its slope would be infinite.
        return square / hardtanh(square, _RIM * top, top).sqrt()

    def within(self, low: float, high: float) -> Piece | None:
        nearest = [min(max(each, low), high) for each in self.centre]
        return None if math.dist(nearest, self.centre) > self.radius else self


@dataclass(frozen=True)
class One:
    def __call__(self, x: Tensor) -> Tensor:
        return torch.ones((), dtype=x.dtype, device=x.device)

    def within(self, low: float, high: float) -> Piece | None:
        return self


Piece = Ramp | Dome | One
# Each piece with its factor.
Shape = list[tuple[Piece, float]]
Terms = Iterable[tuple[Shape, Tensor]]

POSITIVE, NEGATIVE = Ramp(math.inf), Ramp(-math.inf)


def hat(centre: float, width: float) -> Shape:
    """max(width - |x - centre|, 0), which must not straddle zero."""
    side = math.copysign(1, centre)
    knots = (centre - width, -side), (centre, 2 * side), (centre + width, -side)
    return [(Ramp(knot), factor) for knot, factor in knots if knot]


def hinge(knot: float) -> Shape:
    """The distance to the knot on zero's side of it, and nothing beyond."""
    side = math.copysign(1, knot)
    opposite = NEGATIVE if knot > 0 else POSITIVE
    return [(One(), abs(knot)), (Ramp(knot), -side), (opposite, -side)]


def simplified(shape: Shape, low: float, high: float) -> Shape:
    """Exactly the same from `low` to `high`, without the knots and domes that lie outside."""
    factors: dict[Piece, float] = defaultdict(float)
    for piece, factor in shape:
        if simpler := piece.within(low, high):
            factors[simpler] += factor
    return [(piece, factor) for piece, factor in factors.items() if factor]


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
