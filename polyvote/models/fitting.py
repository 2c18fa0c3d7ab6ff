"""Everything that a version learns after its members have: fitted on tuning, measured on check."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from polyvote.common.arrays import Indices, Probabilities
from polyvote.common.options import Mode
from polyvote.common.records import validating
from polyvote.ensembling.calibration import Calibration, fit_calibration
from polyvote.ensembling.early_exit import fit_after_student, fit_early_exit
from polyvote.ensembling.fusion import RULES, Fused, Weights, calibrated_as, fit_fusion
from polyvote.ensembling.metrics import Baseline, measure
from polyvote.ensembling.operating_point import OperatingPoint, Sensitivity
from polyvote.models.manifest import Manifest

_STUDENTS_WEIGHT = 1e-9  # so that it counts only where it is the one voter


class LabelledOutputs(NamedTuple):
    """What the members say of some labelled images."""

    members: Probabilities  # [members, images, classes]
    targets: Indices


def fit_version(
    manifest: Manifest,
    parts: Mapping[str, LabelledOutputs],
    rule: str,
    mode: Mode = "full",
    weights: Weights | None = None,
    sensitivity: Sensitivity | None = None,
) -> Manifest:
    """`parts` has `tuning` and `check`, and may have others that are only measured on.

    Unless they are given, the weights are fitted on the tuning split.
    """
    student = len(manifest.members) > 1 and manifest.members[0].is_student and rule == "weighted"
    if student:
        own = np.array(weights[1:] if weights else np.ones(len(manifest.members) - 1))
        weights = (_STUDENTS_WEIGHT, *(own / own.sum()).tolist())
    fusion = fit_fusion(*parts["tuning"], rule, weights)
    weights = fusion.weights if rule == "weighted" else None
    # The first voter tells unfamiliar images, and fine-tuning blunts the features for that.
    frozen = [n for n, member in enumerate(manifest.members) if member.is_frozen]
    answers = parts["tuning"].members, parts["check"].members
    if student and weights:
        early_exit = fit_after_student(*answers, weights)
    else:
        early_exit = fit_early_exit(*answers, weights, frozen[:1])
    fitted = {
        "fusion": fusion,
        "early_exit": early_exit,
        "mode": mode,
    }
    with validating("cannot make this version"):
        manifest = Manifest.model_validate(dict(manifest) | fitted)
    calibration, *others = (
        _calibrate(manifest, parts, *each)
        for each in dict.fromkeys(
            [(calibrated_as(rule), mode), (manifest.adaptive_rule, "adaptive")]
            + [(calibrated_as(other), "full") for other in ([rule] if student else RULES)]
        )
    )
    calibrations = {"calibration": calibration, "other_calibrations": tuple(others)}
    manifest = manifest.model_copy(update=calibrations)
    # Before any operating point, which gives up accuracy on purpose.
    set_aside = parts["tuning"], parts["check"]
    baseline = Baseline.measure(
        np.concatenate([_answer(manifest, part).winners for part in set_aside]),
        np.concatenate([part.targets for part in set_aside]),
    )
    if sensitivity:
        (members, targets), column = parts["tuning"], manifest.labels.index(sensitivity.label)
        beliefs = fusion.fuse(members).probabilities[targets == column, column]
        point = OperatingPoint.fit(sensitivity, beliefs)
        manifest = manifest.model_copy(update={"operating_point": point})
    metrics = {
        name: measure(_answer(manifest, part), *part, manifest.member_names, manifest.labels)
        for name, part in parts.items()
        if name != "tuning" and len(part.targets)
    }
    return manifest.model_copy(update={"metrics": metrics, "baseline": baseline})


def _answer(manifest: Manifest, part: LabelledOutputs) -> Fused:
    return manifest.fuse(manifest.mask_skipped(part.members))


def _calibrate(
    manifest: Manifest, parts: Mapping[str, LabelledOutputs], rule: str, mode: Mode
) -> Calibration:
    tuning, check = (
        (
            manifest.fusion.fuse(manifest.mask_skipped(members, mode, rule), rule).probabilities,
            targets,
        )
        for members, targets in (parts["tuning"], parts["check"])
    )
    return fit_calibration(rule, mode, tuning, check)
