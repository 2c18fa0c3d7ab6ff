"""`optimize`: fits, prunes and quantises a registered version, on images that it has not seen."""

import dataclasses
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from polyvote.arrays import Pixels
from polyvote.ensemble import Ensemble, Question
from polyvote.errors import DataError
from polyvote.evaluation import Scores, score
from polyvote.files import read_file
from polyvote.fitting import Answered, fit_version
from polyvote.manifest import Manifest
from polyvote.names import Reference
from polyvote.options import EngineOptions, Mode
from polyvote.probes import MAX_PROBES, save_probes
from polyvote.pruning import Size, members_to_keep, rank_sizes
from polyvote.record import Record
from polyvote.replies import Failure
from polyvote.variants import Variant
from registry import Registry, storage_errors
from training.datasets import Sample, list_samples
from training.datasets.decoding import Image
from training.datasets.splits import SET_ASIDE, halve
from training.progress import Progress
from training.quantising import MOST_IMAGES, with_int8


@dataclass(frozen=True)
class Wishes:
    max_members: int | None = None
    budget_ms: float | None = None
    mode: Mode | None = None
    int8: bool = True
    promote: bool = False


class Optimised(Record):
    source: str
    images: dict[str, int]
    """In each of the two splits."""
    left_out: int
    """Images that a member learned from."""
    failures: tuple[Failure, ...]
    sizes: list[Size]
    new_version: Manifest | None
    variant: Variant | None


def optimise(
    registry: Registry,
    reference: Reference,
    data: Path,
    wishes: Wishes,
    options: EngineOptions,
    progress: Progress,
) -> Optimised:
    stored = registry.resolve(reference)
    bundle = dataclasses.replace(stored.bundle, variants={})
    source, known = bundle.manifest, registry.placements(reference.name)
    mode = wishes.mode or source.mode
    source.choose_mode(mode)
    samples = [sample for sample in list_samples(data).samples if sample.split != "test"]
    if not samples:
        raise DataError(f"{data} has only test images, and nothing is ever fitted to those")
    with Ensemble(bundle, options, registry.home) as ensemble:
        labelled = [(sample.path, sample.label) for sample in samples]
        on_progress = partial(progress.update, "Scoring")
        scores = score(ensemble, labelled, bundle.learned_hashes(), Question(), on_progress)
        busy_ms = np.array([scores.timing.members[name] for name in source.member_names])
        costs_ms = (busy_ms / len(scores.targets) / ensemble.choice.plan.workers).tolist()
    rows = _split(samples, scores, known)

    def parts(members: list[int] | slice) -> dict[str, Answered]:
        own = scores.members[members]
        return {part: Answered(own[:, at], scores.targets[at]) for part, at in rows.items()}

    budget_ms = wishes.budget_ms or math.inf
    whole = parts(slice(None))
    sizes = rank_sizes(source.member_names, costs_ms, whole["tuning"], whole["check"], budget_ms)
    names = members_to_keep(sizes, wishes.max_members or math.inf, budget_ms)
    kept = [index for index, name in enumerate(source.member_names) if name in names]
    pruned = len(kept) < len(source.members)
    changed = pruned or mode != source.mode or not source.stopping
    if changed:
        members = [source.members[index] for index in kept]
        bare = Manifest(
            name=source.name, labels=source.labels, members=tuple(members), training=source.training
        )
        fitted = fit_version(bare, parts(kept), source.fusion.rule, mode)
        bundle = dataclasses.replace(bundle, manifest=fitted)

    tuning, check = (
        _pixels(source, [samples[scores.positions[row]] for row in rows[part][:MOST_IMAGES]])
        for part in SET_ASIDE
    )
    with storage_errors(registry.home), tempfile.TemporaryDirectory(dir=registry.home) as scratch:
        if wishes.int8:
            bundle = with_int8(bundle, tuning, check, Path(scratch), progress)
        variant = bundle.variants.get("int8")
        if not pruned:  # the same members, so one variant serves the old version and the new
            if variant:
                registry.attach(stored.id, variant, bundle.files)
            else:
                bundle = dataclasses.replace(stored.bundle, manifest=bundle.manifest)
        if not bundle.probes:
            save_probes(tuning[:MAX_PROBES], probes := Path(scratch, "probes"))
            bundle = dataclasses.replace(bundle, probes=probes)
        made = registry.add_version(bundle, promote=wishes.promote) if changed else None
    return Optimised(
        source=source.reference,
        images={part: len(at) for part, at in rows.items()},
        left_out=scores.left_out,
        failures=scores.failures,
        sizes=sizes,
        new_version=made,
        variant=variant,
    )


def _split(
    samples: Sequence[Sample], scores: Scores, known: Mapping[str, str]
) -> dict[str, list[int]]:
    """The rows of `scores` for tuning and for check, in the order of their files' hashes."""
    images = [
        Image(samples[position], *hashes, slot=row)
        for row, (position, hashes) in enumerate(zip(scores.positions, scores.hashes, strict=True))
    ]
    placed = sorted(zip(images, halve(images, known), strict=True), key=lambda x: x[0].file_hash)
    rows = {part: [image.slot for image, own in placed if own == part] for part in SET_ASIDE}
    if not all(rows.values()):
        raise DataError("the images that no member learned from are too few to divide in two")
    return {str(part): found for part, found in rows.items()}


def _pixels(manifest: Manifest, samples: Sequence[Sample]) -> Pixels:
    largest = max((m.preprocessing for m in manifest.members), key=lambda p: p.height * p.width)
    return np.stack([largest.decode(read_file(sample.path)) for sample in samples])
