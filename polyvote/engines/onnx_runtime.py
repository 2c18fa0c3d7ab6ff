"""ONNX Runtime on the CPU, in float32: the reference that every other engine must match."""

from typing import Any

import numpy as np

from polyvote.common.errors import EngineError
from polyvote.engines.cpu import CpuEngine, ModelConfig, Runner
from polyvote.engines.interface import Plan


class OnnxRuntimeCpu(CpuEngine):
    name = "onnxruntime"
    packages = "onnxruntime", "onnxruntime-gpu"

    def precisions(self) -> tuple[str, ...]:
        library()
        return ("fp32",)

    def load(self, config: ModelConfig, plan: Plan) -> Runner:
        session = open_session(str(config.path), ["CPUExecutionProvider"], plan.threads)
        image, outputs = session.get_inputs()[0].name, [session.get_outputs()[0].name]
        return lambda batch: np.asarray(session.run(outputs, {image: batch})[0])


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
    return library().InferenceSession(model, options, providers, enable_fallback=0)
