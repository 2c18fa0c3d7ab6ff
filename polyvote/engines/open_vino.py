"""OpenVINO on the CPU, in bf16 where the processor has it."""

import functools
import queue
import threading
from typing import Any

import numpy as np

from polyvote.arrays import Floats
from polyvote.engines.interface import Plan, Runner, Slot, cpu_images_per_call
from polyvote.errors import EngineError

_PRECISION_HINTS = {"fp32": "f32", "bf16": "bf16"}


class OpenVinoCpu:
    name = "openvino"
    device = "cpu"

    def __init__(self) -> None:
        self._first_use, self._used = threading.Lock(), False

    def precisions(self) -> tuple[str, ...]:
        native = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return tuple(precision for precision in _PRECISION_HINTS if precision.upper() in native)

    def images_per_call(self, pixels: int) -> int:
        return cpu_images_per_call(pixels)

    def load(self, slot: Slot, plan: Plan) -> Runner:
        # OpenVINO 2026.5 deadlocks if two threads make a process's first inference together: one
        # waits for the GIL inside a C++ static's guard, and the other for that guard with the GIL.
        with self._first_use:
            if not self._used:
                run = _compile(slot, plan)
                run(np.zeros((1, 3, slot.height, slot.width), np.float32))
                self._used = True
                return run
        return _compile(slot, plan)


def _compile(slot: Slot, plan: Plan) -> Runner:
    model = _core().read_model(slot.path)
    # A static shape compiles to faster code, and serves wherever a call holds one image.
    model.reshape([1 if slot.max_images == 1 else -1, 3, slot.height, slot.width])
    settings = {
        "INFERENCE_PRECISION_HINT": _PRECISION_HINTS[plan.precision],
        "INFERENCE_NUM_THREADS": plan.threads * slot.streams,
        "NUM_STREAMS": slot.streams,
        "ENABLE_CPU_PINNING": False,  # every member would be pinned to the same cores
    }
    compiled = _core().compile_model(model, "CPU", settings)
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for _ in range(slot.streams):
        idle.put(compiled.create_infer_request())

    def run(batch: Floats) -> Floats:
        request = idle.get()
        try:
            return np.asarray(request.infer([batch], share_inputs=True)[0])
        finally:
            idle.put(request)

    return run


@functools.cache
def _core() -> Any:
    try:
        import openvino
    except ImportError as error:
        raise EngineError("OpenVINO is not installed; it comes with the `cpu` extra") from error
    return openvino.Core()
