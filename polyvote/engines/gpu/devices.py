"""Finds this machine's NVIDIA GPUs, on Linux, WSL2 and Windows."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

from polyvote.common.files import hash_bytes

_ROOT = Path("/")
_WINDOWS = sys.platform == "win32"
_CAPABILITY_ATTRIBUTES = 75, 76  # major and minor, from <cuda.h>


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


def has_gpu_driver() -> bool:
    """Whether an NVIDIA GPU is likely to be usable, found out without initialising CUDA."""
    return bool(_device_files() or _windows_drivers())


def gpu_key() -> str:
    """Changes with the GPUs, the driver and `CUDA_VISIBLE_DEVICES`. Does not initialise CUDA."""
    proc = _ROOT / "proc/driver/nvidia"
    about = [*proc.glob("version"), *sorted(proc.glob("gpus/*/information"))]
    # The first lines name the driver's release and each GPU's model.
    linux = _device_files(), [path.read_bytes().partition(b"\n")[0] for path in about]
    drivers = [(path.stat().st_size, path.stat().st_mtime) for path in _windows_drivers()]
    windows = drivers and (drivers, _nvml_names())
    return hash_bytes(repr((linux, windows, os.getenv("CUDA_VISIBLE_DEVICES"))).encode())[:16]


def _device_files() -> list[Path]:
    return sorted(_ROOT.glob("dev/nvidia[0-9]*"))


def _windows_drivers() -> list[Path]:
    """The CUDA library of a Windows host, seen from Windows or from WSL2."""
    if _WINDOWS:
        return list(Path(os.environ["SYSTEMROOT"]).glob("System32/nvcuda.dll"))
    if not (_ROOT / "dev/dxg").exists():  # WSL2 has it for a GPU of any make
        return []
    # A container under WSL2 is given only the second folder.
    patterns = "usr/lib/wsl/lib/libcuda.so.1", "usr/lib/wsl/drivers/*/libcuda.so.1*"
    return sorted(path for pattern in patterns for path in _ROOT.glob(pattern))


def _nvml_names() -> list[bytes]:
    """The GPUs' models, where no file lists them. NVML is the library behind `nvidia-smi`."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if _WINDOWS else "libnvidia-ml.so.1")
    except OSError:
        return []
    names: list[bytes] = []
    device, name = ctypes.c_void_p(), ctypes.create_string_buffer(128)
    if nvml.nvmlInit_v2() == 0:
        while nvml.nvmlDeviceGetHandleByIndex_v2(len(names), ctypes.byref(device)) == 0:
            nvml.nvmlDeviceGetName(device, name, len(name))
            names.append(name.value)
        nvml.nvmlShutdown()
    return names


@functools.cache
def visible_gpus() -> tuple[Gpu, ...]:
    """Those that this process may use, in the order of their device ids. Initialises CUDA."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if _WINDOWS else "libcuda.so.1")
    except OSError:
        return ()
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    gpus, name = [], ctypes.create_string_buffer(128)
    for device_id in range(count.value):
        driver.cuDeviceGetName(name, len(name), device_id)
        for value, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
            driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device_id)
        gpus.append(Gpu(name.value.decode(), (major.value, minor.value)))
    return tuple(gpus)
