"""Times a few steps of training."""

import time
from typing import NamedTuple

import torch

from polyvote.training.hardware import Hardware
from polyvote.training.loop.stepping import Stepper
from polyvote.training.networks import Blueprint
from polyvote.training.recipes import Settings

_TIMING_S = 0.5


class Pace(NamedTuple):
    seconds_per_image: float
    file_bytes: int


def measure_pace(
    blueprint: Blueprint, settings: Settings, hardware: Hardware, learned: int
) -> Pace:
    """`learned` counts the images to learn from, which may not fill a batch."""
    network, _ = blueprint.build(settings, classes=2, seed=0)
    stepper, device = Stepper(network.train(), settings, hardware), hardware.device
    images = max(2, min(settings.batch_size, learned))
    inputs = torch.randn(images, 3, settings.size, settings.size, device=device)
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    targets = torch.zeros(images, dtype=torch.long, device=device)
    steps: list[float] = []
    # The first step sets up kernels and memory, so there are always two.
    while len(steps) < 2 or sum(steps[1:]) < _TIMING_S:
        started = time.monotonic()
        stepper.step(inputs, targets, 0).item()
        steps.append(time.monotonic() - started)
    weights = sum(value.numel() for value in network.state_dict().values())
    return Pace(min(steps) / images, 4 * weights)
