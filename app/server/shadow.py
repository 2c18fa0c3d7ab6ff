"""Lets the version `NAME@shadow` answer a share of the live version's traffic, unseen.

It runs one image at a time, and only while no request is in progress.
"""

import asyncio
import contextlib
import random
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel, Field

from polyvote.app.server.model_cache import ModelCache
from polyvote.app.server.monitoring import request_id
from polyvote.app.server.version_router import VersionRouter
from polyvote.app.settings import MEBIBYTE
from polyvote.common.errors import PolyvoteError
from polyvote.common.options import PredictOptions
from polyvote.common.records import Reference
from polyvote.inference.batcher import ImageFile
from polyvote.inference.replies import Prediction, PredictReply

SHADOW = "shadow"
_MAX_WAITING_IMAGES, _MAX_WAITING_BYTES = 256, 64 * MEBIBYTE
_MAX_PAIRS, _MAX_EXAMPLES = 50, 20
_IDLE_S = 0.05  # a shorter gap is a client between two requests


class Disagreement(BaseModel):
    live: str
    shadow: str | None = Field(description="Null if it could not classify the image.")
    images: int


class Example(BaseModel):
    request_id: str | None = Field(description="As in the reply's header, and in the log.")
    position: int = Field(description="Of the image in that request, from 0.")
    live: str
    shadow: str | None


class ShadowReport(BaseModel):
    ensemble: str
    live_version: int
    shadow_version: int
    images: int = Field(description="That both have answered.")
    agreement: float | None = Field(description="The share of those that got the same label.")
    skipped: int = Field(description="Sampled, but dropped for want of spare time or memory.")
    problem: str | None = Field(description="Why the shadow version cannot run, if so.")
    disagreements: list[Disagreement] = Field(description="The commonest first.")
    examples: list[Example] = Field(description="The latest disagreements.")


class _Trial:
    """One version beside another."""

    def __init__(self, name: str, live: int, shadow: int) -> None:
        self.name, self.versions = name, (live, shadow)
        self.pairs = Counter[tuple[str, str | None]]()
        self.examples = deque[Example](maxlen=_MAX_EXAMPLES)
        self.skipped = 0
        self.problem: str | None = None

    def report(self) -> ShadowReport:
        different = Counter({pair: n for pair, n in self.pairs.items() if pair[0] != pair[1]})
        images = self.pairs.total()
        return ShadowReport(
            ensemble=self.name,
            live_version=self.versions[0],
            shadow_version=self.versions[1],
            images=images,
            agreement=1 - different.total() / images if images else None,
            skipped=self.skipped,
            problem=self.problem,
            disagreements=[
                Disagreement(live=live, shadow=shadow, images=count)
                for (live, shadow), count in different.most_common(_MAX_PAIRS)
            ],
            examples=list(reversed(self.examples)),
        )


class _Job(NamedTuple):
    trial: _Trial
    file: ImageFile
    options: PredictOptions
    example: Example


class Shadow:
    def __init__(self, versions: VersionRouter, cache: ModelCache, share: float) -> None:
        self._versions, self._cache, self._share = versions, cache, share
        self._trials: dict[str, _Trial] = {}
        self._jobs, self._waiting_bytes = deque[_Job](), 0
        self._worker: asyncio.Task[None] | None = None

    def report(self, name: str) -> ShadowReport | None:
        return trial.report() if (trial := self._trial(name)) else None

    def offer(
        self, files: Sequence[ImageFile], options: PredictOptions, reply: PredictReply
    ) -> None:
        trial = self._trial(reply.ensemble)
        # Another rule or mode would be no fair comparison.
        if not trial or trial.versions[0] != reply.version or options.fusion or options.mode:
            return
        own = PredictOptions(intensity_range=options.intensity_range, max_pixels=options.max_pixels)
        for position, (file, result) in enumerate(zip(files, reply.predictions, strict=True)):
            if not isinstance(result, Prediction) or random.random() >= self._share:
                continue
            if len(self._jobs) >= _MAX_WAITING_IMAGES or self._waiting_bytes >= _MAX_WAITING_BYTES:
                trial.skipped += 1
                continue
            example = Example(
                request_id=request_id.get(), position=position, live=result.label, shadow=None
            )
            self._jobs.append(_Job(trial, file, own, example))
            self._waiting_bytes += len(file.data)
        if self._jobs and not self._worker:
            self._worker = asyncio.create_task(self._work())

    async def close(self) -> None:
        if worker := self._worker:
            worker.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await worker

    def _trial(self, name: str) -> _Trial | None:
        """It starts afresh when either alias moves."""
        shadow = self._versions.numbers.get(Reference(name, SHADOW))
        live = shadow and self._versions.numbers.get(Reference(name))
        if not (shadow and live) or shadow == live:
            self._trials.pop(name, None)
            return None
        if name not in self._trials or self._trials[name].versions != (live, shadow):
            self._trials[name] = _Trial(name, live, shadow)
        return self._trials[name]

    async def _work(self) -> None:
        request_id.set(None)
        try:
            while self._jobs:
                if self._cache.idle_for(_IDLE_S):
                    job = self._jobs.popleft()
                    self._waiting_bytes -= len(job.file.data)
                    await self._run(job)
                else:
                    await asyncio.sleep(_IDLE_S)
        finally:
            self._worker = None

    async def _run(self, job: _Job) -> None:
        trial = job.trial
        if trial is not self._trial(trial.name):
            return
        try:
            async with self._versions.using_spare(Reference(trial.name, SHADOW)) as version:
                reply = await version.predict([job.file], job.options, track=False)
        except PolyvoteError as error:
            trial.skipped, trial.problem = trial.skipped + 1, str(error)
            return
        if reply.version == trial.versions[1]:
            [result], example = reply.predictions, job.example
            trial.problem = None
            example.shadow = result.label if isinstance(result, Prediction) else None
            trial.pairs[example.live, example.shadow] += 1
            if example.live != example.shadow:
                trial.examples.append(example)
