"""Engines run members. A new one implements `Engine` and gets an entry in `ENGINES`."""

from polyvote.engines.interface import Engine, Plan, Runner, Slot
from polyvote.engines.onnx_runtime import OnnxRuntimeCpu, OnnxRuntimeCuda
from polyvote.engines.open_vino import OpenVinoCpu

__all__ = ["ENGINES", "REFERENCE", "Engine", "Plan", "Runner", "Slot"]

REFERENCE = OnnxRuntimeCpu()
_ALL: tuple[Engine, ...] = (REFERENCE, OpenVinoCpu(), OnnxRuntimeCuda())
ENGINES = {(engine.name, engine.device): engine for engine in _ALL}
