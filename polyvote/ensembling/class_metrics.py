"""How well each class is told from the rest, with 95% intervals."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from polyvote.common.arrays import Indices, Probabilities
from polyvote.common.records import Record
from polyvote.ensembling.fusion import Fused

Interval = tuple[float, float]
Flags = NDArray[np.bool_]

_Z = 1.959964  # for 95%
# A manifest keeps the curves, and has to stay small.
_MOST_ROC_POINTS, _MOST_ROC_CLASSES = 24, 50
_AUC_GRID = np.linspace(0, 1, 2001)

CLASS_COLUMNS = "Class", "Images", "Recall", "Specificity", "Precision", "AUC"


class ClassMetrics(Record):
    """One class against the rest. A figure is null where no image bears on it."""

    images: int
    predicted: int
    """How many images got this answer."""
    recall: float | None
    recall_interval: Interval | None
    specificity: float | None
    specificity_interval: Interval | None
    precision: float | None
    precision_interval: Interval | None
    auc: float | None
    auc_interval: Interval | None
    roc: tuple[tuple[float, float], ...]
    """Points of the ROC curve: the false positive rate, and the recall."""

    @classmethod
    def measure(cls, scores: Probabilities, answered: Flags, given: Flags, *, curve: bool) -> Self:
        positives, negatives = int(given.sum()), int((~given).sum())
        area = auc(scores, given) if positives and negatives else None
        shares = {
            "recall": answered[given],
            "specificity": ~answered[~given],
            "precision": given[answered],
        }
        figures: dict[str, object] = {"auc": area}
        figures["auc_interval"] = (
            None if area is None else _auc_interval(area, positives, negatives)
        )
        for name, hits in shares.items():
            figures[name] = share = float(hits.mean()) if len(hits) else None
            figures[f"{name}_interval"] = (
                None if share is None else wilson_interval(share, len(hits))
            )
        figures["roc"] = _roc(scores, given) if curve and area is not None else ()
        return cls.model_validate({"images": positives, "predicted": answered.sum(), **figures})

    def cells(self) -> list[str]:
        """For a table with the `CLASS_COLUMNS`, after the label."""

        def cell(value: float | None, interval: Interval | None, spec: str = ".1%") -> str:
            if value is None or interval is None:
                return "-"
            return f"{value:{spec}} ({interval[0]:{spec}} to {interval[1]:{spec}})"

        return [
            f"{self.images:,}",
            cell(self.recall, self.recall_interval),
            cell(self.specificity, self.specificity_interval),
            cell(self.precision, self.precision_interval),
            cell(self.auc, self.auc_interval, ".3f"),
        ]


def measure_classes(
    fused: Fused, targets: Indices, labels: Sequence[str]
) -> dict[str, ClassMetrics]:
    """For each class that is given or answered."""
    present = np.union1d(targets, fused.winners)
    curve = len(present) <= _MOST_ROC_CLASSES
    return {
        labels[c]: ClassMetrics.measure(
            fused.probabilities[:, c], fused.winners == c, targets == c, curve=curve
        )
        for c in present.tolist()
    }


def wilson_interval(share: float, count: int) -> Interval:
    centre = share + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    scale = 1 + _Z**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def auc(scores: Probabilities, positive: Flags) -> float:
    """The chance that a positive outscores a negative. A tie counts as a half."""
    positives, negatives = scores[positive], np.sort(scores[~positive])
    beaten = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def _auc_interval(area: float, positives: int, negatives: int) -> Interval:
    """Newcombe's score interval (2006). Unlike DeLong's, it keeps a width at an AUC of 1."""
    true = np.append(_AUC_GRID, area)
    shared = ((positives + negatives) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    variance = true * (1 - true) * (1 + shared) / (positives * negatives)
    plausible = true[(true - area) ** 2 <= _Z**2 * variance]
    return float(plausible.min()), float(plausible.max())


def _roc(scores: Probabilities, positive: Flags) -> list[list[float]]:
    """The curve's corners, or of many, some that are evenly spread along it."""
    thresholds = np.append(np.unique(scores), np.inf)[::-1]
    sides = np.sort(scores[~positive]), np.sort(scores[positive])
    points = np.column_stack([1 - own.searchsorted(thresholds) / len(own) for own in sides])
    moves = np.diff(points, axis=0) > 0
    straight = (moves[1:] == moves[:-1]).all(axis=1) & ~moves[1:].all(axis=1)
    points = points[np.r_[True, ~straight, True]]
    if len(points) > _MOST_ROC_POINTS:
        along = points.sum(axis=1)
        points = points[np.unique(along.searchsorted(np.linspace(0, 2, _MOST_ROC_POINTS)))]
    return [list(point) for point in points.round(4).tolist()]
