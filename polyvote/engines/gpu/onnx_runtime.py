"""ONNX Runtime on CUDA, with I/O binding: every buffer stays on the device."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from polyvote.common.errors import EngineError
from polyvote.common.machine import Stopwatch
from polyvote.engines.gpu.engine import INPUT_BUFFERS, DeviceSession, GpuEngine
from polyvote.engines.interface import Inputs, ModelSpec, Output, Plan
from polyvote.engines.onnx_runtime import OnnxRuntimeCpu, library, open_session
from polyvote.images.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_NO_GRAPH = -1

Provider = tuple[str, dict[str, Any]]
_BoundRun = tuple[Any, Any]  # an InferenceSession and its IOBinding


class OnnxRuntimeGpu(GpuEngine):
    name = OnnxRuntimeCpu.name
    packages: tuple[str, ...] = OnnxRuntimeCpu.packages
    library_name = "ONNX Runtime"

    def precisions(self) -> tuple[str, ...]:
        if self.device == "cuda":
            if _CUDA not in library().get_available_providers():
                raise EngineError(
                    "this ONNX Runtime has no CUDA support; "
                    "install the `gpu` extra in place of `cpu`"
                )
            self.supported_gpus()
        return "fp32", "fp16"

    def run_test_kernel(self, device_id: int) -> None:
        from polyvote.models.graph import normalising_model

        library().preload_dlls()  # it does not find pip's CUDA libraries by itself
        model = normalising_model(Preprocessing(height=8, width=8)).SerializeToString()
        session = open_without_fallback(model, [_cuda_provider(device_id), (_CPU, {})])
        session.run(None, {"pixels": np.zeros((1, 8, 8, 3), np.uint8)})

    def open_device(
        self, specs: Sequence[ModelSpec], sizes: Sequence[int], plan: Plan, device_id: int
    ) -> DeviceSession:
        if self.device == "cuda":
            library().preload_dlls()
        return OnnxRuntimeSession(specs, sizes, plan, device_id)


class OnnxRuntimeSession:
    """A model is one inference session, or in fp16 two: its float32 stem, and then its body.

    TF32 is set for a whole session, and it rounds as coarsely as fp16 does.
    """

    def __init__(
        self, specs: Sequence[ModelSpec], sizes: Sequence[int], plan: Plan, device_id: int
    ):
        from polyvote.models.graph import normalising_model

        self._specs, self._sizes, self._plan = specs, sizes, plan
        self._device_id = device_id if plan.device == "cuda" else 0
        self._pixels: dict[tuple[int, int], dict[Preprocessing, Any]] = defaultdict(dict)
        self._normalisers: dict[tuple[int, int], list[_BoundRun]] = defaultdict(list)
        self._tensors: dict[object, Any] = {}  # by what they hold, and the batch size
        for preprocessing in dict.fromkeys(spec.preprocessing for spec in specs):
            model = normalising_model(preprocessing).SerializeToString()
            normaliser = open_without_fallback(model, self._providers(), plan.threads)
            height, width = preprocessing.height, preprocessing.width
            for size in sizes:
                floats = self._allocate((size, 3, height, width), np.float32)
                self._tensors[preprocessing, size] = floats
                for buffer_id in range(INPUT_BUFFERS):
                    pixels = self._allocate((size, height, width, 3), np.uint8)
                    self._pixels[buffer_id, size][preprocessing] = pixels
                    binding = _bind(normaliser, [pixels], [floats])
                    self._normalisers[buffer_id, size].append((normaliser, binding))
        self._models = [self._open_model(spec) for spec in specs]
        self._runs: dict[tuple[int, int], tuple[list[_BoundRun], list[Any]]] = {}

    def warm_up(self, model: int, size: int) -> None:
        spec, sessions, runs = self._specs[model], self._models[model], []
        tensors = [self._tensors[each, size] for each in spec.inputs]
        for part, session in enumerate(sessions):
            first, writes = _bind(session, tensors), spec.writes if session is sessions[-1] else ()
            for output in session.get_outputs()[: len(writes) or 1]:
                first.bind_output(output.name, self._plan.device, self._device_id)
            session.run_with_iobinding(first, _run_options(_NO_GRAPH))
            # That run has shown the outputs' shapes. A graph needs each to stay at one address.
            # Models run one at a time, so they can share the stems' large outputs.
            examples = first.copy_outputs_to_cpu()
            keys: list[object] = [(each, size) for each in writes]
            keys = keys or [(part, x.shape, x.dtype) for x in examples]
            for key, example in zip(keys, examples, strict=True):
                if key not in self._tensors:
                    self._tensors[key] = self._allocate(example.shape, example.dtype)
            outputs = [self._tensors[key] for key in keys]
            runs.append((session, _bind(session, tensors, outputs)))
            tensors = outputs
        self._runs[model, size] = runs, [] if spec.writes else tensors

    def capture(self, model: int, size: int) -> None:
        self._run(model, size)

    def upload(self, buffer_id: int, size: int, pixels: Inputs) -> None:
        for preprocessing, buffer in self._pixels[buffer_id, size].items():
            buffer.update_inplace(np.ascontiguousarray(pixels[preprocessing]))

    def compute(self, buffer_id: int, size: int, models: Sequence[int]) -> list[Output]:
        for normaliser, binding in self._normalisers[buffer_id, size]:
            normaliser.run_with_iobinding(binding)
        return [self._run(model, size) for model in models]

    def close(self) -> None:
        for resources in (self._runs, self._normalisers, self._pixels, self._tensors, self._models):
            resources.clear()

    def _run(self, model: int, size: int) -> Output:
        stopwatch, (runs, outputs) = Stopwatch(), self._runs[model, size]
        for session, binding in runs:
            session.run_with_iobinding(binding, _run_options(size))
        return Output([each.numpy().copy() for each in outputs], stopwatch.ms)

    def _allocate(self, shape: Sequence[int], dtype: Any) -> Any:
        zeros = np.zeros(shape, dtype)
        return library().OrtValue.ortvalue_from_numpy(zeros, self._plan.device, self._device_id)

    def _open_model(self, spec: ModelSpec) -> list[Any]:
        if self._plan.precision != "fp16":
            return [self._open_body(spec, None)]
        stem, body = spec.split_at_stem()
        first = (
            [] if stem is None else [self._open_on_cuda(spec, stem.SerializeToString(), fp16=False)]
        )
        return [*first, self._open_body(spec, body)]

    def _open_body(self, spec: ModelSpec, body: Any) -> Any:
        """`body` is the part that runs in fp16. Without one, the whole model runs in float32."""
        if body is None:
            return self._open_on_cuda(spec, spec.path_or_bytes(), fp16=False)
        return self._open_on_cuda(spec, _to_fp16(body).SerializeToString(), fp16=True)

    def _open_on_cuda(self, spec: ModelSpec, model: str | bytes, *, fp16: bool) -> Any:
        try:
            return open_without_fallback(
                model, self._providers(fp16=fp16, cuda_graph=True), self._plan.threads
            )
        except Exception as error:
            if "graph capture" not in str(error):
                raise
        logger.warning("some nodes of %s run on the CPU, so there is no CUDA graph", spec.name)
        return open_without_fallback(model, self._providers(fp16=fp16), self._plan.threads)

    def _providers(self, *, fp16: bool = False, cuda_graph: bool = False) -> list[Provider]:
        cuda = _cuda_provider(self._device_id, fp16=fp16, cuda_graph=cuda_graph)
        return [cuda, (_CPU, {})] if self._plan.device == "cuda" else [(_CPU, {})]


def _cuda_provider(device_id: int, *, fp16: bool = False, cuda_graph: bool = False) -> Provider:
    return _CUDA, {
        "device_id": device_id,
        # "DEFAULT" is cuDNN's slow fallback, whatever its name suggests.
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
        "prefer_nhwc": int(fp16),
        # Turning it off rules out tensor cores for every data type, fp16 too.
        "use_tf32": int(fp16),
        "enable_cuda_graph": int(cuda_graph),
    }


def open_without_fallback(
    model: str | bytes, providers: list[Provider], threads: int = 1, *, library_name: str = "CUDA"
) -> Any:
    session = open_session(model, providers, threads)
    # Where a provider fails to start, ONNX Runtime only logs it and goes on with the next.
    if session.get_providers()[0] != providers[0][0]:
        raise EngineError(
            f"{library_name} did not start; it needs an NVIDIA "
            "GPU, driver 580 or newer, CUDA 13 and cuDNN 9"
        )
    return session


def _bind(session: Any, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> Any:
    binding = session.io_binding()
    for port, value in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_ortvalue_input(port.name, value)
    for port, value in zip(session.get_outputs(), outputs, strict=False):
        binding.bind_ortvalue_output(port.name, value)
    return binding


def _run_options(graph_id: int) -> Any:
    options = library().RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def _to_fp16(model: Any) -> Any:
    """Squares would overflow, so they stay in float32 until their root is taken."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    from polyvote.models.graph import Graph

    squares = Graph(model, opset=0).squares()
    exact = [node for node in model.graph.node if squares.intersection([*node.input, *node.output])]
    for node in exact:
        node.name = node.output[0]  # it need not have had a name
    with warnings.catch_warnings(action="ignore"):
        model = convert_float_to_float16(
            model, keep_io_types=True, node_block_list=[node.name for node in exact]
        )
    # The converter casts down and up again even between two nodes that it leaves in float32.
    casts = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "Cast"}
    for node in model.graph.node:
        node.input[:] = [casts[casts[n]] if casts.get(n) in squares else n for n in node.input]
    return model
