"""Engines run members. A new one implements `Engine` and gets an entry in `ENGINES`."""

from polyvote.engines.gpu.onnx_runtime import BoundOnnxRuntime
from polyvote.engines.gpu.pytorch import CompiledPyTorch
from polyvote.engines.interface import Engine, MemberSpec, Plan
from polyvote.engines.onnx_runtime import OnnxRuntimeCpu
from polyvote.engines.open_vino import OpenVinoCpu
from polyvote.engines.side_by_side import ModelConfig

__all__ = ["ENGINES", "INT8", "REFERENCE", "Engine", "MemberSpec", "ModelConfig", "Plan"]

REFERENCE = OnnxRuntimeCpu()
INT8 = OpenVinoCpu()
_ALL: tuple[Engine, ...] = (
    REFERENCE,
    INT8,
    CompiledPyTorch("cpu"),
    BoundOnnxRuntime("onnxruntime", "cuda"),
    BoundOnnxRuntime("tensorrt", "cuda"),
    CompiledPyTorch("cuda"),
)
ENGINES = {(engine.name, engine.device): engine for engine in _ALL}
