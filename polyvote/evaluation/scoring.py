"""Runs every member over labelled files, leaving out those that the version has used."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from polyvote.common.arrays import Indices, Pixels, Probabilities
from polyvote.common.errors import DataError, ImageError, PolyvoteError
from polyvote.common.files import hash_bytes, hash_pixels
from polyvote.common.options import PredictOptions
from polyvote.images.inputs import read_file
from polyvote.images.near_duplicates import HashIndex, thumbnail
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.pipeline import Item
from polyvote.inference.replies import Failure, Problem, Timing

NEAR_DUPLICATE = "near_duplicate"


@dataclass(frozen=True)
class Scores:
    """Every member's probabilities on the files that could be used."""

    members: Probabilities  # [members, images, classes]
    targets: Indices
    positions: Sequence[int]  # among the files that were given
    hashes: Sequence[tuple[str, str]]  # of the file, and of its pixels
    unfamiliar: Sequence[bool | None]
    left_out: Mapping[int, str]  # the reason, by position
    failures: tuple[Failure, ...]
    costs_ms: NDArray[np.float64]  # each member's time for an image, with the machine kept busy
    shared_ms: float  # the same for the layers that members share

    def only(self, rows: list[int]) -> Scores:
        return replace(
            self,
            members=self.members[:, rows],
            targets=self.targets[rows],
            positions=[self.positions[row] for row in rows],
            hashes=[self.hashes[row] for row in rows],
            unfamiliar=[self.unfamiliar[row] for row in rows],
        )


def score(
    ensemble: Ensemble,
    labelled: Sequence[tuple[Path, str]],
    used: Mapping[str, str],
    options: PredictOptions,
    on_progress: Callable[[int, int], None],
    most: float = math.inf,
    exempt: Collection[str] = (),
    looks: Collection[str] = (),
) -> Scores:
    """`used` has the reason to leave an image out, by its hash, unless its file's is `exempt`.

    So are near-duplicates of the perceptual hashes `looks`. It stops near `most` images.
    """
    ensemble.manifest.choose_mode(options.mode, options.fusion)
    column = match_labels({label for _, label in labelled}, ensemble.manifest.labels)
    hashes: dict[int, tuple[str, str]] = {}
    reasons: dict[int, str] = {}
    index = HashIndex(sorted(looks))

    def decode(position: int) -> Item:
        """An image is left out by its pixels too, since it may have been used in another file."""
        path = labelled[position][0]
        try:
            data = read_file(path)
        except ImageError as error:
            return Item(str(path), output=error)
        item, found = Item(str(path)), [hash_bytes(data)]
        barred = {} if found[0] in exempt else used
        if (
            found[0] not in barred
            and (item := ensemble.pipeline.decode(str(path), data, options)).inputs
        ):
            found += map(hash_pixels, item.inputs)
            hashes[position] = found[0], found[1]
        if known := [each for each in found if each in barred]:
            reasons[position], item.inputs = used[known[0]], ()
        elif looks and item.inputs and found[0] not in exempt and _is_copy(item.inputs[0], index):
            reasons[position], item.inputs = NEAR_DUPLICATE, ()
        return item

    scored: dict[int, Probabilities] = {}
    unfamiliar: list[bool | None] = []
    left_out: dict[int, str] = {}
    failures, timing, done = [], Timing(), 0
    with closing(ensemble.pipeline.stream(range(len(labelled)), decode, "full")) as batches:
        for items, spent in batches:
            timing.add(spent)
            for position, item in enumerate(items, done):
                if position in reasons:
                    left_out[position] = reasons[position]
                elif isinstance(item.output, PolyvoteError):
                    failures.append(Failure(filename=item.filename, error=Problem.of(item.output)))
                else:
                    scored[position] = item.output
                    unfamiliar.append(item.unfamiliar)
            done += len(items)
            on_progress(done, len(labelled))
            if len(scored) >= most:
                break

    shape = len(ensemble.manifest.members), len(ensemble.manifest.labels)
    plan, busy_ms = ensemble.selection.plan, np.array(list(timing.members.values()))
    at_once = plan.concurrent_members
    return Scores(
        members=np.reshape(list(scored.values()), (-1, *shape)).swapaxes(0, 1),
        targets=np.array([column[labelled[position][1]] for position in scored]),
        positions=list(scored),
        hashes=[hashes[position] for position in scored],
        unfamiliar=unfamiliar,
        left_out=left_out,
        failures=tuple(failures),
        costs_ms=busy_ms / max(1, len(scored)) / at_once,
        shared_ms=timing.shared / max(1, len(scored)) / at_once,
    )


def _is_copy(pixels: Pixels, index: HashIndex) -> bool:
    return (small := thumbnail(pixels)) is not None and len(index.matches(small)) > 0


def match_labels(found: set[str], known: Sequence[str]) -> dict[str, int]:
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
