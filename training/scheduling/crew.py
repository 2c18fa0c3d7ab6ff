"""Who makes the networks: this process, or the workers of a Ray cluster."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from polyvote.common.cluster import connected
from polyvote.common.options import Device
from polyvote.training.hardware import Hardware, set_up_hardware
from polyvote.training.plans import Planned
from polyvote.training.progress import Progress
from polyvote.training.recipes import Settings
from polyvote.training.scheduling.pacing import Pace, measure_pace
from polyvote.training.trainer import Blueprints, Order, Trainer
from polyvote.training.workspace import Finished


class Tally:
    """Joins the progress of several networks into one bar."""

    def __init__(self, progress: Progress, stage: str, work: dict[Planned, float]) -> None:
        self._progress, self._stage, self._work = progress, stage, work
        self._done: dict[Planned, float] = {}
        self.note = progress.note

    def advance(self, planned: Planned, share: float) -> None:
        self._done[planned] = share * self._work[planned]
        detail = f"network {len(self._done)} of {len(self._work)}"
        done, total = (sum(each.values()) for each in (self._done, self._work))
        self._progress.update(self._stage, done, total, detail)


class Crew(Protocol):
    hardware: Hardware
    width: int
    """How many networks it makes at once."""

    def pace(self, blueprints: Blueprints, settings: Settings, learned: int) -> Pace: ...

    def make(
        self, trainer: Trainer, orders: Iterator[Order], tally: Tally, overdue: Callable[[], bool]
    ) -> Iterator[tuple[Planned, Finished]]:
        """Yield each network once it is in the trainer's workspace. Parents are ordered first.

        A crew that takes orders ahead of time gives up the rest of them when they are `overdue`.
        """


class ThisProcess:
    width = 1

    def __init__(self, device: Device) -> None:
        self.hardware = set_up_hardware(device)

    def __str__(self) -> str:
        return f"{self.hardware.device} in {self.hardware.precision}"

    def pace(self, blueprints: Blueprints, settings: Settings, learned: int) -> Pace:
        return measure_pace(blueprints[settings], settings, self.hardware, learned)

    def make(
        self, trainer: Trainer, orders: Iterator[Order], tally: Tally, overdue: Callable[[], bool]
    ) -> Iterator[tuple[Planned, Finished]]:
        for order in orders:
            on_step = functools.partial(tally.advance, order.planned)
            on_step(0)
            yield order.planned, trainer.make(order, on_step)


@dataclass(frozen=True)
class Where:
    device: Device = "auto"
    ray: str | None = None
    """A cluster's address."""
    ray_cores: int | None = None
    cores: int | None = None
    """Of this machine."""


@contextmanager
def hire(where: Where, networks: list[Planned], home: Path, progress: Progress) -> Iterator[Crew]:
    """`networks` says how thinly a cluster's cores are to be spread."""
    with connected(where.ray, home) if where.ray else nullcontext():
        crew: Crew
        if where.ray:
            from polyvote.training.on_ray.crew import RayCrew

            crew = RayCrew(where, len({each.family for each in networks}), progress)
        else:
            crew = ThisProcess(where.device)
        if crew.hardware.fallback:
            progress.note(f"Using the CPU: {crew.hardware.fallback}.")
        yield crew
