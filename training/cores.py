"""How many cores training takes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from polyvote.common.machine import allot, usable_cores


def openmp_threads() -> int | None:
    """What `OMP_NUM_THREADS` asks for. It may be a list, with a count for each level of nesting."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(outermost) or None) if outermost.isdecimal() else None


@contextmanager
def limited_cores(cores: int | None) -> Iterator[None]:
    """Keep decoding, training and the engines to `cores`, or else to `OMP_NUM_THREADS`."""
    before = usable_cores()
    allot(min(before, cores or openmp_threads() or before))
    try:
        yield
    finally:
        allot(before)
