"""The training loop for one network."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler, swa_utils

from polyvote.arrays import Indices, Probabilities, softmax
from polyvote.errors import TrainingError
from training.batches import even_batches, flip_at_random, load_batches, plan_epochs
from training.datasets import Dataset
from training.hardware import Hardware
from training.networks import head_parameters
from training.recipes import Recipe

# Enough for steady batch-norm statistics, however large the data set.
_STATISTICS_IMAGES = 2000


def fit(
    network: nn.Module,
    dataset: Dataset,
    images: Indices,
    recipe: Recipe,
    hardware: Hardware,
    seed: int,
    on_step: Callable[[float], None],
) -> None:
    """Train in place on the given images. `on_step` gets the share of the work that is done."""
    random = np.random.default_rng(seed)
    epochs = plan_epochs(images, recipe, random)
    batches = [batch for epoch in epochs for batch in epoch]
    network.to(hardware.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimiser = _optimiser(network, recipe)
    schedule = _schedule(optimiser, recipe, len(batches))

    for step, (inputs, targets) in enumerate(load_batches(dataset, batches, hardware.device), 1):
        with hardware.autocast():
            logits = network(flip_at_random(inputs) if recipe.flips else inputs)
            loss = nn.functional.cross_entropy(logits, targets)
        torch.autograd.backward(loss)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        # Once an epoch only: reading the loss makes the host wait for a GPU.
        if step % len(epochs[0]) == 0 and not math.isfinite(loss.item()):
            raise TrainingError("training diverged; try a lower --learning-rate")
        on_step(step / len(batches))

    # The running statistics trail the weights, badly so after a short run.
    sample = even_batches(random.permutation(images)[:_STATISTICS_IMAGES], recipe)
    with hardware.autocast():
        swa_utils.update_bn(load_batches(dataset, sample, hardware.device), network)
    network.eval()


@torch.inference_mode()
def predict(
    network: nn.Module, dataset: Dataset, images: Indices, recipe: Recipe, device: str
) -> Probabilities:
    """The network's float32 answers, of shape [images, classes]."""
    batches = load_batches(dataset, even_batches(images, recipe), device)
    return softmax(np.concatenate([network(inputs).cpu().numpy() for inputs, _ in batches]))


def _optimiser(network: nn.Module, recipe: Recipe) -> SGD:
    head = {id(parameter) for parameter in head_parameters(network)}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        rate = recipe.learning_rate * (recipe.head_rate_factor if id(parameter) in head else 1)
        decay = 0 if name.endswith("bias") else recipe.weight_decay
        groups.setdefault((rate, decay), []).append(parameter)
    settings = [
        {"params": parameters, "lr": rate, "weight_decay": decay}
        for (rate, decay), parameters in groups.items()
    ]
    return SGD(settings, momentum=recipe.momentum, fused=True)


def _schedule(optimiser: SGD, recipe: Recipe, steps: int) -> lr_scheduler.LRScheduler:
    if recipe.schedule == "constant":
        return lr_scheduler.ConstantLR(optimiser, factor=1)
    peaks = [group["lr"] for group in optimiser.param_groups]
    # One spare step, so that the last batch still has a rate to learn with.
    return lr_scheduler.OneCycleLR(optimiser, peaks, total_steps=steps + 1)
