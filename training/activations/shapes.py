"""The fixed shapes that MeLU and its relatives add to a ReLU, each with a weight per channel.

Over a batch's range of values most shapes are zero or a straight line. `within` says so, as a sum
of simpler shapes that is exactly equal there.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

# How close to a dome's rim, in squared height, the root gives way to a straight line.
_RIM = 1e-4


class Shape(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def within(self, low: float, high: float) -> dict["Shape", float]: ...


@dataclass(frozen=True)
class Constant:
    def __call__(self, x: Tensor) -> Tensor:
        return x.new_ones(())

    def within(self, low: float, high: float) -> dict[Shape, float]:
        return {self: 1}


@dataclass(frozen=True)
class Hinge:
    """Zero up to the knot, then rising with slope 1 to the right (side 1) or the left (-1)."""

    knot: float
    side: int

    def __call__(self, x: Tensor) -> Tensor:
        return torch.relu(_less(x, self.knot) if self.side > 0 else self.knot - x)

    def within(self, low: float, high: float) -> dict[Shape, float]:
        if self.knot == 0 or low <= self.knot <= high:
            return {self: 1}
        if self.side * (low - self.knot) < 0:
            return {}
        return {RIGHT: self.side, LEFT: -self.side, Constant(): -self.side * self.knot}


RIGHT, LEFT = Hinge(0, 1), Hinge(0, -1)


@dataclass(frozen=True)
class Hat:
    """A triangle with slopes 1 and -1, standing between two points."""

    start: float
    end: float

    def __call__(self, x: Tensor) -> Tensor:
        # Not width - |x - centre|, which would round a small x away.
        return torch.relu(torch.minimum(_less(x, self.start), self.end - x))

    def within(self, low: float, high: float) -> dict[Shape, float]:
        centre = (self.start + self.end) / 2
        if high < centre:
            return Hinge(self.start, 1).within(low, high)
        if low > centre:
            return Hinge(self.end, -1).within(low, high)
        return {self: 1}


@dataclass(frozen=True)
class Dome:
    """Half a ball over the plane of a channel and the next one. Lengths are in units of `unit`."""

    centre: tuple[float, float]
    squared_radius: float
    unit: float

    def __call__(self, x: Tensor) -> Tensor:
        u, v = x / self.unit, x.roll(-1, 1) / self.unit
        p, q = self.centre
        square = torch.relu(self.squared_radius - (u - p).square() - (v - q).square())
        # The root, except at the very rim, where its slope would be infinite.
        return self.unit * square / square.clamp(min=_RIM).sqrt()

    def within(self, low: float, high: float) -> dict[Shape, float]:
        nearest = [min(max(each, low / self.unit), high / self.unit) for each in self.centre]
        return {} if math.dist(nearest, self.centre) ** 2 > self.squared_radius else {self: 1}


def _less(x: Tensor, amount: float) -> Tensor:
    return x - amount if amount else x
