"""Dynamic batching: whenever the engine is free, it takes whatever is waiting, from any request.

Requests take turns, an image each, so a large one cannot starve a small one.
"""

import asyncio
import contextvars
import functools
import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple, get_args

from polyvote.common.errors import InferenceError
from polyvote.common.machine import Stopwatch, usable_cores
from polyvote.common.options import Mode, PredictOptions
from polyvote.inference.pipeline import Item, Pipeline
from polyvote.inference.replies import Timing

logger = logging.getLogger(__name__)

_MAX_RUNNING_BATCHES = 2
_SMOOTHING = 0.2  # the weight of the newest timing in the moving averages
_THUMBNAIL_BYTES, _THUMBNAIL_PIXELS = 16 << 10, 100 * 100


class ImageFile(NamedTuple):
    filename: str
    data: bytes


@dataclass(eq=False)
class _Request:
    timing: Timing
    since_last_batch: Stopwatch = field(default_factory=Stopwatch)

    def add(self, batch: Timing) -> None:
        """The time that two of its batches overlap counts once."""
        overlap_ms = max(0, batch.inference - self.since_last_batch.ms)
        self.timing.add(batch)
        self.timing.inference -= overlap_ms
        self.since_last_batch = Stopwatch()


class _Queued(NamedTuple):
    request: _Request
    item: Item
    done: asyncio.Future[None]
    since: Stopwatch


class DynamicBatcher:
    """Feeds the requests of one event loop to a pipeline."""

    def __init__(
        self,
        name: str,
        pipeline: Pipeline,
        decoders: Executor,
        *,
        max_batch: int,
        engine_ms: float,
        on_batch: Callable[[int], None],
    ) -> None:
        """`engine_ms` is a first estimate for one image. `on_batch` gets each batch's size."""
        self._pipeline, self._decoders, self._on_batch = pipeline, decoders, on_batch
        self._engine_ms, self._decode_ms = engine_ms, 0.0
        self.batch_size = min(max_batch, pipeline.batch_size)
        self._queues = {
            mode: _BatchQueue(name, pipeline, mode, self.batch_size, self._record_batch)
            for mode in get_args(Mode)
        }

    @property
    def ms_per_image(self) -> float:
        """What one more image has lately added to the wait."""
        return self._engine_ms + self._decode_ms / usable_cores()

    async def run(
        self, files: Sequence[ImageFile], options: PredictOptions, mode: Mode, max_in_flight: int
    ) -> tuple[list[Item], Timing]:
        """Decode and run one request's files. Cancelling drops those whose batch has not begun."""
        loop, request = asyncio.get_running_loop(), _Request(Timing())
        pending = enumerate(files)
        items: dict[int, Item] = {}
        # The decoders serve in order of arrival, so one request must not queue there many times.
        decoding = asyncio.Semaphore(usable_cores() + 1)

        async def decode(file: ImageFile) -> Item:
            if len(files) == 1 and (item := self._decode_thumbnail(file, options)):
                return item
            async with decoding:
                decode = self._pipeline.decode
                return await loop.run_in_executor(self._decoders, decode, *file, options)

        async def feed() -> None:
            for index, file in pending:
                items[index] = item = await decode(file)
                self._decode_ms += _SMOOTHING * (item.decode_ms - self._decode_ms)
                request.timing.decode += item.decode_ms
                if item.inputs:
                    await self._queues[mode].submit(item, request)
                if not options.needs_pixels:
                    item.inputs = ()

        async with asyncio.TaskGroup() as group:
            for _ in range(max_in_flight - 1):
                group.create_task(feed())
            await feed()
        return [items[index] for index in range(len(files))], request.timing

    async def close(self) -> None:
        for queue in self._queues.values():
            await queue.close()

    def _decode_thumbnail(self, file: ImageFile, options: PredictOptions) -> Item | None:
        """On the event loop, since that costs less than handing it to a thread and back."""
        if len(file.data) > _THUMBNAIL_BYTES or self._pipeline.input_pixels > _THUMBNAIL_PIXELS:
            return None
        item = self._pipeline.decode(*file, _for_thumbnails(options))
        return item if item.inputs else None

    def _record_batch(self, images: int, spent_ms: float) -> None:
        self._on_batch(images)
        self._engine_ms += _SMOOTHING * (max(spent_ms / images, 1e-3) - self._engine_ms)


@functools.lru_cache(256)
def _for_thumbnails(options: PredictOptions) -> PredictOptions:
    """A small file may hold a huge image."""
    return replace(options, max_pixels=min(options.max_pixels, _THUMBNAIL_PIXELS))


class _BatchQueue:
    """The decoded images that wait to be run in one mode, and the workers that run them."""

    def __init__(
        self,
        name: str,
        pipeline: Pipeline,
        mode: Mode,
        batch_size: int,
        on_batch: Callable[[int, float], None],
    ) -> None:
        self._name, self._pipeline, self._mode = name, pipeline, mode
        self._batch_size, self._on_batch = batch_size, on_batch
        self._by_request: dict[_Request, deque[_Queued]] = {}  # in round-robin order
        self._length = 0
        self._threads = ThreadPoolExecutor(_MAX_RUNNING_BATCHES, "batcher")
        self._workers: set[asyncio.Task[None]] = set()
        self._since_last_batch = Stopwatch()

    def submit(self, item: Item, request: _Request) -> asyncio.Future[None]:
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        queued = _Queued(request, item, done, Stopwatch())
        self._by_request.setdefault(request, deque()).append(queued)
        self._length += 1
        if self._should_start(running=len(self._workers)):
            # In a context of its own, or its log would carry the first request's id.
            self._workers.add(asyncio.create_task(self._work(), context=contextvars.Context()))
        return done

    async def close(self) -> None:
        await asyncio.gather(*self._workers)
        self._threads.shutdown()

    def _should_start(self, running: int) -> bool:
        """A second batch, if half full, uses the cores that the end of the first leaves idle."""
        half_full = 2 * self._length >= self._batch_size
        return not running or (running < _MAX_RUNNING_BATCHES and half_full)

    async def _work(self) -> None:
        while self._should_start(running=len(self._workers) - 1) and (batch := self._take_batch()):
            try:
                await self._run(batch)
            except Exception as error:  # its requests must fail, and later batches must still run
                for queued in (each for each in batch if not each.done.done()):
                    queued.done.set_exception(error)
        self._workers -= {asyncio.current_task()}

    def _take_batch(self) -> list[_Queued]:
        batch: list[_Queued] = []
        while self._by_request and len(batch) < self._batch_size:
            request = next(iter(self._by_request))
            waiting = self._by_request.pop(request)
            queued = waiting.popleft()
            self._length -= 1
            if waiting:
                self._by_request[request] = waiting
            if not queued.done.cancelled():
                request.timing.queue = max(request.timing.queue, queued.since.ms)
                batch.append(queued)
        return batch

    async def _run(self, batch: list[_Queued]) -> None:
        items = [queued.item for queued in batch]
        run = functools.partial(self._pipeline.run_batch, items, self._mode)
        if self._pipeline.runs_inline(len(items)):
            timing = run()
        else:
            timing = await asyncio.get_running_loop().run_in_executor(self._threads, run)
        # The time that two batches overlap counts once.
        self._on_batch(len(batch), min(timing.inference, self._since_last_batch.ms))
        self._since_last_batch = Stopwatch()
        for cause in {str(i.output) for i in items if isinstance(i.output, InferenceError)}:
            logger.error("%s: %s", self._name, cause)
        for request in {queued.request for queued in batch}:
            request.add(timing)
        for queued in batch:
            if not queued.done.cancelled():
                queued.done.set_result(None)
