"""The table of rules, and what a version stores for them."""

from collections.abc import Callable
from typing import Self

import numpy as np
from pydantic import model_validator

from polyvote.arrays import Indices, Probabilities
from polyvote.errors import InvalidInputError
from polyvote.fusion.fused import Fused
from polyvote.fusion.ridge import Ridge, fit_ridge
from polyvote.fusion.voting import majority, runoff
from polyvote.fusion.weights import Weights, fit_weights
from polyvote.record import Record


def _mean(members: Probabilities, fusion: "Fusion") -> Fused:
    """Over the members that voted: in adaptive mode the others' rows are zeros."""
    return Fused.likeliest(members.sum(axis=0) / members.any(axis=2).sum(axis=0)[:, None])


def _weighted(members: Probabilities, fusion: "Fusion") -> Fused:
    return Fused.likeliest(np.average(members, axis=0, weights=fusion.weights))


def _ridge(members: Probabilities, fusion: "Fusion") -> Fused:
    assert fusion.ridge is not None  # `choose` has checked
    return Fused.likeliest(fusion.ridge.predict(members))


RULES: dict[str, Callable[[Probabilities, "Fusion"], Fused]] = {
    "mean": _mean,
    "weighted": _weighted,
    "majority": lambda members, fusion: majority(members, fusion.ranking),
    "ridge": _ridge,
    # With one seat to fill, the single transferable vote is an instant runoff.
    "irv": lambda members, _: runoff(members),
    "stv": lambda members, _: runoff(members),
}


class Fusion(Record):
    """A version's own rule, and what was fitted for the rules on the tuning split."""

    rule: str = "mean"
    ranking: tuple[int, ...] | None = None
    """The members' positions, best first. Without it, the first member counts as the best."""
    weights: Weights | None = None
    ridge: Ridge | None = None

    @model_validator(mode="after")
    def _check_own_rule(self) -> Self:
        if problem := self._problem_with(self.rule):
            raise ValueError(problem)
        return self

    def choose(self, rule: str | None) -> str:
        """The rule asked for, checked, or else the version's own."""
        rule = self.rule if rule is None else rule
        if problem := self._problem_with(rule):
            raise InvalidInputError(problem)
        return rule

    def fuse(self, members: Probabilities, rule: str | None = None) -> Fused:
        """Fuse probabilities of shape [members, images, classes]."""
        return RULES[self.choose(rule)](members, self)

    def check_sizes(self, members: int, classes: int) -> None:
        """Raise `ValueError` if it was fitted for an ensemble of another shape."""
        if self.ranking is not None and sorted(self.ranking) != list(range(members)):
            raise ValueError("the ranking must name each member once")
        if self.weights is not None and len(self.weights) != members:
            raise ValueError("the fusion must have one weight for each member")
        if self.ridge is not None and not self.ridge.suits(members, classes):
            raise ValueError("the ridge coefficients do not suit the members and labels")

    @property
    def usable_rules(self) -> list[str]:
        learned = {"weighted": self.weights, "ridge": self.ridge}
        return [name for name in RULES if learned.get(name, True) is not None]

    def _problem_with(self, rule: str) -> str | None:
        if rule in (usable := self.usable_rules):
            return None
        if rule in RULES:
            return (
                f"the fusion rule {rule!r} is learned in training, and none was fitted for this "
                f"version; choose from {', '.join(usable)}"
            )
        return f"there is no fusion rule {rule[:40]!r}; choose from {', '.join(RULES)}"


def fit_fusion(members: Probabilities, targets: Indices, rule: str = "mean") -> Fusion:
    """Fit every rule to the members' answers, [members, images, classes], on the tuning split."""
    right = (members.argmax(axis=2) == targets).sum(axis=1)
    beliefs = members[:, np.arange(len(targets)), targets]
    return Fusion(
        rule=rule,
        ranking=tuple(np.lexsort((-beliefs.sum(axis=1), -right)).tolist()),
        weights=fit_weights(beliefs),
        ridge=fit_ridge(members, targets),
    )
