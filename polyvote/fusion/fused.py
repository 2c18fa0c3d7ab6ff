"""What every rule gives."""

from typing import NamedTuple, Self

from polyvote.arrays import Indices, Probabilities


class Fused(NamedTuple):
    probabilities: Probabilities  # [images, classes]; each row sums to 1
    winners: Indices  # [images]; each is a maximum of its row

    @classmethod
    def likeliest(cls, probabilities: Probabilities) -> Self:
        return cls(probabilities, probabilities.argmax(axis=1))
