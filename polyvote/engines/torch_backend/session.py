"""Translated members on one device. On a GPU each runs as a CUDA graph, on one of a few streams."""

import gc
import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from polyvote.common.errors import EngineError
from polyvote.common.machine import Stopwatch
from polyvote.engines.gpu.engine import INPUT_BUFFERS
from polyvote.engines.interface import Inputs, MemberSpec, Output, Plan
from polyvote.engines.torch_backend.translating import translate
from polyvote.images.preprocessing import Preprocessing

_STREAMS = 4  # small batches fill only part of a GPU, so members overlap
_POOL_SIZE = 32  # PyTorch hands out this many streams of each priority, and then the same again
_RESERVED: weakref.WeakSet[torch.cuda.Stream] = weakref.WeakSet()
_RESERVE_LOCK = threading.Lock()


def require_cuda_build() -> None:
    if not torch.version.cuda:
        raise EngineError("the installed PyTorch was built without CUDA")


def run_test_kernel(device_id: int) -> None:
    torch.ones(1, device=f"cuda:{device_id}").add_(1).item()


def _reserve_member_streams() -> list[torch.cuda.Stream]:
    """Freeing a graph frees its stream's workspace, so no two versions may share a stream."""
    with _RESERVE_LOCK:
        pool = dict.fromkeys(torch.cuda.Stream() for _ in range(_POOL_SIZE))  # type: ignore[no-untyped-call]
        streams = [stream for stream in pool if stream not in _RESERVED][:_STREAMS]
        if len(streams) < _STREAMS:
            raise EngineError("too many versions are loaded on this GPU")
        _RESERVED.update(streams)
    return streams


def _io_streams(runtime: Any) -> tuple[Any, Any]:
    """For uploads, and for normalising and downloads. Their priority's pool holds no member's."""
    return runtime.Stream(priority=-1), runtime.Stream(priority=-1)


class TorchSession:
    def __init__(
        self, specs: Sequence[MemberSpec], sizes: Sequence[int], plan: Plan, device_id: int
    ):
        self._on_gpu = plan.device == "cuda"
        device = torch.device(f"cuda:{device_id}" if self._on_gpu else "cpu")
        dtype = torch.float16 if plan.precision == "fp16" else torch.float32
        # TF32 rounds as coarsely as fp16. Layers in fp16 use the tensor cores without it.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        if self._on_gpu:
            torch.cuda.set_device(device)
            torch.backends.cudnn.benchmark = True
            self._streams = _reserve_member_streams()
            # Graphs that share a stream never run at once, so they can share their memory.
            self._pools = [torch.cuda.graph_pool_handle() for _ in range(_STREAMS)]
        self._runtime: Any = torch.get_device_module(device)
        self._upload_stream, self._main_stream = _io_streams(self._runtime)
        self._specs = specs
        self._networks = [translate(spec.path, device, dtype) for spec in specs]
        self._scale_and_shift = {
            spec.preprocessing: torch.tensor(spec.preprocessing.scale_and_shift, device=device)
            for spec in specs
        }

        def images(size: int, dtype: torch.dtype) -> dict[Preprocessing, torch.Tensor]:
            return {
                each: torch.zeros(size, each.height, each.width, 3, dtype=dtype, device=device)
                for each in self._scale_and_shift
            }

        self._pixels = {
            (n, size): images(size, torch.uint8) for n in range(INPUT_BUFFERS) for size in sizes
        }
        self._normalised = {size: images(size, torch.float32) for size in sizes}
        # Side by side, so that one copy brings back every member's.
        ends = list(itertools.accumulate((spec.outputs for spec in specs), initial=0))
        self._columns = [slice(*pair) for pair in itertools.pairwise(ends)]
        self._results = {size: torch.zeros(size, ends[-1], device=device) for size in sizes}
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}
        self._runtime.synchronize()

    @torch.no_grad()
    def _run(self, member: int, size: int) -> None:
        # The pixels' own order is channels-last, so this moves nothing.
        images = self._normalised[size][self._specs[member].preprocessing].permute(0, 3, 1, 2)
        values = self._networks[member](images).reshape(size, -1)
        self._results[size][:, self._columns[member]] = values

    def warm_up(self, member: int, size: int) -> None:
        stream = self._streams[member % _STREAMS] if self._on_gpu else self._main_stream
        with self._runtime.stream(stream):
            self._run(member, size)
        self._runtime.synchronize()

    def capture(self, member: int, size: int) -> None:
        if self._on_gpu:
            graph, index = torch.cuda.CUDAGraph(), member % _STREAMS
            with torch.cuda.graph(graph, self._pools[index], self._streams[index]):
                self._run(member, size)
            self._graphs[member, size] = graph

    def upload(self, buffer_id: int, size: int, pixels: Inputs) -> None:
        with self._runtime.stream(self._upload_stream):
            for preprocessing, buffer in self._pixels[buffer_id, size].items():
                buffer.copy_(torch.from_numpy(pixels[preprocessing]))  # returns once it has arrived

    def compute(self, buffer_id: int, size: int, members: Sequence[int]) -> list[Output]:
        with self._runtime.stream(self._main_stream):
            for preprocessing, pixels in self._pixels[buffer_id, size].items():
                scale, shift = self._scale_and_shift[preprocessing]
                torch.addcmul(shift, pixels, scale, out=self._normalised[size][preprocessing])
            spent_ms = (self._replay if self._on_gpu else self._run_eagerly)(members, size)
            results = self._results[size].to("cpu", copy=True).numpy()
        timed = zip(members, spent_ms, strict=True)
        return [Output(results[:, self._columns[member]], ms) for member, ms in timed]

    def _run_eagerly(self, members: Sequence[int], size: int) -> list[float]:
        spent_ms = []
        for member in members:
            stopwatch = Stopwatch()
            self._run(member, size)
            spent_ms.append(stopwatch.ms)
        return spent_ms

    def _replay(self, members: Sequence[int], size: int) -> list[float]:
        normalised, spans = self._main_stream.record_event(), []
        for member in members:
            stream = self._streams[member % _STREAMS]
            start, end = (self._runtime.Event(enable_timing=True) for _ in range(2))
            with torch.cuda.stream(stream):
                stream.wait_event(normalised)
                start.record()
                self._graphs[member, size].replay()
                end.record()
            spans.append((start, end))
        for _, end in spans:
            end.synchronize()
        return [start.elapsed_time(end) for start, end in spans]

    def close(self) -> None:
        for resources in (
            self._graphs,
            self._networks,
            self._pixels,
            self._normalised,
            self._results,
        ):
            resources.clear()
        if self._on_gpu:
            _RESERVED.difference_update(self._streams)
            gc.collect()  # a translated network refers to itself
            torch.cuda.empty_cache()
