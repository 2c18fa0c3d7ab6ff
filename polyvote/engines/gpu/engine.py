"""How the GPU engines run an ensemble: in a few fixed batch sizes, on one GPU or several.

A change of shape makes cuDNN plan every convolution again, and a CUDA graph allows none at all.
"""

import gc
import itertools
import logging
import queue
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np

from polyvote.common.arrays import Pixels
from polyvote.common.errors import EngineError, LoadError
from polyvote.engines.gpu.devices import INPUT_BUFFERS, visible_gpus
from polyvote.engines.gpu.session import CAPTURE_LOCK, DeviceSession
from polyvote.engines.interface import Inputs, MemberSpec, Output, Plan, Session
from polyvote.images.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

BATCH_SIZES = 1, 8, 32, 64
FREE_IMAGES = 8  # so few images leave most of a GPU idle anyway
_MIN_FILL = 0.6
_MIN_CAPABILITY = 7, 5  # of CUDA 13, whose libraries fail in many ways on older GPUs
_OUT_OF_MEMORY = re.compile(
    "out ?of ?memory|failed to allocate|alloc(ation)?[ _]failed|unable to find an engine",
    re.IGNORECASE,
)
_NO_KERNEL = re.compile(
    "no kernel image|invalid device function|arch_mismatch|architectural feature", re.IGNORECASE
)


class GpuEngine(ABC):
    library_name: str

    def __init__(self, name: str, device: str) -> None:
        self.name, self.device = name, device
        self._has_kernels: dict[int, bool] = {}

    @property
    def automatic(self) -> bool:
        return self.device == "cuda"

    @abstractmethod
    def run_test_kernel(self, device_id: int) -> None:
        """Compute something small on that GPU, and wait for the result."""

    @abstractmethod
    def open_device(
        self, specs: Sequence[MemberSpec], sizes: Sequence[int], plan: Plan, device_id: int
    ) -> DeviceSession: ...

    def supported_gpus(self) -> list[int]:
        """The ids of the GPUs that the library has kernels for. Raises `EngineError` if none."""
        if not (gpus := visible_gpus()):
            raise EngineError("the driver shows no NVIDIA GPU")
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
        layout = {"workers": INPUT_BUFFERS * devices, "threads": threads}
        return [Plan(engine=self.name, device=self.device, precision=precision, **layout)]

    def assemble(self, specs: Sequence[MemberSpec], plan: Plan) -> Session:
        """Each GPU gets every member. Short of memory, batches shrink; then members are sharded."""
        device_ids: Sequence[int] = range(plan.workers // INPUT_BUFFERS)
        if self.device == "cuda":
            try:
                device_ids = self.supported_gpus()[: len(device_ids)]
            except EngineError as error:
                raise LoadError(f"{plan} cannot load the members: {error}") from error
        for shards in sorted({1, min(len(device_ids), len(specs))}):
            for count in range(len(BATCH_SIZES), 0, -1):
                runner = _PaddedRunner(specs, BATCH_SIZES[:count])
                try:
                    runner.load(partial(self.open_device, plan=plan), device_ids, shards)
                    if count < len(BATCH_SIZES):
                        logger.warning(
                            "the GPU is short of memory, so batches hold %d images",
                            BATCH_SIZES[count - 1],
                        )
                    return runner
                except Exception as error:  # the engines' errors share no narrower base
                    problem = str(error)[:300] if not _OUT_OF_MEMORY.search(str(error)) else None
                runner.close()  # out here, where no traceback holds the GPU's memory
                if problem is not None:
                    raise LoadError(f"{plan} cannot load the members: {problem}")
        raise LoadError(
            f"the members do not fit in the memory of {len(device_ids)} GPU(s), even one by one"
        )


class _Shard:
    """The members that one GPU holds. ONNX Runtime ties a captured graph to its thread."""

    def __init__(self, members: range) -> None:
        self.members, self.thread = members, ThreadPoolExecutor(1, "gpu")
        self.session: DeviceSession


class _PaddedRunner:
    """Pads each batch to a fixed size, and runs it on a replica that has a free input buffer."""

    together = True

    def __init__(self, specs: Sequence[MemberSpec], sizes: Sequence[int]) -> None:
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
                specs = [self._specs[index] for index in shard.members]
                shard.session = open_device(specs, self._sizes, device_id=device_id)
            for size, member in itertools.product(warm_up_order, range(len(specs))):
                with CAPTURE_LOCK.shared():
                    shard.session.warm_up(member, size)
                with CAPTURE_LOCK.exclusive():
                    shard.session.capture(member, size)

        for index in range(len(device_ids) // shards * shards):
            self._shards.append(shard := _Shard(range(index % shards, len(self._specs), shards)))
            shard.thread.submit(load_shard, shard, device_ids[index]).result()
        replicas = [self._shards[n : n + shards] for n in range(0, len(self._shards), shards)]
        for buffer_id, replica in itertools.product(range(INPUT_BUFFERS), replicas):
            self._free_buffers.put((replica, buffer_id))
        self.batch_size *= self._free_buffers.qsize()

    def stage(self, pixels: Pixels, preprocessing: Preprocessing) -> Pixels:
        return pixels  # a quarter the size of floats, and the GPU normalises them

    def pieces(self, images: int, calls_each: int) -> list[slice]:
        pieces, start = [], 0
        while left := images - start:
            size = self._size_for(left)
            if size > FREE_IMAGES and left < _MIN_FILL * size:
                size = max(each for each in self._sizes if each <= left)
            pieces.append(slice(start, start := start + min(left, size)))
        return pieces

    def _size_for(self, images: int) -> int:
        return next((size for size in self._sizes if size >= images), self._sizes[-1])

    def ask(self, members: Sequence[int], inputs: Inputs) -> list[Output]:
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
                        if own := [index for index in members if index in shard.members]:
                            shard.session.upload(buffer_id, size, padded)
                            local = [shard.members.index(index) for index in own]
                            compute = partial(shard.session.compute, buffer_id, size, local)
                            calls.append((own, shard.thread.submit(compute)))
                finally:
                    wait(call for _, call in calls)
        finally:
            self._free_buffers.put((replica, buffer_id))
        outputs = {i: x for own, call in calls for i, x in zip(own, call.result(), strict=True)}
        return [Output(outputs[index].values[:images], outputs[index].ms) for index in members]

    def close(self) -> None:
        with CAPTURE_LOCK.shared():
            while self._shards:
                shard = self._shards.pop()
                if hasattr(shard, "session"):
                    shard.thread.submit(shard.session.close).result()
                shard.thread.shutdown()
            gc.collect()
