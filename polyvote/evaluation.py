"""Measures an ensemble on labelled files that none of its members learned from."""

import itertools
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polyvote.arrays import Indices, Probabilities
from polyvote.engines.pool import Prepared
from polyvote.ensemble import Ensemble, Question
from polyvote.errors import DataError, ImageError, PolyvoteError
from polyvote.files import read_file
from polyvote.hashes import hash_bytes, hash_pixels
from polyvote.metrics import Metrics, measure
from polyvote.options import Mode
from polyvote.replies import Failure, Problem, Runtime, Timing
from polyvote.threads import map_ahead


class Evaluation(Metrics):
    ensemble: str
    version: int
    fusion: str
    mode: Mode
    mean_voters: float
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
    left_out: int
    failures: tuple[Failure, ...]
    timing: Timing


def evaluate(ensemble: Ensemble, scores: Scores, question: Question) -> Evaluation:
    manifest = ensemble.manifest
    heard = manifest.heard(scores.members, question.mode, question.fusion)
    fused = manifest.fusion.fuse(heard, question.fusion)
    return Evaluation(
        **dict(measure(fused, scores.members, scores.targets, manifest.member_names)),
        ensemble=manifest.name,
        version=manifest.version,
        fusion=manifest.fusion.choose(question.fusion),
        mode=ensemble.mode(question),
        mean_voters=heard.any(axis=2).sum(axis=0).mean(),
        runtime=ensemble.runtime,
        left_out=scores.left_out,
        unrecorded_members=sum(member.learned_from is None for member in manifest.members),
        failures=scores.failures,
    )


def score(
    ensemble: Ensemble,
    labelled: Sequence[tuple[Path, str]],
    learned: Set[str],
    question: Question,
    on_progress: Callable[[int, int], None],
) -> Scores:
    ensemble.check(question)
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
    failures, timing = [], Timing()
    decoded = enumerate(map_ahead(decode, range(len(labelled))))
    while batch := list(itertools.islice(decoded, ensemble.batch_size)):
        unseen = {position: image for position, image in batch if image is not None}
        outcomes = ensemble.outcomes(list(unseen.values()), timing)
        for position, outcome in zip(unseen, outcomes, strict=True):
            if isinstance(outcome, PolyvoteError):
                name = str(labelled[position][0])
                failures.append(Failure(filename=name, error=Problem.of(outcome)))
            else:
                scored[position] = outcome
        on_progress(batch[-1][0] + 1, len(labelled))

    left_out = len(labelled) - len(scored) - len(failures)
    if not scored:
        example = f" (first: {failures[0].error.message})" if failures else ""
        raise DataError(
            f"nothing is left to evaluate: members learned from {left_out} of the images, "
            f"and {len(failures)} could not be read{example}"
        )
    return Scores(
        members=np.stack(list(scored.values()), axis=1),
        targets=np.array([column[labelled[position][1]] for position in scored]),
        positions=list(scored),
        hashes=[hashes[position] for position in scored],
        left_out=left_out,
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
