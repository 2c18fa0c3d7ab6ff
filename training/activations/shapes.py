"""The fixed shapes that MeLU and its relatives add to a ReLU, as sums of a few kinds of piece.

Every hat, wave and hinge is a sum of ramps, so those that share a knot merge into one `Clip`.
Ramps also suit the engines. They need no large offsets, which bf16 would round, and no scalar
operands, each of which takes one of the few registers that OpenVINO's fused kernels have.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import hardtanh

# The share of a dome's squared radius, at the rim, where the root gives way to a straight line.
_RIM = 1e-4


@dataclass(frozen=True)
class Ramp:
    """x, clipped to lie between zero and `end`."""

    end: float

    def __call__(self, x: Tensor) -> Tensor:
        if self == POSITIVE:
            return torch.relu(x)
        return hardtanh(x, min(0, self.end), max(0, self.end))

    def within(self, low: float, high: float) -> "Piece | None":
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

    def within(self, low: float, high: float) -> "Piece | None":
        nearest = [min(max(each, low), high) for each in self.centre]
        return None if math.dist(nearest, self.centre) > self.radius else self


@dataclass(frozen=True)
class One:
    def __call__(self, x: Tensor) -> Tensor:
        return torch.ones((), dtype=x.dtype, device=x.device)

    def within(self, low: float, high: float) -> "Piece | None":
        return self


Piece = Ramp | Dome | One
# Each piece with its factor.
Shape = list[tuple[Piece, float]]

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
