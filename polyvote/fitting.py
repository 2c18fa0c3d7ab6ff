"""Everything that a version learns after its members have: fitted on tuning, measured on check."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from polyvote.arrays import Indices, Probabilities
from polyvote.calibration import Calibration, fit_calibration
from polyvote.fusion import RULES, Fused, calibrated_as, fit_fusion
from polyvote.manifest import Manifest
from polyvote.options import Mode
from polyvote.quality.metrics import Baseline, measure
from polyvote.record import validating
from polyvote.stopping import fit_stopping


class Answered(NamedTuple):
    """What the members say of some labelled images."""

    members: Probabilities  # [members, images, classes]
    targets: Indices


def fit_version(
    manifest: Manifest, parts: Mapping[str, Answered], rule: str, mode: Mode = "full"
) -> Manifest:
    """`parts` has `tuning` and `check`, and may have `test`."""
    fitted = {
        "fusion": fit_fusion(*parts["tuning"], rule),
        "stopping": fit_stopping(parts["tuning"].members, parts["check"].members),
        "mode": mode,
    }
    with validating("cannot make this version"):
        manifest = Manifest.model_validate(dict(manifest) | fitted)
    calibration, *others = (
        _calibrate(manifest, parts, *each)
        for each in dict.fromkeys(
            [(calibrated_as(rule), mode), ("mean", "adaptive")]
            + [(calibrated_as(other), "full") for other in RULES]
        )
    )
    fused = {
        name: manifest.fusion.fuse(manifest.heard(part.members))
        for name, part in parts.items()
        if len(part.targets)
    }
    metrics = {
        name: measure(
            Fused(calibration.apply(probabilities), winners), *parts[name], manifest.member_names
        )
        for name, (probabilities, winners) in fused.items()
        if name != "tuning"
    }
    baseline = Baseline.measure(
        np.concatenate([fused[name].winners for name in ("tuning", "check")]),
        np.concatenate([parts[name].targets for name in ("tuning", "check")]),
    )
    found = {"calibration": calibration, "other_calibrations": tuple(others)}
    return manifest.model_copy(update=found | {"metrics": metrics, "baseline": baseline})


def _calibrate(
    manifest: Manifest, parts: Mapping[str, Answered], rule: str, mode: Mode
) -> Calibration:
    tuning, check = (
        (manifest.fusion.fuse(manifest.heard(members, mode, rule), rule).probabilities, targets)
        for members, targets in (parts["tuning"], parts["check"])
    )
    return fit_calibration(rule, mode, tuning, check)
