"""A threshold on one class's probability, set so that a chosen share of that class is found."""

import math
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field

from polyvote.common.arrays import Probabilities
from polyvote.common.errors import DataError
from polyvote.common.records import Record
from polyvote.ensembling.class_metrics import ClassMetrics
from polyvote.ensembling.fusion import Fused


class Sensitivity(NamedTuple):
    """The share of a class that the user wants found."""

    label: str
    share: float


class OperatingPoint(Record):
    """It holds for the version's own rule, with every member voting."""

    label: str
    sensitivity: Annotated[float, Field(gt=0, lt=1)]
    """As it was asked for."""
    threshold: Annotated[float, Field(ge=0, le=1)]
    """From this fused probability on, before calibration, the answer is `label`."""
    images: int
    """Of the class, in the tuning split."""

    @classmethod
    def fit(cls, wanted: Sensitivity, beliefs: Probabilities) -> Self:
        """`beliefs` are the class's probabilities on its own tuning images.

        A new image of the class falls below the k-th lowest of n with a chance of k / (n + 1).
        """
        if not len(beliefs):
            raise DataError(f"the tuning split has no image of {wanted.label!r}; give more of them")
        rank = math.floor((len(beliefs) + 1) * (1 - wanted.share) + 1e-9)
        threshold = min(1, np.sort(beliefs)[np.clip(rank, 1, len(beliefs)) - 1])
        return cls(
            label=wanted.label, sensitivity=wanted.share, threshold=threshold, images=len(beliefs)
        )

    @property
    def wanted(self) -> Sensitivity:
        return Sensitivity(self.label, self.sensitivity)

    def apply(self, fused: Fused, column: int) -> Fused:
        """It only adds answers of its class, so it never finds less than the rule alone."""
        reached = fused.probabilities[:, column] >= self.threshold
        return Fused(fused.probabilities, np.where(reached, column, fused.winners))

    def is_refuted_by(self, check: ClassMetrics | None) -> bool:
        return bool(check and check.recall_interval and check.recall_interval[1] < self.sensitivity)

    def describe(self, check: ClassMetrics | None) -> str:
        """`check` has the class's figures on the check split."""
        text = (
            f"The operating point aims to find {self.sensitivity:.1%} of {self.label!r}, and was "
            f"fitted on {self.images:,} tuning images of it."
        )
        if self.images / (self.images + 1) < self.sensitivity - 1e-9:
            text += f" So few can promise only {self.images / (self.images + 1):.1%}."
        if not (check and check.images):
            return f"{text} The check split has no image of it to confirm that."
        images, recall, specificity, *_ = check.cells()
        verdict = ", which falls clearly short" * self.is_refuted_by(check)
        return (
            f"{text} Of the {images} check images of it, it finds {recall}{verdict}. "
            f"The specificity is {specificity}."
        )
