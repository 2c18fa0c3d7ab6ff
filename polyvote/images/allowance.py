"""Bounds the memory that all threads together spend on decoding large images."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from polyvote.common.machine import usable_memory_bytes

# Decoders, rotation and compositing each keep a copy for a moment.
_COPIES = 4
_SHARE_OF_MEMORY = 0.2
_NEGLIGIBLE_BYTES = 16 << 20


class Allowance:
    def __init__(self, total_bytes: int) -> None:
        self._total_bytes, self._held_bytes = total_bytes, 0
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, decoded_bytes: int) -> Iterator[None]:
        """Wait until there is room. An image that is alone may always go ahead."""
        if decoded_bytes < _NEGLIGIBLE_BYTES:
            yield
            return
        needed = min(_COPIES * decoded_bytes, self._total_bytes)
        with self._changed:
            self._changed.wait_for(lambda: self._held_bytes + needed <= self._total_bytes)
            self._held_bytes += needed
        try:
            yield
        finally:
            with self._changed:
                self._held_bytes -= needed
                self._changed.notify_all()


DECODING = Allowance(int(_SHARE_OF_MEMORY * usable_memory_bytes()))
