"""What a GPU engine implements for one device, and the lock that guards CUDA graph capture."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from polyvote.engines.interface import Inputs, Output


class DeviceSession(Protocol):
    """Members loaded on one device. All but `upload` is called from the session's own thread."""

    def warm_up(self, member: int, size: int) -> None:
        """Run once at that batch size, to choose kernels and allocate memory."""

    def capture(self, member: int, size: int) -> None:
        """Capture that run as a CUDA graph."""

    def upload(self, buffer_id: int, size: int, pixels: Inputs) -> None:
        """Copy a batch into one of the input buffers of its size."""

    def compute(self, buffer_id: int, size: int, members: Sequence[int]) -> list[Output]: ...

    def close(self) -> None: ...


class ReadWriteLock:
    """A thread that waits for exclusive use holds back those that come after it."""

    def __init__(self) -> None:
        self._entry, self._released = threading.Lock(), threading.Condition()
        self._readers = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._entry, self._released:
            self._readers += 1
        try:
            yield
        finally:
            with self._released:
                self._readers -= 1
                self._released.notify_all()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._entry:
            with self._released:
                self._released.wait_for(lambda: not self._readers)
            yield


CAPTURE_LOCK = ReadWriteLock()
"""While one version captures a CUDA graph, another's allocations and copies would be errors."""
