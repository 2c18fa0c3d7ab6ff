"""Every activation by name, with its formula and starting values, and how a network draws them.

In formulas, `hardtanh` stands for `clamp`, since its backward pass is several times as fast.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import hardtanh, softplus

from polyvote.common.errors import TrainingError
from polyvote.training.activations import piecewise
from polyvote.training.activations.layers import Elementwise, Multipliers, ParameterSpec, Piecewise
from polyvote.training.activations.piecewise import Terms

# Keeps SRS's divisors from zero. It starts with none under 0.9.
_SRS_FLOOR = 0.01
_MAX_EXPONENT = 40

Start = float | Sequence[float]


def srelu(x: Tensor, al: Tensor, tl: Tensor, ar: Tensor, tr: Tensor) -> Tensor:
    return x + (1 - al) * torch.relu(tl - x) + (ar - 1) * torch.relu(x - tr)


def aplu(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    hinges = (slope * torch.relu(knot - x) for slope, knot in zip(a, b, strict=True))
    return sum(hinges, torch.relu(x))


def flexible_melu(m: float, x: Tensor, a: Tensor, c: Tensor, centres: Tensor) -> Tensor:
    y = torch.relu(x) - a * torch.relu(-x)
    for (sign, _, width), weight, centre in zip(piecewise.MELU_HATS, c, centres, strict=True):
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


@dataclass(frozen=True)
class ReluSite:
    """What an activation needs to know about the ReLU that it replaces."""

    channels: int
    max_input: float
    random: np.random.Generator
    inplace: bool = False

    def parameter(self, start: Start, lr: float = 1, weight_decay: float = 1) -> ParameterSpec:
        """A parameter that starts the same in every channel. A list gives it several rows."""
        values = torch.tensor(start, dtype=torch.float32)[..., None]
        return ParameterSpec(
            values.repeat_interleave(self.channels, -1), Multipliers(lr, weight_decay)
        )

    def rescaled(self, **starts: Start) -> dict[str, ParameterSpec]:
        """Parameters whose published gradients lack a factor of `max_input`.

        SGD multiplies the weight decay by the learning rate too, so that is scaled up to match.
        """
        m = self.max_input
        return {name: self.parameter(start, 1 / m, m) for name, start in starts.items()}


def _elementwise(
    formula: Callable[..., Tensor], **starts: Start
) -> Callable[[ReluSite], nn.Module]:
    return lambda site: Elementwise(
        formula, **{name: site.parameter(s) for name, s in starts.items()}
    )


def _melu_like(listing: Callable[..., Terms], **starts: Start) -> Callable[[ReluSite], nn.Module]:
    return lambda site: Piecewise(listing, site.max_input, **site.rescaled(**starts))


def _srelu_layer(site: ReluSite) -> nn.Module:
    return _elementwise(srelu, al=0, tl=0, ar=1, tr=site.max_input)(site)


def _aplu_layer(site: ReluSite) -> nn.Module:
    knots = torch.tensor(
        site.random.uniform(0, site.max_input, (3, site.channels)), dtype=torch.float32
    )
    slopes = site.parameter([0] * 3, lr=1 / site.max_input, weight_decay=0.001)
    return Elementwise(aplu, a=slopes, b=ParameterSpec(knots, Multipliers(weight_decay=0.001)))


def _flexible_melu_layer(site: ReluSite) -> nn.Module:
    parameters = site.rescaled(
        a=0, c=[0] * 3, centres=[centre for _, centre, _ in piecewise.MELU_HATS]
    )
    return Elementwise(partial(flexible_melu, site.max_input), **parameters)


def _melu2d_layer(site: ReluSite) -> nn.Module:
    return Piecewise(
        piecewise.melu2d, site.max_input, a=site.parameter(0), c=site.parameter([0] * 5)
    )


def _splash_layer(site: ReluSite) -> nn.Module:
    slow = partial(site.parameter, lr=1 / site.max_input)
    return Piecewise(piecewise.splash, site.max_input, z=slow(1), a=slow([0] * 3), b=slow([0] * 3))


ACTIVATIONS: dict[str, Callable[[ReluSite], nn.Module]] = {
    "relu": lambda site: nn.ReLU(site.inplace),
    "leaky_relu": lambda site: nn.LeakyReLU(0.01, site.inplace),
    "elu": lambda site: nn.ELU(1, site.inplace),
    "prelu": lambda site: Piecewise(piecewise.prelu, site.max_input, a=site.parameter(0)),
    "srelu": _srelu_layer,
    "aplu": _aplu_layer,
    "melu4": _melu_like(piecewise.melu, a=0, c=[0] * 3),
    "melu8": _melu_like(piecewise.melu, a=0, c=[0] * 7),
    "galu": _melu_like(piecewise.galu, a=0, c=[0] * 3),
    "small_galu": _melu_like(piecewise.galu, a=0, c=[0]),
    "flexible_melu": _flexible_melu_layer,
    "symmetric_melu": _melu_like(piecewise.symmetric_melu, r=1, a=0, c=[0] * 3, mirrored=[0] * 3),
    "symmetric_galu": _melu_like(piecewise.symmetric_galu, r=1, a=0, c=[0] * 3, mirrored=[0] * 3),
    "melu_galu": _melu_like(piecewise.melu_galu, p=0.5, q=0.5, galus=[0] * 4, melus=[0] * 4),
    "melu2d": _melu2d_layer,
    "splash": _splash_layer,
    "tanelu": _elementwise(tanelu, a=0),
    "pdelu": _elementwise(pdelu, a=0.1),
    "swish": lambda site: nn.SiLU(),
    "learnable_swish": lambda site: Elementwise(swish, a=site.parameter(0.1, lr=0.1)),
    "learnable_mish": _elementwise(mish, a=0.1),
    "srs": _elementwise(srs, a=5, b=3),
    "soft_learnable": _elementwise(soft_learnable, a=1),
    "soft_learnable2": _elementwise(soft_learnable, a=2, b=1),
}


def replace_activations(
    network: nn.Module, size: int, *, pool: Sequence[str], seed: int, max_input: float = 255
) -> list[str]:
    """Replace in place, and return the names drawn, in the order that the network applies them."""
    if not pool or not set(pool) <= ACTIVATIONS.keys():
        raise TrainingError(
            f"cannot draw activations from {list(pool)}; choose among {', '.join(ACTIVATIONS)}"
        )
    if not 0 < max_input < math.inf:
        raise TrainingError(f"max_input must be a positive number, not {max_input}")
    inputs = _relu_inputs(network, size)
    random = np.random.default_rng(seed)
    names = [pool[index] for index in random.integers(len(pool), size=len(inputs))]
    drawn: dict[nn.Module, nn.Module] = {}
    for (relu, x), name in zip(inputs.items(), names, strict=True):
        layer = ACTIVATIONS[name](ReluSite(x.shape[1], max_input, random, relu.inplace))
        drawn[relu] = layer.to(x.device).train(relu.training)
    for path, module in list(network.named_modules(remove_duplicate=False)):
        if module in drawn:
            network.set_submodule(path, drawn[module])
    return names


@torch.no_grad()
def _relu_inputs(network: nn.Module, size: int) -> dict[nn.ReLU, Tensor]:
    """What each ReLU module is given when the network sees one blank image."""
    paths = {module: path for path, module in network.named_modules()}
    inputs: dict[nn.ReLU, Tensor] = {}

    def note(relu: nn.ReLU, arguments: tuple[Tensor]) -> None:
        if relu in inputs:
            raise TrainingError(
                f"the network applies its ReLU {paths[relu]!r} in several places, "
                "so they cannot each get an activation of their own"
            )
        inputs[relu] = arguments[0]

    hooks = [each.register_forward_pre_hook(note) for each in paths if isinstance(each, nn.ReLU)]
    modes = {module: module.training for module in paths}
    try:
        # In eval mode, which leaves the batch-norm statistics alone.
        network.eval()(next(network.parameters()).new_zeros(1, 3, size, size))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    if not inputs:
        raise TrainingError("the network has no ReLU module to replace; try resnet50")
    return inputs
