"""How well an ensemble and its members do on labelled images."""

import html
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from polyvote.common.arrays import Indices, Probabilities
from polyvote.common.errors import InvalidInputError
from polyvote.common.options import DEFAULT_COVERAGE
from polyvote.common.records import Record
from polyvote.ensembling.class_metrics import (
    CLASS_COLUMNS,
    ClassMetrics,
    auc,
    measure_classes,
    wilson_interval,
)
from polyvote.ensembling.fusion import Fused

# Keeps the log loss finite where a rule gives the right class no share at all.
_SMALLEST_PROBABILITY = 1e-7
_SHUFFLES = 1999
_SIGNIFICANCE = 0.05
_SHOWN_CLASSES = 20

MeasuredOn = Literal["cross_validation", "look_alikes_apart", "check", "test"]
TITLES: dict[MeasuredOn, str] = {
    "cross_validation": "Cross-validation",
    "look_alikes_apart": "Cross-validation with look-alikes left out together",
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
    balanced_accuracy: float | None = None
    """The mean of the classes' recalls. Versions from before release 0.5.0 have none."""
    classes: dict[str, ClassMetrics] = Field(default_factory=dict)
    confidence: float | None = None
    """The answers' mean. Versions from before release 0.6.0 have none."""
    review_rate: float | None = None
    """The share of answers whose confidence is below 95%."""

    def summary(self) -> str:
        low, high = self.accuracy_interval
        return (
            f"accuracy {self.accuracy:.1%} on {self.images:,} images "
            f"(95% interval {low:.1%} to {high:.1%}), log loss {self.log_loss:.3f}"
        )

    def notes(self) -> Iterator[str]:
        """Sentences to print below the tables."""
        yield from self.class_notes()
        if partial := [each for each in self.members if each.images]:
            counts = ", ".join(f"{each.member} on {each.images:,}" for each in partial)
            yield f"Some members could vote on only a part of these images: {counts}."

    def class_notes(self) -> Iterator[str]:
        if self.balanced_accuracy is not None:
            yield f"Balanced accuracy, the mean of the recalls, is {self.balanced_accuracy:.1%}."
        if len(self.classes) > _SHOWN_CLASSES:
            yield f"Of {len(self.classes):,} classes, the table has those with the lowest recall."
        if missed := [label for label, own in self.classes.items() if not own.predicted]:
            more = len(missed) - _SHOWN_CLASSES
            names = ", ".join(map(repr, missed[:_SHOWN_CLASSES])) + f" and {more:,} more" * (
                more > 0
            )
            yield f"Never predicted, so that all their images were missed: {names}."

    def class_rows(self) -> list[list[str]]:
        """For a table with the `CLASS_COLUMNS`."""
        recalls = {k: 2 if own.recall is None else own.recall for k, own in self.classes.items()}
        shown = set(sorted(recalls, key=recalls.__getitem__)[:_SHOWN_CLASSES])
        return [
            [label if label.isprintable() else ascii(label), *own.cells()]
            for label, own in self.classes.items()
            if label in shown
        ]

    def _tables(self) -> Iterator[list[Sequence[str]]]:
        rows = ((m.member, f"{m.accuracy:.1%}", f"{m.log_loss:.3f}") for m in self.members)
        yield [("member", "accuracy", "log loss"), *rows]
        if self.classes:
            yield [[name.lower() for name in CLASS_COLUMNS], *self.class_rows()]

    def __str__(self) -> str:
        lines = [self.summary()]
        for table in self._tables():
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines += [
                f"  {'  '.join(map(str.ljust, row, widths, strict=True))}".rstrip() for row in table
            ]
        return "\n".join([*lines, *self.notes()])

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<td>{html.escape(cell)}</td>' for cell in cells)}</tr>"

        tables = (f"<table>{''.join(map(row, table))}</table>" for table in self._tables())
        first, *rest = (f"<p>{html.escape(text)}</p>" for text in (self.summary(), *self.notes()))
        return "".join([first, *tables, *rest])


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
            self.accuracy > self.guessing_accuracy and self.p_value <= _SIGNIFICANCE
        )

    def __str__(self) -> str:
        luck = ", and so small a lead may be luck" * (self.accuracy > self.guessing_accuracy)
        return (
            f"it gets {self.accuracy:.1%} of {self.images:,} held-out images right, where always "
            f"guessing the commonest class gets {self.guessing_accuracy:.1%}{luck}"
        )


class PairedCounts(NamedTuple):
    """One version against another, on the same images."""

    images: int
    gained: int
    """Images that only this version gets right."""
    lost: int

    @property
    def p_value(self) -> float:
        """McNemar's exact test: how often fair coins would fall at least as unevenly."""
        total = self.gained + self.lost

        def chance(heads: int) -> float:
            ways = math.lgamma(total + 1) - math.lgamma(heads + 1) - math.lgamma(total - heads + 1)
            return math.exp(ways - total * math.log(2))

        return min(1.0, 2 * sum(map(chance, range(min(self.gained, self.lost) + 1))))

    @property
    def is_clearly_worse(self) -> bool:
        return self.lost > self.gained and self.p_value <= _SIGNIFICANCE

    def describe(self, ours: str, theirs: str) -> str:
        verdict = "The difference may be luck"
        if self.p_value <= _SIGNIFICANCE:
            verdict = f"{ours} is clearly {'worse' if self.is_clearly_worse else 'better'}"
        return (
            f"Of {self.images:,} images, {ours} alone gets {self.gained:,} right, and {theirs} "
            f"alone gets {self.lost:,}. {verdict} (p = {self.p_value:.2g})."
        )


def measure(
    fused: Fused,
    members: Probabilities,
    targets: Indices,
    names: Sequence[str],
    labels: Sequence[str],
) -> Metrics:
    """Score the fused answers, and the members' own of shape [members, images, classes].

    A member is scored on the images where it voted: on any others, its row is zeros.
    """
    accuracy = float((fused.winners == targets).mean())
    classes = measure_classes(fused, targets, labels)
    recalls = [own.recall for own in classes.values() if own.recall is not None]
    confidences = fused.probabilities[np.arange(len(targets)), fused.winners]
    return Metrics(
        confidence=confidences.mean(),
        review_rate=(confidences < DEFAULT_COVERAGE).mean(),
        balanced_accuracy=sum(recalls) / len(recalls),
        classes=classes,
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
    return 100 * (1 - float(np.mean([auc(probabilities[:, c], targets == c) for c in present])))


def errors_caught(uncertainty: Probabilities, right: NDArray[np.bool_]) -> float | None:
    """The share of all errors that lie in the least certain tenth of the images."""
    reviewed = np.argsort(-uncertainty, kind="stable")[: round(0.1 * len(right))]
    return float((~right[reviewed]).sum() / (~right).sum()) if not right.all() else None
