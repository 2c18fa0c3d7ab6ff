"""Brings batches of images to a network: from the host, or from the device's own memory."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from polyvote.common.arrays import Indices
from polyvote.common.concurrency import map_ahead
from polyvote.images.preprocessing import Preprocessing
from polyvote.training.augmentations import augment, find_augmentation
from polyvote.training.datasets.dataset import ImageSet
from polyvote.training.recipes import Settings

_SHARE_OF_MEMORY = 0.25
_UPLOAD_IMAGES = 256
# What each of these augmentations does to an image [n, height, width, 3], with a chance of a half.
_MIRRORS: dict[str, tuple[Callable[[Tensor], Tensor], ...]] = {
    "flips": (lambda x: x.flip(1), lambda x: x.flip(2)),
    "turns": (lambda x: x.flip(1), lambda x: x.flip(2), lambda x: x.transpose(1, 2)),
}


def sample_batches(images: int, settings: Settings, seed: int) -> Iterator[list[Indices]]:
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


class DataLoader:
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


class DeviceDataLoader(DataLoader):
    """Keeps the images on the device, so that a GPU never waits for the host."""

    def __init__(
        self, images: ImageSet, preprocessing: Preprocessing, device: str, kind: str, seed: int
    ) -> None:
        super().__init__(images, preprocessing, device)
        chunks = np.array_split(np.arange(len(self)), len(self) // _UPLOAD_IMAGES + 1)
        self._pixels = torch.cat([torch.from_numpy(images.pixels(c)).to(device) for c in chunks])
        self._targets = torch.from_numpy(images.targets).to(device)
        self._scale, self._shift = torch.tensor(preprocessing.scale_and_shift, device=device)
        self._mirrors = _MIRRORS.get(kind, ())
        self._random = torch.Generator(device).manual_seed(seed)

    def batches(
        self, batches: Iterable[Indices], epoch: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        listed = list(batches)
        order = torch.from_numpy(np.concatenate(listed)).to(self.device)
        for batch in torch.split(order, [len(each) for each in listed]):
            pixels = self._pixels[batch]
            for mirror in self._mirrors:
                coins = torch.rand(len(batch), 1, 1, 1, generator=self._random, device=self.device)
                pixels = torch.where(coins < 0.5, mirror(pixels), pixels)
            inputs = torch.addcmul(self._shift, pixels, self._scale).permute(0, 3, 1, 2)
            yield inputs.contiguous(memory_format=torch.channels_last), self._targets[batch]


def training_loader(
    plain: ImageSet,
    settings: Settings,
    preprocessing: Preprocessing,
    device: str,
    seed: int,
    free_bytes: int,
) -> DataLoader:
    """On the device if the images fit there, and their augmentation can be made there or ahead."""
    augmentation = find_augmentation(settings.augmentation, settings.flips)
    images = augment(plain, settings.augmentation, seed=seed, flips=settings.flips)
    size = len(images.targets) * 3 * settings.size**2 * np.dtype(augmentation.dtype).itemsize
    kind = augmentation.kinds[0]
    if size > _SHARE_OF_MEMORY * free_bytes or (augmentation.fresh and kind not in _MIRRORS):
        return DataLoader(images, preprocessing, device)
    return DeviceDataLoader(
        plain if augmentation.fresh else images, preprocessing, device, kind, seed
    )
