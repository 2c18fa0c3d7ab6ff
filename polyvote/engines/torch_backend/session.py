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
from polyvote.engines.interface import Inputs, ModelSpec, Output, Plan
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
        self, specs: Sequence[ModelSpec], sizes: Sequence[int], plan: Plan, device_id: int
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
        self._networks = [translate(spec, device, dtype) for spec in specs]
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
        self._shared: dict[object, torch.Tensor] = {}  # by what they hold, and the batch size
        # Side by side, so that one copy brings back every member's.
        ends = list(itertools.accumulate((spec.outputs for spec in specs), initial=0))
        self._columns = [slice(*pair) for pair in itertools.pairwise(ends)]
        self._results = {size: torch.zeros(size, ends[-1], device=device) for size in sizes}
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}
        self._runtime.synchronize()

    @torch.no_grad()
    def _run(self, model: int, size: int) -> None:
        spec = self._specs[model]
        inputs = [
            # The pixels' own order is channels-last, so this moves nothing.
            self._normalised[size][each].permute(0, 3, 1, 2)
            if isinstance(each, Preprocessing)
            else self._shared[each, size]
            for each in spec.inputs
        ]
        values = self._networks[model](*inputs)
        for tensor, value in zip(spec.writes, values, strict=False):
            # The warm-up allocates it, outside the memory that graphs share.
            if (tensor, size) not in self._shared:
                self._shared[tensor, size] = torch.empty_like(value)
            self._shared[tensor, size].copy_(value)
        if not spec.writes:
            self._results[size][:, self._columns[model]] = values[0].reshape(size, -1)

    def warm_up(self, model: int, size: int) -> None:
        stream = self._streams[model % _STREAMS] if self._on_gpu else self._main_stream
        with self._runtime.stream(stream):
            self._run(model, size)
        self._runtime.synchronize()

    def capture(self, model: int, size: int) -> None:
        if self._on_gpu:
            graph, index = torch.cuda.CUDAGraph(), model % _STREAMS
            with torch.cuda.graph(graph, self._pools[index], self._streams[index]):
                self._run(model, size)
            self._graphs[model, size] = graph

    def upload(self, buffer_id: int, size: int, pixels: Inputs) -> None:
        with self._runtime.stream(self._upload_stream):
            for preprocessing, buffer in self._pixels[buffer_id, size].items():
                buffer.copy_(torch.from_numpy(pixels[preprocessing]))  # returns once it has arrived

    def compute(self, buffer_id: int, size: int, models: Sequence[int]) -> list[Output]:
        with self._runtime.stream(self._main_stream):
            for preprocessing, pixels in self._pixels[buffer_id, size].items():
                scale, shift = self._scale_and_shift[preprocessing]
                torch.addcmul(shift, pixels, scale, out=self._normalised[size][preprocessing])
            spent_ms = (self._replay if self._on_gpu else self._run_eagerly)(models, size)
            results = self._results[size].to("cpu", copy=True).numpy()
        return [
            Output([] if self._specs[model].writes else [results[:, self._columns[model]]], ms)
            for model, ms in zip(models, spent_ms, strict=True)
        ]

    def _run_eagerly(self, models: Sequence[int], size: int) -> list[float]:
        spent_ms = []
        for model in models:
            stopwatch = Stopwatch()
            self._run(model, size)
            spent_ms.append(stopwatch.ms)
        return spent_ms

    def _replay(self, models: Sequence[int], size: int) -> list[float]:
        ready, spans = self._main_stream.record_event(), []
        for model in models:
            stream = self._streams[model % _STREAMS]
            start, end = (self._runtime.Event(enable_timing=True) for _ in range(2))
            with torch.cuda.stream(stream):
                stream.wait_event(ready)
                start.record()
                self._graphs[model, size].replay()
                end.record()
            spans.append((start, end))
            ready = end if self._specs[model].writes else ready
        for _, end in spans:
            end.synchronize()
        return [start.elapsed_time(end) for start, end in spans]

    def close(self) -> None:
        for resources in (
            self._graphs,
            self._networks,
            self._pixels,
            self._normalised,
            self._shared,
            self._results,
        ):
            resources.clear()
        if self._on_gpu:
            _RESERVED.difference_update(self._streams)
            gc.collect()  # a translated network refers to itself
            torch.cuda.empty_cache()
