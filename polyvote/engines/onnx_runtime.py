"""ONNX Runtime, on the CPU and on CUDA."""

from typing import Any

import numpy as np

from polyvote.engines.interface import Plan, Runner, Slot, cpu_images_per_call
from polyvote.errors import EngineError

_CUDA = "CUDAExecutionProvider"


class OnnxRuntimeCpu:
    name = "onnxruntime"
    device = "cpu"

    def precisions(self) -> tuple[str, ...]:
        _library()
        return ("fp32",)

    def images_per_call(self, pixels: int) -> int:
        return cpu_images_per_call(pixels)

    def load(self, slot: Slot, plan: Plan) -> Runner:
        return _runner(_open(slot, plan, ["CPUExecutionProvider"]))


class OnnxRuntimeCuda:
    name = "onnxruntime"
    device = "cuda"

    def precisions(self) -> tuple[str, ...]:
        if _CUDA not in _library().get_available_providers():
            raise EngineError(
                "this ONNX Runtime has no CUDA support; install the `gpu` extra in place of `cpu`"
            )
        return ("fp32",)

    def images_per_call(self, pixels: int) -> int:
        return 32

    def load(self, slot: Slot, plan: Plan) -> Runner:
        _library().preload_dlls()  # it does not find pip's CUDA libraries by itself
        options = {
            # "DEFAULT" is cuDNN's slow fallback, whatever its name suggests.
            "cudnn_conv_algo_search": "HEURISTIC",
            "arena_extend_strategy": "kSameAsRequested",
        }
        session = _open(slot, plan, [(_CUDA, options), "CPUExecutionProvider"])
        # Where CUDA fails to start, ONNX Runtime only logs it and goes on with the CPU.
        if _CUDA not in session.get_providers():
            raise EngineError(
                "CUDA did not start; it needs an NVIDIA GPU, driver 580 or newer, "
                "CUDA 13 and cuDNN 9"
            )
        return _runner(session)


def _library() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise EngineError(
            "ONNX Runtime is not installed; install Polyvote with the `cpu` or the `gpu` extra"
        ) from error
    return onnxruntime


def _open(slot: Slot, plan: Plan, providers: list[Any]) -> Any:
    library = _library()
    options = library.SessionOptions()
    options.intra_op_num_threads = plan.threads
    options.log_severity_level = 4  # failures arrive as exceptions
    # An idle member's threads would otherwise spin on the cores that the next member needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return library.InferenceSession(str(slot.path), options, providers, enable_fallback=0)


def _runner(session: Any) -> Runner:
    image, outputs = session.get_inputs()[0].name, [session.get_outputs()[0].name]
    return lambda batch: np.asarray(session.run(outputs, {image: batch})[0])
