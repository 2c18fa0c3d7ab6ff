"""Every activation by name, with its starting values and the pace at which it learns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from polyvote.training.activations import formulas, terms
from polyvote.training.activations.layers import Direct, Factors, Learned, Shaped, Terms

Start = float | Sequence[float]


@dataclass(frozen=True)
class Place:
    """What an activation needs to know about the ReLU that it replaces."""

    channels: int
    max_input: float
    random: np.random.Generator
    inplace: bool = False

    def learned(self, start: Start, rate: float = 1, decay: float = 1) -> Learned:
        """A parameter that starts the same in every channel. A list gives it several rows."""
        values = torch.tensor(start, dtype=torch.float32)[..., None]
        return Learned(values.repeat_interleave(self.channels, -1), Factors(rate, decay))

    def paced(self, **starts: Start) -> dict[str, Learned]:
        """Parameters whose published gradients lack a factor of `max_input`.

        SGD multiplies the decay by the rate too, so the decay gets back what the rate gives up.
        """
        m = self.max_input
        return {name: self.learned(start, 1 / m, m) for name, start in starts.items()}


def _direct(formula: Callable[..., torch.Tensor], **starts: Start) -> Callable[[Place], nn.Module]:
    return lambda at: Direct(formula, **{name: at.learned(s) for name, s in starts.items()})


def _melu_like(listing: Callable[..., Terms], **starts: Start) -> Callable[[Place], nn.Module]:
    return lambda at: Shaped(listing, at.max_input, **at.paced(**starts))


def _srelu(at: Place) -> nn.Module:
    return _direct(formulas.srelu, al=0, tl=0, ar=1, tr=at.max_input)(at)


def _aplu(at: Place) -> nn.Module:
    knots = torch.tensor(at.random.uniform(0, at.max_input, (3, at.channels)), dtype=torch.float32)
    slopes = at.learned([0] * 3, rate=1 / at.max_input, decay=0.001)
    return Direct(formulas.aplu, a=slopes, b=Learned(knots, Factors(decay=0.001)))


def _flexible_melu(at: Place) -> nn.Module:
    parameters = at.paced(a=0, c=[0] * 3, centres=[centre for _, centre, _ in terms.MELU_HATS])
    return Direct(partial(formulas.flexible_melu, at.max_input), **parameters)


def _melu2d(at: Place) -> nn.Module:
    return Shaped(terms.melu2d, at.max_input, a=at.learned(0), c=at.learned([0] * 5))


def _splash(at: Place) -> nn.Module:
    slow = partial(at.learned, rate=1 / at.max_input)
    return Shaped(terms.splash, at.max_input, z=slow(1), a=slow([0] * 3), b=slow([0] * 3))


ACTIVATIONS: dict[str, Callable[[Place], nn.Module]] = {
    "relu": lambda at: nn.ReLU(at.inplace),
    "leaky_relu": lambda at: nn.LeakyReLU(0.01, at.inplace),
    "elu": lambda at: nn.ELU(1, at.inplace),
    "prelu": lambda at: Shaped(terms.prelu, at.max_input, a=at.learned(0)),
    "srelu": _srelu,
    "aplu": _aplu,
    "melu4": _melu_like(terms.melu, a=0, c=[0] * 3),
    "melu8": _melu_like(terms.melu, a=0, c=[0] * 7),
    "galu": _melu_like(terms.galu, a=0, c=[0] * 3),
    "small_galu": _melu_like(terms.galu, a=0, c=[0]),
    "flexible_melu": _flexible_melu,
    "symmetric_melu": _melu_like(terms.symmetric_melu, r=1, a=0, c=[0] * 3, mirrored=[0] * 3),
    "symmetric_galu": _melu_like(terms.symmetric_galu, r=1, a=0, c=[0] * 3, mirrored=[0] * 3),
    "melu_galu": _melu_like(terms.melu_galu, p=0.5, q=0.5, galus=[0] * 4, melus=[0] * 4),
    "melu2d": _melu2d,
    "splash": _splash,
    "tanelu": _direct(formulas.tanelu, a=0),
    "pdelu": _direct(formulas.pdelu, a=0.1),
    "swish": lambda at: nn.SiLU(),
    "learnable_swish": lambda at: Direct(formulas.swish, a=at.learned(0.1, rate=0.1)),
    "learnable_mish": _direct(formulas.mish, a=0.1),
    "srs": _direct(formulas.srs, a=5, b=3),
    "soft_learnable": _direct(formulas.soft_learnable, a=1),
    "soft_learnable2": _direct(formulas.soft_learnable, a=2, b=1),
}
