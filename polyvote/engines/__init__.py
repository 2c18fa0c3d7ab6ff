"""Engines run members. A new one is a subclass of `Engine`, and a line in `ENGINES`."""

import functools

from polyvote.common.errors import InvalidInputError
from polyvote.engines.gpu.onnx_runtime import OnnxRuntimeGpu
from polyvote.engines.gpu.pytorch import CompiledPyTorch
from polyvote.engines.gpu.tensorrt import TensorRt
from polyvote.engines.interface import Engine, ModelSpec, Plan, library_key
from polyvote.engines.onnx_runtime import OnnxRuntimeCpu
from polyvote.engines.open_vino import OpenVinoCpu

__all__ = [
    "ENGINES",
    "INT8",
    "REFERENCE",
    "Engine",
    "ModelSpec",
    "Plan",
    "check_engine_name",
    "machine_key",
]

REFERENCE = OnnxRuntimeCpu()
INT8 = OpenVinoCpu()
ENGINES: dict[tuple[str, str], Engine] = {
    (engine.name, engine.device): engine
    for engine in (
        REFERENCE,
        INT8,
        CompiledPyTorch("cpu"),
        OnnxRuntimeGpu("cuda"),
        TensorRt("cuda"),
        CompiledPyTorch("cuda"),
    )
}


def check_engine_name(name: str) -> None:
    names = ["auto", *sorted({engine.name for engine in ENGINES.values()})]
    if name not in names:
        raise InvalidInputError(f"there is no engine {name!r}; choose from {', '.join(names)}")


@functools.cache
def machine_key() -> str:
    """Changes with the processor and with the release of any engine."""
    return library_key(ENGINES.values())
