"""One version in service: admission control, and the count of requests that keep it loaded."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Protocol

from polyvote.app.server.errors import overloaded, too_large
from polyvote.app.server.monitoring import Monitor
from polyvote.app.settings import Limits
from polyvote.common.options import PredictOptions
from polyvote.images.inputs import as_png
from polyvote.inference.batcher import DynamicBatcher, ImageFile
from polyvote.inference.drift import DriftMonitor
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.postprocessing import Postprocessor
from polyvote.inference.replies import Prediction, PredictReply

# Past this many probabilities, postprocessing would hold up the event loop.
_LARGE_REPLY = 2000
_MAX_KEPT_IMAGES = 64  # with explain or preview, their pixels are kept until the reply is made
_PICTURE_SIDE = 1280


class ExplainJob(Protocol):
    def __call__(self, *, keep_open: bool) -> None: ...


class LoadedVersion:
    def __init__(
        self,
        ensemble: Ensemble,
        ms_per_image: float,
        footprint_bytes: int,
        decoders: Executor,
        explain: Callable[[LoadedVersion, ExplainJob], Awaitable[None]],
        limits: Limits,
        monitor: Monitor,
    ) -> None:
        """`explain` runs an explanation within the memory budget."""
        self.ensemble, self.footprint_bytes = ensemble, footprint_bytes
        self.explainer_bytes = 0  # besides the footprint, while its members are open to explain
        self.last_used = time.monotonic()
        self.drift = DriftMonitor(ensemble.manifest, ensemble.pipeline.detector)
        self._decoders, self._explain, self._limits = decoders, explain, limits
        self._queue_depth = monitor.queue_depth.labels(ensemble.manifest.name)
        self._batcher = DynamicBatcher(
            ensemble.manifest.reference,
            ensemble.pipeline,
            decoders,
            max_batch=limits.max_batch,
            engine_ms=ms_per_image,
            on_batch=monitor.batch_size.labels(ensemble.manifest.name).observe,
        )
        self._postprocessor = functools.lru_cache(64)(
            functools.partial(Postprocessor, ensemble.manifest)
        )
        self._in_flight = self._requests = 0
        self._unused = asyncio.Event()
        self._unused.set()

    @property
    def idle(self) -> bool:
        return self._unused.is_set()

    @contextmanager
    def in_use(self, *, spare: bool = False) -> Iterator[None]:
        """Keeps the version loaded, whatever its aliases do. `spare` work is no recent use."""
        self._requests += 1
        self._unused.clear()
        try:
            yield
        finally:
            self._requests -= 1
            self.last_used = self.last_used if spare else time.monotonic()
            if not self._requests:
                self._unused.set()

    def close_explainer(self) -> None:
        if self.explainer_bytes:
            self.ensemble.explainer.close()
            self.explainer_bytes = 0

    async def drain_and_close(self) -> None:
        await self._unused.wait()
        await self._batcher.close()
        await asyncio.to_thread(self.ensemble.close)

    def admit(self) -> int:
        """How many images a new request may have in flight. Raises a 429 if the queue is full."""
        ms_per_image = self._batcher.ms_per_image
        in_time = int(1000 * self._limits.max_wait_s / ms_per_image)
        capacity = min(self._limits.max_queue, max(2, in_time))
        if self._in_flight >= capacity:
            wait_s = self._in_flight * ms_per_image / 1000
            raise overloaded(f"the queue is full, with {self._in_flight} images", wait_s / 2)
        # Two batches keep the engine busy. The rest of a large request waits for its turn.
        return max(1, min(2 * self._batcher.batch_size, capacity // 4, capacity - self._in_flight))

    async def predict(
        self, files: Sequence[ImageFile], options: PredictOptions, *, track: bool = True
    ) -> PredictReply:
        ensemble, manifest = self.ensemble, self.ensemble.manifest
        postprocessor = self._postprocessor(options)
        if options.needs_pixels and len(files) > _MAX_KEPT_IMAGES:
            raise too_large(f"with explain or preview, a request may hold {_MAX_KEPT_IMAGES} files")
        with self._reserve(min(len(files), self.admit())) as max_in_flight:
            items, timing = await self._batcher.run(
                files, options, postprocessor.mode, max_in_flight
            )

        size = len(files) * (len(manifest.labels) + len(manifest.members))
        if size > _LARGE_REPLY or options.preview:
            with self._reserve(1):
                results = await asyncio.to_thread(postprocessor.process, items, timing)
        else:
            results = postprocessor.process(items, timing)
        for item, result in zip(items, results, strict=True):
            if track and isinstance(result, Prediction):
                self.drift.add(item, result)
        if options.explain and any(isinstance(result, Prediction) for result in results):
            with self._reserve(1):
                await self._explain(self, functools.partial(ensemble.explain, items, results))
        return postprocessor.reply(results, ensemble.runtime, timing)

    async def enlarge(self, image: bytes) -> bytes:
        """A PNG for people to look at, of what the preview shows."""
        preprocessing, most = self.ensemble.pipeline.preprocessings[0], self._limits.max_pixels
        with self._reserve(1):
            return await asyncio.get_running_loop().run_in_executor(
                self._decoders, lambda: as_png(preprocessing.enlarged(image, _PICTURE_SIDE, most))
            )

    @contextmanager
    def _reserve(self, images: int) -> Iterator[int]:
        self._in_flight += images
        self._queue_depth.inc(images)
        try:
            yield images
        finally:
            self._in_flight -= images
            self._queue_depth.dec(images)
