"""Runs the members of a version over a batch, side by side."""

import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polyvote.arrays import Floats, Indices, Pixels, Probabilities, softmax
from polyvote.engines import ENGINES, Plan, Runner, Slot
from polyvote.errors import InferenceError, LoadError
from polyvote.machine import return_freed_memory
from polyvote.manifest import Bundle, Member
from polyvote.options import Mode
from polyvote.stopwatch import Stopwatch

Prepared = tuple[Pixels, ...]
"""One image, resized once for each of `MemberPool.preprocessings`."""

# A batch ends with some workers idle. Several rounds of work make that tail negligible.
_ROUNDS_PER_BATCH = 4
# Calls that are quicker than this cost more to hand to a worker than to make.
_HANDOVER_MS = 0.15


class Outputs(NamedTuple):
    probabilities: Probabilities  # [members, images, classes], in the manifest's order of labels
    member_ms: list[float]  # the time that each member spent in its engine


class _Loaded(NamedTuple):
    member: Member
    run: Runner
    input_index: int
    columns: Indices  # for each label of the ensemble, the member's output of that name


class MemberPool:
    def __init__(self, bundle: Bundle, plan: Plan, cache: Path | None = None) -> None:
        """An engine may keep compiled members in the folder `cache`."""
        self.plan = plan
        self._bundle, self._cache = bundle, cache
        self._engine = ENGINES[plan.engine, plan.device]
        members, self._stopping = bundle.manifest.members, bundle.manifest.stopping_rule
        self.preprocessings = tuple(dict.fromkeys(member.preprocessing for member in members))
        self._images_per_call = self._engine.images_per_call(
            max(p.height * p.width for p in self.preprocessings)
        )
        self.batch_size = self._images_per_call * plan.workers * _ROUNDS_PER_BATCH
        self._call_ms = math.inf  # lately
        self._workers = ThreadPoolExecutor(plan.workers, "member")
        self._members = list(self._workers.map(self._load, range(len(members))))
        return_freed_memory()

    def _load(self, index: int) -> _Loaded:
        manifest, workers = self._bundle.manifest, self.plan.workers
        member = manifest.members[index]
        size, digest = member.preprocessing, self._bundle.runs_as(member, self.plan.precision)
        # In adaptive mode the first members do most of the work, so they get more of the workers.
        streams = math.ceil(workers / (self._stopping.order.index(index) // 2 + 1))
        cache = self._cache / digest if self._cache else None
        slot = Slot(
            self._bundle.files[digest],
            size.height,
            size.width,
            self._images_per_call,
            streams,
            cache,
        )
        try:
            run = self._engine.load(slot, self.plan)
        except Exception as error:  # the engines' errors share no narrower base
            raise LoadError(f"{self.plan} cannot load member {member.name}: {error}") from error
        position = {label: index for index, label in enumerate(member.labels)}
        columns = np.array([position[label] for label in manifest.labels])
        return _Loaded(member, run, self.preprocessings.index(size), columns)

    def prepare(self, pixels: Pixels) -> Prepared:
        return tuple(preprocessing.resize(pixels) for preprocessing in self.preprocessings)

    def run(self, images: Sequence[Prepared], mode: Mode = "full") -> Outputs:
        inputs = [
            preprocessing.normalise(np.stack([image[index] for image in images]))
            for index, preprocessing in enumerate(self.preprocessings)
        ]
        count = len(self._members)
        found = np.zeros((count, len(images), len(self._bundle.manifest.labels)))
        timings: list[tuple[int, float]] = []

        def ask(index: int, rows: slice | Indices) -> None:
            loaded = self._members[index]
            found[index, rows], spent_ms = _call(loaded, inputs[loaded.input_index][rows])
            timings.append((index, spent_ms))

        def ask_in_turn(piece: slice) -> None:
            undecided = np.arange(piece.start, piece.stop)
            for voters, index in enumerate(self._stopping.order, 1):
                ask(index, undecided)
                totals = found[:, undecided].sum(axis=0)
                if not len(undecided := undecided[~self._stopping.stops(totals, voters)]):
                    break

        if mode == "adaptive":
            self._do([partial(ask_in_turn, piece) for piece in self._pieces(len(images), 1)])
        else:
            # Neighbouring calls go to different members, so they do not wait for one's streams.
            pieces = self._pieces(len(images), count)
            self._do([partial(ask, index, piece) for piece in pieces for index in range(count)])
        member_ms = [0.0] * count
        for index, spent_ms in timings:
            member_ms[index] += spent_ms
        self._call_ms = statistics.median(spent_ms for _, spent_ms in timings)
        return Outputs(found, member_ms)

    def _do(self, jobs: Sequence[Callable[[], None]]) -> None:
        if self._call_ms < _HANDOVER_MS:
            for job in jobs:
                job()
            return
        for call in wait([self._workers.submit(job) for job in jobs]).done:
            call.result()

    def _pieces(self, images: int, calls_each: int) -> list[slice]:
        """Cut a batch so that no call is too large and every worker gets as many calls."""
        balanced = self.plan.workers // math.gcd(self.plan.workers, calls_each)
        count = min(images, balanced * math.ceil(images / self._images_per_call / balanced))
        return [slice(images * n // count, images * (n + 1) // count) for n in range(count)]

    def close(self) -> None:
        self._workers.shutdown()
        self._members.clear()
        return_freed_memory()


def _call(loaded: _Loaded, batch: Floats) -> tuple[Probabilities, float]:
    stopwatch = Stopwatch()
    try:
        raw = loaded.run(batch).reshape(len(batch), len(loaded.columns))
    except Exception as error:
        raise InferenceError(f"member {loaded.member.name} failed to run: {error}") from error
    spent_ms = stopwatch.ms
    ordered = raw[:, loaded.columns].astype(np.float64)
    if loaded.member.output == "logits":
        return softmax(ordered), spent_ms
    with np.errstate(invalid="ignore"):
        return ordered / ordered.sum(axis=1, keepdims=True), spent_ms
