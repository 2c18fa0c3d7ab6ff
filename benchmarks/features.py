"""What a frozen member's head reads, for trials that would be too slow with whole trainings."""

from itertools import batched

import numpy as np
import torch

from polyvote.common.concurrency import map_ahead
from polyvote.images.preprocessing import Preprocessing
from polyvote.training.hardware import set_up_hardware
from polyvote.training.networks import Backbones
from polyvote.training.recipes import find_recipe
from polyvote.training.ridge_member import FeaturePool, batch_size


def extractor(kind, home):
    """For a kind such as convnext-tiny:128. Returns a function from files' bytes to parts."""
    settings, hardware = find_recipe("default", mix=[kind]).settings_of(0), set_up_hardware("auto")
    backbone, side = Backbones()[settings], settings.size
    network, _ = backbone.build(settings, classes=2, seed=0)
    pool, known = FeaturePool.of(network, settings, backbone, hardware, home), backbone.architecture
    way = Preprocessing(height=side, width=side, mean=known.mean, std=known.std)

    def extract(files):
        batches = batched(map_ahead(way.decode, files), batch_size(way, hardware), strict=False)
        inputs = (torch.from_numpy(way.normalise(np.stack(batch))) for batch in batches)
        parts = [torch.cat(own) for own in zip(*map(pool, inputs), strict=True)]
        return torch.cat(parts, dim=1).numpy(), [part.shape[1] for part in parts]

    return extract
