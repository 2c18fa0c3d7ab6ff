"""The settings that say how stored samples become 8-bit RGB."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, field_validator

from polyvote.common.errors import InvalidInputError
from polyvote.common.records import Record

IntensityRange = tuple[float, float]
SampleKind = Literal["integer", "float"]


class TrainingLevels(Record):
    """How far the training files' values went, so that files like them are never refused.

    floor, highlight: the lowest 1st and the highest 99th percentile of any file.
    faint_spans: the least and greatest contrast of files so faint as to seem in other units.
    """

    floor: float
    highlight: float
    faint_spans: tuple[float, float] | None = None


class Reading(Record):
    """How an ensemble turns stored samples into 8-bit RGB.

    intensity_range: the sample values of a high-bit-depth file that become 0 and 255.
    accepts_8bit: False where an 8-bit file is meaningless unless its range is stated.
    channels: the zero-based channels to show as grey (one) or as red, green and blue.
    stack: how the slices of a stack are projected onto one picture.
    sample_kind: what the range was fitted on, unless that was a mixture.
    training_levels: what tells a dark or bright file from one in other units.
    """

    intensity_range: IntensityRange | None = None
    accepts_8bit: bool = True
    channels: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, max_length=3)] | None = None
    stack: Literal["max", "mean"] | None = None
    sample_kind: SampleKind | None = None
    training_levels: TrainingLevels | None = None

    @field_validator("intensity_range")
    @classmethod
    def _rises(cls, value: IntensityRange | None) -> IntensityRange | None:
        check_range(value, ValueError)
        return value


def check_range(value: IntensityRange | None, error: type[Exception] = InvalidInputError) -> None:
    if value and not -math.inf < value[0] < value[1] < math.inf:
        raise error("an intensity range is two finite numbers LOW,HIGH with LOW < HIGH")
