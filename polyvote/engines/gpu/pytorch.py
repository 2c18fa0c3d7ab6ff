"""The optional engine: members translated to PyTorch, and compiled."""

import importlib.util
from collections.abc import Sequence

from polyvote.common.errors import EngineError
from polyvote.engines.gpu.devices import visible_gpus
from polyvote.engines.gpu.engine import DeviceSession, GpuEngine
from polyvote.engines.interface import ModelSpec, Plan


class CompiledPyTorch(GpuEngine):
    name, library_name = "torch", "PyTorch"
    packages = ("torch",)

    def precisions(self) -> tuple[str, ...]:
        if not importlib.util.find_spec("torch"):
            raise EngineError("PyTorch is not installed; it comes with the `train` extra")
        if self.device == "cpu":
            return ("fp32",)
        if visible_gpus():  # importing PyTorch takes seconds
            from polyvote.engines.torch_backend.session import require_cuda_build

            require_cuda_build()
        self.supported_gpus()
        return "fp32", "fp16"

    def run_test_kernel(self, device_id: int) -> None:
        from polyvote.engines.torch_backend.session import run_test_kernel

        run_test_kernel(device_id)

    def open_device(
        self, specs: Sequence[ModelSpec], sizes: Sequence[int], plan: Plan, device_id: int
    ) -> DeviceSession:
        from polyvote.engines.torch_backend.session import TorchSession

        return TorchSession(specs, sizes, plan, device_id)
