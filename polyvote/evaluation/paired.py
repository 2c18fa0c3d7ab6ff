"""Two versions on the same images: which answers changed, and whether that may be luck."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from polyvote.common.records import Record
from polyvote.ensembling.metrics import Metrics, PairedCounts

_SHOWN_CHANGES = 20


class Answers(NamedTuple):
    """One version's, an entry for each image."""

    labels: Sequence[str]
    right: Sequence[bool]


class Change(Record):
    path: str
    label: str
    """The one that was given."""
    answer: str
    other_answer: str


class Against(Metrics):
    """The other version's figures, and how this one differs."""

    ensemble: str
    version: int
    difference: float
    """This version's accuracy, less the other's."""
    gained: int
    """Images that only this version gets right."""
    lost: int
    p_value: float
    """By McNemar's exact test."""
    changed: tuple[Change, ...]

    @classmethod
    def of(
        cls,
        other: Metrics,
        name: str,
        version: int,
        labelled: Sequence[tuple[Path, str]],
        ours: Answers,
        theirs: Answers,
    ) -> Self:
        steps = [int(own) - int(its) for own, its in zip(ours.right, theirs.right, strict=True)]
        gained, lost = steps.count(1), steps.count(-1)
        answers = zip(labelled, ours.labels, theirs.labels, steps, strict=True)
        return cls(
            **{field: getattr(other, field) for field in Metrics.model_fields},
            ensemble=name,
            version=version,
            difference=(gained - lost) / len(steps),
            gained=gained,
            lost=lost,
            p_value=PairedCounts(len(steps), gained, lost).p_value,
            changed=tuple(
                Change(path=str(path), label=label, answer=own, other_answer=its)
                for (path, label), own, its, step in answers
                if step or own.casefold() != its.casefold()
            ),
        )

    @property
    def counts(self) -> PairedCounts:
        return PairedCounts(self.images, self.gained, self.lost)

    def findings(self, ours: str) -> Iterator[str]:
        theirs = f"{self.ensemble}@{self.version}"
        yield f"{theirs} on the same images: {self.summary()}."
        yield self.counts.describe(ours, theirs)
        for each in self.changed[:_SHOWN_CHANGES]:
            yield (
                f"  {each.path!r}, given {each.label!r}: {ours} says {each.answer!r}, "
                f"and {theirs} says {each.other_answer!r}"
            )
        if (more := len(self.changed) - _SHOWN_CHANGES) > 0:
            yield f"  The JSON lists the {more:,} other answers that changed."
