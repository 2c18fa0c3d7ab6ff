"""Runs work on other threads, or in a process of its own where a crash must harm nothing."""

import faulthandler
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

from polyvote.common.errors import PolyvoteError
from polyvote.common.machine import usable_cores


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = 64
) -> Iterator[Result]:
    """Like `map`, in order, on every core, and at most `ahead` items in front of the consumer."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(usable_cores(), "decode")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class CrashError(Exception):
    """The isolated process died or ran out of time. The caller knows what that means."""


def run_isolated[Result](
    call: Callable[[], Result], *, timeout_s: float, max_memory_bytes: int | None = None
) -> Result:
    """Return what a picklable `call` returns, or raise the `PolyvoteError` that it raises."""
    # Not multiprocessing: its children import the user's main script and so run it again.
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((call, timeout_s, max_memory_bytes)),
            capture_output=True,
            timeout=timeout_s,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        )
    except subprocess.TimeoutExpired as error:
        raise CrashError(f"it took longer than {timeout_s:g} s") from error
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CrashError(f"it ended with status {child.returncode}: {last_line[:300]}")
    outcome = pickle.loads(child.stdout)
    if isinstance(outcome, PolyvoteError):
        raise outcome
    return cast(Result, outcome)


def _child_main() -> None:
    # Native libraries may print, so the result gets standard output to itself.
    result_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    call, timeout_s, max_memory_bytes = pickle.load(sys.stdin.buffer)
    faulthandler.dump_traceback_later(timeout_s + 1, exit=True)  # in case the parent is killed
    if max_memory_bytes and sys.platform == "linux":
        import resource

        inherited = [n for n in resource.getrlimit(resource.RLIMIT_DATA) if n >= 0]
        limit = min([max_memory_bytes, *inherited])
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    try:
        outcome = call()
    except PolyvoteError as error:
        outcome = error
    with result_pipe:
        pickle.dump(outcome, result_pipe)


if __name__ == "__main__":
    _child_main()
