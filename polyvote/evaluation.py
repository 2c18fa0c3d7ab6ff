"""Measures an ensemble on labelled files that none of its members learned from."""

import itertools
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polyvote.answers import Judge
from polyvote.arrays import Indices, Probabilities
from polyvote.calibration import entropy
from polyvote.engines.pool import Prepared
from polyvote.ensemble import Ensemble
from polyvote.errors import DataError, ImageError, PolyvoteError
from polyvote.evidence import Evidence
from polyvote.files import read_file
from polyvote.hashes import hash_bytes, hash_pixels
from polyvote.metrics import Metrics, errors_caught, measure
from polyvote.options import Mode
from polyvote.question import Question
from polyvote.record import Record
from polyvote.replies import Failure, Problem, Runtime, Timing
from polyvote.threads import map_ahead


class Sets(Record):
    asked: float
    coverage: float
    mean_size: float


class Evaluation(Metrics):
    ensemble: str
    version: int
    fusion: str
    mode: Mode
    mean_voters: float
    prediction_sets: Sets | None
    errors_caught: float | None
    """The share of the errors that lie among the least certain tenth of the images."""
    errors_caught_by_members: list[float | None]
    runtime: Runtime
    left_out: int
    """Images that a member learned from."""
    unrecorded_members: int
    """Members that do not say what they learned from, so that it could not be left out."""
    failures: tuple[Failure, ...]


@dataclass(frozen=True)
class Scores:
    """Every member's answers on the files that could be used."""

    members: Probabilities  # [members, images, classes]
    targets: Indices
    positions: Sequence[int]  # among the files that were given
    hashes: Sequence[tuple[str, str]]  # of the file, and of its pixels
    left_out: Sequence[int]  # the positions of those that a member learned from
    failures: tuple[Failure, ...]
    timing: Timing


def evaluate(ensemble: Ensemble, scores: Scores, question: Question) -> Evaluation:
    manifest, judge, targets = ensemble.manifest, Judge(ensemble.manifest, question), scores.targets
    fused = judge.fuse(heard := manifest.heard(scores.members, question.mode, question.fusion))
    sets = None
    if judge.threshold is not None:
        admitted = fused.probabilities >= judge.threshold
        held, size = admitted[range(len(targets)), targets].mean(), admitted.sum(axis=1).mean()
        sets = Sets(asked=question.coverage, coverage=held, mean_size=size)
    alone = [errors_caught(entropy(own), own.argmax(axis=1) == targets) for own in scores.members]
    return Evaluation(
        **dict(measure(fused, scores.members, targets, manifest.member_names)),
        ensemble=manifest.name,
        version=manifest.version,
        fusion=judge.rule,
        mode=judge.mode,
        mean_voters=heard.any(axis=2).sum(axis=0).mean(),
        prediction_sets=sets,
        errors_caught=errors_caught(entropy(fused.probabilities), fused.winners == targets),
        errors_caught_by_members=alone,
        runtime=ensemble.runtime,
        left_out=len(scores.left_out),
        unrecorded_members=manifest.unrecorded_members,
        failures=scores.failures,
    )


def gather_evidence(
    ensemble: Ensemble, scores: Scores, paths: Sequence[Path], question: Question
) -> Evidence:
    manifest, members, judge = ensemble.manifest, scores.members, Judge(ensemble.manifest, question)
    rules = {rule: manifest.fusion.fuse(members, rule) for rule in manifest.fusion.usable_rules}
    busy_ms = np.array([scores.timing.members[name] for name in manifest.member_names])
    return Evidence(
        title=manifest.reference,
        labels=manifest.labels,
        member_names=manifest.member_names,
        members=members,
        targets=scores.targets,
        paths=paths,
        reading=manifest.members[0].preprocessing.reading,
        rule=judge.rule,
        fused=judge.replay(members),
        rules=rules,
        costs=busy_ms / len(paths) / ensemble.choice.plan.workers,
        cost_unit="ms an image",
        surely_unseen=not manifest.unrecorded_members,
    )


def score(
    ensemble: Ensemble,
    labelled: Sequence[tuple[Path, str]],
    learned: Set[str],
    question: Question,
    on_progress: Callable[[int, int], None],
    most: float = math.inf,
) -> Scores:
    """It stops once it has about `most` images."""
    question.check(ensemble.manifest)
    column = _match_labels({label for _, label in labelled}, ensemble.manifest.labels)
    hashes: dict[int, tuple[str, str]] = {}

    def decode(position: int) -> Prepared | ImageError | None:
        """None for an image that a member learned from, in this file or in another."""
        try:
            data = read_file(labelled[position][0])
        except ImageError as error:
            return error
        if (file_hash := hash_bytes(data)) in learned:
            return None
        image, _ = ensemble.decode(data, question)
        if isinstance(image, ImageError):
            return image
        pixel_hashes = [hash_pixels(view) for view in image]
        hashes[position] = file_hash, pixel_hashes[0]
        return image if learned.isdisjoint(pixel_hashes) else None

    scored: dict[int, Probabilities] = {}
    failures, seen, timing = [], [], Timing()
    decoded = enumerate(map_ahead(decode, range(len(labelled))))
    while len(scored) < most and (batch := list(itertools.islice(decoded, ensemble.batch_size))):
        seen += [position for position, image in batch if image is None]
        unseen = {position: image for position, image in batch if image is not None}
        outcomes = ensemble.outcomes(list(unseen.values()), timing)
        for position, outcome in zip(unseen, outcomes, strict=True):
            if isinstance(outcome, PolyvoteError):
                name = str(labelled[position][0])
                failures.append(Failure(filename=name, error=Problem.of(outcome)))
            else:
                scored[position] = outcome
        on_progress(batch[-1][0] + 1, len(labelled))

    if not scored:
        example = f" (first: {failures[0].error.message})" if failures else ""
        raise DataError(
            f"nothing is left to evaluate: members learned from {len(seen)} of the images, "
            f"and {len(failures)} could not be read{example}"
        )
    return Scores(
        members=np.stack(list(scored.values()), axis=1),
        targets=np.array([column[labelled[position][1]] for position in scored]),
        positions=list(scored),
        hashes=[hashes[position] for position in scored],
        left_out=seen,
        failures=tuple(failures),
        timing=timing,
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
