"""One step of gradient descent, at the rate that the schedule gives."""

import math

import torch
from torch import nn

from polyvote.training.activations import parameter_factors
from polyvote.training.hardware import Hardware
from polyvote.training.loop.precision import mixed_precision
from polyvote.training.networks import head_parameters
from polyvote.training.recipes import Settings

# The one-cycle schedule (Smith 2018).
_RISE, _FIRST_RATE, _MOMENTUM_SWING = 0.3, 0.04, 0.05


class Stepper:
    def __init__(self, network: nn.Module, settings: Settings, hardware: Hardware) -> None:
        self._network, self._settings, self._hardware = network, settings, hardware
        network.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # fp16 would round small gradients to zero.
        self._scaler = torch.amp.GradScaler(hardware.device, enabled=hardware.precision == "fp16")
        groups = _parameter_groups(network, settings)
        self._peaks = [rate for rate, _ in groups]
        options = [{"params": found, "weight_decay": decay} for (_, decay), found in groups.items()]
        # Fused SGD leaves its momentum unset if the scaler skips the first step.
        self._optimiser = (
            torch.optim.Adam(options, fused=True)
            if settings.optimiser == "adam"
            else torch.optim.SGD(
                options, momentum=settings.momentum, fused=hardware.precision != "fp16"
            )
        )

    def step(self, inputs: torch.Tensor, targets: torch.Tensor, progress: float) -> torch.Tensor:
        """Learn from one batch and return its loss. `progress` runs from 0 to 1."""
        self._follow_schedule(progress)
        with mixed_precision(self._network, self._hardware):
            loss = nn.functional.cross_entropy(self._network(inputs), targets)
        torch.autograd.backward(self._scaler.scale(loss))
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()
        return loss.detach()

    def _follow_schedule(self, progress: float) -> None:
        rate, momentum = 1.0, self._settings.momentum
        if self._settings.schedule == "one_cycle":
            rising = progress < _RISE
            angle = progress / _RISE if rising else (1 - progress) / (1 - _RISE)
            height = (1 - math.cos(math.pi * angle)) / 2
            rate = height + rising * _FIRST_RATE * (1 - height)
            momentum += min(_MOMENTUM_SWING, momentum / 2, (1 - momentum) / 2) * (1 - 2 * height)
        for group, peak in zip(self._optimiser.param_groups, self._peaks, strict=True):
            group.update(lr=peak * rate, momentum=momentum)


def _parameter_groups(
    network: nn.Module, settings: Settings
) -> dict[tuple[float, float], list[nn.Parameter]]:
    """By their rate and weight decay."""
    factors: dict[nn.Parameter, tuple[float, float]] = dict(parameter_factors(network))
    head = set(head_parameters(network))
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        usual = settings.head_rate_factor if parameter in head else 1, not name.endswith("bias")
        rate, decay = factors.get(parameter, usual)
        key = settings.learning_rate * rate, settings.weight_decay * decay
        groups.setdefault(key, []).append(parameter)
    return groups
