"""One version in service: it admits requests, decodes their images and has them batched."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from typing import get_args

from polyvote.app.server.batcher import Batcher, Caller
from polyvote.app.server.errors import overloaded, too_large
from polyvote.app.server.monitoring import Monitor
from polyvote.app.server.uploads import Upload
from polyvote.app.settings import Limits
from polyvote.common.errors import ImageError
from polyvote.common.machine import usable_cores
from polyvote.common.options import Mode, PredictOptions
from polyvote.engines.pool import Prepared
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.postprocessing import Outcome
from polyvote.inference.replies import PredictReply

# The weight of the newest timing in the running estimates of the pace.
_SMOOTHING = 0.2
# Past this many probabilities, making the answers would hold up the event loop.
_LARGE_REPLY = 2000
_MOST_ILLUSTRATED = 64  # their pixels are kept until the reply is made
_THUMBNAIL_BYTES, _THUMBNAIL_PIXELS = 16 << 10, 100 * 100


class LoadedVersion:
    def __init__(
        self,
        ensemble: Ensemble,
        ms_per_image: float,
        footprint_bytes: int,
        decoders: Executor,
        explain: Callable[[Ensemble, Callable[[], None]], Awaitable[None]],
        limits: Limits,
        monitor: Monitor,
    ) -> None:
        self.ensemble, self.footprint_bytes = ensemble, footprint_bytes
        self.last_used = time.monotonic()
        self._decoders, self._explain, self._limits = decoders, explain, limits
        self._engine_ms, self._decode_ms = ms_per_image, 0.0  # for one image, lately
        self._queue_depth = monitor.queue_depth.labels(ensemble.manifest.name)
        self._batch_size = monitor.batch_size.labels(ensemble.manifest.name)
        self._size = min(limits.max_batch, ensemble.batch_size)
        self._batchers = {
            mode: Batcher(ensemble, mode, self._size, self._record_batch) for mode in get_args(Mode)
        }
        sizes = {member.preprocessing for member in ensemble.manifest.members}
        self._small_inputs = sum(each.height * each.width for each in sizes) <= _THUMBNAIL_PIXELS
        self._admitted = self._users = 0
        self._unused = asyncio.Event()
        self._unused.set()

    @property
    def idle(self) -> bool:
        return self._unused.is_set()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the version loaded, whatever its aliases do meanwhile."""
        self._users += 1
        self._unused.clear()
        try:
            yield
        finally:
            self._users -= 1
            self.last_used = time.monotonic()
            if not self._users:
                self._unused.set()

    async def drain_and_close(self) -> None:
        await self._unused.wait()
        for batcher in self._batchers.values():
            await batcher.close()
        await asyncio.to_thread(self.ensemble.close)

    def free_places(self) -> int:
        """How many images a new request may keep in the queue. Raises if that is none."""
        ms_per_image = self._engine_ms + self._decode_ms / usable_cores()
        in_time = int(1000 * self._limits.max_wait_s / ms_per_image)
        capacity = min(self._limits.max_queue, max(2, in_time))
        if self._admitted >= capacity:
            wait_s = self._admitted * ms_per_image / 1000
            raise overloaded(f"the queue is full, with {self._admitted} images", wait_s / 2)
        # Two batches keep the engine fed. A large request feeds its images through these places.
        return max(1, min(2 * self._size, capacity // 4, capacity - self._admitted))

    async def predict(self, uploads: Sequence[Upload], question: PredictOptions) -> PredictReply:
        if (question.explain or question.preview) and len(uploads) > _MOST_ILLUSTRATED:
            raise too_large(
                f"with explain or preview, a request may hold {_MOST_ILLUSTRATED} files"
            )
        caller, ensemble = Caller(), self.ensemble
        outcomes, kept = await self._classify(uploads, question, caller)

        def reply() -> PredictReply:
            names = [upload.filename for upload in uploads]
            answers = ensemble.answer(names, outcomes, question, caller.timing)
            return ensemble.reply(answers, question, caller.timing)

        size = len(uploads) * (len(ensemble.manifest.labels) + len(ensemble.manifest.members))
        made = await asyncio.to_thread(reply) if size > _LARGE_REPLY else reply()
        if kept:
            answers, images = [made.predictions[index] for index in kept], list(kept.values())
            work = functools.partial(ensemble.illustrate, answers, images, question)
            with self._holding(1):
                await (
                    self._explain(ensemble, work) if question.explain else asyncio.to_thread(work)
                )
        return made

    async def _classify(
        self, uploads: Sequence[Upload], question: PredictOptions, caller: Caller
    ) -> tuple[list[Outcome], dict[int, Prepared]]:
        """Each upload's outcome and, by position, the images that are to be illustrated."""
        loop, ensemble = asyncio.get_running_loop(), self.ensemble
        batcher = self._batchers[ensemble.manifest.choose_mode(question.mode, question.fusion)]
        outcomes: dict[int, Outcome] = {}
        kept: dict[int, Prepared] = {}
        pending = enumerate(uploads)
        # The decoders serve in order of arrival, so one request must not stand in line many times.
        decoding = asyncio.Semaphore(usable_cores() + 1)

        async def decode_on_a_thread(upload: Upload) -> tuple[Prepared | ImageError, float]:
            async with decoding:
                decode = ensemble.decode
                return await loop.run_in_executor(self._decoders, decode, upload.data, question)

        async def feed_one_place() -> None:
            for index, upload in pending:
                quick = self._decode_here(upload, question) if len(uploads) == 1 else None
                image, spent_ms = quick or await decode_on_a_thread(upload)
                self._decode_ms += _SMOOTHING * (spent_ms - self._decode_ms)
                caller.timing.decode += spent_ms
                if isinstance(image, ImageError):
                    outcomes[index] = image
                else:
                    outcomes[index] = await batcher.classify(image, caller)
                    if question.explain or question.preview:
                        kept[index] = image

        with self._holding(min(len(uploads), self.free_places())) as places:
            async with asyncio.TaskGroup() as group:
                for _ in range(places - 1):
                    group.create_task(feed_one_place())
                await feed_one_place()
        return [outcomes[index] for index in range(len(uploads))], kept

    def _decode_here(
        self, upload: Upload, question: PredictOptions
    ) -> tuple[Prepared, float] | None:
        """A thumbnail costs less to decode than to hand to a thread and back."""
        if len(upload.data) > _THUMBNAIL_BYTES or not self._small_inputs:
            return None
        # A small file may hold a huge picture.
        most = min(question.max_pixels, _THUMBNAIL_PIXELS)
        image, spent_ms = self.ensemble.decode(upload.data, replace(question, max_pixels=most))
        return None if isinstance(image, ImageError) else (image, spent_ms)

    @contextmanager
    def _holding(self, places: int) -> Iterator[int]:
        self._admitted += places
        self._queue_depth.inc(places)
        try:
            yield places
        finally:
            self._admitted -= places
            self._queue_depth.dec(places)

    def _record_batch(self, images: int, spent_ms: float) -> None:
        self._batch_size.observe(images)
        self._engine_ms += _SMOOTHING * (max(spent_ms / images, 1e-3) - self._engine_ms)
