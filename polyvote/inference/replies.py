"""The answers that the Python API, the CLI and the server give."""

import operator
from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel, Field

from polyvote.common.errors import PolyvoteError
from polyvote.common.options import Mode


class Vote(BaseModel):
    """One member's own answer."""

    member: str
    label: str
    confidence: float


class Uncertainty(BaseModel):
    entropy: float = Field(description="Of the fused probabilities, in nats.")
    disagreement: float = Field(description="The part of it that comes from members' differing.")


class Explanation(BaseModel):
    map: list[list[float]] | None = Field(
        description="Rows of cells over the preview: from 0 to 1, where `label` is most evident."
    )
    members: list[str] = Field(description="Those whose maps were averaged.")
    note: str | None = Field(description="Which members have no map.")


class Prediction(BaseModel):
    filename: str
    label: str
    confidence: float = Field(description="The probability of `label`. Never a share of votes.")
    agreement: float = Field(description="The share of members that voted for `label`.")
    probabilities: dict[str, float]
    votes: list[Vote]
    stopped_early: bool = Field(description="Whether adaptive mode left some members unasked.")
    uncertainty: Uncertainty
    prediction_set: list[str] | None = Field(
        description="Starts with `label`, and holds the true one at the reply's coverage, if any."
    )
    needs_review: bool
    explanation: Explanation | None = Field(None, exclude_if=operator.not_)
    preview: str | None = Field(None, exclude_if=operator.not_, description="A PNG's data URL.")


class Problem(BaseModel):
    code: str
    message: str

    @classmethod
    def of(cls, error: PolyvoteError) -> Self:
        return cls(code=error.code, message=str(error))


class Failure(BaseModel):
    """Stands in the place of an image that could not be classified."""

    filename: str
    error: Problem


class CalibrationStatus(BaseModel):
    calibrated: bool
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
    members: dict[str, float] = Field(default_factory=dict)

    def add(self, other: "Timing") -> None:
        """Count another's work."""
        self.fusion += other.fusion
        self.decode += other.decode
        self.inference += other.inference
        self.add_members(other.members, other.members.values())

    def add_members(self, names: Iterable[str], milliseconds: Iterable[float]) -> None:
        for name, spent in zip(names, milliseconds, strict=True):
            self.members[name] = self.members.get(name, 0.0) + spent


class PredictReply(BaseModel):
    ensemble: str
    version: int
    fusion: str
    mode: Mode
    calibration: CalibrationStatus
    runtime: Runtime
    predictions: list[Prediction | Failure] = Field(description="In the order of the upload.")
    timing_ms: Timing
