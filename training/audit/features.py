"""What a frozen network's features say of each image: another label, or that it is an outlier."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from polyvote.common.arrays import Floats, Indices, Probabilities
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.detector import MAX_IMAGES, Detector
from polyvote.training.datasets.decoding import Image, PixelCache
from polyvote.training.hardware import Hardware
from polyvote.training.networks import Backbone
from polyvote.training.progress import Progress
from polyvote.training.recipes import Settings
from polyvote.training.ridge_head import RidgeRegression
from polyvote.training.ridge_member import FeaturePool, batch_size

_CHUNK_ROWS = 1024


@contextmanager
def pooled_features(
    images: Sequence[Image],
    cache: PixelCache,
    settings: Settings,
    backbone: Backbone,
    hardware: Hardware,
    home: Path,
    progress: Progress,
) -> Iterator[tuple[Floats, list[int]]]:
    """A row for each image, on disk, and the widths of its parts."""
    network, _ = backbone.build(settings, classes=2, seed=0)
    pool = FeaturePool.of(network, settings, backbone, hardware, home)
    known, side = backbone.architecture, settings.size
    preprocessing = Preprocessing(height=side, width=side, mean=known.mean, std=known.std)
    size = batch_size(preprocessing, hardware)

    def batches() -> Iterator[torch.Tensor]:
        for start in range(0, len(images), size):
            pixels = cache.read([image.slot for image in images[start : start + size]])
            inputs = torch.from_numpy(preprocessing.normalise(pixels))
            yield inputs.contiguous(memory_format=torch.channels_last)
            progress.update("Looking at the images", start + len(pixels), len(images))

    with pool.on_disk(batches(), home) as found:
        yield found


def out_of_fold(
    features: Floats, widths: Sequence[int], targets: Indices, folds: Indices
) -> Probabilities:
    regression = RidgeRegression(features, widths, targets, np.arange(len(targets)))
    return regression.fit(folds, np.ones(len(targets), bool)).out_of_fold


def doubt(answers: Probabilities, targets: Indices) -> tuple[Indices, Probabilities]:
    """For each image: the likeliest other class, and its share of it and the given one together."""
    rows, others = np.arange(len(targets)), answers.copy()
    others[rows, targets] = -1
    rivals = others.max(axis=1)
    return others.argmax(axis=1), rivals / (rivals + answers[rows, targets] + 1e-300)


def outlier_scores(features: Floats, folds: Indices) -> Floats:
    """Past 1, an image is unlike the other half of the folds. Zeros if those are too few."""
    scores, order = (
        np.zeros(len(folds), np.float32),
        np.random.default_rng(0).permutation(len(folds)),
    )
    halves = [order[folds[order] % 2 == side] for side in (0, 1)]
    # The second round leaves out the first one's outliers, which would vouch for their like.
    for _ in range(2):
        usual = [np.sort(half[scores[half] <= 1][:MAX_IMAGES]) for half in halves]
        for fitted, judged in zip(usual, halves[::-1], strict=True):
            if detector := Detector.fit(features[fitted], folds[fitted]):
                for rows in np.array_split(np.sort(judged), len(judged) // _CHUNK_ROWS + 1):
                    scores[rows] = detector.scores(features[rows])
    return scores
