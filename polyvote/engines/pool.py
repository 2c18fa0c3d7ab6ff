"""Runs all the members of a version over a batch, side by side."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from polyvote.arrays import Floats, Pixels, Probabilities, softmax
from polyvote.engines import ENGINES, Plan, Runner, Slot
from polyvote.errors import EngineError, InferenceError
from polyvote.machine import return_freed_memory
from polyvote.manifest import Bundle, Member
from polyvote.stopwatch import Stopwatch

Prepared = tuple[Pixels, ...]
"""One image, resized once for each of `MemberPool.preprocessings`."""

# A batch ends with some workers idle. Several rounds of work make that tail negligible.
_ROUNDS_PER_BATCH = 4


class Outputs(NamedTuple):
    probabilities: Probabilities  # [members, images, classes], in the manifest's order of labels
    member_ms: list[float]  # the time that each member spent in its engine


class _Loaded(NamedTuple):
    member: Member
    run: Runner
    input_index: int
    columns: list[int]  # for each label of the ensemble, the member's output of that name


class MemberPool:
    def __init__(self, bundle: Bundle, plan: Plan) -> None:
        self.plan = plan
        self._bundle = bundle
        self._engine = ENGINES[plan.engine, plan.device]
        members = bundle.manifest.members
        self.preprocessings = tuple(dict.fromkeys(member.preprocessing for member in members))
        self._images_per_call = self._engine.images_per_call(
            max(p.height * p.width for p in self.preprocessings)
        )
        self.batch_size = self._images_per_call * plan.workers * _ROUNDS_PER_BATCH
        self._workers = ThreadPoolExecutor(plan.workers, "member")
        self._members = list(self._workers.map(self._load, members))
        return_freed_memory()

    def _load(self, member: Member) -> _Loaded:
        manifest, size = self._bundle.manifest, member.preprocessing
        streams = math.ceil(self.plan.workers / len(manifest.members))
        path = self._bundle.files[member.sha256]
        slot = Slot(path, size.height, size.width, self._images_per_call, streams)
        try:
            run = self._engine.load(slot, self.plan)
        except Exception as error:  # the engines' errors share no narrower base
            raise EngineError(f"{self.plan} cannot load member {member.name}: {error}") from error
        position = {label: index for index, label in enumerate(member.labels)}
        columns = [position[label] for label in manifest.labels]
        return _Loaded(member, run, self.preprocessings.index(size), columns)

    def prepare(self, pixels: Pixels) -> Prepared:
        return tuple(preprocessing.resize(pixels) for preprocessing in self.preprocessings)

    def run(self, images: Sequence[Prepared]) -> Outputs:
        inputs = [
            preprocessing.normalise(np.stack([image[index] for image in images]))
            for index, preprocessing in enumerate(self.preprocessings)
        ]
        pieces = self._pieces(len(images))
        # Neighbouring calls go to different members, so they do not wait for one member's streams.
        calls = [
            (index, piece, self._workers.submit(_call, loaded, inputs[loaded.input_index][piece]))
            for piece in pieces
            for index, loaded in enumerate(self._members)
        ]
        wait(call for _, _, call in calls)
        shape = len(self._members), len(images), len(self._bundle.manifest.labels)
        outputs = Outputs(np.empty(shape), [0.0] * len(self._members))
        for index, piece, call in calls:
            outputs.probabilities[index, piece], spent_ms = call.result()
            outputs.member_ms[index] += spent_ms
        return outputs

    def _pieces(self, images: int) -> list[slice]:
        """Cut a batch so that no call is too large and every worker gets as many calls."""
        workers = self.plan.workers
        balanced = workers // math.gcd(workers, len(self._members))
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
