"""The machine's cores, memory and clock. A container's quota counts, not the host's size."""

import contextlib
import ctypes
import functools
import math
import platform
import subprocess
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")
CPUINFO = Path("/proc/cpuinfo")

_core_limit, _workers_per_node = math.inf, 1


def limit_resources(cores: int, workers_per_node: int = 1) -> None:
    """Keep to a part of this machine. Ray counts cores out to processes, and enforces nothing."""
    global _core_limit, _workers_per_node
    _core_limit, _workers_per_node = cores, workers_per_node
    usable_cores.cache_clear()


@functools.cache
def usable_cores() -> int:
    """Physical cores, cut down to the process's affinity, CPU quota and `limit_resources`."""
    process = psutil.Process()
    physical = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    counts = [physical, cpu_quota(), _core_limit]
    if hasattr(process, "cpu_affinity"):  # macOS has none
        counts.append(len(process.cpu_affinity()))
    return max(1, int(min(counts)))


def usable_memory_bytes() -> int:
    return int(min(psutil.virtual_memory().total, memory_quota())) // _workers_per_node


def cpu_quota(root: Path = CGROUP_ROOT, own: Path = OWN_CGROUP) -> float:
    """The tightest cgroup limit in cores, or infinity."""
    limits = list(_cgroup_settings("cpu.max", root, own))
    limits += [
        quota + period
        for quota in _cgroup_settings("cpu/cpu.cfs_quota_us", root, own)
        for period in _cgroup_settings("cpu/cpu.cfs_period_us", root, own)
    ]
    cores = (int(quota) / int(period) for quota, period in limits if quota.isdigit())
    return min(cores, default=math.inf)


def memory_quota(root: Path = CGROUP_ROOT, own: Path = OWN_CGROUP) -> float:
    """The tightest cgroup limit in bytes, or infinity."""
    names = ("memory.max", "memory/memory.limit_in_bytes")
    limits = (words[0] for name in names for words in _cgroup_settings(name, root, own))
    return min((int(limit) for limit in limits if limit.isdigit()), default=math.inf)


def _cgroup_settings(name: str, root: Path, own: Path) -> Iterator[list[str]]:
    """The words of one cgroup file, in this process's group and in each group above it."""
    lines = own.read_text().splitlines() if own.exists() else []
    group = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    for folder in (group, *group.parents):
        with contextlib.suppress(OSError):
            yield (root / folder / name).read_text().split()


@functools.cache
def processor() -> str:
    """The processor's model and instruction sets, which decide what kernels an engine picks."""
    if platform.system() == "Linux":
        lines = CPUINFO.read_text().splitlines() if CPUINFO.exists() else []
        fields = "model name", "flags", "CPU implementer", "CPU part", "Features"
        details = sorted({line for line in lines if line.startswith(fields)})
    else:
        import numpy as np  # not above: its BLAS reads the thread settings as it is imported

        extensions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
        details = [f"model name: {_model_name()}", f"flags: {' '.join(extensions)}"]
    return "\n".join([platform.machine(), *details])


def _model_name() -> str:
    if platform.system() == "Darwin":  # where `platform.processor()` is only "arm" or "i386"
        command = "/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"
        return subprocess.check_output(command, text=True).strip()
    return platform.processor()


def return_freed_memory() -> None:
    """glibc keeps freed pages for itself, so an unloaded model would stay resident."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, instead of unmapping them and faulting them in again."""
    if glibc := _glibc():
        trim_threshold, mmap_max = -1, -4  # from <malloc.h>
        glibc.mallopt(mmap_max, 0)
        glibc.mallopt(trim_threshold, -1)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None


class Stopwatch:
    def __init__(self) -> None:
        self._started = perf_counter()

    @property
    def ms(self) -> float:
        return (perf_counter() - self._started) * 1000
