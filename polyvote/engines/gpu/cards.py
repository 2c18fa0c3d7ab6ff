"""The GPUs of this machine, and what an engine must do with one."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from polyvote.engines.interface import Inputs, Output
from polyvote.hashes import hash_bytes

_ROOT = Path("/")
_WINDOWS = sys.platform == "win32"

LANES = 2
"""Input buffers of each size, so that one batch is uploaded while another runs."""


class Card(Protocol):
    """Some members on one device. All but `upload` is called from one thread of the card's own."""

    def warm(self, member: int, size: int) -> None:
        """Run once at that batch size, to choose kernels and take memory."""

    def capture(self, member: int, size: int) -> None:
        """Record that run as a CUDA graph."""

    def upload(self, lane: int, size: int, pixels: Inputs) -> None: ...

    def compute(self, lane: int, size: int, members: Sequence[int]) -> list[Output]: ...

    def close(self) -> None: ...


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
def gpu_names() -> tuple[str, ...]:
    """Those that this process may use, by the driver's own account."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if _WINDOWS else "libcuda.so.1")
    except OSError:
        return ()
    count = ctypes.c_int(0)
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    names = [ctypes.create_string_buffer(128) for _ in range(count.value)]
    for number, name in enumerate(names):
        driver.cuDeviceGetName(name, len(name), number)
    return tuple(name.value.decode() for name in names)


class Turns:
    """While one version records a CUDA graph, another's allocations and copies would be errors."""

    def __init__(self) -> None:
        self._entry, self._left = threading.Lock(), threading.Condition()
        self._users = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._entry, self._left:
            self._users += 1
        try:
            yield
        finally:
            with self._left:
                self._users -= 1
                self._left.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._entry:
            with self._left:
                self._left.wait_for(lambda: not self._users)
            yield


TURNS = Turns()
