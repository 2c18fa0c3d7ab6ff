"""The activations that are computed as written: the smooth ones, and those whose knots move.

`hardtanh` stands for `clamp` on large tensors, since its backward pass is several times as fast.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import hardtanh, softplus

from polyvote.training.activations.terms import MELU_HATS

# Keeps SRS's divisors from zero. It starts with none under 0.9.
_SRS_FLOOR = 0.01
_MAX_EXPONENT = 40


def srelu(x: Tensor, al: Tensor, tl: Tensor, ar: Tensor, tr: Tensor) -> Tensor:
    return x + (1 - al) * torch.relu(tl - x) + (ar - 1) * torch.relu(x - tr)


def aplu(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    hinges = (slope * torch.relu(knot - x) for slope, knot in zip(a, b, strict=True))
    return sum(hinges, torch.relu(x))


def flexible_melu(m: float, x: Tensor, a: Tensor, c: Tensor, centres: Tensor) -> Tensor:
    y = torch.relu(x) - a * torch.relu(-x)
    for (sign, _, width), weight, centre in zip(MELU_HATS, c, centres, strict=True):
        # A climb and a descent. Going by the distance from the centre would round a small x away.
        along, half = x - (centre - width) * m, width * m
        y = y + sign * weight * (hardtanh(along, 0, half) - hardtanh(along - half, 0, half))
    return y


def tanelu(x: Tensor, a: Tensor) -> Tensor:
    return torch.relu(x) + a * torch.tanh(x)


def pdelu(x: Tensor, a: Tensor) -> Tensor:
    # The tenth power by squaring, which is several times as fast as `pow`.
    square = hardtanh(1 + 0.1 * x, 0, 1).square()
    return torch.relu(x) + a * (square.square().square() * square - 1)


def swish(x: Tensor, a: Tensor) -> Tensor:
    return x * torch.sigmoid(a * x)


def mish(x: Tensor, a: Tensor) -> Tensor:
    # tanh(softplus(ax)), with one exponential where that has two and a logarithm.
    square = torch.sigmoid(-a * x).square()
    return x * (1 - square) / (1 + square)


def srs(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    a, b = a.clamp(min=_SRS_FLOOR), b.clamp(min=_SRS_FLOOR)
    exponent = hardtanh(x * (-1 / b), -_MAX_EXPONENT, _MAX_EXPONENT)
    return x / hardtanh(x * (1 / a) + exponent.exp(), _SRS_FLOOR, math.inf)


def soft_learnable(x: Tensor, a: Tensor, b: Tensor | None = None) -> Tensor:
    return torch.relu(x) - a * torch.relu(math.log(2) - softplus(x if b is None else b * x))
