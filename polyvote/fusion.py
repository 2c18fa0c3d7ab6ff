"""The rules that turn the members' probabilities into one answer."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator

from polyvote.arrays import Indices, Probabilities
from polyvote.errors import InvalidInputError
from polyvote.record import Record


class Fused(NamedTuple):
    probabilities: Probabilities  # [images, classes]; each row sums to 1
    winners: Indices  # [images]


def _mean(members: Probabilities, fusion: "Fusion") -> Fused:
    probabilities = members.mean(axis=0)
    return Fused(probabilities, probabilities.argmax(axis=1))


def _majority(members: Probabilities, fusion: "Fusion") -> Fused:
    """The class with most votes. Among tied classes, the one that the best member voted for."""
    count, images, classes = members.shape
    rows = np.arange(images)
    votes = members.argmax(axis=2)[list(fusion.ranking or range(count))]
    tally: NDArray[np.float64] = np.zeros((images, classes))
    np.add.at(tally, (rows, votes), 1)
    best_backer = tally[rows, votes].argmax(axis=0)
    return Fused(tally / count, votes[best_backer, rows])


RULES: dict[str, Callable[[Probabilities, "Fusion"], Fused]] = {
    "mean": _mean,
    "majority": _majority,
}


def _known_rule(rule: str) -> str:
    if rule not in RULES:
        raise ValueError(f"there is no fusion rule {rule[:40]!r}; choose from {', '.join(RULES)}")
    return rule


class Fusion(Record):
    """A version's own rule, and what was fitted for the rules on the tuning split."""

    rule: Annotated[str, AfterValidator(_known_rule)] = "mean"
    ranking: tuple[int, ...] | None = None
    """The members' positions, best first. Without it, the first member counts as the best."""

    def choose(self, rule: str | None) -> str:
        """The rule asked for, checked, or else the version's own."""
        try:
            return _known_rule(self.rule if rule is None else rule)
        except ValueError as error:
            raise InvalidInputError(str(error)) from error

    def fuse(self, members: Probabilities, rule: str | None = None) -> Fused:
        """Fuse probabilities of shape [members, images, classes]."""
        return RULES[self.choose(rule)](members, self)


def fit_fusion(members: Probabilities, targets: Indices, rule: str = "mean") -> Fusion:
    """Rank the members by accuracy on labelled images, then by belief in the right class."""
    accuracy = (members.argmax(axis=2) == targets).mean(axis=1)
    belief = members[:, np.arange(len(targets)), targets].mean(axis=1)
    return Fusion(rule=rule, ranking=tuple(np.lexsort((-belief, -accuracy)).tolist()))
