"""The table of rules that turn the members' probabilities into one answer."""

from collections.abc import Callable
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from polyvote.common.arrays import Indices, Probabilities
from polyvote.common.errors import InvalidInputError
from polyvote.common.records import Record
from polyvote.ensembling.ridge import Ridge, fit_ridge
from polyvote.ensembling.voting import majority, runoff

# The pull towards equal weights is as strong as this many images.
PRIOR_IMAGES = 20
_MAX_STEPS = 10_000
_PRIOR_LOSS = 5.0  # added to each member's total: about two confident errors
_LEAST_BELIEF = 0.001  # so that one wrong label cannot decide

Weights = tuple[Annotated[float, Field(gt=0, le=1)], ...]


def fit_weights(beliefs: Probabilities) -> Weights:
    """Minimise the log loss, given each member's probability of the right class [members, images].

    This is expectation-maximisation for a mixture under a Dirichlet prior. It has one optimum.
    """
    count = len(beliefs)
    beliefs = beliefs.clip(1e-12)  # An image that defeats every member favours none.
    weights = np.full(count, 1 / count)
    for _ in range(_MAX_STEPS):
        credit = weights * (beliefs @ (1 / (weights @ beliefs))) + PRIOR_IMAGES / count
        weights, before = credit / credit.sum(), weights
        if abs(weights - before).max() < 1e-8:
            break
    return tuple(weights.tolist())


def weigh_by_loss(members: Probabilities, targets: Indices) -> Weights:
    """Weights for unlike members: each one's log loss, to the power of -4.

    They need no errors that the members disagree on, as `fit_weights` does, and few images cannot
    make them extreme. A member whose rows are zeros is compared on its other rows, with the
    members that have the most.
    """
    voted = np.asarray(members.any(axis=2))
    losses = -np.log(members[:, np.arange(len(targets)), targets].clip(_LEAST_BELIEF))
    fullest = voted.sum(axis=1) == voted.sum(axis=1).max()
    usual = (losses * voted)[fullest].mean(axis=0)
    ratios = ((losses * voted).sum(axis=1) + _PRIOR_LOSS) / (voted @ usual + _PRIOR_LOSS)
    return tuple((ratios**-4 / (ratios**-4).sum()).tolist())


class Fused(NamedTuple):
    probabilities: Probabilities  # [images, classes]; each row sums to 1
    winners: Indices  # [images]; a vote may choose another class than the likeliest


def _mean(members: Probabilities, fusion: Fusion) -> Probabilities:
    """Over the members that voted: in adaptive mode the others' rows are zeros."""
    return np.asarray(members.sum(axis=0) / members.any(axis=2).sum(axis=0)[:, None])


def _weighted(members: Probabilities, fusion: Fusion) -> Probabilities:
    weights = np.array(fusion.weights)[:, None] * members.any(axis=2)
    return np.asarray(np.einsum("mi,mic->ic", weights / weights.sum(axis=0), members))


def _ridge(members: Probabilities, fusion: Fusion) -> Probabilities:
    assert fusion.ridge is not None  # `choose` has checked
    return fusion.ridge.predict(members)


class Rule(NamedTuple):
    probabilities: Callable[[Probabilities, Fusion], Probabilities] = _mean
    winners: Callable[[Probabilities, Fusion], Indices] | None = None
    """For a rule that counts votes, which choose the label only. Otherwise the likeliest wins."""
    needs: str | None = None
    """The field of `Fusion` that must have been fitted."""


RULES = {
    "mean": Rule(),
    "weighted": Rule(_weighted, needs="weights"),
    "majority": Rule(winners=lambda members, fusion: majority(members, fusion.ranking)),
    "ridge": Rule(_ridge, needs="ridge"),
    # With one seat to fill, the single transferable vote is an instant runoff.
    "irv": Rule(winners=lambda members, _: runoff(members)),
    "stv": Rule(winners=lambda members, _: runoff(members)),
}
MEANS = "mean", "weighted"
"""The rules that can do without some members' votes."""


def calibrated_as(rule: str) -> str:
    """The first rule that gives the same probabilities, and so shares its calibration."""
    return next(n for n, each in RULES.items() if each.probabilities is RULES[rule].probabilities)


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
        chosen = RULES[self.choose(rule)]
        fused = chosen.probabilities(members, self)
        winners = chosen.winners(members, self) if chosen.winners else fused.argmax(axis=1)
        return Fused(fused, winners)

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
        return [name for name, rule in RULES.items() if not rule.needs or getattr(self, rule.needs)]

    def _problem_with(self, rule: str) -> str | None:
        if rule in (usable := self.usable_rules):
            return None
        if rule in RULES:
            return (
                f"the fusion rule {rule!r} is learned in training, and none was fitted for this "
                f"version; choose from {', '.join(usable)}"
            )
        return f"there is no fusion rule {rule[:40]!r}; choose from {', '.join(RULES)}"


def fit_fusion(
    members: Probabilities, targets: Indices, rule: str = "mean", weights: Weights | None = None
) -> Fusion:
    """Fit every rule to the members' answers, [members, images, classes], on the tuning split."""
    right = (members.argmax(axis=2) == targets).sum(axis=1)
    beliefs = members[:, np.arange(len(targets)), targets]
    return Fusion(
        rule=rule,
        ranking=tuple(np.lexsort((-beliefs.sum(axis=1), -right)).tolist()),
        weights=weights or fit_weights(beliefs),
        ridge=fit_ridge(members, targets),
    )
