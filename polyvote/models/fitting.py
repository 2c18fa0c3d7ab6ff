"""Everything that a version learns after its members have: fitted on tuning, measured on check."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from polyvote.common.arrays import Indices, Probabilities
from polyvote.common.options import Mode
from polyvote.common.records import validating
from polyvote.ensembling.calibration import Calibration, fit_calibration
from polyvote.ensembling.early_exit import fit_early_exit
from polyvote.ensembling.fusion import RULES, Weights, calibrated_as, fit_fusion
from polyvote.ensembling.metrics import Baseline, measure
from polyvote.models.manifest import Manifest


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
) -> Manifest:
    """`parts` has `tuning` and `check`, and may have `cross_validation` and `test`.

    Unless they are given, the weights are fitted on the tuning split.
    """
    fusion = fit_fusion(*parts["tuning"], rule, weights)
    weights = fusion.weights if rule == "weighted" else None
    fitted = {
        "fusion": fusion,
        "early_exit": fit_early_exit(parts["tuning"].members, parts["check"].members, weights),
        "mode": mode,
    }
    with validating("cannot make this version"):
        manifest = Manifest.model_validate(dict(manifest) | fitted)
    calibration, *others = (
        _calibrate(manifest, parts, *each)
        for each in dict.fromkeys(
            [(calibrated_as(rule), mode), (manifest.adaptive_rule, "adaptive")]
            + [(calibrated_as(other), "full") for other in RULES]
        )
    )
    calibrations = {"calibration": calibration, "other_calibrations": tuple(others)}
    manifest = manifest.model_copy(update=calibrations)
    fused = {
        name: manifest.fuse(manifest.mask_skipped(part.members))
        for name, part in parts.items()
        if len(part.targets)
    }
    metrics = {
        name: measure(answers, *parts[name], manifest.member_names)
        for name, answers in fused.items()
        if name != "tuning"
    }
    baseline = Baseline.measure(
        np.concatenate([fused[name].winners for name in ("tuning", "check")]),
        np.concatenate([parts[name].targets for name in ("tuning", "check")]),
    )
    return manifest.model_copy(update={"metrics": metrics, "baseline": baseline})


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
