"""Runs the members of a version over a batch, in whichever engine the plan names."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from polyvote.common.arrays import Floats, Indices, Pixels, Probabilities, softmax
from polyvote.common.errors import InferenceError, StorageError
from polyvote.common.machine import return_freed_memory
from polyvote.common.options import Mode
from polyvote.engines import ENGINES, MemberSpec, Plan
from polyvote.models.manifest import Bundle

Prepared = tuple[Pixels, ...]
"""One image, resized once for each of `MemberPool.preprocessings`."""

# Calls that are quicker than this cost more to hand to a worker than to make.
_INLINE_BELOW_MS = 0.15


class Outputs(NamedTuple):
    probabilities: Probabilities  # [members, images, classes], in the manifest's order of labels
    member_ms: list[float]  # the time that each member spent in its engine
    features: Floats | None = None  # [images, features], of the member that was named for them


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
        self.preprocessings = tuple(dict.fromkeys(m.preprocessing for m in self._members))
        specs, self._columns = [], []
        for index, member in enumerate(self._members):
            digest, rank = (
                bundle.runs_as(member, plan.precision),
                self._early_exit.order.index(index),
            )
            path, member_cache = bundle.files[digest], cache / digest if cache else None
            specs.append(
                MemberSpec(
                    member.name, path, member.preprocessing, self._classes, rank, member_cache
                )
            )
            position = {label: column for column, label in enumerate(member.labels)}
            self._columns.append(np.array([position[label] for label in manifest.labels]))
        self._features_of, self.feature_count = features_of, 0
        with ExitStack() as stack:
            if features_of is not None:
                specs[features_of] = stack.enter_context(_with_features(specs[features_of]))
                self.feature_count = specs[features_of].outputs - self._classes
            self._session = ENGINES[plan.engine, plan.device].create_session(specs, plan)
        self.batch_size = self._session.batch_size
        self._executor = ThreadPoolExecutor(plan.workers, "member")
        self._call_ms = math.inf  # the median of the last batch
        return_freed_memory()

    def prepare(self, pixels: Pixels) -> Prepared:
        return tuple(preprocessing.resize(pixels) for preprocessing in self.preprocessings)

    def run(self, images: Sequence[Prepared], mode: Mode = "full") -> Outputs:
        session, all_members = self._session, list(range(len(self._members)))
        inputs = {
            preprocessing: session.preprocess(
                np.stack([image[index] for image in images]), preprocessing
            )
            for index, preprocessing in enumerate(self.preprocessings)
        }
        probabilities = np.zeros((len(all_members), len(images), self._classes))
        features = np.zeros((len(images), self.feature_count), np.float32)
        timings: list[tuple[int, float]] = []

        def run_members(members: Sequence[int], rows: slice | Indices) -> None:
            try:
                outputs = session.run(members, {key: batch[rows] for key, batch in inputs.items()})
                for index, (values, spent_ms) in zip(members, outputs, strict=True):
                    if index == self._features_of:
                        values, features[rows] = np.hsplit(values, [self._classes])
                    probabilities[index, rows] = self._probabilities(index, values)
                    timings.append((index, spent_ms))
            except Exception as error:  # the engines' errors share no narrower base
                who = f"member {self._members[members[0]].name}" if len(members) == 1 else "members"
                raise InferenceError(f"{who} failed to run: {error}") from error

        def run_with_early_exit(chunk: slice) -> None:
            undecided = np.arange(chunk.start, chunk.stop)
            if len(undecided) < session.min_early_exit_images:
                run_members(all_members, chunk)
                probabilities[:, chunk] = self._early_exit.replay(probabilities[:, chunk])
                return
            for voters, index in enumerate(self._early_exit.order, 1):
                run_members([index], undecided)
                totals = self._early_exit.totals(probabilities[:, undecided])
                if not len(undecided := undecided[~self._early_exit.stops(totals, voters)]):
                    break

        if mode == "adaptive":
            chunks = session.split_batch(len(images), 1)
            self._execute([partial(run_with_early_exit, chunk) for chunk in chunks])
        else:
            groups = [all_members] if session.groups_members else [[i] for i in all_members]
            # Neighbouring calls go to different members, so they do not wait for one's streams.
            calls = product(session.split_batch(len(images), len(groups)), groups)
            self._execute([partial(run_members, group, chunk) for chunk, group in calls])
        member_ms = [0.0] * len(all_members)
        for index, spent_ms in timings:
            member_ms[index] += spent_ms
        self._call_ms = statistics.median(spent_ms for _, spent_ms in timings)
        return Outputs(probabilities, member_ms, features if self.feature_count else None)

    def _execute(self, jobs: Sequence[Callable[[], None]]) -> None:
        if self._call_ms < _INLINE_BELOW_MS and not self._session.groups_members:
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


@contextmanager
def _with_features(spec: MemberSpec) -> Iterator[MemberSpec]:
    """Engines load from files, so the member's copy lasts until one has."""
    from polyvote.models.features import write_with_features  # onnx is slow to import

    with ExitStack() as stack:
        try:
            copy = Path(stack.enter_context(TemporaryDirectory()), "member.onnx")
            outputs = spec.outputs + write_with_features(spec.path, copy)
        except OSError as error:
            raise StorageError(
                f"loading needs room for a copy of member {spec.name} in the temporary folder "
                f"({error.strerror}); TMPDIR names another"
            ) from error
        yield replace(
            spec, path=copy, outputs=outputs, cache=spec.cache and spec.cache / "features"
        )
