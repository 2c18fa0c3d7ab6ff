"""The modules that hold an activation's parameters, and run it for training or for export."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from polyvote.training.activations.recomputing import Formula, recomputed
from polyvote.training.activations.shapes import NEGATIVE, POSITIVE, Piece, Shape, simplified

Terms = Iterable[tuple[Shape, Tensor]]


class Factors(NamedTuple):
    """Multipliers on SGD's `lr` and `weight_decay` for one parameter."""

    rate: float = 1
    decay: float = 1


class Learned(NamedTuple):
    """A parameter's starting values, of shape [channels] or [rows, channels], and its factors."""

    start: Tensor
    factors: Factors = Factors()


class Learnable(nn.Module):
    """An activation with parameters for each channel, which is the input's second axis."""

    def __init__(self, parameters: Mapping[str, Learned]) -> None:
        super().__init__()
        self.factors = {name: learned.factors for name, learned in parameters.items()}
        for name, learned in parameters.items():
            self.register_parameter(name, nn.Parameter(learned.start))

    def forward(self, x: Tensor) -> Tensor:
        spread = (..., *[None] * (x.dim() - 2))
        formula, coefficients = self.lower(x, [each[spread] for each in self.parameters()])
        if _exporting():
            # By way of lists, so that the trace holds constants, and not how they were found.
            return formula(x, *(torch.tensor(each.tolist()).to(x) for each in coefficients))
        return recomputed(formula, x, *coefficients)

    def lower(self, x: Tensor, parameters: list[Tensor]) -> tuple[Formula, list[Tensor]]:
        """The cheapest formula that is right for x, and the coefficients to call it with."""
        raise NotImplementedError


class Direct(Learnable):
    """Computes `formula(x, *parameters)`."""

    def __init__(self, formula: Formula, **parameters: Learned) -> None:
        super().__init__(parameters)
        self.formula = formula

    def lower(self, x: Tensor, parameters: list[Tensor]) -> tuple[Formula, list[Tensor]]:
        return self.formula, parameters


class Shaped(Learnable):
    """A ReLU plus the weighted shapes that `terms(max_input, *parameters)` lists."""

    def __init__(
        self, terms: Callable[..., Terms], max_input: float, **parameters: Learned
    ) -> None:
        super().__init__(parameters)
        self.terms = terms
        self.max_input = max_input

    def lower(self, x: Tensor, parameters: list[Tensor]) -> tuple[Formula, list[Tensor]]:
        terms = list(self.terms(self.max_input, *parameters))
        base: Formula
        if _exporting():
            weights = _merge(terms, -math.inf, math.inf)
            base, slope = _prelu, weights.pop(NEGATIVE)
            # Shapes that training never reached still have a weight of exactly zero.
            weights = {piece: weight for piece, weight in weights.items() if weight.any()}
        else:
            weights = _merge(terms, *_known_range(x))
            # A line and a ReLU, since PReLU's own backward pass is not vectorised.
            base, slope = torch.mul, weights.pop(NEGATIVE)
            weights[POSITIVE] = weights[POSITIVE] + 1 - slope
        return functools.partial(_add_pieces, base, list(weights)), [slope, *weights.values()]


def parameter_factors(network: nn.Module) -> dict[nn.Parameter, Factors]:
    """The factors of every activation parameter in the network, and of no other."""
    return {
        layer.get_parameter(name): factors
        for layer in network.modules()
        if isinstance(layer, Learnable)
        for name, factors in layer.factors.items()
    }


def _known_range(x: Tensor) -> tuple[float, float]:
    """Reading it back from a GPU would make the host wait at every layer of every step."""
    if not x.is_cpu:
        return -math.inf, math.inf
    return x.detach().amin().item(), x.detach().amax().item()


def _merge(terms: Sequence[tuple[Shape, Tensor]], low: float, high: float) -> dict[Piece, Tensor]:
    """One weight for each piece that it takes to equal the terms from `low` to `high`."""
    # Weights out of range must get a gradient of zero: with none, SGD would skip their decay.
    zero = 0 * torch.stack([weight for _, weight in terms]).sum(0)
    weights: dict[Piece, Tensor] = {NEGATIVE: zero, POSITIVE: zero}
    for shape, weight in terms:
        for piece, factor in simplified(shape, low, high):
            weights[piece] = weights.get(piece, zero).add(weight, alpha=factor)
    return weights


def _add_pieces(
    base: Formula, pieces: Sequence[Piece], x: Tensor, slope: Tensor, *weights: Tensor
) -> Tensor:
    parts = [base(x, slope), *(piece(x) * w for piece, w in zip(pieces, weights, strict=True))]
    # In pairs: for one long chain OpenVINO holds every part at once, and runs out of registers.
    pairs = [functools.reduce(torch.add, parts[i : i + 2]) for i in range(0, len(parts), 2)]
    return functools.reduce(torch.add, pairs)


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.prelu(x, slope.flatten())


def _exporting() -> bool:
    return torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call, no-any-return]
