"""Gives a finished version a detector of unfamiliar images, from its held-out images."""

import math
from typing import cast

import numpy as np

from polyvote.common.arrays import Floats
from polyvote.models import detector
from polyvote.models.features import count_features
from polyvote.models.manifest import Bundle, Member
from polyvote.training.datasets.folds import related
from polyvote.training.holdout import RefitData, run_alone
from polyvote.training.progress import Progress


def fit_detector(
    old: Bundle, member: Member, held_out: RefitData, progress: Progress
) -> bytes | None:
    """The old one while it reads the right member, since training gave it more images."""
    if (stored := old.manifest.detector) and stored.member == member.name:
        return old.files[stored.sha256].read_bytes()
    if not can_detect(old, member, held_out):
        return None
    samples = [image.sample for part in held_out.images.values() for image in part]
    samples = samples[:: math.ceil(len(samples) / detector.MAX_IMAGES)]
    rows = []
    for outputs in run_alone(member, old.files[member.sha256], samples, features=True):
        rows += list(cast(Floats, outputs.features))
        progress.update("Learning what is familiar", len(rows), len(samples))
    fitted = detector.Detector.fit(np.array(rows), related(samples))
    return fitted.to_bytes() if fitted else None


def can_detect(bundle: Bundle, member: Member, held_out: RefitData) -> bool:
    enough = sum(map(len, held_out.images.values())) >= detector.MIN_IMAGES
    return enough and bool(count_features(bundle.files[member.sha256]))
