"""The GPUs of this machine, and what an engine must do with one."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from polyvote.engines.interface import Inputs, Output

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


@functools.cache
def gpu_names() -> tuple[str, ...]:
    """Those that this process may use, by the driver's own account."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
    except OSError:
        return ()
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
