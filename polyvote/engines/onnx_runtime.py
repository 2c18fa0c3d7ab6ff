"""ONNX Runtime on the CPU, in float32: the reference that every other engine must match."""

from typing import Any

from polyvote.common.errors import EngineError
from polyvote.engines.cpu import CpuEngine, Runner
from polyvote.engines.interface import ModelSpec, Plan


class OnnxRuntimeCpu(CpuEngine):
    name = "onnxruntime"
    packages = "onnxruntime", "onnxruntime-gpu"

    def precisions(self) -> tuple[str, ...]:
        library()
        return ("fp32",)

    def load(self, spec: ModelSpec, plan: Plan, *, max_images: int, streams: int) -> Runner:
        session = open_session(spec.path_or_bytes(), ["CPUExecutionProvider"], plan.threads)
        inputs = [each.name for each in session.get_inputs()]
        outputs = [each.name for each in session.get_outputs()[: spec.output_count]]
        return lambda values: session.run(outputs, dict(zip(inputs, values, strict=True)))


def library() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise EngineError(
            "ONNX Runtime is not installed; install Polyvote with the `cpu` or the `gpu` extra"
        ) from error
    return onnxruntime


def open_session(model: str | bytes, providers: list[Any], threads: int = 1) -> Any:
    options = library().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures arrive as exceptions
    # An idle member's threads would otherwise spin on the cores that the next member needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    session = library().InferenceSession(model, options, providers, enable_fallback=0)
    session._model_bytes = None  # it would keep this second copy of the weights for a fallback
    return session
