"""Runs the members of a version over a batch, in whichever engine the plan names."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polyvote.common.arrays import Floats, Indices, Pixels, Probabilities, softmax
from polyvote.common.errors import InferenceError
from polyvote.common.machine import return_freed_memory
from polyvote.common.options import Mode
from polyvote.engines import ENGINES, Plan
from polyvote.engines.specs import model_specs
from polyvote.models.manifest import Bundle

Prepared = tuple[Pixels, ...]
"""One image, resized once for each of `MemberPool.preprocessings`."""

# A quicker batch is mostly Python, which costs more to hand to workers than to run.
_INLINE_BELOW_MS = 2


class Outputs(NamedTuple):
    probabilities: Probabilities  # [members, images, classes], in the manifest's order of labels
    member_ms: list[float]  # the time that each member spent in its engine
    features: Floats | None = None  # [images, features], of the member that was named for them
    shared_ms: float = 0  # the time in the layers that members share


@dataclass
class _Batch:
    """Filled in by the workers."""

    probabilities: Probabilities
    features: Floats
    timings: list[tuple[int, float]] = field(default_factory=list)  # by the model's position


@dataclass
class _Chunk:
    """The images of a batch that go through the engine together."""

    batch: _Batch
    rows: slice | Indices
    tensors: dict[Any, NDArray[Any]]
    lock: threading.Lock = field(default_factory=threading.Lock)

    def only(self, kept: NDArray[np.bool_]) -> _Chunk:
        rows = np.arange(len(self.batch.features))[self.rows][kept]
        return _Chunk(self.batch, rows, {key: x[kept] for key, x in self.tensors.items()})


class MemberPool:
    def __init__(
        self, bundle: Bundle, plan: Plan, cache: Path | None = None, features_of: int | None = None
    ) -> None:
        """An engine may keep compiled members in the folder `cache`.

        The member `features_of` votes on every image, and also gives what its last layer reads.
        """
        manifest = bundle.manifest
        self._members, self._early_exit = manifest.members, manifest.early_exit_rule
        self._classes = len(manifest.labels)
        self.preprocessings = manifest.preprocessings
        positions = ({label: n for n, label in enumerate(m.labels)} for m in self._members)
        self._columns = [np.array([own[label] for label in manifest.labels]) for own in positions]
        self._specs = specs = model_specs(bundle, plan.precision, cache, features_of)
        self._shared = range(len(specs) - len(self._members))
        self._features_of, self.feature_count = features_of, 0
        if features_of is not None:
            self.feature_count = specs[len(self._shared) + features_of].outputs - self._classes
        self._session = ENGINES[plan.engine, plan.device].create_session(specs, plan)
        self.batch_size = self._session.batch_size
        self._executor = ThreadPoolExecutor(plan.workers, "member")
        # For an image. The least, since a busy server adds the wait for the interpreter's lock.
        self._least_ms = [math.inf] * len(specs)
        return_freed_memory()

    def prepare(self, pixels: Pixels) -> Prepared:
        return tuple(preprocessing.resize(pixels) for preprocessing in self.preprocessings)

    def run(self, images: Sequence[Prepared], mode: Mode = "full") -> Outputs:
        session, members = self._session, len(self._members)
        inputs = {
            preprocessing: session.preprocess(
                np.stack([image[index] for image in images]), preprocessing
            )
            for index, preprocessing in enumerate(self.preprocessings)
        }
        batch = _Batch(
            np.zeros((members, len(images), self._classes)),
            np.zeros((len(images), self.feature_count), np.float32),
        )
        by_member = mode == "full" and not session.groups_members
        slices = session.split_batch(len(images), members if by_member and not self._shared else 1)
        chunks = [
            _Chunk(batch, rows, {key: x[rows] for key, x in inputs.items()}) for rows in slices
        ]
        if by_member:
            jobs = self._member_jobs(chunks)
        elif mode == "adaptive":
            jobs = [partial(self._run_with_early_exit, chunk) for chunk in chunks]
        else:
            jobs = [partial(self._run_members, chunk, range(members)) for chunk in chunks]
        self._execute(jobs, len(images))
        spent_ms = [0.0] * len(self._specs)
        for index, own_ms in batch.timings:
            spent_ms[index] += own_ms
        return Outputs(
            batch.probabilities,
            spent_ms[len(self._shared) :],
            batch.features if self.feature_count else None,
            sum(spent_ms[: len(self._shared)]),
        )

    def _member_jobs(self, chunks: Sequence[_Chunk]) -> list[Callable[[], None]]:
        """A call for each member and chunk, after one for the chunk's shared layers."""

        def run_shared(chunk: _Chunk) -> None:
            with chunk.lock:
                self._run_models(chunk, self._missing(chunk, range(len(self._members))))

        def run_own(chunk: _Chunk, index: int) -> None:
            if self._specs[index].reads:
                run_shared(chunk)  # or wait for the worker that does
            self._run_models(chunk, [index])

        own = range(len(self._shared), len(self._specs))
        # Neighbouring calls go to different members, so they do not wait for one's streams.
        calls = sorted(product(chunks, own), key=lambda call: bool(self._specs[call[1]].reads))
        first = [partial(run_shared, chunk) for chunk in chunks if self._shared]
        return [*first, *(partial(run_own, *call) for call in calls)]

    def _run_with_early_exit(self, chunk: _Chunk) -> None:
        probabilities, rule = chunk.batch.probabilities, self._early_exit
        if probabilities[:, chunk.rows].shape[1] < self._session.min_early_exit_images:
            self._run_members(chunk, rule.order)
            probabilities[:, chunk.rows] = rule.replay(probabilities[:, chunk.rows])
            return
        for voters, member in enumerate(rule.order, 1):
            self._run_members(chunk, [member])
            undecided = ~rule.stops(rule.totals(probabilities[:, chunk.rows]), voters)
            if not undecided.any():
                break
            chunk = chunk.only(undecided)

    def _run_members(self, chunk: _Chunk, members: Sequence[int]) -> None:
        own = [len(self._shared) + member for member in members]
        self._run_models(chunk, [*self._missing(chunk, members), *own])

    def _missing(self, chunk: _Chunk, members: Sequence[int]) -> list[int]:
        """The shared layers that these members need, and whose results the chunk lacks."""
        return [
            index
            for index in self._shared
            if self._specs[index].writes[0] not in chunk.tensors
            and not set(members).isdisjoint(self._specs[index].members)
        ]

    def _run_models(self, chunk: _Chunk, models: Sequence[int]) -> None:
        images = len(next(iter(chunk.tensors.values())))
        try:
            outputs = self._session.run(models, chunk.tensors)
            for index, (values, spent_ms) in zip(models, outputs, strict=True):
                if index in self._shared:
                    written = zip(self._specs[index].writes, values, strict=False)
                    chunk.tensors = chunk.tensors | dict(written)  # others may be reading the old
                else:
                    self._record(chunk, index - len(self._shared), values[0])
                chunk.batch.timings.append((index, spent_ms))
                self._least_ms[index] = min(self._least_ms[index], spent_ms / images)
        except Exception as error:  # the engines' errors share no narrower base
            who = self._specs[models[0]].name if len(models) == 1 else "members"
            raise InferenceError(f"{who} failed to run: {error}") from error

    def _record(self, chunk: _Chunk, member: int, values: Floats) -> None:
        if member == self._features_of:
            values, chunk.batch.features[chunk.rows] = np.hsplit(values, [self._classes])
        chunk.batch.probabilities[member, chunk.rows] = self._probabilities(member, values)

    def runs_inline(self, images: int) -> bool:
        """Whether a batch of this many is so quick that it runs on the caller's thread."""
        return images * sum(self._least_ms) < _INLINE_BELOW_MS and not self._session.groups_members

    def _execute(self, jobs: Sequence[Callable[[], None]], images: int) -> None:
        if self.runs_inline(images):
            for job in jobs:
                job()
            return
        for call in wait([self._executor.submit(job) for job in jobs]).done:
            call.result()

    def _probabilities(self, index: int, values: Floats) -> Probabilities:
        ordered = values.reshape(len(values), self._classes)[:, self._columns[index]].astype(float)
        if self._members[index].output == "logits":
            return softmax(ordered)
        with np.errstate(invalid="ignore"):
            return np.asarray(ordered / ordered.sum(axis=1, keepdims=True))

    def close(self) -> None:
        self._executor.shutdown()
        self._session.close()
        return_freed_memory()
