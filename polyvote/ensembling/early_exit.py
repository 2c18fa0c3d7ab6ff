"""Adaptive mode: members vote in turn, and an image stops once the rest will not change its label.

A member that did not vote on an image has a row of zeros in place of its probabilities.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from polyvote.common.arrays import Probabilities
from polyvote.common.records import Record
from polyvote.ensembling.calibration import margins
from polyvote.ensembling.class_metrics import wilson_interval
from polyvote.ensembling.fusion import Weights

WANTED_AGREEMENT = 0.995
# Other orders of the members show more of the ways in which a lead can be lost.
_SHUFFLED_ORDERS = 24
# With this many tuning images, the lead needed lies halfway between the fitted one and 1.
_HALF_TRUST_IMAGES = 100
# A student that is always right on the tuning images still errs on new patients.
_LEAST_STUDENTS_LEAD = 0.9


class Confirmation(Record):
    """What adaptive mode did on the check split."""

    images: int
    agreement: float
    """The share of labels that were the full ensemble's."""
    mean_voters: float


class EarlyExit(Record):
    order: tuple[int, ...]
    """The members' positions, in the order in which they vote."""
    leads: tuple[float, ...]
    """After each member but the last: the lead in mean probability past which an image stops."""
    confirmation: Confirmation | None = None
    weights: Weights | None = None
    """Those of the rule `weighted`, if it was fitted for that rule and not for `mean`."""

    @classmethod
    def certain(cls, order: tuple[int, ...], weights: Weights | None = None) -> Self:
        """Stops only where the other members could not change the label, whatever they said."""
        cast = np.cumsum([weights[index] if weights else 1 for index in order])
        leads = np.minimum(1, (cast[-1] - cast[:-1]) / cast[:-1])
        return cls(order=order, leads=tuple(leads.tolist()), weights=weights)

    @property
    def rule(self) -> str:
        """The fusion rule whose labels it keeps."""
        return "weighted" if self.weights else "mean"

    def totals(self, voted: Probabilities) -> Probabilities:
        """The sums [images, classes] of the answers [members, images, classes], as they count."""
        return np.asarray(_weighted(voted, self.weights).sum(axis=0))

    def stops(self, totals: Probabilities, voters: int) -> NDArray[np.bool_]:
        """For each image, given the `totals` of the first `voters` members."""
        if voters == len(self.order):
            return np.ones(len(totals), bool)
        return _lead(totals) > self.leads[voters - 1]

    def replay(self, members: Probabilities) -> Probabilities:
        """The answers [members, images, classes], with zeros where adaptive mode skips a member."""
        voted, totals = np.zeros_like(members), np.zeros(members.shape[1:])
        going, counted = np.ones(len(totals), bool), _weighted(members, self.weights)
        for voters, index in enumerate(self.order, 1):
            voted[index, going] = members[index, going]
            totals += counted[index]
            going &= ~self.stops(totals, voters)
        return voted

    def suits(self, members: int) -> bool:
        sizes = {len(self.leads) + 1, len(self.weights or self.order)}
        return sorted(self.order) == list(range(members)) and sizes == {members}


def fit_early_exit(
    tuning: Probabilities,
    check: Probabilities,
    weights: Weights | None = None,
    first: Sequence[int] = (),
) -> EarlyExit:
    """Fit on one split's answers, [members, images, classes], and confirm on the other's.

    The order starts with the members `first`.
    """
    tuning = _weighted(tuning, weights)
    safe = EarlyExit.certain(_best_order(tuning, first), weights)
    leads = np.minimum(safe.leads, _safe_leads(tuning, safe.order))
    fitted = EarlyExit(order=safe.order, leads=tuple(leads.tolist()), weights=weights)
    found = confirm(fitted, check)
    if wilson_interval(found.agreement, found.images)[1] < WANTED_AGREEMENT:
        fitted, found = safe, confirm(safe, check)
    return fitted.model_copy(update={"confirmation": found})


def fit_after_student(tuning: Probabilities, check: Probabilities, weights: Weights) -> EarlyExit:
    """The first member is a student, which goes first. Its teachers follow as they would alone."""
    teachers = fit_early_exit(tuning[1:], check[1:], weights[1:])
    labels = teachers.totals(tuning[1:]).argmax(axis=1)
    lost = _lead(tuning[0]) * (tuning[0].argmax(axis=1) != labels)
    order = 0, *(index + 1 for index in teachers.order)
    for lead in (max(_above(lost[None], len(labels), steps=2)[0], _LEAST_STUDENTS_LEAD), 1):
        fitted = EarlyExit(order=order, leads=(lead, *teachers.leads), weights=weights)
        found = confirm(fitted, check)
        if wilson_interval(found.agreement, found.images)[1] >= WANTED_AGREEMENT:
            break
    return fitted.model_copy(update={"confirmation": found})


def confirm(early_exit: EarlyExit, members: Probabilities) -> Confirmation:
    voted = early_exit.replay(members)
    same = early_exit.totals(voted).argmax(axis=1) == early_exit.totals(members).argmax(axis=1)
    voters = voted.any(axis=2).sum(axis=0)
    return Confirmation(images=len(same), agreement=same.mean(), mean_voters=voters.mean())


def _weighted(members: Probabilities, weights: Weights | None) -> Probabilities:
    """The answers [members, images, classes], each as it counts towards the label."""
    return members * np.array(weights)[:, None, None] if weights else members


def _lead(totals: Probabilities) -> Probabilities:
    """In mean probability, given the sums [images, classes] of some members' answers."""
    return np.asarray(margins(totals) / totals.sum(axis=1))


def _best_order(members: Probabilities, first: Sequence[int]) -> tuple[int, ...]:
    """Each next member is the one that brings the mean closest to the full ensemble's labels."""
    images = np.arange(members.shape[1])
    beliefs = members[:, images, members.sum(axis=0).argmax(axis=1)]
    order = list(first)
    while len(order) < len(members):
        fit = np.log(beliefs[order].sum(axis=0) + beliefs + 1e-7).sum(axis=1)
        fit[order] = -np.inf
        order.append(int(fit.argmax()))
    return tuple(order)


def _safe_leads(members: Probabilities, order: tuple[int, ...]) -> Probabilities:
    """For each number of voters, a lead that was next to never lost in the end."""
    count, images, _ = members.shape
    labels, random = members.sum(axis=0).argmax(axis=1), np.random.default_rng(0)
    orders = [np.array(order), *(random.permutation(count) for _ in range(_SHUFFLED_ORDERS))]
    lost = np.zeros((count - 1, len(orders), images))  # 0 where the leader went on to win
    for number, each in enumerate(orders):
        totals = np.zeros(members.shape[1:])
        for step, index in enumerate(each[:-1]):
            totals += members[index]
            lost[step, number] = _lead(totals) * (totals.argmax(axis=1) != labels)
    return _above(lost, images, count - 1)


def _above(lost: Probabilities, images: int, steps: int) -> Probabilities:
    """For each row of leads that were lost, a safe one. The `steps` share the losses allowed."""
    # One more image may be one more loss, so under 200 images none at all is allowed.
    allowed = max(0, 1 - WANTED_AGREEMENT - 1 / (images + 1)) / max(1, steps)
    leads = np.array([np.quantile(step, 1 - allowed, method="higher") for step in lost])
    return np.asarray(1 - (1 - leads) * images / (images + _HALF_TRUST_IMAGES))
