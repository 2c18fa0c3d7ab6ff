"""Turns the members' probabilities into the predictions that callers see."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from polyvote.common.arrays import Probabilities
from polyvote.common.errors import PolyvoteError
from polyvote.common.machine import Stopwatch
from polyvote.common.options import PredictOptions
from polyvote.ensembling.calibration import disagreement_share, entropy, prediction_sets
from polyvote.ensembling.fusion import Fused
from polyvote.images.inputs import data_url
from polyvote.inference.pipeline import Item
from polyvote.inference.replies import (
    CalibrationStatus,
    Failure,
    Prediction,
    PredictReply,
    Problem,
    Runtime,
    Timing,
)
from polyvote.models.manifest import Manifest

_UNFAMILIAR = "The image is unlike the training images, so its confidence means little."


class Postprocessor:
    """Applies a version's fusion and calibration. It refuses options that the version lacks."""

    def __init__(self, manifest: Manifest, options: PredictOptions) -> None:
        self._manifest, self.options = manifest, options
        self.rule = manifest.fusion.choose(options.fusion)
        self.mode = manifest.choose_mode(options.mode, options.fusion)
        fitted = manifest.calibration_for(self.rule, self.mode)
        self._calibration = fitted if options.calibrate else None
        self.thresholds = None
        if self._calibration:
            self.thresholds = self._calibration.class_thresholds(
                options.coverage, len(manifest.labels)
            )

    @functools.cached_property
    def calibration_status(self) -> CalibrationStatus:
        fitted, coverage, note = self._calibration, self.options.coverage, None
        if not self.options.calibrate:
            note = "calibration was turned off"
        elif not fitted:
            which = f" for the rule {self.rule} in {self.mode} mode" * bool(
                self._manifest.calibration
            )
            note = f"this version has not been calibrated{which}; `polyvote optimize` does that"
        elif self.thresholds is None:
            needed = math.ceil(coverage / (1 - coverage) - 1e-9)
            note = f"that coverage needs {needed} check images, and there were {len(fitted.truths)}"
        calibrated = bool(self._calibration)
        return CalibrationStatus(
            calibrated=calibrated, coverage=None if note else coverage, note=note
        )

    def replay(self, members: Probabilities) -> Fused:
        """What `predict` would give, from all members' outputs, [members, images, classes]."""
        return self.fuse(self._manifest.mask_skipped(members, self.mode, self.rule))

    def fuse(self, members: Probabilities) -> Fused:
        """The rows of members that adaptive mode skipped are zeros."""
        return self._manifest.fuse(members, self.rule, self.mode, calibrate=self.options.calibrate)

    def process(self, items: Sequence[Item], timing: Timing) -> list[Prediction | Failure]:
        """The results of items that have been run, with their previews if those were asked for."""
        stopwatch = Stopwatch()
        results = self.answer(items)
        timing.fusion += stopwatch.ms
        if self.options.preview:
            for item, result in zip(items, results, strict=True):
                if isinstance(result, Prediction):
                    result.preview = data_url(item.inputs[0])
        return results

    def reply(
        self, results: list[Prediction | Failure], runtime: Runtime, timing: Timing
    ) -> PredictReply:
        return PredictReply(
            ensemble=self._manifest.name,
            version=self._manifest.version,
            fusion=self.rule,
            mode=self.mode,
            calibration=self.calibration_status,
            runtime=runtime,
            predictions=results,
            timing_ms=timing,
        )

    def answer(self, items: Sequence[Item]) -> list[Prediction | Failure]:
        predictions = self._predictions(
            [i for i in items if not isinstance(i.output, PolyvoteError)]
        )
        return [
            Failure(filename=item.filename, error=Problem.of(item.output))
            if isinstance(item.output, PolyvoteError)
            else next(predictions)
            for item in items
        ]

    def _predictions(self, items: Sequence[Item]) -> Iterator[Prediction]:
        labels, names = self._manifest.labels, self._manifest.member_names
        members = np.array([item.output for item in items]).swapaxes(0, 1)
        fused, top_k = self.fuse(members), self.options.top_k
        choices, confidences = members.argmax(axis=2).T.tolist(), members.max(axis=2).T.tolist()
        entropies = entropy(fused.probabilities).tolist()
        shares = disagreement_share(members).tolist()
        sets = None if self.thresholds is None else prediction_sets(fused, self.thresholds)
        for index, item in enumerate(items):
            row, winner = fused.probabilities[index], fused.winners[index]
            label, confidence, nats = labels[winner], float(row[winner]), entropies[index]
            cast = zip(names, choices[index], confidences[index], strict=True)
            # A member that adaptive mode skipped has no confidence at all.
            votes = [{"member": n, "label": labels[c], "confidence": p} for n, c, p in cast if p]
            if top_k:
                shown = {labels[i]: row[i] for i in _likeliest(row, winner, top_k)}
            else:
                shown = dict(zip(labels, row.tolist(), strict=True))
            prediction_set = None
            if sets is not None:
                admitted = np.where(sets[index], row, -1)
                prediction_set = [
                    labels[i] for i in _likeliest(admitted, winner, sets[index].sum())
                ]
            reasons = [_UNFAMILIAR] if item.unfamiliar else []
            reasons += self._review_reasons(row, label, confidence, prediction_set)
            fields = {
                "filename": item.filename,
                "label": label,
                "confidence": confidence,
                "agreement": sum(vote["label"] == label for vote in votes) / len(votes),
                "probabilities": shown,
                "votes": votes,
                "stopped_early": len(votes) < len(names),
                "uncertainty": {"entropy": nats, "disagreement": nats * shares[index]},
                "prediction_set": prediction_set,
                "unfamiliar": item.unfamiliar,
                "needs_review": bool(reasons),
                "review_reasons": reasons,
            }
            yield Prediction.model_validate(fields)

    def _review_reasons(
        self, row: Probabilities, label: str, confidence: float, prediction_set: list[str] | None
    ) -> Iterator[str]:
        if confidence < self.options.coverage:
            yield f"The confidence is below {100 * self.options.coverage:g}%."
        if confidence < row.max():
            point = self._manifest.operating_point
            chooser = "operating point" if point and point.label == label else "members' vote"
            yield f"The {chooser} chose a label that is not the likeliest."
        if prediction_set and len(prediction_set) > 1:
            yield "Another label cannot be ruled out."


def _likeliest(row: Probabilities, winner: int, count: int) -> list[int]:
    """The winner leads, even where a vote chose it over a likelier class."""
    ranked = np.argsort(-row, kind="stable")[:count].tolist() if count > 1 else []
    return list(dict.fromkeys([winner, *ranked]))[:count]
