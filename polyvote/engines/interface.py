"""What an engine is: something that loads an ONNX file and runs batches through it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Protocol, Self

from polyvote.arrays import Floats
from polyvote.hashes import hash_bytes
from polyvote.machine import processor
from polyvote.record import Record

_PACKAGES = ("polyvote", "onnxruntime", "onnxruntime-gpu", "openvino")

Runner = Callable[[Floats], Floats]
"""Normalised float32 [n, 3, height, width] to the model's first output. Safe across threads."""


class Plan(Record):
    """One way to run an ensemble on this machine."""

    engine: str
    device: str
    precision: str
    workers: int
    """Members that run side by side."""
    threads: int
    """Cores that each of them is split across."""

    @classmethod
    def side_by_side(
        cls, engine: str, device: str, precision: str, *, cores: int, members: int
    ) -> Self:
        """A core for each member. Members are split only over the cores that are left."""
        threads = max(n for n in range(1, max(1, cores // members) + 1) if cores % n == 0)
        workers = cores // threads
        return cls(
            engine=engine, device=device, precision=precision, workers=workers, threads=threads
        )

    @classmethod
    def reference(cls, *, cores: int, members: int) -> Self:
        """The float32 plan whose answers every other must match."""
        return cls.side_by_side("onnxruntime", "cpu", "fp32", cores=cores, members=members)

    @property
    def is_reference(self) -> bool:
        return (self.engine, self.device, self.precision) == ("onnxruntime", "cpu", "fp32")

    def __str__(self) -> str:
        layout = f" ({self.workers} at a time, {self.threads} thread(s) each)"
        return f"{self.engine} {self.precision} on {self.device}" + layout * (self.device == "cpu")


@dataclass(frozen=True)
class Slot:
    """A model, and the shapes and concurrency that it will be called with."""

    path: Path
    height: int
    width: int
    max_images: int
    streams: int
    cache: Path | None = None
    """A folder of this model's own, for what an engine has compiled."""


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str: ...

    def precisions(self) -> tuple[str, ...]:
        """What it can run here. Raises `EngineError`, saying why, if that is nothing."""

    def images_per_call(self, pixels: int) -> int:
        """The batch size, for inputs of that many pixels, past which it gains nothing."""

    def load(self, slot: Slot, plan: Plan) -> Runner: ...


@functools.cache
def machine_key() -> str:
    """Changes with the processor and the engines' releases, which decide the kernels that run."""
    found = [[each.version for each in metadata.distributions(name=name)] for name in _PACKAGES]
    return hash_bytes(repr((processor(), found)).encode())[:16]


def cpu_images_per_call(pixels: int) -> int:
    """One 224 px image keeps a core busy. Smaller ones are grouped to share a pass over weights."""
    return min(32, max(1, 224 * 224 // pixels))
