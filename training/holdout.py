"""Finds the images of a data set on which a finished version may be measured, or fitted again."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np

from polyvote.common.arrays import Pixels, Probabilities
from polyvote.common.concurrency import map_ahead
from polyvote.common.errors import DataError, ImageError
from polyvote.common.files import hash_bytes, hash_pixels
from polyvote.common.machine import usable_cores
from polyvote.common.options import PredictOptions
from polyvote.engines import Plan
from polyvote.engines.pool import MemberPool, Outputs
from polyvote.evaluation.scoring import NEAR_DUPLICATE, Scores, score
from polyvote.images.inputs import read_file
from polyvote.images.near_duplicates import thumbnail
from polyvote.images.preprocessing import Preprocessing
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.replies import Failure
from polyvote.models.fitting import LabelledOutputs
from polyvote.models.gate import unlearned_views
from polyvote.models.manifest import Bundle, Manifest, Member
from polyvote.models.provenance import Provenance, Used
from polyvote.registry import Registry
from polyvote.training.datasets import ListOptions, Sample, list_samples
from polyvote.training.datasets.decoding import Image, hash_copies, link_near_duplicates
from polyvote.training.datasets.splits import SET_ASIDE, halve
from polyvote.training.progress import Progress

# More add little but time, and with many classes, gigabytes.
_MOST_IMAGES, _MOST_PROBABILITIES = 10_000, 40_000_000
_REASONS = {
    "learned": "that a member learned from",
    "fitted": "that the version was tuned or calibrated on",
    NEAR_DUPLICATE: "that are near-duplicates of images that it has used",
    "same_group": "whose group is named like, or holds, images that it has used",
    "skipped": "that training would skip, for their class or a copy under another label",
    "other_version": "that the other version has used, or cannot read",
}


class NothingLeftError(DataError):
    """The version has used every image that could be read."""

    def __init__(
        self, manifest: Manifest, left_out: Mapping[str, int], failures: Sequence[Failure]
    ) -> None:
        super().__init__(f"no image is new to this version. {describe_left_out(left_out)}")
        self.manifest, self.left_out, self.failures = manifest, dict(left_out), tuple(failures)


def describe_left_out(counts: Mapping[str, int]) -> str:
    reasons = ", ".join(
        f"{counts[key]:,} {text}" for key, text in _REASONS.items() if counts.get(key)
    )
    return f"Left out {sum(counts.values()):,} image(s): {reasons}."


def find_provenance(registry: Registry, bundle: Bundle) -> Provenance:
    manifest, found = bundle.manifest, Provenance.of(bundle)
    if manifest.fitted_from or not manifest.fusion.weights:
        return found
    # It was fitted before versions listed those images. The name's splits still tell.
    placed = registry.placements(manifest.name).items()
    return Provenance(found.learned, Used(frozenset(h for h, part in placed if part in SET_ASIDE)))


@dataclass(frozen=True)
class Holdout:
    scores: Scores
    samples: list[Sample]  # one for each image of `scores`
    left_out: dict[str, int]  # by reason


def in_common(first: Holdout, second: Holdout) -> tuple[Holdout, Holdout]:
    """Two versions' scores on one listing, cut down to the images that both have."""
    if not (shared := set(first.samples) & set(second.samples)):
        raise DataError("no image is new to both versions; give images that neither has used")

    def cut(own: Holdout) -> Holdout:
        rows = [row for row, sample in enumerate(own.samples) if sample in shared]
        left_out = Counter(own.left_out) + Counter(other_version=len(own.samples) - len(rows))
        return Holdout(own.scores.only(rows), [own.samples[row] for row in rows], dict(left_out))

    return cut(first), cut(second)


def score_holdout(
    ensemble: Ensemble,
    samples: Sequence[Sample],
    used: Provenance,
    options: PredictOptions,
    progress: Progress,
    most: float = np.inf,
    exempt: Collection[str] = (),
) -> Holdout:
    """Run the members on the samples, but for those that were `used` and their groups.

    Files with an `exempt` hash are run all the same.
    """
    training, left_out = ensemble.manifest.training, Counter[str]()
    reasons = dict.fromkeys(used.fitted.hashes, "fitted") | dict.fromkeys(
        used.learned.hashes, "learned"
    )
    groups = set(used.learned.groups | used.fitted.groups)
    # A few patients' folders are too few to split by, but a known one is still known.
    samples = [
        replace(each, group=each.folder) if (each.folder or "").casefold() in groups else each
        for each in samples
    ]
    # Ahead of scoring, which may stop before it reaches the file that gives a group away.
    grouped = [sample for sample in samples if sample.group]
    hashes = dict(zip(grouped, map_ahead(_file_hash, grouped), strict=True))
    groups |= {str(sample.group_key) for sample, own in hashes.items() if own in reasons}
    skipped = {label.casefold() for label in training.skipped_labels} if training else set()
    wanted = []
    for sample in samples:
        if sample.label.casefold() in skipped:
            left_out["skipped"] += 1
        elif sample.group_key in groups and hashes[sample] not in exempt:
            left_out[reasons.get(hashes[sample], "same_group")] += 1
        else:
            wanted.append(sample)

    labelled = [(sample.path, sample.label) for sample in wanted]
    on_progress = partial(progress.update, "Classifying")
    looks = used.learned.looks | used.fitted.looks
    scores = score(ensemble, labelled, reasons, options, on_progress, most, exempt, looks)
    left_out.update(scores.left_out.values())
    copies = (wanted[at] for at, reason in scores.left_out.items() if reason != NEAR_DUPLICATE)
    groups |= {key for sample in copies if (key := sample.group_key)}
    labels = defaultdict(set)
    for (_, pixel_hash), target in zip(scores.hashes, scores.targets, strict=True):
        labels[pixel_hash].add(target)
    rows = []
    for row, position in enumerate(scores.positions):
        if wanted[position].group_key in groups and scores.hashes[row][0] not in exempt:
            left_out["same_group"] += 1
        elif training and len(labels[scores.hashes[row][1]]) > 1:
            left_out["skipped"] += 1
        else:
            rows.append(row)
    if (
        not rows
        and left_out
        and len(scores.failures) <= (training.skipped_files if training else 0)
    ):
        raise NothingLeftError(ensemble.manifest, left_out, scores.failures)
    if not rows:
        first = scores.failures[0]
        raise DataError(
            f"none of the {len(scores.failures):,} new image(s) could be read; the first is "
            f"{first.filename}: {first.error.message}"
        )
    scores = scores.only(rows)
    return Holdout(scores, [wanted[position] for position in scores.positions], dict(left_out))


def _file_hash(sample: Sample) -> str:
    try:
        return hash_bytes(read_file(sample.path))
    except ImageError:  # scoring reports it
        return ""


@dataclass(frozen=True)
class RefitData:
    parts: dict[str, LabelledOutputs]  # tuning and check
    images: dict[str, list[Image]]
    costs_ms: list[float]  # each member's time for an image, with every core busy
    shared_ms: float  # the same for the layers that members share
    left_out: int
    failures: tuple[Failure, ...]
    largest: Preprocessing
    learned: Collection[str]
    """The hashes of the files that some members have learned."""
    others: list[Sample]
    """Those that are neither held out here nor of a val or test split."""
    tested: Used
    """The images of a test split."""

    @property
    def uncropped(self) -> Preprocessing:
        """The largest that a member has. Members that crop will do so themselves."""
        return self.largest.model_copy(update={"crop_share": self.largest.crop_share and 1})

    @property
    def used(self) -> Used:
        images = [image for part in self.images.values() for image in part]
        return Used(
            frozenset(each for image in images for each in (image.file_hash, image.pixel_hash)),
            frozenset(key for image in images if (key := image.sample.group_key)),
            frozenset(look for image in images if (look := image.perceptual_hash)),
        )

    def pixels(self, images: Sequence[Image]) -> Pixels:
        pixels = np.stack([self.uncropped.decode(read_file(image.sample.path)) for image in images])
        if learned := [n for n, image in enumerate(images) if image.file_hash in self.learned]:
            pixels[learned] = unlearned_views(pixels[learned])
        return pixels


def gather_refit_data(
    ensemble: Ensemble,
    learned: Used,
    out_of_fold: Mapping[str, Probabilities],
    data: Path,
    options: ListOptions,
    known: Mapping[str, str],
    progress: Progress,
) -> RefitData:
    """`known` maps files' hashes to the splits that `train` gave them.

    A learned image can serve only if it has `out_of_fold` answers.
    """
    listing = list_samples(data, options, ensemble.manifest.labels)
    for note in listing.notes:
        progress.note(note)
    manifest, listed = ensemble.manifest, listing.samples
    # With no record of what a member learned from, a train split is the likeliest answer.
    splits = ("train", "test") if manifest.unrecorded_members else ("test",)
    barred = [sample for sample in listed if sample.split in splits]
    samples = [sample for sample in listed if sample.split not in splits]
    if not samples:
        raise DataError(
            f"{data} has only {' and '.join(splits)} images, which nothing may be fitted to here; "
            "add a val split, or give class folders of images that no member learned from"
        )
    random.Random(0).shuffle(samples)
    most = min(
        _MOST_IMAGES, max(500, _MOST_PROBABILITIES // len(manifest.members) // len(manifest.labels))
    )
    # Everything is fitted again, so the earlier tuning and check images may serve again.
    tested = _as_used(ensemble, [sample for sample in barred if sample.split == "test"], progress)
    trained = _as_used(ensemble, [sample for sample in barred if sample.split != "test"], progress)
    used = Provenance(learned | tested | trained, Used())
    holdout = score_holdout(ensemble, samples, used, PredictOptions(), progress, most, out_of_fold)
    scores = holdout.scores
    for row, (file_hash, _) in enumerate(scores.hashes):
        if (answers := out_of_fold.get(file_hash)) is not None:
            np.copyto(scores.members[:, row], answers, where=answers.any(axis=1, keepdims=True))
    images = [
        Image(sample, *hashes, slot=row)
        for row, (sample, hashes) in enumerate(zip(holdout.samples, scores.hashes, strict=True))
    ]
    decode = manifest.members[0].preprocessing.decode
    images = link_near_duplicates(images, lambda image: decode(read_file(image.sample.path)))
    images.sort(key=lambda image: image.file_hash)
    halves = halve(images, known)
    if not set(SET_ASIDE) <= set(halves):  # as in `train`, where they cannot be kept together
        halves = halve([replace(image, near_duplicates=None) for image in images], known)
    placed = list(zip(images, halves, strict=True))
    parts = {str(part): [image for image, own in placed if own == part] for part in SET_ASIDE}
    if not all(parts.values()):
        raise DataError("the images that no member learned from are too few to divide in two")
    rows = {part: [image.slot for image in found] for part, found in parts.items()}
    scored = set(holdout.samples)
    return RefitData(
        parts={
            part: LabelledOutputs(scores.members[:, at], scores.targets[at])
            for part, at in rows.items()
        },
        images=parts,
        costs_ms=scores.costs_ms.tolist(),
        shared_ms=scores.shared_ms,
        left_out=sum(holdout.left_out.values()),
        failures=scores.failures,
        largest=max((m.preprocessing for m in manifest.members), key=lambda p: p.height * p.width),
        learned=out_of_fold.keys(),
        others=[sample for sample in listed if not (sample.held_out or sample in scored)],
        tested=tested,
    )


def run_alone(
    member: Member, path: Path, samples: Sequence[Sample], *, features: bool = False
) -> Iterator[Outputs]:
    """One member, whose file is at `path`, in float32 and a batch at a time."""
    alone = Bundle(Manifest.of("alone", [member]), {member.sha256: path})
    plan = Plan.reference(cores=usable_cores(), members=usable_cores())
    with closing(MemberPool(alone, plan, features_of=0 if features else None)) as pool:
        images = map_ahead(lambda s: (member.preprocessing.decode(read_file(s.path)),), samples)
        yield from map(pool.run, batched(images, pool.batch_size, strict=False))


def _as_used(ensemble: Ensemble, samples: Sequence[Sample], progress: Progress) -> Used:
    hashes, smalls, labels = set(), [], []
    decoded = map_ahead(lambda sample: ensemble.decode(sample.path, PredictOptions())[0], samples)
    for done, image in enumerate(decoded, 1):
        progress.update("Reading the images to leave out", done, len(samples))
        if isinstance(image, tuple):
            hashes.add(hash_pixels(image[0]))
            smalls.append(thumbnail(image[0]))
            labels.append(samples[done - 1].label)
    groups = (key for each in samples if (key := each.group_key))
    looks = (look for own in hash_copies(smalls, labels) for look in own.values())
    return Used(frozenset(hashes), frozenset(groups), frozenset(looks))
