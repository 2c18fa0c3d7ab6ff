"""The modules that hold an activation's parameters, and run it for training or for export."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from polyvote.training.activations.piecewise import (
    NEGATIVE,
    POSITIVE,
    Piece,
    Shape,
    Terms,
    simplified,
)

Formula = Callable[..., Tensor]

_CPU_CHUNK_VALUES = 1 << 18
# A GPU pays for each launch, so its chunks only bound the temporary memory.
_GPU_CHUNK_VALUES = 1 << 23


class Multipliers(NamedTuple):
    """Multipliers on SGD's `lr` and `weight_decay` for one parameter."""

    lr: float = 1
    weight_decay: float = 1


class ParameterSpec(NamedTuple):
    """A parameter's starting values, [channels] or [rows, channels], and its multipliers."""

    start: Tensor
    multipliers: Multipliers = Multipliers()


class Learnable(nn.Module):
    """An activation with parameters for each channel, which is the input's second axis."""

    def __init__(self, parameters: Mapping[str, ParameterSpec]) -> None:
        super().__init__()
        self.multipliers = {name: spec.multipliers for name, spec in parameters.items()}
        for name, spec in parameters.items():
            self.register_parameter(name, nn.Parameter(spec.start))

    def forward(self, x: Tensor) -> Tensor:
        spread = (..., *[None] * (x.dim() - 2))
        formula, coefficients = self.lower(x, [each[spread] for each in self.parameters()])
        if torch.compiler.is_exporting():
            return formula(x, *coefficients)
        return recomputed(formula, x, *coefficients)

    def lower(self, x: Tensor, parameters: list[Tensor]) -> tuple[Formula, list[Tensor]]:
        """The cheapest formula that is right for x, and the coefficients to call it with."""
        raise NotImplementedError


class Elementwise(Learnable):
    """Computes `formula(x, *parameters)`."""

    def __init__(self, formula: Formula, **parameters: ParameterSpec) -> None:
        super().__init__(parameters)
        self.formula = formula

    def lower(self, x: Tensor, parameters: list[Tensor]) -> tuple[Formula, list[Tensor]]:
        return self.formula, parameters


class Piecewise(Learnable):
    """A ReLU plus the weighted shapes that `terms(max_input, *parameters)` lists."""

    def __init__(
        self, terms: Callable[..., Terms], max_input: float, **parameters: ParameterSpec
    ) -> None:
        super().__init__(parameters)
        self.terms = terms
        self.max_input = max_input

    def lower(self, x: Tensor, parameters: list[Tensor]) -> tuple[Formula, list[Tensor]]:
        terms = list(self.terms(self.max_input, *parameters))
        weights = _merge(terms, *_known_range(x))
        # A line and a ReLU, since PReLU's own backward pass is not vectorised.
        slope = weights.pop(NEGATIVE)
        weights[POSITIVE] = weights[POSITIVE] + 1 - slope
        return functools.partial(_add_pieces, torch.mul, list(weights)), [slope, *weights.values()]

    @torch.no_grad()
    def for_inference(self) -> Elementwise:
        """The same function, with its coefficients worked out once."""
        weights = _merge(list(self.terms(self.max_input, *self.parameters())), -math.inf, math.inf)
        slope = weights.pop(NEGATIVE)
        # Shapes that training never reached still have a weight of exactly zero.
        weights = {piece: weight for piece, weight in weights.items() if weight.any()}
        terms = {
            f"term{n}": ParameterSpec(each) for n, each in enumerate([slope, *weights.values()])
        }
        return Elementwise(functools.partial(_add_pieces, _prelu, list(weights)), **terms)


def for_inference(network: nn.Module) -> nn.Module:
    """A copy whose activations do none of training's work. The other weights are shared."""
    fixed = {id(m): m.for_inference() for m in network.modules() if isinstance(m, Piecewise)}
    shared = {id(weight): weight for weight in network.parameters()}
    return copy.deepcopy(network, {**shared, **fixed}).eval()


def parameter_multipliers(network: nn.Module) -> dict[nn.Parameter, Multipliers]:
    """The multipliers of every activation parameter in the network, and of no other."""
    return {
        layer.get_parameter(name): multipliers
        for layer in network.modules()
        if isinstance(layer, Learnable)
        for name, multipliers in layer.multipliers.items()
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


def recomputed(formula: Formula, x: Tensor, *coefficients: Tensor) -> Tensor:
    """`formula(x, *coefficients)`, worked out in the coefficients' type and returned in x's."""
    return _Recomputed.apply(formula, x, *coefficients)  # type: ignore[no-any-return]


class _Recomputed(torch.autograd.Function):
    """Activation checkpointing: many elementwise steps in the memory, and near the time, of one.

    Autograd would keep every step's result until the backward pass. Here only the input is kept,
    and the formula runs again. Both passes take a few images at a time, to stay in cache.
    """

    @staticmethod
    def forward(ctx: Any, formula: Formula, x: Tensor, *coefficients: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(x, *coefficients)
        y = torch.empty_like(x)
        with torch.autocast(x.device.type, enabled=False):
            for images in _chunks(x):
                y[images] = formula(x[images].to(coefficients[0].dtype), *coefficients)
        return y

    @staticmethod
    def backward(ctx: Any, y_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *coefficients = (saved.detach() for saved in ctx.saved_tensors)
        x_gradient = torch.empty_like(x)
        with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
            for coefficient in coefficients:
                coefficient.requires_grad_()
            for images in _chunks(x):
                chunk = x[images].to(coefficients[0].dtype).requires_grad_()
                ctx.formula(chunk, *coefficients).backward(y_gradient[images].to(chunk.dtype))
                x_gradient[images] = chunk.grad
        return None, x_gradient, *(coefficient.grad for coefficient in coefficients)


def _chunks(x: Tensor) -> Iterator[slice]:
    values = _CPU_CHUNK_VALUES if x.is_cpu else _GPU_CHUNK_VALUES
    step = max(1, values // x.shape[1:].numel())
    return (slice(start, start + step) for start in range(0, len(x), step))
