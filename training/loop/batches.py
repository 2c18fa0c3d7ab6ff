"""Feeds images to a network."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from polyvote.common.arrays import Indices
from polyvote.common.concurrency import map_ahead
from polyvote.images.preprocessing import Preprocessing
from polyvote.training.imageset import ImageSet
from polyvote.training.recipes import Settings


def plan_epochs(images: int, settings: Settings, seed: int) -> Iterator[list[Indices]]:
    """The images of each batch, for one epoch after another without end."""
    random = np.random.default_rng(seed)
    whole = max(1, images // settings.batch_size)
    fixed = np.array_split(random.permutation(images)[: whole * settings.batch_size], whole)
    while True:
        yield even_batches(random.permutation(images), settings) if settings.reshuffle else fixed


def even_batches(images: Indices, settings: Settings) -> list[Indices]:
    """Near-equal batches, since batch normalisation cannot work with a last batch of one."""
    count = min(math.ceil(len(images) / settings.batch_size), len(images) // 2)
    return np.array_split(images, max(1, count))


class Feed:
    def __init__(self, images: ImageSet, preprocessing: Preprocessing, device: str) -> None:
        self.images, self.preprocessing, self.device = images, preprocessing, device

    def __len__(self) -> int:
        return len(self.images.targets)

    def batches(
        self, batches: Iterable[Indices], epoch: int = 0
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Normalised channels-last images and their targets, made while the last are in use."""
        targets = self.images.targets

        def load(batch: Indices) -> tuple[torch.Tensor, torch.Tensor]:
            inputs = self.preprocessing.normalise(self.images.pixels(batch, epoch))
            return torch.from_numpy(inputs), torch.from_numpy(targets[batch])

        for inputs, wanted in map_ahead(load, batches, ahead=2):
            inputs = inputs.to(self.device).contiguous(memory_format=torch.channels_last)
            yield inputs, wanted.to(self.device)
