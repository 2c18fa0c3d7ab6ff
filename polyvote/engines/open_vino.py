"""OpenVINO on the CPU: in int8, and in bf16 where the processor has it."""

import contextlib
import functools
import io
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polyvote.common.errors import EngineError
from polyvote.common.files import atomic_write, hash_bytes, hash_file
from polyvote.engines.cpu import CpuEngine, Runner
from polyvote.engines.interface import ModelSpec, Plan, library_key

_BROADCASTING = {"Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum", "PRelu"}


class OpenVinoCpu(CpuEngine):
    name = "openvino"
    packages = ("openvino",)

    def __init__(self) -> None:
        self._first_use, self._used = threading.Lock(), False

    @functools.cached_property
    def _library_key(self) -> str:
        return library_key([self])

    def precisions(self) -> tuple[str, ...]:
        native = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return tuple(each for each in ("fp32", "bf16", "int8") if each.upper() in native)

    def load(self, spec: ModelSpec, plan: Plan, *, max_images: int, streams: int) -> Runner:
        # bf16 is also the precision of the layers that an int8 model leaves in floating point.
        submodels: list[tuple[Callable[[], str | bytes], str]] = [(spec.path_or_bytes, "f32")]
        if plan.precision != "fp32" and "bf16" in self.precisions():
            # OpenVINO takes one precision for a whole model, so the stem becomes a model apart.
            parts = zip(spec.split_at_stem(), ("f32", "bf16"), strict=True)
            submodels = [(part.SerializeToString, precision) for part, precision in parts if part]
        # A static shape compiles to faster code, and serves wherever a call holds one image.
        shapes = [str([1 if max_images == 1 else -1, *shape]) for shape in spec.input_shapes]
        compiled = []
        for number, (model, precision) in enumerate(submodels):
            settings = {
                "INFERENCE_PRECISION_HINT": precision,
                "INFERENCE_NUM_THREADS": plan.threads * streams,
                "NUM_STREAMS": streams,
                "ENABLE_CPU_PINNING": False,  # every member would be pinned to the same cores
            }
            part = f"{number + 1} of {len(submodels)}"
            compiled.append(self.compile(model, shapes, settings, spec.cache, part))
            shapes = [str(compiled[-1].output(0).partial_shape)]
        run = _runner(compiled, streams, spec.output_count)
        # OpenVINO 2026.5 deadlocks if two threads make a process's first inference at once: one
        # waits for the GIL inside a C++ static's guard, and the other for that guard with the GIL.
        with self._first_use:
            if not self._used:
                ports = zip(spec.input_shapes, compiled[0].inputs, strict=True)
                run([np.zeros((1, *shape), port.element_type.to_dtype()) for shape, port in ports])
                self._used = True
        return run

    def compile(
        self,
        onnx_model: Callable[[], str | bytes],
        shapes: list[str],
        settings: dict[str, Any],
        cache: Path | None,
        part: str,
    ) -> Any:
        """`cache` holds the compiled copies of the model that `onnx_model` makes a `part` of."""
        key = f"{self._library_key}-{hash_bytes(repr((part, shapes, settings)).encode())[:16]}"
        # A copy is named by its own hash: OpenVINO would run a damaged one without a word.
        for path in cache.glob(f"{key}-*") if cache else ():
            if path.name == f"{key}-{hash_file(path)}":
                return _core().import_model(io.BytesIO(path.read_bytes()), "CPU", settings)
        model = _core().read_model(onnx_model())
        model.reshape(dict(enumerate(shapes)))
        _give_constants_four_axes(model)
        compiled = _core().compile_model(model, "CPU", settings)
        if cache:
            content = compiled.export_model().getvalue()
            # A read-only home costs only time.
            with (
                contextlib.suppress(OSError),
                atomic_write(cache / f"{key}-{hash_bytes(content)}") as file,
            ):
                file.write(content)
                # Those of other releases would pile up.
                for path in cache.glob("*-*-*"):
                    if not path.name.startswith(self._library_key):
                        path.unlink()
        return compiled


def _give_constants_four_axes(model: Any) -> None:
    """Broadcasting makes [channels, 1, 1] mean the same. But OpenVINO fuses an activation in the
    convolutions' own layout only if all its inputs have one rank, and else transposes twice."""
    from openvino import opset13

    for node in model.get_ordered_ops():
        if node.get_type_name() in _BROADCASTING and node.output(0).partial_shape.rank == 4:
            for port in node.inputs():
                onnx_model = port.get_source_output().get_node()
                if onnx_model.get_type_name() == "Constant" and len(port.get_shape()) == 3:
                    port.replace_source_output(opset13.constant(onnx_model.data[None]).output(0))


def _runner(submodels: list[Any], streams: int, outputs: int) -> Runner:
    # The request that was used last comes first, so the others' memory stays untouched.
    idle: queue.LifoQueue[Any] = queue.LifoQueue()
    for _ in range(streams):
        idle.put([submodel.create_infer_request() for submodel in submodels])

    def run(values: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        requests = idle.get()
        try:
            for request in requests:
                values = request.infer(
                    list(values), share_inputs=True, share_outputs=True
                ).to_tuple()
            return [each.copy() for each in values[:outputs]]
        finally:
            idle.put(requests)

    return run


@functools.cache
def _core() -> Any:
    try:
        import openvino
    except ImportError as error:
        raise EngineError("OpenVINO is not installed; it comes with the `cpu` extra") from error
    return openvino.Core()
