"""Feeds a data set's decoded images to a network."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from polyvote.arrays import Indices
from polyvote.threads import map_ahead
from training.datasets import Dataset
from training.recipes import Recipe


def plan_epochs(
    images: Indices, recipe: Recipe, random: np.random.Generator
) -> list[list[Indices]]:
    """The images of each batch of each epoch."""
    if recipe.reshuffle:
        return [even_batches(random.permutation(images), recipe) for _ in range(recipe.epochs)]
    whole = max(1, len(images) // recipe.batch_size)
    order = random.permutation(images)[: whole * recipe.batch_size]
    return [np.array_split(order, whole)] * recipe.epochs


def even_batches(images: Indices, recipe: Recipe) -> list[Indices]:
    """Near-equal batches, since batch normalisation cannot work with a last batch of one."""
    count = min(math.ceil(len(images) / recipe.batch_size), len(images) // 2)
    return np.array_split(images, max(1, count))


def load_batches(
    dataset: Dataset, batches: Iterable[Indices], device: str
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Normalised channels-last images and their targets, read while the last batch is in use."""

    def load(batch: Indices) -> tuple[torch.Tensor, torch.Tensor]:
        images = torch.from_numpy(dataset.preprocessing.normalise(dataset.pixels(batch)))
        return images, torch.from_numpy(dataset.targets[batch])

    for images, targets in map_ahead(load, batches, ahead=2):
        yield images.to(device).contiguous(memory_format=torch.channels_last), targets.to(device)


def flip_at_random(images: torch.Tensor) -> torch.Tensor:
    """Mirror each image left to right and top to bottom, each with a chance of a half."""
    for axis in (2, 3):
        chosen = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        images = torch.where(chosen, images.flip(axis), images)
    return images.contiguous(memory_format=torch.channels_last)
