"""Gives a network a ridge head: pools the features of every image, and fits the head to them."""

import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from polyvote.common.arrays import Floats, Indices, Probabilities
from polyvote.common.files import hash_bytes
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.detector import Detector
from polyvote.training.augmentations import augment
from polyvote.training.data_loaders import DataLoader
from polyvote.training.datasets.dataset import by_turns
from polyvote.training.datasets.folds import NOT_LEARNED, cluster_folds
from polyvote.training.datasets.training_data import TrainingData
from polyvote.training.feature_cache import FeatureCache
from polyvote.training.hardware import Hardware, mixed_precision
from polyvote.training.networks import Backbone
from polyvote.training.networks.pooling import Pooling, find_stages
from polyvote.training.recipes import NetworkSpec, Settings
from polyvote.training.ridge_head import RidgeHead, RidgeRegression

_MIN_CLASS_IMAGES = 5  # to learn from, however short the time
_CPU_BATCH_PIXELS = 8 * 224**2  # more falls out of the processor's cache
_GPU_BATCH = 64
_CACHE_BYTES = 2 << 30


class RidgeMember(NamedTuple):
    head: RidgeHead
    answers: Probabilities
    """For each image of the data set, from a fit that did not learn it. Zeros if there is none."""
    strict_answers: Probabilities
    """The same, from fits that did not learn its look-alikes either."""
    learned: Indices
    views: float
    detector: Detector | None


@dataclass
class FeaturePool:
    """Pools features, and keeps count of the work that no cache could spare it."""

    extract: Callable[[Tensor], list[Tensor]]
    hardware: Hardware
    cache: FeatureCache | None
    name: str
    """Tells this network from all others in the cache."""
    images: int = 0
    seconds: float = 0

    @classmethod
    def of(
        cls,
        network: nn.Module,
        settings: Settings,
        backbone: Backbone,
        hardware: Hardware,
        home: Path | None,
    ) -> Self:
        """With a `home`, the features are kept there for later runs."""
        if settings.is_frozen:
            name = hash_bytes(frozen_name(settings, backbone, hardware).encode())
        else:
            name = hash_bytes(_weights(network))
        if hardware.precision == "fp16":  # in which a ConvNeXt's largest features may overflow
            hardware = replace(hardware, precision="fp32")
        network.eval().to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        pooling = Pooling(find_stages(network))

        @torch.no_grad()
        def extract(images: Tensor) -> list[Tensor]:
            with mixed_precision(pooling, hardware):
                _, parts = pooling(images.to(hardware.device, memory_format=torch.channels_last))
            return [part.cpu() for part in parts]

        return cls(extract, hardware, feature_cache(home) if home else None, name)

    def __call__(self, images: Tensor) -> list[Tensor]:
        return self.cache.through(self.name, images, self._run) if self.cache else self._run(images)

    @contextmanager
    def on_disk(
        self, batches: Iterable[Tensor], folder: Path
    ) -> Iterator[tuple[Floats, list[int]]]:
        """A row of features for each image, in a file in `folder`, and the widths of its parts."""
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            for parts in map(self, batches):
                file.write(torch.cat(parts, dim=1).numpy().tobytes())
            file.flush()
            widths = [part.shape[1] for part in parts]
            yield np.memmap(file, np.float32, "r").reshape(-1, sum(widths)), widths

    def _run(self, images: Tensor) -> list[Tensor]:
        started, parts = time.monotonic(), self.extract(images)
        self.images += len(images)
        self.seconds += time.monotonic() - started
        return parts


def feature_cache(home: Path) -> FeatureCache:
    return FeatureCache(home / "cache" / "features.db", _CACHE_BYTES)


def _weights(network: nn.Module) -> bytes:
    return b"".join(each.cpu().numpy().tobytes() for each in network.state_dict().values())


def frozen_name(settings: Settings, backbone: Backbone, hardware: Hardware) -> str:
    """The same exactly when the frozen layers make the same of an input."""
    start = settings.architecture, backbone.weights_hash, settings.frozen_stride
    return repr((start, hardware, version("polyvote"), version("timm")))


def fit_ridge_member(
    spec: NetworkSpec,
    pool: FeaturePool,
    data: TrainingData,
    preprocessing: Preprocessing,
    seconds: float,
    scratch: Path,
    on_step: Callable[[float], None],
) -> RidgeMember:
    """After `seconds` it makes do with the images that it has reached."""
    folds, targets, train = data.dataset.folds, data.dataset.targets, data.parts["train"]
    plain, learnable = _in_order(data)
    unlearned, classes = len(plain) - len(learnable), len(data.dataset.labels)
    wanted = unlearned + round(spec.views * len(learnable))
    # Where a large val or test has to be answered, as many images are worth learning from.
    fewest = max(len(data.held_out) + _MIN_CLASS_IMAGES * classes, 2 * unlearned)
    wanted = max(wanted, fewest := min(fewest, len(plain)))
    images = np.concatenate([plain, np.tile(learnable, math.ceil(spec.views) - 1)])[:wanted]

    def in_time() -> Iterator[Tensor]:
        deadline, done = time.monotonic() + seconds, 0
        for batch in _batches(
            spec, data, preprocessing, wanted, batch_size(preprocessing, pool.hardware)
        ):
            yield batch
            on_step((done := done + len(batch)) / wanted)
            if done >= fewest and time.monotonic() > deadline:
                break

    with pool.on_disk(in_time(), scratch) as (features, widths):
        images = images[: (done := len(features))]
        # Layers that were fine-tuned on an image know it, whatever the head leaves out.
        unseen = (np.arange(done) < len(plain)) & (spec.is_frozen | ~np.isin(images, train))
        reported = np.isin(images, data.parts["test"])
        # A val that the user gave is there to be different, so only half of it is fitted to.
        reported |= np.isin(images, data.parts["check"]) & (folds[images] == NOT_LEARNED)
        learning, scored = folds[images] != NOT_LEARNED, unseen & ~reported
        regression = RidgeRegression(features, widths, targets[images], np.flatnonzero(learning))
        head = stricter = regression.fit(folds[images], scored)
        if not (data.has_val or data.dataset.is_grouped):
            rows, clusters = np.flatnonzero(learning[: len(plain)]), folds.copy()
            clusters[images[rows]] = cluster_folds(regression.sketch(rows), targets[images[rows]])
            grouped = [bool(sample.group) for sample in data.dataset.samples]
            clusters[grouped] = folds[grouped]
            stricter = regression.fit(clusters[images], scored, [head.penalty])
        usual = np.isin(images[: len(plain)], data.detector_images(frozen=spec.is_frozen))
        detector = data.fit_detector(
            images[: len(plain)][usual], np.array(features[: len(usual)][usual])
        )
        del features, regression

    answers, strict_answers = np.zeros((2, len(targets), classes))
    answers[images[unseen]] = head.out_of_fold[unseen]
    strict_answers[images[unseen]] = stricter.out_of_fold[unseen]
    learned = np.unique(images[learning])
    views = round((done - unlearned) / len(learnable), 6)
    return RidgeMember(head, answers, strict_answers, learned, views, detector)


def _in_order(data: TrainingData) -> tuple[Indices, Indices]:
    """All images, and those to learn from. The held-out come first, then each class in turn."""
    train = data.parts["train"]
    plain = np.concatenate([data.held_out, train[by_turns(data.dataset.targets[train])]])
    return plain, plain[data.dataset.folds[plain] != NOT_LEARNED]


def batch_size(preprocessing: Preprocessing, hardware: Hardware) -> int:
    fitting = _CPU_BATCH_PIXELS // (preprocessing.height * preprocessing.width)
    return _GPU_BATCH if hardware.device == "cuda" else min(max(1, fitting), _GPU_BATCH)


def _batches(
    spec: NetworkSpec, data: TrainingData, preprocessing: Preprocessing, rows: int, size: int
) -> Iterator[Tensor]:
    """`rows` images: first as they are, and then those to learn from, augmented again and again."""
    settings, view = spec.settings, 0
    images, learnable = (data.images(settings.size, chosen) for chosen in _in_order(data))
    loader = DataLoader(images, preprocessing, "cpu")
    while count := min(rows, len(loader)):
        batches = np.array_split(np.arange(count), math.ceil(count / size))
        yield from (inputs for inputs, _ in loader.batches(batches, view))
        rows, view = rows - count, view + 1
        if rows and view == 1:
            augmented = augment(
                learnable, settings.augmentation, seed=spec.seed, flips=settings.flips
            )
            loader = DataLoader(augmented, preprocessing, "cpu")
