"""What an audit finds. Needs no torch."""

import html
from collections.abc import Iterator
from typing import Literal

from polyvote.common.records import Record
from polyvote.inference.replies import Failure
from polyvote.training.wording import count, section, some


class Suspect(Record):
    path: str
    label: str
    suggested: str
    """The likeliest other class."""
    score: float
    """From 0 to 1. Past a half, `suggested` is likelier than `label`."""


class Shortcut(Record):
    """A class that can be told from the others without looking at what the images show."""

    label: str
    given_away_by: Literal["size", "format", "brightness"]
    recall: float
    specificity: float


class Audit(Record):
    classes: dict[str, int]
    """How many readable images each has, without masks."""
    masks: list[str]
    unreadable: list[Failure]
    near_duplicates: list[list[str]]
    """Sets of copies, identical ones included."""
    conflicts: list[list[str]]
    """Those of the sets that have more than one label."""
    suspects: list[Suspect]
    """Labels that may be wrong, the likeliest first: a tenth of the images, or all past a half."""
    outliers: list[str]
    """Images that are unlike the rest, the strangest first."""
    shortcuts: list[Shortcut]
    notes: list[str]
    """What was left out or could not be looked at, and what `train` would object to."""

    @property
    def doubted(self) -> list[Suspect]:
        return [each for each in self.suspects if each.score > 0.5]

    def _paragraphs(self) -> Iterator[str]:
        sizes = sorted(self.classes.items(), key=lambda each: each[1])
        whole = f"{count(sum(self.classes.values()), 'image')} in {count(len(sizes), 'class')}"
        yield section(whole, [f"{label}: {size:,}" for label, size in sizes], 30)
        findings = {
            "Masks": self.masks,
            "Unreadable files": [f"{each.filename}: {each.error}" for each in self.unreadable],
            "Sets of near-duplicates": list(map(some, self.near_duplicates)),
            "Sets of near-duplicates with different labels": list(map(some, self.conflicts)),
            "Labels that may be wrong": [
                f"{each.path}: {each.suggested}, rather than {each.label}?" for each in self.doubted
            ],
            "Outliers": self.outliers,
            "Classes that are given away": [
                f"{each.label}: {each.given_away_by} alone finds {each.recall:.0%} of it, and "
                f"{1 - each.specificity:.0%} of the others"
                for each in self.shortcuts
            ],
        }
        for title, cases in findings.items():
            yield section(f"{title} ({len(cases):,})", cases, 5) if cases else f"{title}: none."
        yield from self.notes

    def __repr__(self) -> str:
        return "\n".join(self._paragraphs())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"
