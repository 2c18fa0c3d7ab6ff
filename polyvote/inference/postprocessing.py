"""Turns the members' probabilities into the predictions that callers see."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from polyvote.common.arrays import Probabilities
from polyvote.common.errors import PolyvoteError
from polyvote.common.options import PredictOptions
from polyvote.ensembling.calibration import disagreement_share, entropy, prediction_sets
from polyvote.ensembling.fusion import Fused
from polyvote.inference.replies import CalibrationStatus, Failure, Prediction, Problem
from polyvote.models.manifest import Manifest

Outcome = Probabilities | PolyvoteError
"""One image's [members, classes], or what stopped it."""


class Postprocessor:
    """Answers one question with one version's fusion and calibration."""

    def __init__(self, manifest: Manifest, question: PredictOptions) -> None:
        self._manifest, self._question = manifest, question
        self.rule = manifest.fusion.choose(question.fusion)
        self.mode = manifest.choose_mode(question.mode, question.fusion)
        fitted = manifest.calibration_for(self.rule, self.mode)
        self._calibration = fitted if question.calibrate else None
        self.threshold = (
            self._calibration.threshold(question.coverage) if self._calibration else None
        )

    @property
    def calibration_status(self) -> CalibrationStatus:
        fitted, coverage, note = self._calibration, self._question.coverage, None
        if not self._question.calibrate:
            note = "calibration was turned off"
        elif not fitted:
            which = f" for the rule {self.rule} in {self.mode} mode" * bool(
                self._manifest.calibration
            )
            note = f"this version has not been calibrated{which}; `polyvote optimize` does that"
        elif self.threshold is None:
            needed = math.ceil(coverage / (1 - coverage) - 1e-9)
            note = f"that coverage needs {needed} check images, and there were {len(fitted.truths)}"
        calibrated = bool(self._calibration)
        return CalibrationStatus(
            calibrated=calibrated, coverage=None if note else coverage, note=note
        )

    def replay(self, members: Probabilities) -> Fused:
        """What callers would get, from every member's answers, [members, images, classes]."""
        return self.fuse(self._manifest.heard(members, self.mode, self.rule))

    def fuse(self, heard: Probabilities) -> Fused:
        return self._manifest.fuse(heard, self.rule, self.mode, calibrate=self._question.calibrate)

    def answer(
        self, filenames: Sequence[str], outcomes: Sequence[Outcome]
    ) -> list[Prediction | Failure]:
        named = list(zip(filenames, outcomes, strict=True))
        good = [(name, each) for name, each in named if not isinstance(each, PolyvoteError)]
        predictions = self._predictions(good)
        return [
            Failure(filename=name, error=Problem.of(outcome))
            if isinstance(outcome, PolyvoteError)
            else next(predictions)
            for name, outcome in named
        ]

    def _predictions(self, named: list[tuple[str, Probabilities]]) -> Iterator[Prediction]:
        labels, names = self._manifest.labels, self._manifest.member_names
        members = np.array([own for _, own in named]).swapaxes(0, 1)
        fused, top_k = self.fuse(members), self._question.top_k
        choices, confidences = members.argmax(axis=2).T.tolist(), members.max(axis=2).T.tolist()
        doubts, shares = entropy(fused.probabilities).tolist(), disagreement_share(members).tolist()
        sets = None if self.threshold is None else prediction_sets(fused, self.threshold)
        for index, (filename, _) in enumerate(named):
            row, winner = fused.probabilities[index], fused.winners[index]
            label, confidence, doubt = labels[winner], float(row[winner]), doubts[index]
            cast = zip(names, choices[index], confidences[index], strict=True)
            # A member that adaptive mode did not ask has no confidence at all.
            votes = [{"member": n, "label": labels[c], "confidence": p} for n, c, p in cast if p]
            if top_k:
                shown = {labels[i]: row[i] for i in _likeliest(row, winner, top_k)}
            else:
                shown = dict(zip(labels, row.tolist(), strict=True))
            # A vote can choose a label that is not the likeliest.
            admitted, review = None, confidence < max(self._question.coverage, row.max())
            if sets is not None:
                ranked = _likeliest(row, winner, int(sets[index].sum()))
                admitted, review = [labels[i] for i in ranked], review or len(ranked) != 1
            fields = {
                "filename": filename,
                "label": label,
                "confidence": confidence,
                "agreement": sum(vote["label"] == label for vote in votes) / len(votes),
                "probabilities": shown,
                "votes": votes,
                "stopped_early": len(votes) < len(names),
                "uncertainty": {"entropy": doubt, "disagreement": doubt * shares[index]},
                "prediction_set": admitted,
                "needs_review": review,
            }
            yield Prediction.model_validate(fields)


def _likeliest(row: Probabilities, winner: int, count: int) -> list[int]:
    """The winner leads, even where a vote chose it over a likelier class."""
    ranked = np.argsort(-row, kind="stable")[:count].tolist() if count > 1 else []
    return list(dict.fromkeys([winner, *ranked]))[:count]
