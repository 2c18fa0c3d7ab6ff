"""`optimize`: fits, prunes and quantises a registered version, on images that it has not seen."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from polyvote.common.arrays import Pixels
from polyvote.common.concurrency import map_ahead
from polyvote.common.errors import InvalidInputError
from polyvote.common.options import EngineOptions
from polyvote.common.records import LIVE, Record, Reference
from polyvote.ensembling.calibration import MOST_CHECK_IMAGES
from polyvote.ensembling.fusion import MEANS
from polyvote.ensembling.operating_point import Sensitivity
from polyvote.evaluation.pruning import Size, members_to_keep, rank_sizes
from polyvote.evaluation.scoring import match_labels
from polyvote.images.inputs import read_file
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.replies import Failure
from polyvote.models import appearance, detector
from polyvote.models.fitting import LabelledOutputs, fit_version
from polyvote.models.gate import MIN_IMAGES, choose_probes, load_probes, save_probes
from polyvote.models.manifest import Bundle, Manifest
from polyvote.models.provenance import Provenance, Used, out_of_fold_answers
from polyvote.models.variants import Variant
from polyvote.registry import Registry
from polyvote.training.datasets.splits import SET_ASIDE
from polyvote.training.detector_fitting import can_detect, fit_detector
from polyvote.training.holdout import RefitData, find_provenance, gather_refit_data
from polyvote.training.optimize_options import OptimizeOptions
from polyvote.training.progress import Progress
from polyvote.training.quantising import attach_int8

if TYPE_CHECKING:
    from polyvote.training.distillation import Student


class OptimizeResult(Record):
    source: str
    images: dict[str, int]
    """In each of the two splits."""
    left_out: int
    """Images that a member learned from, and the others of their groups."""
    unrecorded_members: int
    failures: tuple[Failure, ...]
    sizes: list[Size]
    new_version: Manifest | None
    variant: Variant | None


def optimize_version(
    registry: Registry,
    reference: Reference,
    data: Path,
    wanted: OptimizeOptions,
    options: EngineOptions,
    progress: Progress,
) -> OptimizeResult:
    stored = registry.resolve(reference)
    bundle = dataclasses.replace(stored.bundle, variants={})
    source = bundle.manifest
    source.choose_mode(wanted.mode)
    asked_anew, wanted = bool(wanted.sensitivity), _with_sensitivity(source, wanted)
    used = find_provenance(registry, bundle)
    _check_student(source, wanted)
    with registry.scratch() as scratch:
        with Ensemble(bundle, options, registry.home) as ensemble:
            known = registry.placements(reference.name)
            out_of_fold = out_of_fold_answers(bundle)
            held_out = gather_refit_data(
                ensemble, used.learned, out_of_fold, data, wanted.listing, known, progress
            )
        sizes, manifest = _refit(bundle, held_out, wanted, asked_anew=asked_anew)
        files, learned = stored.bundle.files, used.learned
        if wanted.student:
            from polyvote.training.distillation import distil  # it alone needs PyTorch

            # The name's own splits count too, in case `data` is only a part of its images.
            placed = Used(frozenset(key for key, part in known.items() if part != "train"))
            history = Provenance(learned, used.fitted | placed)
            # With its variants, since a faster ensemble teaches more in the time.
            with Ensemble(stored.bundle, options, registry.home) as teachers:
                student = distil(
                    teachers, history, held_out, wanted.student, options.device, scratch, progress
                )
            manifest, held_out = _with_student(source, student, held_out, wanted)
            files, learned = {**files, **student.files}, learned | student.learned
        made, variant = None, None
        if manifest is not source:
            # Earlier tuning images may have chosen the members.
            used = Provenance(learned, used.fitted | held_out.used)
            old = dataclasses.replace(stored.bundle, files=files)
            made = _register(registry, old, manifest, used, held_out, progress)
    if wanted.int8:
        versions = [each for each in (made, source) if each and each.members == manifest.members]
        tuning, check = (_probes(held_out, part) for part in SET_ASIDE)
        variant = attach_int8(registry, versions, tuning, check, progress)
    # What was live at the start needs no promotion, which would undo any that came meanwhile.
    if wanted.promote and (made or reference.target != LIVE):
        registry.promote(made or source)
    return OptimizeResult(
        source=source.reference,
        images={part: len(found.targets) for part, found in held_out.parts.items()},
        left_out=held_out.left_out,
        unrecorded_members=source.unrecorded_members,
        failures=held_out.failures,
        sizes=sizes,
        new_version=made,
        variant=variant,
    )


def _with_sensitivity(source: Manifest, wanted: OptimizeOptions) -> OptimizeOptions:
    """The one that was asked for, or else the version's own, so that pruning does not lose it."""
    point = source.operating_point
    if not (asked := wanted.sensitivity or (point and point.wanted)):
        return wanted
    if wanted.mode == "adaptive":
        raise InvalidInputError("an operating point needs every member's vote, not adaptive mode")
    label = source.labels[match_labels({asked.label}, source.labels)[asked.label]]
    return dataclasses.replace(wanted, mode="full", sensitivity=Sensitivity(label, asked.share))


def _check_student(source: Manifest, wanted: OptimizeOptions) -> None:
    pruning = wanted.max_members or wanted.budget_ms
    if source.has_student and (wanted.student or pruning or wanted.sensitivity):
        teachers = (source.members[0].details or {})["teachers"]
        raise InvalidInputError(f"{source.reference} has a student; start from {teachers}")
    if not wanted.student:
        return
    if pruning:
        raise InvalidInputError("prune first, and then distil the version that this makes")
    if not wanted.student.alone and (wanted.sensitivity or source.fusion.rule not in MEANS):
        raise InvalidInputError(
            "a student goes first in adaptive mode, which needs the rule `mean` or `weighted` and "
            "no operating point; pass --student-only"
        )


def _with_student(
    source: Manifest, student: Student, held_out: RefitData, wanted: OptimizeOptions
) -> tuple[Manifest, RefitData]:
    """The version that the student leads, and the held-out images with its answers among them."""
    alone = bool(wanted.student and wanted.student.alone)
    teachers = () if alone else source.members
    parts = {
        name: LabelledOutputs(
            np.concatenate([student.answers[name][None], part.members[: len(teachers)]]),
            part.targets,
        )
        for name, part in held_out.parts.items()
    }
    members = student.member, *teachers
    bare = Manifest(
        name=source.name, labels=source.labels, members=members, training=source.training
    )
    if alone:
        manifest = fit_version(bare, parts, "mean", sensitivity=wanted.sensitivity)
    else:
        own = source.fusion.weights if source.fusion.rule == "weighted" else None
        weights = (1.0, *(own or [1.0] * len(teachers)))
        manifest = fit_version(bare, parts, "weighted", wanted.mode or "adaptive", weights)
    return manifest, dataclasses.replace(held_out, parts=parts)


def _probes(data: RefitData, *parts: str) -> Pixels:
    images = [image for part in parts for image in data.images[part]]
    answers = np.concatenate([data.parts[part].members for part in parts], axis=1)
    return data.pixels([images[index] for index in choose_probes(answers)])


def _register(
    registry: Registry,
    old: Bundle,
    manifest: Manifest,
    used: Provenance,
    held_out: RefitData,
    progress: Progress,
) -> Manifest:
    same = manifest.members == old.manifest.members
    variants = {precision: each.unchecked for precision, each in old.variants.items() if same}
    manifest = manifest.model_copy(
        update={"appearance": _appearance(old.manifest, manifest, held_out)}
    )
    with registry.scratch() as scratch:
        save_probes(probes := _probes(held_out, *SET_ASIDE), path := scratch / "probes")
        bundle = used.record(Bundle(manifest, old.files, path, variants), scratch)
        if content := fit_detector(old, manifest.members[manifest.first_voter], held_out, progress):
            earlier = old.manifest.detector
            rejects = earlier.rejects_blanks if earlier else not any(map(detector.is_blank, probes))
            bundle = bundle.with_detector(content, scratch, rejects_blanks=rejects)
        return registry.add_version(bundle)


def _appearance(old: Manifest, new: Manifest, held_out: RefitData) -> appearance.Appearance:
    """The old one while it still holds, since training gave it more images."""
    if old.appearance and old.preprocessings[0] == new.preprocessings[0]:
        return old.appearance
    paths = [image.sample.path for part in SET_ASIDE for image in held_out.images[part]]
    targets = np.concatenate([held_out.parts[part].targets for part in SET_ASIDE])
    step, decode = math.ceil(len(paths) / appearance.MAX_IMAGES), new.preprocessings[0].decode
    images = map_ahead(lambda path: decode(read_file(path)), paths[::step])
    return appearance.Appearance.of(images, targets[::step], len(new.labels))


def _refit(
    bundle: Bundle, held_out: RefitData, wanted: OptimizeOptions, *, asked_anew: bool
) -> tuple[list[Size], Manifest]:
    """The best ensemble of each size, and the version to make: its own if none is needed.

    An operating point that is `asked_anew` always makes one.
    """
    source = bundle.manifest
    budget_ms, mode, parts = (
        wanted.budget_ms or math.inf,
        wanted.mode or source.mode,
        held_out.parts,
    )
    sizes = rank_sizes(
        source.member_names,
        held_out.costs_ms,
        parts["tuning"],
        parts["check"],
        budget_ms,
        held_out.shared_ms,
    )
    names = members_to_keep(sizes, wanted.max_members or math.inf, budget_ms, held_out.shared_ms)
    kept = [index for index, name in enumerate(source.member_names) if name in names]
    checked_on = len(source.calibration.truths) if source.calibration else 0
    more_to_learn = min(len(parts["check"].targets), MOST_CHECK_IMAGES) > checked_on
    images = sum(len(part.targets) for part in parts.values())
    more_to_learn |= len(load_probes(bundle.probes)) < MIN_IMAGES <= images
    first = source.members[source.first_voter]
    more_to_learn |= asked_anew or not source.appearance
    more_to_learn |= not source.detector and can_detect(bundle, first, held_out)
    if source.fitted and not more_to_learn and (len(kept), mode) == (len(sizes), source.mode):
        return sizes, source
    members = tuple(source.members[index] for index in kept)
    bare = Manifest(
        name=source.name, labels=source.labels, members=members, training=source.training
    )
    own = {name: LabelledOutputs(part.members[kept], part.targets) for name, part in parts.items()}
    weights = None
    if source.fusion.weights and any(m.out_of_fold or m.is_student for m in members):
        # They were fitted on every image, and here there is only the tuning split.
        weights = tuple(np.take(source.fusion.weights, kept).tolist())
        weights = tuple(weight / sum(weights) for weight in weights)
    return sizes, fit_version(bare, own, source.fusion.rule, mode, weights, wanted.sensitivity)
