"""Where training runs: on which device, on how many cores, and in what precision."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn

from polyvote.common.errors import EngineError
from polyvote.common.machine import keep_freed_memory, limit_resources, usable_cores
from polyvote.common.options import Device


@dataclass(frozen=True)
class Hardware:
    device: str
    precision: Literal["fp32", "bf16", "fp16"]
    fallback: str | None = field(default=None, repr=False, compare=False)
    """Why `auto` did not take a GPU."""

    def autocast(self) -> torch.autocast:
        half = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device, half, enabled=self.precision != "fp32")

    def free_gpu_bytes(self) -> int:
        if self.device != "cuda":
            return 0
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached


def set_up_hardware(device: Device) -> Hardware:
    """Take the GPU if it works, and bf16 only where it is native: emulated, it is slower."""
    torch.set_num_threads(usable_cores())
    fault = None if device == "cpu" else _gpu_fault()
    if device != "cpu" and not fault:
        torch.backends.cudnn.benchmark = True
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return Hardware("cuda", "bf16" if native else "fp16")
    if device == "cuda":
        raise EngineError(f"cannot train on a GPU: {fault}. `polyvote doctor` says more")
    # Each step frees and allocates the same gigabytes of activations.
    keep_freed_memory()
    capabilities = torch.cpu.get_capabilities()
    native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return Hardware("cpu", "bf16" if native else "fp32", fault)


def _gpu_fault() -> str | None:
    """PyTorch calls a GPU available even if it has no kernels for it, so some have to be run."""
    if not torch.cuda.is_available():
        return "PyTorch finds no working GPU"
    try:
        images = torch.ones(2, 3, 8, 8, device="cuda")
        features = torch.nn.functional.conv2d(images, images).flatten(1)
        (features @ features).sum().item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        reason = str(error).strip().partition("\n")[0]
        return f"PyTorch {torch.__version__} cannot run on this GPU ({reason})"
    return None


@contextmanager
def mixed_precision(network: nn.Module, hardware: Hardware) -> Iterator[None]:
    """Autocast from the second weighted layer that each forward pass calls.

    The stem stays in float32, since its rounding errors reach every other layer.
    Going by the calls suits any architecture, and nothing stays on the network to be exported.
    """
    if hardware.precision == "fp32":
        yield
        return
    layers_called = 0

    def start_pass(*_: object) -> None:
        nonlocal layers_called
        layers_called = 0
        torch.set_autocast_enabled(hardware.device, False)

    def start_layer(*_: object) -> None:
        nonlocal layers_called
        layers_called += 1
        if layers_called == 2:
            torch.set_autocast_enabled(hardware.device, True)

    with hardware.autocast(), ExitStack() as hooks:
        hooks.enter_context(network.register_forward_pre_hook(start_pass))
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(start_layer))
        yield


def openmp_threads() -> int | None:
    """What `OMP_NUM_THREADS` asks for. It may be a list, with a count for each level of nesting."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(outermost) or None) if outermost.isdecimal() else None


@contextmanager
def limited_cores(cores: int | None) -> Iterator[None]:
    """Keep decoding, training and the engines to `cores`, or else to `OMP_NUM_THREADS`."""
    before = usable_cores()
    limit_resources(min(before, cores or openmp_threads() or before))
    try:
        yield
    finally:
        limit_resources(before)
