"""TensorRT, as an execution provider of ONNX Runtime, which is linked against release 10."""

import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from polyvote.common.errors import EngineError
from polyvote.common.files import hash_bytes
from polyvote.engines.gpu.devices import visible_gpus
from polyvote.engines.gpu.engine import DeviceSession
from polyvote.engines.gpu.onnx_runtime import (
    OnnxRuntimeGpu,
    OnnxRuntimeSession,
    Provider,
    open_without_fallback,
)
from polyvote.engines.interface import ModelSpec, Plan, library_key
from polyvote.engines.onnx_runtime import library

if sys.platform == "win32":
    _LIBRARY, _SEARCH_PATH = "nvinfer_10.dll", "PATH"
else:
    _LIBRARY, _SEARCH_PATH = "libnvinfer.so.10", "LD_LIBRARY_PATH"
_SYSTEM_FOLDERS = "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64"


class TensorRt(OnnxRuntimeGpu):
    name = "tensorrt"
    # These hold the library itself, which the `tensorrt` package only depends on.
    packages = (*OnnxRuntimeGpu.packages, "tensorrt-cu13-libs", "tensorrt-cu12-libs")

    def precisions(self) -> tuple[str, ...]:
        precisions = super().precisions()
        load_tensorrt()
        return precisions

    def library_versions(self) -> list[str]:
        return [*super().library_versions(), *_system_libraries()]

    def open_device(
        self, specs: Sequence[ModelSpec], sizes: Sequence[int], plan: Plan, device_id: int
    ) -> DeviceSession:
        library().preload_dlls()
        return _TensorRtSession(specs, sizes, plan, device_id, library_key([self]))


class _TensorRtSession(OnnxRuntimeSession):
    def __init__(
        self,
        specs: Sequence[ModelSpec],
        sizes: Sequence[int],
        plan: Plan,
        device_id: int,
        libraries: str,
    ):
        self._libraries = libraries
        super().__init__(specs, sizes, plan, device_id)

    def _open_body(self, spec: ModelSpec, body: Any) -> Any:
        # TensorRT turns layers to fp16 itself.
        model = spec.path_or_bytes() if body is None else body.SerializeToString()
        providers = [self._tensorrt_provider(spec), *self._providers()]
        return open_without_fallback(model, providers, self._plan.threads, library_name="TensorRT")

    def _tensorrt_provider(self, spec: ModelSpec) -> Provider:
        """With no explicit shape profile: given one, it refuses a graph that it has to partition.

        It takes each partition's range of shapes from the warm-up instead (onnxruntime#17007).
        """
        version = load_tensorrt()
        options: dict[str, Any] = {"trt_fp16_enable": self._plan.precision == "fp16"}
        if spec.cache:
            # TensorRT does not notice that a cached engine was built for something else.
            shape = self._sizes[-1], spec.preprocessing.height, spec.preprocessing.width
            built_for = options, shape, visible_gpus()[self._device_id], version, self._libraries
            folder = spec.cache / f"tensorrt-{hash_bytes(repr(built_for).encode())[:16]}"
            folder.mkdir(parents=True, exist_ok=True)
            options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder)}
            options |= {"trt_timing_cache_enable": True, "trt_timing_cache_path": str(folder)}
        return "TensorrtExecutionProvider", options | {"device_id": self._device_id}


def load_tensorrt() -> int:
    """Load the library with TF32 turned off, and return its version."""
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorrt")  # pip's copy of the libraries
    try:
        nvinfer = ctypes.CDLL(_LIBRARY, winmode=0)  # without it, Windows ignores PATH
    except OSError as error:
        raise EngineError(
            'TensorRT 10 is not installed; `pip install "tensorrt<11"` installs it'
        ) from error
    # The provider has no option for it (onnxruntime#26029). An engine must be run with the
    # value that it was built with, so every precision gets the same.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    return int(nvinfer.getInferLibVersion())


def _system_libraries() -> list[str]:
    """The name and size of each copy that pip did not install, without loading any."""
    folders = [*filter(None, os.getenv(_SEARCH_PATH, "").split(os.pathsep)), *_SYSTEM_FOLDERS]
    paths = (path for folder in folders for path in Path(folder).glob(_LIBRARY))
    return [f"{path.resolve().name} {path.stat().st_size}" for path in paths if path.exists()]
