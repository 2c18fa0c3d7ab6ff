"""What an engine is: something that loads ONNX members and runs batches through them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from numpy.typing import NDArray

from polyvote.common.arrays import Floats, Pixels
from polyvote.common.files import hash_bytes
from polyvote.common.machine import processor
from polyvote.common.records import Record
from polyvote.engines.gpu.tensorrt import system_tensorrt
from polyvote.images.preprocessing import Preprocessing

_PACKAGES = (
    "polyvote",
    "onnxruntime",
    "onnxruntime-gpu",
    "openvino",
    "tensorrt-cu13-libs",  # the library itself, which `tensorrt` only depends on
    "tensorrt-cu12-libs",
    "torch",
)

Inputs = Mapping[Preprocessing, NDArray[Any]]
"""The same images, staged once for each way of reading them."""


class Plan(Record):
    """One way to run an ensemble on this machine."""

    engine: str
    device: str
    precision: str
    workers: int
    """Calls that run side by side."""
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
class MemberSpec:
    """One member, as an engine needs to know it."""

    name: str
    path: Path
    preprocessing: Preprocessing
    classes: int
    rank: int = 0
    """Its position in the order of adaptive mode."""
    cache: Path | None = None
    """A folder of this file's own, for what an engine has compiled."""


class Output(NamedTuple):
    values: Floats  # the model's first output
    ms: float


class Session(Protocol):
    """A version's members, loaded. Safe to call from `Plan.workers` threads."""

    batch_size: int
    """Past this, a larger batch gains nothing."""
    together: bool
    """Whether one call should ask all the members, or each should have a call of its own."""

    def stage(self, pixels: Pixels, preprocessing: Preprocessing) -> NDArray[Any]:
        """What is done once to a batch, however many members read it."""

    def pieces(self, images: int, calls_each: int) -> list[slice]:
        """Cut a batch into the sizes that run best."""

    def ask(self, members: Sequence[int], inputs: Inputs) -> list[Output]: ...

    def close(self) -> None: ...


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str: ...

    @property
    def automatic(self) -> bool:
        """False if `auto` should not spend a trial on it."""

    def precisions(self) -> tuple[str, ...]:
        """What it can run here. Raises `EngineError`, saying why, if that is nothing."""

    def plans(self, precision: str, *, cores: int, members: int) -> list[Plan]:
        """The layouts that are worth timing, the likeliest first."""

    def assemble(self, specs: Sequence[MemberSpec], plan: Plan) -> Session:
        """Raises `LoadError`."""


@functools.cache
def machine_key() -> str:
    """Changes with the processor and the engines' releases, which decide the kernels that run."""
    found = [[each.version for each in metadata.distributions(name=name)] for name in _PACKAGES]
    return hash_bytes(repr((processor(), found, system_tensorrt())).encode())[:16]
