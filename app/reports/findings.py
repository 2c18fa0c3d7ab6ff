"""The figures of a report, worked out from an ensemble's answers."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polyvote.common.errors import ImageError
from polyvote.ensembling.calibration import entropy
from polyvote.ensembling.class_metrics import ClassMetrics, wilson_interval
from polyvote.ensembling.metrics import cumulative_accuracy, errors_caught, log_loss, measure
from polyvote.evaluation.results import ReportData
from polyvote.images import Reading
from polyvote.images.inputs import data_url, read_file
from polyvote.images.preprocessing import Preprocessing

_MOST_ROWS = 18  # of a matrix
_MOST_SUSPECTS = 12
_MOST_CURVES = 6
_BINS = 10


class Share(NamedTuple):
    value: float
    low: float
    high: float
    images: int


class Suspect(NamedTuple):
    path: str
    picture: str | None
    given: str
    predicted: str
    confidence: float


def picture(path: Path | str, reading: Reading) -> str | None:
    with contextlib.suppress(ImageError):  # it may have gone since
        preprocessing = Preprocessing(height=160, width=160, reading=reading)
        return data_url(preprocessing.decode(read_file(Path(path))))
    return None


def short_path(path: Path | str, parts: int = 2) -> str:
    """A report is handed around, and need not show where its maker keeps things."""
    return Path(*Path(path).parts[-parts:]).as_posix()


def distinguishing_parts(paths: Iterable[Path | str]) -> int:
    """How many of their last parts it takes to tell these paths apart, and at least two."""
    distinct, parts = {Path(path).parts for path in paths}, 2
    while len({each[-parts:] for each in distinct}) < len(distinct):
        parts += 1
    return parts


def _share(hits: NDArray[np.bool_]) -> Share | None:
    if not len(hits):
        return None
    value = float(hits.mean())
    return Share(value, *wilson_interval(value, len(hits)), len(hits))


class Findings:
    def __init__(self, evidence: ReportData) -> None:
        self.evidence = evidence
        self._truth, (self._probabilities, self._winners) = evidence.targets, evidence.fused
        self._right = self._winners == self._truth
        self._confidence = self._probabilities[range(len(self._truth)), self._winners]
        self.accuracy = _share(self._right)
        self.metrics = measure(
            evidence.fused, evidence.members, self._truth, evidence.member_names, evidence.labels
        )
        self.caught = errors_caught(entropy(self._probabilities), self._right)
        first = evidence.members[0]
        self.caught_alone = errors_caught(entropy(first), first.argmax(axis=1) == self._truth)

    def worst_classes(self) -> list[str]:
        """Those with the lowest recall, unless all have the same."""
        classes = self.metrics.classes.items()
        recalls = {label: own.recall for label, own in classes if own.recall is not None}
        lowest = min(recalls.values())
        worst = [label for label, recall in recalls.items() if recall == lowest]
        return worst if len(worst) < len(recalls) else []

    def confusion(self) -> tuple[list[str], list[list[int]]]:
        """Of many classes, those that most errors involve."""
        labels, wrong = self.evidence.labels, ~self._right
        involved = np.concatenate([self._truth[wrong], self._winners[wrong]])
        errors = np.bincount(involved, minlength=len(labels))
        shown = sorted(np.argsort(-errors, kind="stable")[:_MOST_ROWS])
        rows = (np.bincount(self._winners[self._truth == c], minlength=len(labels)) for c in shown)
        return [labels[c] for c in shown], [row[shown].tolist() for row in rows]

    def curves(self) -> list[tuple[str, ClassMetrics]]:
        """Of many classes, those with the lowest AUC."""
        drawn = [(label, own) for label, own in self.metrics.classes.items() if own.roc]
        return sorted(drawn, key=lambda each: each[1].auc or 0)[:_MOST_CURVES]

    def reliability(self) -> list[tuple[float, Share | None]]:
        """For each band of confidence that occurs: the mean confidence, and the accuracy."""
        bands = np.minimum(self._confidence * _BINS, _BINS - 1).astype(int)
        insides = (bands == band for band in np.unique(bands))
        return [(self._confidence[each].mean(), _share(self._right[each])) for each in insides]

    def growth(self) -> list[tuple[float, float]]:
        """The cost and the accuracy of the mean of the first member, the first two, and so on."""
        accuracies = cumulative_accuracy(self.evidence.members, self._truth)
        return list(zip(self.evidence.costs.cumsum().tolist(), accuracies, strict=True))

    def agreement(self) -> list[tuple[str, float, list[float]]]:
        """Each member's name, its accuracy, and the share of labels in common with each other."""
        votes = self.evidence.members[:_MOST_ROWS].argmax(axis=2)
        return [
            (name, (own == self._truth).mean(), (votes == own).mean(axis=1).tolist())
            for name, own in zip(self.evidence.member_names, votes, strict=False)
        ]

    def rules(self) -> list[tuple[str, Share | None, float]]:
        return [
            (rule, _share(winners == self._truth), log_loss(probabilities, self._truth))
            for rule, (probabilities, winners) in self.evidence.rules.items()
        ]

    def suspects(self) -> list[Suspect]:
        """The errors in which the given label is least believed."""
        evidence, believed = (
            self.evidence,
            self._probabilities[range(len(self._truth)), self._truth],
        )
        ranked = [index for index in np.argsort(believed, kind="stable") if not self._right[index]]
        found, parts = [], distinguishing_parts(evidence.paths)
        for index in ranked[:_MOST_SUSPECTS]:
            path = evidence.paths[index]
            given, predicted = (evidence.labels[c[index]] for c in (self._truth, self._winners))
            shown = short_path(path, parts), picture(path, evidence.reading)
            found.append(Suspect(*shown, given, predicted, self._confidence[index]))
        return found
