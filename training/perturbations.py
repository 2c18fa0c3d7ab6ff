"""Disturbs a trained network's weights, to get further members from it cheaply."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.random import Generator
from scipy.fft import dctn, idctn
from torch import nn

from polyvote.common.arrays import Floats
from polyvote.common.errors import InvalidInputError

Perturbation = Callable[[Floats, Generator], Floats]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CHANNEL_AXES = (0, 1)
_SIGMA_RANGE = (5e-4, 5e-3)
_SEARCH_STEPS = 7
_GOLDEN = (math.sqrt(5) - 1) / 2


def _drop(chance: float) -> Perturbation:
    return lambda values, random: values * (random.random(values.shape, np.float32) >= chance)


def _add_noise(sigma: float) -> Perturbation:
    return lambda values, random: values + sigma * random.standard_normal(values.shape, np.float32)


def _scale_by_noise(values: Floats, random: Generator) -> Floats:
    return values * (1 + 0.2 * random.standard_normal(values.shape, np.float32))


def _jitter(values: Floats, random: Generator) -> Floats:
    noise = random.random(values.shape, np.float32) - 0.5
    return np.asarray(values + noise * values.std(axis=_CHANNEL_AXES) / 4)


def _in_cosines(change: Perturbation) -> Perturbation:
    """Change the DCT of each kernel position's matrix of channels, except for its DC term."""

    def changed_weights(weights: Floats, random: Generator) -> Floats:
        if weights.ndim == 2:
            # The authors split a linear layer into single numbers, each its own DC term.
            return weights
        coefficients = dctn(weights, axes=_CHANNEL_AXES, norm="ortho")
        changed = change(coefficients, random)
        changed[0, 0] = coefficients[0, 0]
        return np.asarray(idctn(changed, axes=_CHANNEL_AXES, norm="ortho"))

    return changed_weights


PERTURBATIONS: dict[str, Perturbation] = {
    "dout": _drop(0.02),
    "dcta": _in_cosines(_drop(1 / 33)),
    "dctb": _in_cosines(_jitter),
    "pepa": _add_noise(0.002),
    "pepb": _scale_by_noise,
}
_KERNELS_ONLY = {"dcta", "dctb"}


def perturb(network: nn.Module, name: str, seed: int) -> None:
    """Change the convolution and linear weights in place, except frozen ones."""
    if name not in PERTURBATIONS:
        raise InvalidInputError(
            f"there is no perturbation {name[:40]!r}; choose from {', '.join(PERTURBATIONS)}"
        )
    _apply(PERTURBATIONS[name], network, (*_CONVOLUTIONS, nn.Linear), seed)


def add_kernel_noise(network: nn.Module, sigma: float, seed: int) -> None:
    """The original PEP: add N(0, sigma²) to the convolution kernels, in place."""
    _apply(_add_noise(sigma), network, _CONVOLUTIONS, seed)


def can_perturb(network: nn.Module, name: str) -> bool:
    """Whether any of the weights that it changes are not frozen."""
    linear = (nn.Linear,) if name in PERTURBATIONS.keys() - _KERNELS_ONLY else ()
    return bool(_learning_weights(network, (*_CONVOLUTIONS, *linear)))


def search_sigma(loss: Callable[[float], float]) -> float:
    """The sigma of least loss that a golden-section search finds. None is evaluated twice."""
    loss = cache(loss)
    low, high = _SIGMA_RANGE
    left, right = high - _GOLDEN * (high - low), low + _GOLDEN * (high - low)
    for _ in range(_SEARCH_STEPS):
        # A loss of NaN fails this test, and so leads towards less noise.
        if loss(right) < loss(left):
            best = right
            low, left, right = left, right, left + _GOLDEN * (high - left)
        else:
            best = left
            high, right, left = right, left, right - _GOLDEN * (right - low)
    return best


@torch.no_grad()
def _apply(
    change: Perturbation, network: nn.Module, layers: tuple[type[nn.Module], ...], seed: int
) -> None:
    """In NumPy, so that a seed gives the same weights on any device and in any memory format."""
    random = np.random.default_rng(seed)
    for weight in _learning_weights(network, layers):
        values = weight.float().contiguous().numpy(force=True)
        weight.copy_(torch.from_numpy(change(values, random)))


def _learning_weights(
    network: nn.Module, layers: tuple[type[nn.Module], ...]
) -> list[nn.Parameter]:
    """A frozen layer could never recover from being perturbed."""
    found = (each.get_parameter("weight") for each in network.modules() if isinstance(each, layers))
    return [weight for weight in found if weight.requires_grad]
