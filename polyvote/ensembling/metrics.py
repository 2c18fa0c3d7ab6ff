"""How well an ensemble and its members do on labelled images."""

import html
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from polyvote.common.arrays import Indices, Probabilities
from polyvote.common.errors import InvalidInputError
from polyvote.common.records import Record
from polyvote.ensembling.fusion import Fused

# Keeps the log loss finite where a rule gives the right class no share at all.
_SMALLEST_PROBABILITY = 1e-7
_SHUFFLES = 1999

MeasuredOn = Literal["cross_validation", "check", "test"]
TITLES: dict[MeasuredOn, str] = {
    "cross_validation": "Cross-validation",
    "check": "The check split",
    "test": "The test split",
}


class MemberMetrics(Record):
    member: str
    accuracy: float
    log_loss: float
    images: int | None = None
    """Set where it answered only some of the images."""


class Metrics(Record):
    images: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    """Wilson's 95% interval."""
    log_loss: float
    members: tuple[MemberMetrics, ...]

    def summary(self) -> str:
        low, high = self.accuracy_interval
        return (
            f"accuracy {self.accuracy:.1%} on {self.images:,} images "
            f"(95% interval {low:.1%} to {high:.1%}), log loss {self.log_loss:.3f}"
        )

    def notes(self) -> Iterator[str]:
        """Sentences to print below the table of members."""
        if partial := [each for each in self.members if each.images]:
            counts = ", ".join(f"{each.member} on {each.images:,}" for each in partial)
            yield f"Some members could vote on only a part of these images: {counts}."

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = ((m.member, f"{m.accuracy:.1%}", f"{m.log_loss:.3f}") for m in self.members)
        return [("member", "accuracy", "log loss"), *rows]

    def __str__(self) -> str:
        width = max(len(row[0]) for row in self._rows())
        lines = (f"  {name:{width}}  {accuracy:8}  {loss}" for name, accuracy, loss in self._rows())
        return "\n".join([self.summary(), *lines, *self.notes()])

    def _repr_html_(self) -> str:
        rows = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in self._rows())
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        first, *rest = (f"<p>{html.escape(text)}</p>" for text in (self.summary(), *self.notes()))
        return "".join([first, f"<table>{table}</table>", *rest])


class Baseline(Record):
    """A version beside always guessing the commonest class, on the tuning and check splits."""

    images: int
    accuracy: float
    guessing_accuracy: float
    p_value: float
    """How often the same answers, given to the images at random, would do as well."""

    @classmethod
    def measure(cls, answers: Indices, targets: Indices) -> Self:
        random, right = np.random.default_rng(0), (answers == targets).sum()
        lucky = sum(
            (random.permutation(answers) == targets).sum() >= right for _ in range(_SHUFFLES)
        )
        return cls(
            images=len(targets),
            accuracy=right / len(targets),
            guessing_accuracy=np.bincount(targets).max() / len(targets),
            p_value=(lucky + 1) / (_SHUFFLES + 1),
        )

    @property
    def beaten(self) -> bool:
        # With a handful of images nothing is significant, and no error at all is the best there is.
        return self.accuracy == 1 or (
            self.accuracy > self.guessing_accuracy and self.p_value <= 0.05
        )

    def __str__(self) -> str:
        luck = ", and so small a lead may be luck" * (self.accuracy > self.guessing_accuracy)
        return (
            f"it gets {self.accuracy:.1%} of {self.images:,} held-out images right, where always "
            f"guessing the commonest class gets {self.guessing_accuracy:.1%}{luck}"
        )


def measure(
    fused: Fused, members: Probabilities, targets: Indices, names: Sequence[str]
) -> Metrics:
    """Score the fused answers, and the members' own of shape [members, images, classes].

    A member is scored on the images where it voted: on any others, its row is zeros.
    """
    accuracy = float((fused.winners == targets).mean())
    return Metrics(
        images=len(targets),
        accuracy=accuracy,
        accuracy_interval=wilson_interval(accuracy, len(targets)),
        log_loss=log_loss(fused.probabilities, targets),
        members=tuple(
            MemberMetrics(
                member=name,
                accuracy=float((own.argmax(axis=1) == targets)[voted].mean()),
                log_loss=log_loss(own[voted], targets[voted]),
                images=None if voted.all() else voted.sum(),
            )
            for name, own, voted in zip(
                names, members, np.asarray(members.any(axis=2)), strict=True
            )
        ),
    )


def cumulative_accuracy(members: Probabilities, targets: Indices) -> list[float]:
    """Of the mean of the first member, the first two, and so on."""
    totals = itertools.accumulate(members)
    return [float((total.argmax(axis=1) == targets).mean()) for total in totals]


def log_loss(probabilities: Probabilities, targets: Indices) -> float:
    right = probabilities[np.arange(len(targets)), targets]
    return float(-np.log(right.clip(_SMALLEST_PROBABILITY)).mean())


def euc(probabilities: Probabilities, targets: Indices) -> float:
    """100 minus the AUC in percent: each class present against the rest, averaged equally."""
    present = np.unique(targets)
    if len(present) < 2:
        raise InvalidInputError("the EUC needs images of at least two classes")
    return 100 * (1 - float(np.mean([_auc(probabilities[:, c], targets == c) for c in present])))


def _auc(scores: Probabilities, positive: NDArray[np.bool_]) -> float:
    """The chance that a positive outscores a negative. A tie counts as a half."""
    positives, negatives = scores[positive], np.sort(scores[~positive])
    beaten = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    z = 1.959964  # for 95%
    centre = share + z * z / (2 * count)
    spread = z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    scale = 1 + z * z / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def errors_caught(uncertainty: Probabilities, right: NDArray[np.bool_]) -> float | None:
    """The share of all errors that lie in the least certain tenth of the images."""
    reviewed = np.argsort(-uncertainty, kind="stable")[: round(0.1 * len(right))]
    return float((~right[reviewed]).sum() / (~right).sum()) if not right.all() else None
