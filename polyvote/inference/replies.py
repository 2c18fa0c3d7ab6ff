"""The results that the Python API, the CLI and the server give, and how they print."""

import heapq
import html
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Self

from pydantic import BaseModel, Field

from polyvote.common.errors import PolyvoteError
from polyvote.common.options import Mode

_SHOWN_CLASSES, _SHOWN_ROWS = 5, 50  # in a notebook


def html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Everything is escaped, since labels and file names are users' text."""

    def line(tag: str, cells: Sequence[object]) -> str:
        return "".join(["<tr>", *(f"<{tag}>{html.escape(str(c))}</{tag}>" for c in cells), "</tr>"])

    body = "".join(line("td", row) for row in rows)
    return (
        f"<table><caption>{html.escape(caption)}</caption>"
        f"<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    )


class Vote(BaseModel):
    """One member's own answer."""

    member: str
    label: str
    confidence: float


class Uncertainty(BaseModel):
    entropy: float = Field(description="Of the fused probabilities, in nats.")
    disagreement: float = Field(description="The part of it that comes from members disagreeing.")


class Explanation(BaseModel):
    map: list[list[float]] | None = Field(
        description="Rows of cells over the preview: from 0 to 1, where `label` is most evident."
    )
    members: list[str] = Field(description="Those whose maps were averaged.")
    note: str | None = Field(description="Which members have no map.")


class Prediction(BaseModel):
    filename: str = Field(description="As it was given.")
    label: str = Field(description="The answer.")
    confidence: float = Field(description="The probability of `label`. Never a share of votes.")
    agreement: float = Field(description="The share of members that voted for `label`.")
    probabilities: dict[str, float] = Field(description="By label.")
    votes: list[Vote] = Field(description="Each member's own answer.")
    stopped_early: bool = Field(description="Whether adaptive mode skipped some members.")
    uncertainty: Uncertainty = Field(description="How unsure the ensemble is, and why.")
    prediction_set: list[str] | None = Field(
        description="Starts with `label`, and holds the true one at the reply's coverage, if any."
    )
    unfamiliar: bool | None = Field(
        None,
        description="Whether it is unlike the training images, if that is known.",
    )
    needs_review: bool = Field(description="Whether a person should check this answer.")
    review_reasons: list[str] = Field([], description="Why, in plain words. Empty if not.")
    explanation: Explanation | None = Field(None, exclude_if=operator.not_)
    preview: str | None = Field(None, exclude_if=operator.not_, description="A PNG's data URL.")

    def __repr__(self) -> str:
        review = ", unfamiliar" * bool(self.unfamiliar) + ", needs review" * self.needs_review
        return (
            f"<Prediction {self.filename!r}: {self.label!r} at {self.confidence:.1%}, "
            f"{self._votes_for(self.label)} of {len(self.votes)} votes{review}>"
        )

    __str__ = __repr__

    def _repr_html_(self) -> str:
        likeliest = heapq.nlargest(_SHOWN_CLASSES, self.probabilities.items(), lambda p: p[1])
        review = " (needs review)" if self.needs_review else ""
        rows = [(label, f"{share:.1%}", self._votes_for(label)) for label, share in likeliest]
        caption = f"{self.filename}: {self.label}{review}"
        return html_table(caption, ("label", "probability", "votes"), rows)

    def _votes_for(self, label: str) -> int:
        return sum(vote.label == label for vote in self.votes)


class Problem(BaseModel):
    code: str
    message: str

    @classmethod
    def of(cls, error: PolyvoteError) -> Self:
        return cls(code=error.code, message=str(error))

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Failure(BaseModel):
    """Stands in the place of an image that could not be classified."""

    filename: str
    error: Problem

    def __repr__(self) -> str:
        return f"<Failure {self.filename!r}: {self.error}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        row = self.error.code, self.error.message
        return html_table(f"{self.filename}: not classified", ("error", "message"), [row])


class Predictions(list[Prediction | Failure]):
    """A list with one result for each image, which a notebook shows as a table."""

    def ranked(self) -> Predictions:
        """First those whose labels would teach the most: the closest calls between two classes."""

        def margin(result: Prediction | Failure) -> float:
            if isinstance(result, Failure):
                return math.inf
            first, second, *_ = *heapq.nlargest(2, result.probabilities.values()), 0.0
            return first - second

        return Predictions(sorted(self, key=margin))

    def _repr_html_(self) -> str:
        rows = [
            (each.filename, "", "", "", each.error)
            if isinstance(each, Failure)
            else (
                each.filename,
                each.label,
                f"{each.confidence:.1%}",
                f"{each.agreement:.0%}",
                "needs review" if each.needs_review else "",
            )
            for each in self[:_SHOWN_ROWS]
        ]
        first = f"The first {len(rows)} of " if len(rows) < len(self) else ""
        header = "filename", "label", "confidence", "agreement", "note"
        return html_table(f"{first}{len(self):,} image{'s' * (len(self) != 1)}", header, rows)


class CalibrationStatus(BaseModel):
    calibrated: bool = Field(description="Whether the probabilities were calibrated.")
    coverage: float | None = Field(description="That of the prediction sets, if there are any.")
    note: str | None = Field(description="Why there are none.")


class Runtime(BaseModel):
    engine: str
    device: str
    precision: str


class Timing(BaseModel):
    """Milliseconds. Stages overlap and members run side by side, so parts can exceed the total."""

    decode: float = 0.0
    queue: float = 0.0
    inference: float = 0.0
    fusion: float = 0.0
    total: float = 0.0
    shared: float = Field(0.0, description="In the layers that members share, which run once.")
    members: dict[str, float] = Field(default_factory=dict, description="In each one's own layers.")

    def add(self, other: Timing) -> None:
        """Add the time that a batch took."""
        self.fusion += other.fusion
        self.decode += other.decode
        self.inference += other.inference
        self.shared += other.shared
        self.add_members(other.members, other.members.values())

    def add_members(self, names: Iterable[str], milliseconds: Iterable[float]) -> None:
        for name, spent in zip(names, milliseconds, strict=True):
            self.members[name] = self.members.get(name, 0.0) + spent


class PredictReply(BaseModel):
    ensemble: str = Field(description="Its name.")
    version: int = Field(description="The version that answered.")
    fusion: str = Field(description="The fusion rule that was used.")
    mode: Mode = Field(description="Whether every member voted, or only as many as were needed.")
    calibration: CalibrationStatus = Field(
        description="What the probabilities and the sets promise."
    )
    runtime: Runtime = Field(description="What ran the members.")
    predictions: list[Prediction | Failure] = Field(description="In the order of the upload.")
    timing_ms: Timing = Field(description="Where the time went.")
