"""Engines run members. A new one implements `Engine` and gets an entry in `ENGINES`."""

from polyvote.engines.interface import Engine, Plan, Runner, Slot
from polyvote.engines.onnx_runtime import OnnxRuntimeCpu, OnnxRuntimeCuda
from polyvote.engines.open_vino import OpenVinoCpu

__all__ = ["ENGINES", "INT8", "REFERENCE", "Engine", "Plan", "Runner", "Slot"]

REFERENCE = OnnxRuntimeCpu()
INT8 = OpenVinoCpu()
_ALL: tuple[Engine, ...] = (REFERENCE, INT8, OnnxRuntimeCuda())
ENGINES = {(engine.name, engine.device): engine for engine in _ALL}
