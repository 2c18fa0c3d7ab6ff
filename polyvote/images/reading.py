"""The settings that say how stored samples become 8-bit RGB."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, field_validator

from polyvote.record import Record

IntensityRange = tuple[float, float]


class Reading(Record):
    """How an ensemble turns stored samples into 8-bit RGB.

    intensity_range: the sample values of a high-bit-depth file that become 0 and 255.
    accepts_8bit: False where an 8-bit file is meaningless unless its range is stated.
    channels: the zero-based channels to show as grey (one) or as red, green and blue.
    stack: how the slices of a stack are projected onto one picture.
    """

    intensity_range: IntensityRange | None = None
    accepts_8bit: bool = True
    channels: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, max_length=3)] | None = None
    stack: Literal["max", "mean"] | None = None

    @field_validator("intensity_range")
    @classmethod
    def _rises(cls, value: IntensityRange | None) -> IntensityRange | None:
        if value and value[0] >= value[1]:
            raise ValueError("LOW must be less than HIGH")
        return value
