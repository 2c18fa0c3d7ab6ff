"""Measures an ensemble on labelled files that none of its members learned from."""

import itertools
from collections.abc import Callable, Sequence, Set
from pathlib import Path

import numpy as np

from polyvote.arrays import Probabilities
from polyvote.engines.pool import Prepared
from polyvote.ensemble import Ensemble, Question
from polyvote.errors import DataError, ImageError, PolyvoteError
from polyvote.files import read_file
from polyvote.hashes import hash_bytes, hash_pixels
from polyvote.metrics import Metrics, measure
from polyvote.replies import Failure, Problem, Runtime, Timing
from polyvote.threads import map_ahead


class Evaluation(Metrics):
    ensemble: str
    version: int
    fusion: str
    runtime: Runtime
    left_out: int
    """Images that a member learned from."""
    unrecorded_members: int
    """Members that do not say what they learned from, so that it could not be left out."""
    failures: tuple[Failure, ...]


def evaluate(
    ensemble: Ensemble,
    labelled: Sequence[tuple[Path, str]],
    learned: Set[str],
    question: Question,
    on_progress: Callable[[int, int], None],
) -> Evaluation:
    manifest = ensemble.manifest
    ensemble.check(question)
    column = _match_labels({label for _, label in labelled}, manifest.labels)

    def decode(path: Path) -> Prepared | ImageError | None:
        """None for an image that a member learned from, in this file or in another."""
        try:
            data = read_file(path)
        except ImageError as error:
            return error
        if hash_bytes(data) in learned:
            return None
        image, _ = ensemble.decode(data, question)
        seen = isinstance(image, tuple) and any(hash_pixels(view) in learned for view in image)
        return None if seen else image

    scored: list[tuple[Probabilities, int]] = []
    failures: list[Failure] = []
    decoded = zip(labelled, map_ahead(decode, (path for path, _ in labelled)), strict=True)
    done = 0
    while batch := list(itertools.islice(decoded, ensemble.batch_size)):
        unseen = [(sample, image) for sample, image in batch if image is not None]
        outcomes = ensemble.outcomes([image for _, image in unseen], Timing())
        for ((path, label), _), outcome in zip(unseen, outcomes, strict=True):
            if isinstance(outcome, PolyvoteError):
                failures.append(Failure(filename=str(path), error=Problem.of(outcome)))
            else:
                scored.append((outcome, column[label]))
        done += len(batch)
        on_progress(done, len(labelled))

    left_out = len(labelled) - len(scored) - len(failures)
    if not scored:
        example = f" (first: {failures[0].error.message})" if failures else ""
        raise DataError(
            f"nothing is left to evaluate: members learned from {left_out} of the images, "
            f"and {len(failures)} could not be read{example}"
        )
    members = np.stack([outcome for outcome, _ in scored], axis=1)
    targets = np.array([target for _, target in scored])
    fused = manifest.fusion.fuse(members, question.fusion)
    return Evaluation(
        **dict(measure(fused, members, targets, manifest.member_names)),
        ensemble=manifest.name,
        version=manifest.version,
        fusion=manifest.fusion.choose(question.fusion),
        runtime=ensemble.runtime,
        left_out=left_out,
        unrecorded_members=sum(member.learned_from is None for member in manifest.members),
        failures=tuple(failures),
    )


def _match_labels(found: set[str], known: Sequence[str]) -> dict[str, int]:
    """Each label's column, by name. Letter case counts only where the ensemble tells by it."""
    exact = {label: index for index, label in enumerate(known)}
    folded = {label.casefold(): index for label, index in exact.items()}
    if len(folded) < len(exact):
        folded = {}
    columns = {label: exact.get(label, folded.get(label.casefold(), -1)) for label in found}
    if unknown := sorted(label for label, index in columns.items() if index < 0):
        raise DataError(
            f"the ensemble does not know the labels {unknown[:20]}; it knows {list(known[:20])}"
        )
    return columns
