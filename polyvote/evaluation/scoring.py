"""Runs every member over labelled files, leaving out those that the version has used."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from polyvote.common.arrays import Indices, Probabilities
from polyvote.common.concurrency import batched, map_ahead
from polyvote.common.errors import DataError, ImageError, PolyvoteError
from polyvote.common.files import hash_bytes, hash_pixels
from polyvote.common.options import PredictOptions
from polyvote.engines.gpu.devices import INPUT_BUFFERS
from polyvote.engines.pool import Prepared
from polyvote.images.inputs import read_file
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.replies import Failure, Problem, Timing


@dataclass(frozen=True)
class Scores:
    """Every member's answers on the files that could be used."""

    members: Probabilities  # [members, images, classes]
    targets: Indices
    positions: Sequence[int]  # among the files that were given
    hashes: Sequence[tuple[str, str]]  # of the file, and of its pixels
    left_out: Mapping[int, str]  # the reason, by position
    failures: tuple[Failure, ...]
    costs_ms: NDArray[np.float64]  # each member's time for an image, with the machine kept busy

    def only(self, rows: list[int]) -> "Scores":
        return replace(
            self,
            members=self.members[:, rows],
            targets=self.targets[rows],
            positions=[self.positions[row] for row in rows],
            hashes=[self.hashes[row] for row in rows],
        )


def score(
    ensemble: Ensemble,
    labelled: Sequence[tuple[Path, str]],
    used: Mapping[str, str],
    question: PredictOptions,
    on_progress: Callable[[int, int], None],
    most: float = math.inf,
) -> Scores:
    """`used` has the reason to leave an image out, by its hash. It stops near `most` images."""
    ensemble.manifest.choose_mode(question.mode, question.fusion)
    column = _match_labels({label for _, label in labelled}, ensemble.manifest.labels)
    hashes: dict[int, tuple[str, str]] = {}

    def decode(position: int) -> Prepared | ImageError | str:
        """Or the reason to leave the image out, which may have been used in another file."""
        try:
            data = read_file(labelled[position][0])
        except ImageError as error:
            return error
        if (file_hash := hash_bytes(data)) in used:
            return used[file_hash]
        image, _ = ensemble.decode(data, question)
        if isinstance(image, ImageError):
            return image
        pixel_hashes = [hash_pixels(view) for view in image]
        hashes[position] = file_hash, pixel_hashes[0]
        return next((used[each] for each in pixel_hashes if each in used), image)

    scored: dict[int, Probabilities] = {}
    left_out: dict[int, str] = {}
    failures, timing = [], Timing()
    decoded = enumerate(map_ahead(decode, range(len(labelled))))
    for batch in batched(decoded, ensemble.batch_size):
        left_out |= {position: image for position, image in batch if isinstance(image, str)}
        unseen = {position: image for position, image in batch if not isinstance(image, str)}
        outcomes = ensemble.outcomes(list(unseen.values()), timing)
        for position, outcome in zip(unseen, outcomes, strict=True):
            if isinstance(outcome, PolyvoteError):
                name = str(labelled[position][0])
                failures.append(Failure(filename=name, error=Problem.of(outcome)))
            else:
                scored[position] = outcome
        on_progress(batch[-1][0] + 1, len(labelled))
        if len(scored) >= most:
            break

    shape = len(ensemble.manifest.members), len(ensemble.manifest.labels)
    plan, busy_ms = ensemble.choice.plan, np.array(list(timing.members.values()))
    at_once = plan.workers // (
        INPUT_BUFFERS if plan.device == "cuda" else 1
    )  # a card has one thread
    return Scores(
        members=np.reshape(list(scored.values()), (-1, *shape)).swapaxes(0, 1),
        targets=np.array([column[labelled[position][1]] for position in scored]),
        positions=list(scored),
        hashes=[hashes[position] for position in scored],
        left_out=left_out,
        failures=tuple(failures),
        costs_ms=busy_ms / max(1, len(scored)) / at_once,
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
