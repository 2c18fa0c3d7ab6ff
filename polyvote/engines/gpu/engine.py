"""How the GPU engines run an ensemble: in a few fixed batch sizes, on one GPU or several.

A change of shape makes cuDNN plan every convolution again, and a CUDA graph allows none at all.
"""

import contextlib
import gc
import itertools
import logging
import queue
import re
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Protocol

import numpy as np

from polyvote.common.arrays import Pixels
from polyvote.common.errors import EngineError, LoadError
from polyvote.engines.gpu.devices import gpu_key, has_gpu_driver, visible_gpus
from polyvote.engines.interface import Engine, Inputs, ModelSpec, Output, Plan, Session
from polyvote.images.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

INPUT_BUFFERS = 2  # of each size, so that one batch is uploaded while another runs
BATCH_SIZES = 1, 8, 32, 64
_SMALL_BATCH = 8  # so few images leave most of a GPU idle anyway
_MIN_FILL = 0.6
_MIN_CAPABILITY = 7, 5  # of CUDA 13, whose libraries fail in many ways on older GPUs
_OUT_OF_MEMORY = re.compile(
    "out ?of ?memory|failed to allocate|alloc(ation)?[ _]failed|unable to find an engine",
    re.IGNORECASE,
)
_NO_KERNEL = re.compile(
    "no kernel image|invalid device function|arch_mismatch|architectural feature", re.IGNORECASE
)


class DeviceSession(Protocol):
    """Models loaded on one device. All but `upload` is called from the session's own thread."""

    def warm_up(self, model: int, size: int) -> None:
        """Run once at that batch size, to choose kernels and allocate memory."""

    def capture(self, model: int, size: int) -> None:
        """Capture that run as a CUDA graph."""

    def upload(self, buffer_id: int, size: int, pixels: Inputs) -> None:
        """Copy a batch into one of the input buffers of its size."""

    def compute(self, buffer_id: int, size: int, models: Sequence[int]) -> list[Output]:
        """What shared layers write stays on the device, for the models after them."""

    def close(self) -> None: ...


class ReadWriteLock:
    """A thread that waits for exclusive use holds back those that come after it."""

    def __init__(self) -> None:
        self._entry, self._released = threading.Lock(), threading.Condition()
        self._readers = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._entry, self._released:
            self._readers += 1
        try:
            yield
        finally:
            with self._released:
                self._readers -= 1
                self._released.notify_all()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._entry:
            with self._released:
                self._released.wait_for(lambda: not self._readers)
            yield


CAPTURE_LOCK = ReadWriteLock()
"""While one version captures a CUDA graph, another's allocations and copies would be errors."""


class GpuEngine(Engine):
    """A subclass opens a `DeviceSession`. With the device `cpu`, the CPU stands in for a GPU."""

    library_name: str
    compiles_slowly = True

    def __init__(self, device: str) -> None:
        self.device, self.automatic = device, device == "cuda"
        if device == "cuda":
            self.benchmark_batch_size, self.parity_batch_sizes = 32, BATCH_SIZES
        self._has_kernels: dict[int, bool] = {}

    @abstractmethod
    def run_test_kernel(self, device_id: int) -> None:
        """Compute something small on that GPU, and wait for the result."""

    @abstractmethod
    def open_device(
        self, specs: Sequence[ModelSpec], sizes: Sequence[int], plan: Plan, device_id: int
    ) -> DeviceSession: ...

    def require_hardware(self) -> None:
        if self.device == "cuda" and not visible_gpus():
            raise EngineError("no NVIDIA GPU was found")

    def driver_key(self) -> str | None:
        if self.device != "cuda":
            return super().driver_key()
        return gpu_key() if has_gpu_driver() else None

    def supported_gpus(self) -> list[int]:
        """The ids of the GPUs that the library has kernels for. Raises `EngineError` if none."""
        self.require_hardware()
        gpus = visible_gpus()
        for device_id in set(range(len(gpus))) - self._has_kernels.keys():
            try:
                with CAPTURE_LOCK.shared():
                    self.run_test_kernel(device_id)
                self._has_kernels[device_id] = True
            except Exception as error:  # the engines' errors share no narrower base
                # Any other failure, such as full memory, may pass. Loading will report it.
                if _NO_KERNEL.search(str(error)) or gpus[device_id].capability < _MIN_CAPABILITY:
                    self._has_kernels[device_id] = False
        if supported := [n for n in range(len(gpus)) if self._has_kernels.get(n, True)]:
            return supported
        names = " or ".join(dict.fromkeys(map(str, gpus)))
        raise EngineError(f"the installed {self.library_name} has no kernels for {names}")

    def plans(self, precision: str, *, cores: int, members: int) -> list[Plan]:
        devices, threads = (len(self.supported_gpus()), 1) if self.device == "cuda" else (1, cores)
        layout = {
            "workers": INPUT_BUFFERS * devices,
            "threads": threads,
            "input_buffers": INPUT_BUFFERS,
        }
        return [Plan(engine=self.name, device=self.device, precision=precision, **layout)]

    def create_session(self, specs: Sequence[ModelSpec], plan: Plan) -> Session:
        """Each GPU gets every member. Short of memory, batches shrink; then members are sharded."""
        device_ids: Sequence[int] = range(plan.workers // INPUT_BUFFERS)
        if self.device == "cuda":
            try:
                device_ids = self.supported_gpus()[: len(device_ids)]
            except EngineError as error:
                raise LoadError(f"{plan} cannot load the members: {error}") from error
        members = sum(not spec.writes for spec in specs)
        for shards in sorted({1, min(len(device_ids), members)}):
            for count in range(len(BATCH_SIZES), 0, -1):
                session = _PaddedSession(specs, BATCH_SIZES[:count])
                try:
                    session.load(partial(self.open_device, plan=plan), device_ids, shards)
                    if count < len(BATCH_SIZES):
                        logger.warning(
                            "the GPU is short of memory, so batches hold %d images",
                            BATCH_SIZES[count - 1],
                        )
                    return session
                except Exception as error:  # the engines' errors share no narrower base
                    problem = str(error)[:300] if not _OUT_OF_MEMORY.search(str(error)) else None
                session.close()  # out here, where no traceback holds the GPU's memory
                if problem is not None:
                    raise LoadError(f"{plan} cannot load the members: {problem}")
        raise LoadError(
            f"the members do not fit in the memory of {len(device_ids)} GPU(s), even one by one"
        )


class _Shard:
    """The models that one GPU holds. ONNX Runtime ties a captured graph to its thread."""

    def __init__(self, models: list[int]) -> None:
        self.models, self.thread = models, ThreadPoolExecutor(1, "gpu")
        self.session: DeviceSession


class _PaddedSession:
    """Pads each batch to a fixed size, and runs it on a replica that has a free input buffer."""

    groups_members = True
    min_early_exit_images = _SMALL_BATCH + 1

    def __init__(self, specs: Sequence[ModelSpec], sizes: Sequence[int]) -> None:
        self._specs, self._sizes = specs, sizes
        self._shards: list[_Shard] = []
        self._free_buffers: queue.SimpleQueue[tuple[list[_Shard], int]] = queue.SimpleQueue()
        self.batch_size = sizes[-1]

    def load(
        self, open_device: Callable[..., DeviceSession], device_ids: Sequence[int], shards: int
    ) -> None:
        # The largest first, so that the others fit into the memory that it took. The smallest
        # next, since TensorRT builds again whenever a size lies outside those that it has seen.
        warm_up_order = self._sizes[-1], *self._sizes[:-1]

        def load_shard(shard: _Shard, device_id: int) -> None:
            with CAPTURE_LOCK.shared():
                specs = [self._specs[index] for index in shard.models]
                shard.session = open_device(specs, self._sizes, device_id=device_id)
            for size, model in itertools.product(warm_up_order, range(len(specs))):
                with CAPTURE_LOCK.shared():
                    shard.session.warm_up(model, size)
                with CAPTURE_LOCK.exclusive():
                    shard.session.capture(model, size)

        for index in range(len(device_ids) // shards * shards):
            models = [
                number
                for number, spec in enumerate(self._specs)
                if any(member % shards == index % shards for member in spec.members)
            ]
            self._shards.append(shard := _Shard(models))
            shard.thread.submit(load_shard, shard, device_ids[index]).result()
        replicas = [self._shards[n : n + shards] for n in range(0, len(self._shards), shards)]
        for buffer_id, replica in itertools.product(range(INPUT_BUFFERS), replicas):
            self._free_buffers.put((replica, buffer_id))
        self.batch_size *= self._free_buffers.qsize()

    def preprocess(self, pixels: Pixels, preprocessing: Preprocessing) -> Pixels:
        return pixels  # a quarter the size of floats, and the GPU normalises them

    def split_batch(self, images: int, calls_each: int) -> list[slice]:
        chunks, start = [], 0
        while left := images - start:
            size = self._size_for(left)
            if size > _SMALL_BATCH and left < _MIN_FILL * size:
                size = max(each for each in self._sizes if each <= left)
            chunks.append(slice(start, start := start + min(left, size)))
        return chunks

    def _size_for(self, images: int) -> int:
        return next((size for size in self._sizes if size >= images), self._sizes[-1])

    def run(self, models: Sequence[int], inputs: Inputs) -> list[Output]:
        images = len(next(iter(inputs.values())))
        size = self._size_for(images)
        padding = (0, size - images), (0, 0), (0, 0), (0, 0)
        padded = {key: np.pad(x, padding) if size > images else x for key, x in inputs.items()}
        replica, buffer_id = self._free_buffers.get()
        calls = []
        try:
            with CAPTURE_LOCK.shared():
                try:
                    for shard in replica:
                        own = [index for index in models if index in shard.models]
                        if any(not self._specs[index].writes for index in own):
                            shard.session.upload(buffer_id, size, padded)
                            local = [shard.models.index(index) for index in own]
                            compute = partial(shard.session.compute, buffer_id, size, local)
                            calls.append((own, shard.thread.submit(compute)))
                finally:
                    wait(call for _, call in calls)
        finally:
            self._free_buffers.put((replica, buffer_id))
        outputs = {i: x for own, call in calls for i, x in zip(own, call.result(), strict=True)}
        return [Output([x[:images] for x in outputs[n].values], outputs[n].ms) for n in models]

    def close(self) -> None:
        with CAPTURE_LOCK.shared():
            while self._shards:
                shard = self._shards.pop()
                if hasattr(shard, "session"):
                    shard.thread.submit(shard.session.close).result()
                shard.thread.shutdown()
            gc.collect()
