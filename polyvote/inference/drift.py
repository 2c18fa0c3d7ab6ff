"""Compares a version's recent traffic with the images that it was measured on.

New patients and days always differ a little, and with 200 images any test of significance would
say so. The limits are therefore on the size of a change.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from pydantic import BaseModel, Field

from polyvote.common.arrays import Floats, Probabilities
from polyvote.common.options import DEFAULT_COVERAGE
from polyvote.inference.pipeline import Item
from polyvote.inference.replies import Prediction
from polyvote.models.detector import Detector
from polyvote.models.manifest import Manifest

WINDOW_IMAGES, MIN_IMAGES = 200, 50
_BLOCK_IMAGES = 10  # the window moves by a block, so that it keeps only sums

_MAX_UNFAMILIAR_SHARE, _MAX_UNFAMILIAR_IMAGES = 0.05, 5  # an alarm needs more than both
_MAX_FEATURE_SHIFT = 0.25
_SHIFT_BY_LABELS = 0.3  # the further that the mean may lie if the classes are wholly others
_MAX_REVIEW_RISE, _MAX_CONFIDENCE_FALL = 0.5, 0.25
_MAX_GAMMA, _MAX_COLOUR_RATIO, _MAX_SHARPNESS_RATIO = 1.33, 2, 1.4
_MARGIN_LEVELS = 3  # so that grey or black images are not held to ratios of next to nothing

_REASONS = {
    "unfamiliar_rate": "{recent:.0%} of the images are unlike the training images.",
    "feature_shift": "Taken together, the images look different from the training images.",
    "brightness": "The images' brightness has gone from {expected:.0f} to {recent:.0f}.",
    "colour": "The strength of the images' colours has gone from {expected:.0f} to {recent:.0f}.",
    "sharpness": "The images' sharpness has gone from {expected:.1f} to {recent:.1f}.",
    "review_rate": "{recent:.0%} of the answers are unsure, where {expected:.0%} were.",
    "confidence": "The mean confidence has fallen from {expected:.0%} to {recent:.0%}.",
}


class Signal(BaseModel):
    recent: float
    expected: float | None = Field(description="On the held-out images, if the version says.")
    limit: float | None = Field(description="Past it, the signal has drifted.")
    drifted: bool

    @classmethod
    def within(
        cls,
        recent: float,
        expected: float | None,
        low: float | None = None,
        high: float | None = None,
    ) -> Self:
        """Of two limits, it has the one on the side where the recent images lie."""
        falls = high is None or (low is not None and recent < (expected or 0))
        limit = low if falls else high
        drifted = limit is not None and (recent < limit if falls else recent > limit)
        return cls(recent=recent, expected=expected, limit=limit, drifted=drifted)


class LabelShare(BaseModel):
    recent: float
    expected: float | None


class DriftReport(BaseModel):
    ensemble: str
    version: int
    drifted: bool | None = Field(description="Null with too few images, or nothing to go by.")
    reasons: list[str] = Field(description="In plain words: what has changed, or why it is null.")
    images: int = Field(description=f"In the window, which holds up to {WINDOW_IMAGES}.")
    signals: dict[str, Signal] = Field(description="Those that this version can tell, by name.")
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
    appearance: Probabilities | float = 0.0


class DriftMonitor:
    """Keeps sums, from which no image can be made again. For one thread."""

    def __init__(self, manifest: Manifest, detector: Detector | None = None) -> None:
        self._manifest, self._detector = manifest, detector
        self._blocks = deque([_Sums()], WINDOW_IMAGES // _BLOCK_IMAGES)

    def add(self, item: Item, prediction: Prediction) -> None:
        if (block := self._blocks[-1]).images == _BLOCK_IMAGES:
            self._blocks.append(block := _Sums())
        block.images += 1
        block.labels[prediction.label] += 1
        block.confidence += prediction.confidence
        block.unsure += prediction.confidence < DEFAULT_COVERAGE
        block.unfamiliar += bool(prediction.unfamiliar)
        if item.appearance is not None:
            block.appearance += item.appearance
        # Unfamiliar images have their own signal, and one far out would move the mean alone.
        if item.features is not None and not prediction.unfamiliar:
            block.features += item.features
            block.squared_scores += item.score**2
            block.scored += 1

    def report(self) -> DriftReport:
        total = _Sums()
        for block in self._blocks:
            for name, value in vars(block).items():
                setattr(total, name, getattr(total, name) + value)
        labels = self._label_shares(total)
        signals = self._signals(total, labels) if total.images else {}
        reasons = [_REASONS[k].format_map(dict(own)) for k, own in signals.items() if own.drifted]
        drifted: bool | None = bool(reasons)
        if total.images < MIN_IMAGES:
            drifted, reasons = None, [f"It takes {MIN_IMAGES} images to tell."]
            signals = {k: own.model_copy(update={"drifted": False}) for k, own in signals.items()}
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
        gaps = [abs(x.recent - x.expected) for x in labels.values() if x.expected is not None]
        if self._detector:
            limit = min(1, max(_MAX_UNFAMILIAR_SHARE, _MAX_UNFAMILIAR_IMAGES / images))
            signals["unfamiliar_rate"] = Signal.within(total.unfamiliar / images, 0, high=limit)
            shift = _feature_shift(self._detector, total)
            limit = _MAX_FEATURE_SHIFT + _SHIFT_BY_LABELS * sum(gaps) / 2
            signals["feature_shift"] = Signal.within(shift, 0, high=limit)
        if appearance := self._manifest.appearance:
            # What images of these very classes were like, since classes differ in it too.
            counts = np.array([total.labels[label] for label in self._manifest.labels])
            expected = counts @ np.array(appearance.by_class) / images
            signals |= _appearance_signals(np.asarray(total.appearance) / images, expected)
        rate, mean = (held_out.review_rate, held_out.confidence) if held_out else (None, None)
        most = None if rate is None else min(1, rate + _MAX_REVIEW_RISE)
        least = None if mean is None else max(0, mean - _MAX_CONFIDENCE_FALL)
        signals["review_rate"] = Signal.within(total.unsure / images, rate, high=most)
        signals["confidence"] = Signal.within(total.confidence / images, mean, low=least)
        # No limit: traffic is seldom as balanced as a training set, and often comes class by class.
        return signals | ({"label_shift": Signal.within(sum(gaps) / 2, 0)} if gaps else {})


def _appearance_signals(recent: Probabilities, expected: Probabilities) -> dict[str, Signal]:
    level, colour, sharpness = expected[0], expected[1], np.exp(expected[2])
    darkest, brightest = (255 * (level / 255) ** gamma for gamma in (_MAX_GAMMA, 1 / _MAX_GAMMA))
    palest, strongest = colour / _MAX_COLOUR_RATIO, colour * _MAX_COLOUR_RATIO
    softest, sharpest = sharpness / _MAX_SHARPNESS_RATIO, sharpness * _MAX_SHARPNESS_RATIO
    margin = _MARGIN_LEVELS
    return {
        "brightness": Signal.within(
            recent[0], level, min(darkest, level - margin), max(brightest, level + margin)
        ),
        "colour": Signal.within(recent[1], colour, palest - margin, strongest + margin),
        "sharpness": Signal.within(np.exp(recent[2]), sharpness, softest, sharpest),
    }


def _feature_shift(detector: Detector, total: _Sums) -> float:
    """The score of the images' mean, less what chance alone adds to it."""
    if (images := total.scored) < 2:
        return 0
    squared = float(detector.lengths(np.atleast_2d(total.features))[0]) ** 2
    return float(np.sqrt(max(0, squared - total.squared_scores) / (images * (images - 1))))
