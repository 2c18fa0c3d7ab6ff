"""Puts a randomly drawn activation wherever a network has a ReLU."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from polyvote.common.errors import TrainingError
from polyvote.training.activations.table import ACTIVATIONS, Place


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
        layer = ACTIVATIONS[name](Place(x.shape[1], max_input, random, relu.inplace))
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
