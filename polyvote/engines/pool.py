"""Runs the members of a version over a batch, in whichever engine the plan names."""

import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polyvote.common.arrays import Floats, Indices, Pixels, Probabilities, softmax
from polyvote.common.errors import InferenceError
from polyvote.common.machine import return_freed_memory
from polyvote.common.options import Mode
from polyvote.engines import ENGINES, MemberSpec, Plan
from polyvote.engines.gpu.engine import FREE_IMAGES
from polyvote.models.manifest import Bundle

Prepared = tuple[Pixels, ...]
"""One image, resized once for each of `MemberPool.preprocessings`."""

# Calls that are quicker than this cost more to hand to a worker than to make.
_HANDOVER_MS = 0.15


class Outputs(NamedTuple):
    probabilities: Probabilities  # [members, images, classes], in the manifest's order of labels
    member_ms: list[float]  # the time that each member spent in its engine


class MemberPool:
    def __init__(self, bundle: Bundle, plan: Plan, cache: Path | None = None) -> None:
        """An engine may keep compiled members in the folder `cache`."""
        manifest = bundle.manifest
        self._members, self._early_exit = manifest.members, manifest.early_exit_rule
        self._classes = len(manifest.labels)
        self.preprocessings = tuple(dict.fromkeys(m.preprocessing for m in self._members))
        specs, self._columns = [], []
        for index, member in enumerate(self._members):
            digest, rank = (
                bundle.runs_as(member, plan.precision),
                self._early_exit.order.index(index),
            )
            path, own = bundle.files[digest], cache / digest if cache else None
            specs.append(
                MemberSpec(member.name, path, member.preprocessing, self._classes, rank, own)
            )
            position = {label: column for column, label in enumerate(member.labels)}
            self._columns.append(np.array([position[label] for label in manifest.labels]))
        self._session = ENGINES[plan.engine, plan.device].assemble(specs, plan)
        self.batch_size = self._session.batch_size
        self._workers = ThreadPoolExecutor(plan.workers, "member")
        self._call_ms = math.inf  # lately
        return_freed_memory()

    def prepare(self, pixels: Pixels) -> Prepared:
        return tuple(preprocessing.resize(pixels) for preprocessing in self.preprocessings)

    def run(self, images: Sequence[Prepared], mode: Mode = "full") -> Outputs:
        session, everyone = self._session, range(len(self._members))
        staged = {
            preprocessing: session.stage(
                np.stack([image[index] for image in images]), preprocessing
            )
            for index, preprocessing in enumerate(self.preprocessings)
        }
        found = np.zeros((len(everyone), len(images), self._classes))
        timings: list[tuple[int, float]] = []

        def ask(members: Sequence[int], rows: slice | Indices) -> None:
            try:
                outputs = session.ask(members, {key: batch[rows] for key, batch in staged.items()})
                for index, (values, spent_ms) in zip(members, outputs, strict=True):
                    found[index, rows] = self._probabilities(index, values)
                    timings.append((index, spent_ms))
            except Exception as error:  # the engines' errors share no narrower base
                who = f"member {self._members[members[0]].name}" if len(members) == 1 else "members"
                raise InferenceError(f"{who} failed to run: {error}") from error

        def ask_in_turn(piece: slice) -> None:
            undecided = np.arange(piece.start, piece.stop)
            if session.together and len(undecided) <= FREE_IMAGES:  # quicker than one after another
                ask(everyone, piece)
                found[:, piece] = self._early_exit.replay(found[:, piece])
                return
            for voters, index in enumerate(self._early_exit.order, 1):
                ask([index], undecided)
                totals = found[:, undecided].sum(axis=0)
                if not len(undecided := undecided[~self._early_exit.stops(totals, voters)]):
                    break

        if mode == "adaptive":
            self._do([partial(ask_in_turn, piece) for piece in session.pieces(len(images), 1)])
        else:
            groups = [list(everyone)] if session.together else [[index] for index in everyone]
            # Neighbouring calls go to different members, so they do not wait for one's streams.
            pieces = session.pieces(len(images), len(groups))
            self._do([partial(ask, group, piece) for piece in pieces for group in groups])
        member_ms = [0.0] * len(everyone)
        for index, spent_ms in timings:
            member_ms[index] += spent_ms
        self._call_ms = statistics.median(spent_ms for _, spent_ms in timings)
        return Outputs(found, member_ms)

    def _do(self, jobs: Sequence[Callable[[], None]]) -> None:
        if self._call_ms < _HANDOVER_MS and not self._session.together:
            for job in jobs:
                job()
            return
        for call in wait([self._workers.submit(job) for job in jobs]).done:
            call.result()

    def _probabilities(self, index: int, values: Floats) -> Probabilities:
        ordered = values.reshape(len(values), self._classes)[:, self._columns[index]].astype(float)
        if self._members[index].output == "logits":
            return softmax(ordered)
        with np.errstate(invalid="ignore"):
            return np.asarray(ordered / ordered.sum(axis=1, keepdims=True))

    def close(self) -> None:
        self._workers.shutdown()
        self._session.close()
        return_freed_memory()
