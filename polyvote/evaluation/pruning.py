"""Which members earn their time, and which to keep when there is not time for all."""

import math
from collections.abc import Sequence

import numpy as np

from polyvote.common.errors import InvalidInputError
from polyvote.common.records import Record
from polyvote.models.fitting import LabelledOutputs


class Size(Record):
    """The best ensemble of one size: the one before it, and one more member."""

    members: int
    added: str
    ms_per_image: float
    tuning_log_loss: float
    check_accuracy: float
    contribution: float
    """How much the whole ensemble's log loss on the tuning split rises without `added`."""


def rank_sizes(
    names: Sequence[str],
    costs_ms: Sequence[float],
    tuning: LabelledOutputs,
    check: LabelledOutputs,
    budget_ms: float = math.inf,
) -> list[Size]:
    """Add, each time, the member that most lowers the log loss, of those that the budget allows."""
    beliefs = tuning.members[:, np.arange(len(tuning.targets)), tuning.targets] + 1e-7
    whole = -np.log(beliefs.mean(axis=0)).mean()
    others = (beliefs.sum(axis=0) - beliefs) / max(1, len(names) - 1)
    contributions = -np.log(others).mean(axis=1) - whole if len(names) > 1 else [0.0]
    chosen: list[int] = []
    sizes, totals, spent_ms = [], np.zeros(check.members.shape[1:]), 0.0
    for count in range(1, len(names) + 1):
        losses = -np.log((beliefs[chosen].sum(axis=0) + beliefs) / count).mean(axis=1)
        rest = (index for index in range(len(names)) if index not in chosen)
        *_, best = min((spent_ms + costs_ms[i] > budget_ms, losses[i], i) for i in rest)
        chosen.append(best)
        totals += check.members[best]
        spent_ms += costs_ms[best]
        size = Size(
            members=count,
            added=names[best],
            ms_per_image=spent_ms,
            tuning_log_loss=losses[best],
            check_accuracy=(totals.argmax(axis=1) == check.targets).mean(),
            contribution=contributions[best],
        )
        sizes.append(size)
    return sizes


def members_to_keep(sizes: Sequence[Size], most: float, budget_ms: float) -> set[str]:
    kept = {size.added for size in sizes if size.members <= most and size.ms_per_image <= budget_ms}
    if not kept:
        cheapest = np.diff([0, *(size.ms_per_image for size in sizes)]).min()
        raise InvalidInputError(
            f"no member fits in {budget_ms:g} ms an image; the cheapest takes {cheapest:.3g} ms"
        )
    return kept
