"""Gathers images across requests: whenever the engine is free, it takes whatever is waiting."""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from polyvote.answers import Outcome
from polyvote.engines.pool import Prepared
from polyvote.ensemble import Ensemble
from polyvote.errors import InferenceError
from polyvote.replies import Timing
from polyvote.stopwatch import Stopwatch

logger = logging.getLogger(__name__)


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
        self, ensemble: Ensemble, max_batch: int, on_batch: Callable[[int, float], None]
    ) -> None:
        """`on_batch` gets each batch's size and its milliseconds in the engine."""
        self.size = min(max_batch, ensemble.batch_size)
        self._ensemble, self._on_batch = ensemble, on_batch
        self._lines: dict[Caller, deque[_Waiting]] = {}  # in the order of their turns
        self._thread = ThreadPoolExecutor(1, "batcher")
        self._running: asyncio.Task[None] | None = None

    async def classify(self, image: Prepared, caller: Caller) -> Outcome:
        """Cancelling this drops the image, unless its batch has begun."""
        outcome = asyncio.get_running_loop().create_future()
        self._lines.setdefault(caller, deque()).append(
            _Waiting(caller, image, outcome, Stopwatch())
        )
        if not self._running:
            # In a context of its own, or its log would carry the first caller's request id.
            self._running = asyncio.create_task(
                self._run_until_idle(), context=contextvars.Context()
            )
        result: Outcome = await outcome
        return result

    async def close(self) -> None:
        if self._running:
            await self._running
        self._thread.shutdown()

    async def _run_until_idle(self) -> None:
        while batch := self._take_batch():
            try:
                await self._run(batch)
            except Exception as error:  # the callers must hear of it, and later batches must run
                for waiting in (each for each in batch if not each.outcome.done()):
                    waiting.outcome.set_exception(error)
        self._running = None

    def _take_batch(self) -> list[_Waiting]:
        batch: list[_Waiting] = []
        while self._lines and len(batch) < self.size:
            caller = next(iter(self._lines))
            line = self._lines.pop(caller)
            waiting = line.popleft()
            if line:
                self._lines[caller] = line
            if not waiting.outcome.cancelled():
                caller.timing.queue = max(caller.timing.queue, waiting.since.ms)
                batch.append(waiting)
        return batch

    async def _run(self, batch: list[_Waiting]) -> None:
        spent, images = Timing(), [waiting.image for waiting in batch]
        loop = asyncio.get_running_loop()
        outcomes = await loop.run_in_executor(self._thread, self._ensemble.outcomes, images, spent)
        self._on_batch(len(batch), spent.inference)
        for cause in {str(each) for each in outcomes if isinstance(each, InferenceError)}:
            logger.error("%s: %s", self._ensemble.manifest.reference, cause)
        for caller in {waiting.caller for waiting in batch}:
            caller.timing.inference += spent.inference
            caller.timing.add_members(spent.members, spent.members.values())
        for waiting, outcome in zip(batch, outcomes, strict=True):
            if not waiting.outcome.cancelled():
                waiting.outcome.set_result(outcome)
