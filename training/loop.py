"""The training loop for one network: its epochs, optimiser, schedule and early stopping."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from polyvote.common.arrays import Probabilities, softmax
from polyvote.common.errors import TrainingError
from polyvote.ensembling.metrics import log_loss
from polyvote.training.activations import parameter_multipliers
from polyvote.training.data_loaders import DataLoader, even_batches, sample_batches
from polyvote.training.hardware import Hardware, mixed_precision
from polyvote.training.networks import head_parameters, start_training
from polyvote.training.recipes import Settings

_MIN_LOOP_SHARE = 0.5  # of a network's time, however slow the scoring after it will be
_MIN_BATCH_NORM_IMAGES = 64

# The one-cycle schedule (Smith 2018).
_WARMUP_SHARE, _INITIAL_LR_FACTOR, _MOMENTUM_SWING = 0.3, 0.04, 0.05

# Large, so that a feature that hardly varies is not blown up into noise.
_CENTRING_EPSILON = 0.01


class DivergedError(TrainingError):
    """The loss is no longer a finite number."""


@dataclass(frozen=True)
class Duration:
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
        return max(self.seconds - scoring, _MIN_LOOP_SHARE * self.seconds)


@dataclass(frozen=True)
class FitResult:
    epochs: float
    seconds: float
    """In the loop itself."""
    steps: int = 0
    images: int = 0
    timed: bool = False
    """Whether it ran against the clock, and ended short of a given number of steps."""


def fit(
    network: nn.Module,
    loader: DataLoader,
    tuning: DataLoader,
    settings: Settings,
    hardware: Hardware,
    duration: Duration,
    seed: int,
    on_step: Callable[[float], None],
) -> FitResult:
    """Train in place. `on_step` gets the share of the work that is done."""
    train_step, early_stopping = TrainStep(network, settings, hardware), _EarlyStopping(network)
    started, steps, images, progress = time.monotonic(), 0, 0, 0.0
    for epoch, batches in enumerate(sample_batches(len(loader), settings, seed)):
        start_training(network)
        max_steps = duration.steps or duration.epochs * len(batches)
        for inputs, targets in loader.batches(batches, epoch):
            loss = train_step(inputs, targets, progress)
            steps, images, elapsed = steps + 1, images + len(targets), time.monotonic() - started
            # By this loop's own speed: a few steps timed earlier may have met a busier machine.
            by_clock = elapsed / duration.loop_seconds(elapsed / images)
            progress = min(1, max(progress, steps / max_steps, by_clock))
            on_step(progress)
            if progress == 1:
                break
        # Once an epoch only: reading the loss makes the host wait for a GPU.
        if not math.isfinite(loss.item()):
            raise DivergedError("training diverged")
        if settings.patience:
            answers = predict(network, tuning, settings)
            early_stopping.update(log_loss(answers, tuning.images.targets))
        if progress == 1 or early_stopping.epochs_ago == settings.patience:
            break
    timed = math.isfinite(duration.seconds) and steps < max_steps
    result = FitResult(steps / len(batches), time.monotonic() - started, steps, images, timed)

    early_stopping.restore()
    # The running statistics trail the weights, badly so after a short run.
    # Where time was very short, mending them must not take longer than the training did.
    count = min(batch_norm_images(settings), max(images, _MIN_BATCH_NORM_IMAGES))
    sample = np.random.default_rng(seed).permutation(len(loader))[:count]
    with mixed_precision(network, hardware):
        _update_batch_norms(network, loader.batches(even_batches(sample, settings)))
    return result


@torch.no_grad()
def _update_batch_norms(network: nn.Module, batches: Iterator[tuple[torch.Tensor, Any]]) -> None:
    """As PyTorch's `update_bn`, which would change the frozen ones too."""
    momenta = {norm: norm.momentum for norm in start_training(network)}
    for norm in momenta:
        norm.reset_running_stats()
        norm.momentum = None  # a plain average
    for inputs, _ in batches if momenta else ():
        network(inputs)
    for norm, momentum in momenta.items():
        norm.momentum = momentum


def batch_norm_images(settings: Settings) -> int:
    """Enough for steady batch-norm statistics, however large the data set."""
    return 2000 if settings.schedule == "constant" else 320


def predict(network: nn.Module, loader: DataLoader, settings: Settings) -> Probabilities:
    """The network's float32 answers, of shape [images, classes]."""
    network.eval().to(loader.device)
    with torch.no_grad():
        batches = loader.batches(even_batches(np.arange(len(loader)), settings))
        return softmax(np.concatenate([network(inputs).cpu().numpy() for inputs, _ in batches]))


class _EarlyStopping:
    """Keeps the weights of the epoch with the lowest loss."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._loss = network, math.inf
        self._state: dict[str, torch.Tensor] | None = None
        self.epochs_ago = 0

    def update(self, loss: float) -> None:
        self.epochs_ago += 1
        if loss < self._loss:
            self._loss, self.epochs_ago = loss, 0
            self._state = copy.deepcopy(self._network.state_dict())

    def restore(self) -> None:
        if self._state:
            self._network.load_state_dict(self._state)


class TrainStep:
    """One step of gradient descent, at the learning rate that the schedule gives."""

    def __init__(self, network: nn.Module, settings: Settings, hardware: Hardware) -> None:
        self._network, self._settings, self._hardware = network, settings, hardware
        network.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # fp16 would round small gradients to zero.
        self._scaler = torch.amp.GradScaler(hardware.device, enabled=hardware.precision == "fp16")
        groups = _parameter_groups(network, settings)
        self._peaks = [lr for lr, _ in groups]
        options = [{"params": found, "weight_decay": decay} for (_, decay), found in groups.items()]
        # Fused SGD leaves its momentum unset if the scaler skips the first step.
        self._optimiser = (
            torch.optim.Adam(options, fused=True)
            if settings.optimiser == "adam"
            else torch.optim.SGD(
                options, momentum=settings.momentum, fused=hardware.precision != "fp16"
            )
        )

    def __call__(
        self, inputs: torch.Tensor, targets: torch.Tensor, progress: float
    ) -> torch.Tensor:
        """Learn from one batch and return its loss. `progress` runs from 0 to 1."""
        self._follow_schedule(progress)
        with mixed_precision(self._network, self._hardware):
            loss = nn.functional.cross_entropy(
                self._network(inputs), targets, label_smoothing=self._settings.label_smoothing
            )
        torch.autograd.backward(self._scaler.scale(loss))
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()
        return loss.detach()

    def _follow_schedule(self, progress: float) -> None:
        factor, momentum = 1.0, self._settings.momentum
        if self._settings.schedule == "one_cycle":
            rising = progress < _WARMUP_SHARE
            angle = progress / _WARMUP_SHARE if rising else (1 - progress) / (1 - _WARMUP_SHARE)
            height = (1 - math.cos(math.pi * angle)) / 2
            factor = height + rising * _INITIAL_LR_FACTOR * (1 - height)
            momentum += min(_MOMENTUM_SWING, momentum / 2, (1 - momentum) / 2) * (1 - 2 * height)
        for group, peak in zip(self._optimiser.param_groups, self._peaks, strict=True):
            group.update(lr=peak * factor, momentum=momentum)


def _parameter_groups(
    network: nn.Module, settings: Settings
) -> dict[tuple[float, float], list[nn.Parameter]]:
    """By their learning rate and weight decay."""
    multipliers: dict[nn.Parameter, tuple[float, float]] = dict(parameter_multipliers(network))
    head = set(head_parameters(network))
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        usual = settings.head_rate_factor if parameter in head else 1, not name.endswith("bias")
        lr_factor, decay_factor = multipliers.get(parameter, usual)
        key = settings.learning_rate * lr_factor, settings.weight_decay * decay_factor
        groups.setdefault(key, []).append(parameter)
    return groups


@contextmanager
def centred_head(network: Any) -> Iterator[None]:
    """Lets the new last layer learn from standardised features, starting from zero.

    Pooled features are all positive and much alike, so every step on the plain layer swings all the
    logits at once. Centred, the layer learns in a few steps, and does not upset the layers below.
    Afterwards the standardising is folded into its weights.
    """
    head = network.get_classifier()
    if not isinstance(head, nn.Linear) or head.bias is None:
        yield
        return
    nn.init.zeros_(head.weight)
    network.centring = norm = nn.BatchNorm1d(head.in_features, eps=_CENTRING_EPSILON, affine=False)
    with head.register_forward_pre_hook(lambda _, inputs: norm(inputs[0].float())):
        yield
    del network.centring
    assert norm.running_mean is not None
    assert norm.running_var is not None
    with torch.no_grad():
        head.weight.div_((norm.running_var + _CENTRING_EPSILON).sqrt())
        head.bias.sub_(head.weight @ norm.running_mean)
