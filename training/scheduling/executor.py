"""An executor runs training tasks: in this process, or (`ray_executor.py`) on a cluster."""

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from polyvote.common.options import Device
from polyvote.training.checkpoints import TrainedNetwork
from polyvote.training.hardware import Hardware, set_up_hardware
from polyvote.training.loop import TrainStep
from polyvote.training.networks import Backbone, start_training
from polyvote.training.progress import Progress
from polyvote.training.recipes import NetworkSpec, Settings
from polyvote.training.trainer import Task, Trainer

_PROFILING_S = 0.5


@dataclass(frozen=True)
class Resources:
    """What the user lets training run on."""

    device: Device = "auto"
    cores: int | None = None
    """Of this machine."""
    ray: str | None = None
    """A cluster's address."""
    ray_cores: int | None = None


class Profile(NamedTuple):
    """How fast a network trains, and how large its weights are."""

    seconds_per_image: float
    file_bytes: float


class TaskProgress:
    """Joins the progress of several networks into one bar, each weighted by its `work`."""

    def __init__(self, progress: Progress, stage: str, work: dict[NetworkSpec, float]) -> None:
        self._progress, self._stage, self._work = progress, stage, work
        self._done: dict[NetworkSpec, float] = {}
        self.note = progress.note

    def update(self, spec: NetworkSpec, fraction: float) -> None:
        self._done[spec] = fraction * self._work[spec]
        detail = f"network {len(self._done)} of {len(self._work)}"
        done, total = (sum(each.values()) for each in (self._done, self._work))
        self._progress.update(self._stage, done, total, detail)


class Executor(Protocol):
    hardware: Hardware
    workers: int
    """How many networks it trains at once."""
    queues_tasks: bool
    """Whether it takes all tasks at the start. Otherwise each is planned as the last one ends."""

    def profile(self, backbone: Backbone, settings: Settings, train_images: int) -> Profile: ...

    def run(
        self,
        trainer: Trainer,
        tasks: Sequence[Task],
        progress: TaskProgress,
        deadline: float,
        has_member: bool,
    ) -> Iterator[tuple[NetworkSpec, TrainedNetwork]]:
        """Yield each network once the trainer has its checkpoint. Parents are listed first.

        Queued tasks are cancelled at the `deadline`, but not before the ensemble has one member.
        `has_member` says that it has one already.
        """


class LocalExecutor:
    workers, queues_tasks = 1, False

    def __init__(self, device: Device) -> None:
        self.hardware = set_up_hardware(device)

    def __str__(self) -> str:
        return f"{self.hardware.device} in {self.hardware.precision}"

    def profile(self, backbone: Backbone, settings: Settings, train_images: int) -> Profile:
        return profile_network(backbone, settings, self.hardware, train_images)

    def run(
        self,
        trainer: Trainer,
        tasks: Sequence[Task],
        progress: TaskProgress,
        deadline: float,
        has_member: bool,
    ) -> Iterator[tuple[NetworkSpec, TrainedNetwork]]:
        for task in tasks:
            on_step = functools.partial(progress.update, task.spec)
            on_step(0)
            yield task.spec, trainer.train(task, on_step)


def profile_network(
    backbone: Backbone, settings: Settings, hardware: Hardware, train_images: int
) -> Profile:
    """Time a few steps. `train_images` matters where they do not fill a batch."""
    network, _ = backbone.build(settings, classes=2, seed=0)
    start_training(network)
    train_step, device = TrainStep(network, settings, hardware), hardware.device
    images = max(2, min(settings.batch_size, train_images))
    inputs = torch.randn(images, 3, settings.size, settings.size, device=device)
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    targets = torch.zeros(images, dtype=torch.long, device=device)
    steps: list[float] = []
    # The first step sets up kernels and memory, so there are always two.
    while len(steps) < 2 or sum(steps[1:]) < _PROFILING_S:
        started = time.monotonic()
        train_step(inputs, targets, 0).item()
        steps.append(time.monotonic() - started)
    weights = sum(value.numel() for value in network.state_dict().values())
    return Profile(min(steps) / images, 4 * weights)
