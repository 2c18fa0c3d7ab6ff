"""Compares a version's recent traffic with the images that it was measured on.

New patients and days always differ a little, and with 200 images any test of significance would
say so. The limits are therefore on the size of a change.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
from pydantic import BaseModel, Field

from polyvote.common.arrays import Floats
from polyvote.common.options import DEFAULT_COVERAGE
from polyvote.inference.replies import Prediction
from polyvote.models.detector import Detector
from polyvote.models.manifest import Manifest

WINDOW_IMAGES, MIN_IMAGES = 200, 50
_BLOCK_IMAGES = 10  # the window moves by a block, so that it keeps only sums

_MAX_UNFAMILIAR_SHARE, _MAX_UNFAMILIAR_IMAGES = 0.05, 5  # an alarm needs more than both
_MAX_FEATURE_SHIFT = 0.4
_MAX_REVIEW_RISE, _MAX_CONFIDENCE_FALL = 0.5, 0.25


class Signal(BaseModel):
    recent: float
    expected: float | None = Field(description="On the held-out images, if the version says.")
    limit: float | None = Field(description="Past it, the signal has drifted.")
    drifted: bool


class LabelShare(BaseModel):
    recent: float
    expected: float | None


class DriftReport(BaseModel):
    ensemble: str
    version: int
    drifted: bool | None = Field(description="Null with too few images, or nothing to go by.")
    reasons: list[str] = Field(description="In plain words: what has changed, or why it is null.")
    images: int = Field(description=f"In the window, which holds up to {WINDOW_IMAGES}.")
    signals: dict[str, Signal] = Field(
        description="`unfamiliar_rate`, `feature_shift`, `review_rate`, `confidence` and "
        "`label_shift`, as far as the version can tell them."
    )
    labels: dict[str, LabelShare] = Field(description="The share of the answers that each had.")


@dataclass
class _Sums:
    labels: Counter[str] = field(default_factory=Counter)
    images: int = 0
    confidence: float = 0
    unsure: int = 0
    unfamiliar: int = 0
    features: Floats | float = 0.0
    squared_scores: float = 0
    scored: int = 0


class DriftMonitor:
    """Keeps sums, from which no image can be made again. For one thread."""

    def __init__(self, manifest: Manifest, detector: Detector | None = None) -> None:
        self._manifest, self._detector = manifest, detector
        self._blocks = deque([_Sums()], WINDOW_IMAGES // _BLOCK_IMAGES)

    def add(self, prediction: Prediction, features: Floats | None, score: float) -> None:
        """`features` are the detector's standardised ones, and `score` is their length."""
        if (block := self._blocks[-1]).images == _BLOCK_IMAGES:
            self._blocks.append(block := _Sums())
        block.images += 1
        block.labels[prediction.label] += 1
        block.confidence += prediction.confidence
        block.unsure += prediction.confidence < DEFAULT_COVERAGE
        block.unfamiliar += bool(prediction.unfamiliar)
        # Unfamiliar images have their own signal, and one far out would move the mean alone.
        if features is not None and not prediction.unfamiliar:
            block.features += features
            block.squared_scores += score**2
            block.scored += 1

    def report(self) -> DriftReport:
        total = _Sums()
        for block in self._blocks:
            for name, value in vars(block).items():
                setattr(total, name, getattr(total, name) + value)
        labels = self._label_shares(total)
        signals = self._signals(total, labels) if total.images else {}
        reasons = [_describe(name, own) for name, own in signals.items() if own.drifted]
        drifted: bool | None = bool(reasons)
        if total.images < MIN_IMAGES:
            drifted, reasons = None, [f"It takes {MIN_IMAGES} images to tell."]
        elif all(own.limit is None for own in signals.values()):
            drifted, reasons = None, ["This version has no held-out figures; run `optimize`."]
        return DriftReport(
            ensemble=self._manifest.name,
            version=self._manifest.version,
            drifted=drifted,
            reasons=reasons,
            images=total.images,
            signals=signals,
            labels=labels,
        )

    def _label_shares(self, total: _Sums) -> dict[str, LabelShare]:
        held_out = self._manifest.held_out_metrics
        expected = {k: own.predicted for k, own in held_out.classes.items()} if held_out else {}
        return {
            label: LabelShare(
                recent=total.labels[label] / max(1, total.images),
                expected=expected.get(label, 0) / held_out.images
                if held_out and expected
                else None,
            )
            for label in self._manifest.labels
            if total.labels[label] or expected.get(label)
        }

    def _signals(self, total: _Sums, labels: dict[str, LabelShare]) -> dict[str, Signal]:
        images, held_out, signals = total.images, self._manifest.held_out_metrics, {}

        def signal(
            recent: float, expected: float | None, limit: float | None, *, falls: bool = False
        ) -> Signal:
            past = limit is not None and (recent < limit if falls else recent > limit)
            drifted = past and images >= MIN_IMAGES
            return Signal(recent=recent, expected=expected, limit=limit, drifted=drifted)

        if self._detector:
            limit = max(_MAX_UNFAMILIAR_SHARE, _MAX_UNFAMILIAR_IMAGES / images)
            signals["unfamiliar_rate"] = signal(total.unfamiliar / images, 0, min(1, limit))
            shift = _feature_shift(self._detector, total)
            signals["feature_shift"] = signal(shift, 0, _MAX_FEATURE_SHIFT)
        rate, mean = (held_out.review_rate, held_out.confidence) if held_out else (None, None)
        most = None if rate is None else min(1, rate + _MAX_REVIEW_RISE)
        least = None if mean is None else max(0, mean - _MAX_CONFIDENCE_FALL)
        signals["review_rate"] = signal(total.unsure / images, rate, most)
        signals["confidence"] = signal(total.confidence / images, mean, least, falls=True)
        # No limit: traffic is seldom as balanced as a training set, and often comes class by class.
        gaps = [abs(x.recent - x.expected) for x in labels.values() if x.expected is not None]
        return signals | ({"label_shift": signal(sum(gaps) / 2, 0, None)} if gaps else {})


def _feature_shift(detector: Detector, total: _Sums) -> float:
    """The score of the images' mean, less what chance alone adds to it."""
    if (images := total.scored) < 2:
        return 0
    squared = float(detector.lengths(np.atleast_2d(total.features))[0]) ** 2
    return float(np.sqrt(max(0, squared - total.squared_scores) / (images * (images - 1))))


def _describe(name: str, signal: Signal) -> str:
    return {
        "unfamiliar_rate": "{recent:.0%} of the images are unlike the training images.",
        "feature_shift": "Taken together, the images look different from the training images.",
        "review_rate": "{recent:.0%} of the answers are unsure, where {expected:.0%} were.",
        "confidence": "The mean confidence has fallen from {expected:.0%} to {recent:.0%}.",
    }[name].format_map(dict(signal))
