"""The training loop for one network."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.optim import swa_utils

from polyvote.common.arrays import Probabilities, softmax
from polyvote.common.errors import TrainingError
from polyvote.ensembling.metrics import log_loss
from polyvote.training.hardware import Hardware
from polyvote.training.loop.batches import Feed, even_batches, plan_epochs
from polyvote.training.loop.precision import mixed_precision
from polyvote.training.loop.stepping import Stepper
from polyvote.training.recipes import Settings

_LEAST_LOOP_SHARE = 0.5  # of a network's time, however slow the scoring after it will be
_FEWEST_STATISTICS_IMAGES = 64


class DivergedError(TrainingError):
    """The loss is no longer a finite number."""


@dataclass(frozen=True)
class Length:
    """Training ends at whichever comes first, and the schedule is stretched to end with it."""

    epochs: float
    seconds: float = math.inf
    """For the loop, and for the scoring that follows it."""
    scoring_images: float = 0
    """The scoring takes as long as learning from this many images."""
    steps: int | None = None
    """In place of `epochs`."""

    def loop_seconds(self, seconds_per_image: float) -> float:
        scoring = self.scoring_images * seconds_per_image
        return max(self.seconds - scoring, _LEAST_LOOP_SHARE * self.seconds)


@dataclass(frozen=True)
class Fitted:
    epochs: float
    seconds: float
    """In the loop itself."""
    steps: int = 0
    images: int = 0
    timed: bool = False
    """Whether it ran against the clock, and ended short of a given number of steps."""


def fit(
    network: nn.Module,
    feed: Feed,
    tuning: Feed,
    settings: Settings,
    hardware: Hardware,
    length: Length,
    seed: int,
    on_step: Callable[[float], None],
) -> Fitted:
    """Train in place. `on_step` gets the share of the work that is done."""
    stepper, best = Stepper(network, settings, hardware), _BestSoFar(network)
    started, steps, images, progress = time.monotonic(), 0, 0, 0.0
    for epoch, batches in enumerate(plan_epochs(len(feed), settings, seed)):
        network.train()
        most_steps = length.steps or length.epochs * len(batches)
        for inputs, targets in feed.batches(batches, epoch):
            loss = stepper.step(inputs, targets, progress)
            steps, images, elapsed = steps + 1, images + len(targets), time.monotonic() - started
            # By this loop's own pace: a few steps timed earlier may have met a busier machine.
            by_clock = elapsed / length.loop_seconds(elapsed / images)
            progress = min(1, max(progress, steps / most_steps, by_clock))
            on_step(progress)
            if progress == 1:
                break
        # Once an epoch only: reading the loss makes the host wait for a GPU.
        if not math.isfinite(loss.item()):
            raise DivergedError("training diverged")
        if settings.patience:
            best.consider(log_loss(predict(network, tuning, settings), tuning.images.targets))
        if progress == 1 or best.epochs_ago == settings.patience:
            break
    timed = math.isfinite(length.seconds) and steps < most_steps
    fitted = Fitted(steps / len(batches), time.monotonic() - started, steps, images, timed)

    best.restore()
    # The running statistics trail the weights, badly so after a short run.
    # Where time was very short, mending them must not take longer than the training did.
    count = min(statistics_images(settings), max(images, _FEWEST_STATISTICS_IMAGES))
    sample = np.random.default_rng(seed).permutation(len(feed))[:count]
    with mixed_precision(network, hardware):
        swa_utils.update_bn(feed.batches(even_batches(sample, settings)), network)
    return fitted


def statistics_images(settings: Settings) -> int:
    """Enough for steady batch-norm statistics, however large the data set."""
    return 2000 if settings.schedule == "constant" else 320


def predict(network: nn.Module, feed: Feed, settings: Settings) -> Probabilities:
    """The network's float32 answers, of shape [images, classes]."""
    network.eval().to(feed.device)
    with torch.no_grad():
        batches = feed.batches(even_batches(np.arange(len(feed)), settings))
        return softmax(np.concatenate([network(inputs).cpu().numpy() for inputs, _ in batches]))


class _BestSoFar:
    """For early stopping."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._loss = network, math.inf
        self._state: dict[str, torch.Tensor] | None = None
        self.epochs_ago = 0

    def consider(self, loss: float) -> None:
        self.epochs_ago += 1
        if loss < self._loss:
            self._loss, self.epochs_ago = loss, 0
            self._state = copy.deepcopy(self._network.state_dict())

    def restore(self) -> None:
        if self._state:
            self._network.load_state_dict(self._state)
