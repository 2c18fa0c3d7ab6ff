"""What an engine is: something that loads ONNX members and runs batches through them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from numpy.typing import NDArray
from pydantic import Field

from polyvote.common.arrays import Pixels
from polyvote.common.files import hash_bytes
from polyvote.common.machine import processor
from polyvote.common.records import Record
from polyvote.images.preprocessing import Preprocessing

if TYPE_CHECKING:
    from onnx import ModelProto

    from polyvote.models.sharing import Tensor

type Inputs = Mapping[Preprocessing | Tensor, NDArray[Any]]
"""The same images once for each preprocessing, and what shared layers have made of them."""


class Plan(Record):
    """An engine, a device, a precision and a thread layout to run an ensemble with."""

    engine: str
    device: str
    precision: str
    workers: int
    """Calls to the session that may be in progress at once."""
    threads: int
    """Cores that each of them is split across."""
    input_buffers: int = Field(default=1, exclude_if=lambda count: count == 1)
    """Workers that share one device. One of them computes, while the others upload."""

    @classmethod
    def for_cores(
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
        """The float32 plan whose results every other must match."""
        return cls.for_cores("onnxruntime", "cpu", "fp32", cores=cores, members=members)

    @property
    def is_reference(self) -> bool:
        return (self.engine, self.device, self.precision) == ("onnxruntime", "cpu", "fp32")

    @property
    def concurrent_members(self) -> int:
        """How many members' run times overlap when every worker is busy."""
        return self.workers // self.input_buffers

    def __str__(self) -> str:
        return f"{self.engine} {self.precision} on {self.device}"


@dataclass(frozen=True)
class ModelSpec:
    """One model for an engine to run: a member, what is left of one, or layers that some share."""

    name: str
    path: Path
    """The member's file that it comes from."""
    preprocessing: Preprocessing
    outputs: int = 0
    """For each image, a member's values: one for each class, and then any features."""
    members: tuple[int, ...] = (0,)
    """The positions of those that need it."""
    rank: int = 0
    """Its position in the order of adaptive mode."""
    cache: Path | None = None
    """A folder of this model's own, for what an engine has compiled."""
    reads: tuple[Preprocessing | Tensor, ...] = ()
    """Its inputs, unless the image is the only one."""
    writes: tuple[Tensor, ...] = ()
    """What shared layers hand on."""
    rewritten: Callable[[], ModelProto] | None = None
    """Makes the model, where it is not the file as it stands."""

    @property
    def inputs(self) -> tuple[Preprocessing | Tensor, ...]:
        return self.reads or (self.preprocessing,)

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        """For one image."""
        return [
            (3, each.height, each.width) if isinstance(each, Preprocessing) else each.shape
            for each in self.inputs
        ]

    @property
    def output_count(self) -> int:
        return len(self.writes) or 1

    def load(self) -> ModelProto:
        import onnx  # it is slow to import

        return self.rewritten() if self.rewritten else onnx.load(self.path, "protobuf")

    def path_or_bytes(self) -> str | bytes:
        return self.rewritten().SerializeToString() if self.rewritten else str(self.path)

    def split_at_stem(self) -> tuple[ModelProto | None, ModelProto]:
        """The stem, if it has one, and the body. Reduced precisions leave the stem in float32."""
        from polyvote.models.graph import Graph

        graph = Graph(self.load(), outputs=self.output_count)
        if self.inputs != (self.preprocessing,):
            return None, graph.to_model()
        *first, body = graph.split_at_stem()
        return first[0] if first else None, body


class Output(NamedTuple):
    values: Sequence[NDArray[Any]]
    """A member's one output, or what shared layers write, unless that stays on the device."""
    ms: float


class Session(Protocol):
    """A version's models, loaded. Safe to call from `Plan.workers` threads."""

    batch_size: int
    """Past this, a larger batch gains nothing."""
    groups_members: bool
    """Whether one call should run all the members, or each should have a call of its own."""
    min_early_exit_images: int
    """On fewer images, running every member at once is quicker than stopping early."""

    def preprocess(self, pixels: Pixels, preprocessing: Preprocessing) -> NDArray[Any]:
        """What is done once to a batch, however many members read it."""

    def split_batch(self, images: int, calls_each: int) -> list[slice]:
        """Cut a batch into the sizes that run best. Each slice will get `calls_each` calls."""

    def run(self, models: Sequence[int], inputs: Inputs) -> list[Output]:
        """In this order. Each reads the `inputs`, and what those before it wrote."""

    def close(self) -> None: ...


class Engine(ABC):
    """All that the rest of Polyvote knows about an engine. The defaults suit one for the CPU."""

    name: str
    """What `--engine` calls it. Engines for different devices may share a name."""
    device: str = "cpu"
    packages: tuple[str, ...] = ()
    """The pip distributions that it runs on. After an upgrade of one, it is checked again."""
    automatic: bool = True
    """False if it is tried only when it is named."""
    compiles_slowly: bool = False
    """If so, it gets more time, and what it compiles in the benchmark is kept."""
    benchmark_batch_size: int = 2
    parity_batch_sizes: tuple[int, ...] = ()
    """Batch sizes that have kernels of their own, so that each must be checked."""

    @abstractmethod
    def precisions(self) -> tuple[str, ...]:
        """What it can run here. Raises `EngineError`, saying why, if that is nothing."""

    @abstractmethod
    def plans(self, precision: str, *, cores: int, members: int) -> list[Plan]:
        """The layouts that are worth timing, the likeliest first."""

    @abstractmethod
    def create_session(self, specs: Sequence[ModelSpec], plan: Plan) -> Session:
        """Raises `LoadError`."""

    def require_hardware(self) -> None:  # noqa: B027 (every machine has a CPU)
        """Raise `EngineError` if this machine has no device of its kind."""

    def driver_key(self) -> str | None:
        """Changes with the devices and their driver. None without one. Starts no device."""
        return ""

    def library_versions(self) -> list[str]:
        """Found without loading any library."""
        return _installed(self.packages)


def library_key(engines: Iterable[Engine]) -> str:
    """Changes with the processor and these engines' releases, which decide the kernels that run."""
    versions = {version for engine in engines for version in engine.library_versions()}
    return hash_bytes(repr((processor(), _installed(["polyvote"]), sorted(versions))).encode())[:16]


def _installed(packages: Iterable[str]) -> list[str]:
    return [
        f"{name} {each.version}" for name in packages for each in metadata.distributions(name=name)
    ]
