"""Keeps the images that need review, if the owner has turned that on. No reply waits for it."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence

from polyvote.app.settings import MEBIBYTE, Monitoring
from polyvote.common.errors import PolyvoteError
from polyvote.inference.batcher import ImageFile
from polyvote.inference.replies import Prediction, PredictReply
from polyvote.registry import Answer, FeedbackStore, Submission

logger = logging.getLogger(__name__)

_MAX_PENDING_BYTES = 256 * MEBIBYTE  # past this, the disk is too slow and images are passed over
_PAUSE_S = 1  # a write goes through the whole store, so images are gathered for it
_MAX_FILENAME = 255


def submission(prediction: Prediction, version: int, sender: str | None = None) -> Submission:
    answer = Answer(
        version=version,
        label=prediction.label,
        confidence=prediction.confidence,
        review_reasons=tuple(prediction.review_reasons),
    )
    return Submission(filename=prediction.filename[-_MAX_FILENAME:], sender=sender, answer=answer)


class ReviewQueue:
    def __init__(self, store: FeedbackStore, settings: Monitoring) -> None:
        self._store, self._settings = store, settings
        self._pending: dict[str, dict[bytes, Submission]] = defaultdict(dict)
        self._pending_bytes = 0
        self._writer: asyncio.Task[None] | None = None

    def offer(self, files: Sequence[ImageFile], reply: PredictReply) -> None:
        if not (capacity := self._settings.review_queue):
            return
        for file, result in zip(files, reply.predictions, strict=True):
            if isinstance(result, Prediction) and result.needs_review:
                pending = self._pending[reply.ensemble]
                self._pending_bytes += 0 if file.data in pending else len(file.data)
                pending[file.data] = submission(result, reply.version)
                while len(pending) > capacity or (
                    pending and self._pending_bytes > _MAX_PENDING_BYTES
                ):
                    del pending[oldest := next(iter(pending))]
                    self._pending_bytes -= len(oldest)
        if self._pending and not self._writer:
            self._writer = asyncio.create_task(self._write())

    async def close(self) -> None:
        if self._writer:
            await self._writer

    async def _write(self) -> None:
        try:
            while self._pending:
                batches, self._pending, self._pending_bytes = self._pending, defaultdict(dict), 0
                for name, images in batches.items():
                    await asyncio.to_thread(self._enqueue, name, images)
                await asyncio.sleep(_PAUSE_S)
        finally:
            self._writer = None

    def _enqueue(self, name: str, images: dict[bytes, Submission]) -> None:
        capacity, size = self._settings.review_queue, self._settings.max_feedback_mb * MEBIBYTE
        try:
            self._store.enqueue(name, images, max_images=capacity, max_bytes=size)
        except PolyvoteError as error:
            logger.warning("%s image(s) were not queued for review: %s", len(images), error)
