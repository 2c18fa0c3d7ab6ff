"""Feeds a network from images that stay on its device, so that a GPU never waits for the host."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from polyvote.common.arrays import Indices
from polyvote.images.preprocessing import Preprocessing
from polyvote.training.augmentations import augment
from polyvote.training.augmentations.augmented import look_up
from polyvote.training.imageset import ImageSet
from polyvote.training.loop.batches import Feed
from polyvote.training.recipes import Settings

_SHARE_OF_MEMORY = 0.25
_UPLOAD_IMAGES = 256
# What each of these augmentations does to an image [n, height, width, 3], with a chance of a half.
_MIRRORS: dict[str, tuple[Callable[[Tensor], Tensor], ...]] = {
    "flips": (lambda x: x.flip(1), lambda x: x.flip(2)),
    "turns": (lambda x: x.flip(1), lambda x: x.flip(2), lambda x: x.transpose(1, 2)),
}


class ResidentFeed(Feed):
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


def training_feed(
    plain: ImageSet,
    settings: Settings,
    preprocessing: Preprocessing,
    device: str,
    seed: int,
    free_bytes: int,
) -> Feed:
    """On the device if the images fit there, and their augmentation can be made there or ahead."""
    augmentation = look_up(settings.augmentation, settings.flips)
    images = augment(plain, settings.augmentation, seed=seed, flips=settings.flips)
    size = len(images.targets) * 3 * settings.size**2 * np.dtype(augmentation.dtype).itemsize
    kind = augmentation.kinds[0]
    if size > _SHARE_OF_MEMORY * free_bytes or (augmentation.fresh and kind not in _MIRRORS):
        return Feed(images, preprocessing, device)
    return ResidentFeed(plain if augmentation.fresh else images, preprocessing, device, kind, seed)
