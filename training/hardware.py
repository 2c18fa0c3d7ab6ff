"""Where training runs, and in what precision."""

from dataclasses import dataclass

import torch

from polyvote.errors import EngineError
from polyvote.machine import keep_freed_memory, usable_cores
from polyvote.options import Device


@dataclass(frozen=True)
class Hardware:
    device: str
    bf16: bool

    @property
    def precision(self) -> str:
        return "bf16" if self.bf16 else "fp32"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.bf16)


def set_up_hardware(device: Device) -> Hardware:
    """Take the GPU if there is one, and bf16 only where it is native: emulated, it is slower."""
    torch.set_num_threads(usable_cores())
    if device != "cpu" and torch.cuda.is_available():
        torch.backends.cudnn.benchmark = True
        return Hardware("cuda", torch.cuda.is_bf16_supported(including_emulation=False))
    if device == "cuda":
        raise EngineError("PyTorch finds no working GPU; `polyvote doctor` says more")
    # Each step frees and allocates the same gigabytes of activations.
    keep_freed_memory()
    capabilities = torch.cpu.get_capabilities()
    return Hardware("cpu", any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16")))
