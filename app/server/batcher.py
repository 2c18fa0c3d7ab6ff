"""Gathers images across requests: whenever the engine is free, it takes whatever is waiting."""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from polyvote.common.errors import InferenceError
from polyvote.common.machine import Stopwatch
from polyvote.common.options import Mode
from polyvote.engines.pool import Prepared
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.postprocessing import Outcome
from polyvote.inference.replies import Timing

logger = logging.getLogger(__name__)

_LANES = 2


@dataclass(eq=False)
class Caller:
    """One request. Callers take turns, an image each, so a large one cannot starve a small one."""

    timing: Timing = field(default_factory=Timing)


class _Waiting(NamedTuple):
    caller: Caller
    image: Prepared
    outcome: asyncio.Future[Outcome]
    since: Stopwatch


class Batcher:
    def __init__(
        self, ensemble: Ensemble, mode: Mode, size: int, on_batch: Callable[[int, float], None]
    ) -> None:
        """`on_batch` gets each batch's size and its milliseconds in the engine."""
        self._ensemble, self._mode, self._size, self._on_batch = ensemble, mode, size, on_batch
        self._lines: dict[Caller, deque[_Waiting]] = {}  # in the order of their turns
        self._waiting = 0
        self._threads = ThreadPoolExecutor(_LANES, "batcher")
        self._lanes: set[asyncio.Task[None]] = set()
        self._last_end = Stopwatch()

    async def classify(self, image: Prepared, caller: Caller) -> Outcome:
        """Cancelling this drops the image, unless its batch has begun."""
        outcome = asyncio.get_running_loop().create_future()
        self._lines.setdefault(caller, deque()).append(
            _Waiting(caller, image, outcome, Stopwatch())
        )
        self._waiting += 1
        if self._worth_a_batch(beside=len(self._lanes)):
            # In a context of its own, or its log would carry the first caller's request id.
            self._lanes.add(asyncio.create_task(self._run_lane(), context=contextvars.Context()))
        result: Outcome = await outcome
        return result

    async def close(self) -> None:
        await asyncio.gather(*self._lanes)
        self._threads.shutdown()

    def _worth_a_batch(self, beside: int) -> bool:
        """A batch beside another fills the workers that the other's end leaves idle."""
        return not beside or (beside < _LANES and 2 * self._waiting >= self._size)

    async def _run_lane(self) -> None:
        while self._worth_a_batch(beside=len(self._lanes) - 1) and (batch := self._take_batch()):
            try:
                await self._run(batch)
            except Exception as error:  # the callers must hear of it, and later batches must run
                for waiting in (each for each in batch if not each.outcome.done()):
                    waiting.outcome.set_exception(error)
        self._lanes -= {asyncio.current_task()}

    def _take_batch(self) -> list[_Waiting]:
        batch: list[_Waiting] = []
        while self._lines and len(batch) < self._size:
            caller = next(iter(self._lines))
            line = self._lines.pop(caller)
            waiting = line.popleft()
            self._waiting -= 1
            if line:
                self._lines[caller] = line
            if not waiting.outcome.cancelled():
                caller.timing.queue = max(caller.timing.queue, waiting.since.ms)
                batch.append(waiting)
        return batch

    async def _run(self, batch: list[_Waiting]) -> None:
        spent, images = Timing(), [waiting.image for waiting in batch]
        outcomes = await asyncio.get_running_loop().run_in_executor(
            self._threads, self._ensemble.outcomes, images, spent, self._mode
        )
        # The time that two batches overlap counts once.
        self._on_batch(len(batch), min(spent.inference, self._last_end.ms))
        self._last_end = Stopwatch()
        for cause in {str(each) for each in outcomes if isinstance(each, InferenceError)}:
            logger.error("%s: %s", self._ensemble.manifest.reference, cause)
        for caller in {waiting.caller for waiting in batch}:
            caller.timing.add(spent)
        for waiting, outcome in zip(batch, outcomes, strict=True):
            if not waiting.outcome.cancelled():
                waiting.outcome.set_result(outcome)
