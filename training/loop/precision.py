"""Mixed precision that leaves the stem in float32: its rounding errors reach every other layer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from polyvote.training.hardware import Hardware


@contextmanager
def mixed_precision(network: nn.Module, hardware: Hardware) -> Iterator[None]:
    """Autocast from the second weighted layer that each forward pass calls.

    Going by the calls suits any architecture, and nothing stays on the network to be exported.
    """
    if hardware.precision == "fp32":
        yield
        return
    layers_called = 0

    def start_pass(*_: object) -> None:
        nonlocal layers_called
        layers_called = 0
        torch.set_autocast_enabled(hardware.device, False)

    def start_layer(*_: object) -> None:
        nonlocal layers_called
        layers_called += 1
        if layers_called == 2:
            torch.set_autocast_enabled(hardware.device, True)

    with hardware.autocast(), ExitStack() as hooks:
        hooks.enter_context(network.register_forward_pre_hook(start_pass))
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(start_layer))
        yield
