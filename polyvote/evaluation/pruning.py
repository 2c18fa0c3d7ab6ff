"""Which members earn their time, and which to keep when there is not time for all."""

import math
from collections.abc import Sequence

import numpy as np

from polyvote.common.errors import InvalidInputError
from polyvote.common.records import Record
from polyvote.ensembling.metrics import cumulative_accuracy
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
    shared_ms: float = 0,
) -> list[Size]:
    """Add, each time, the member that most lowers the log loss, of those that the budget allows.

    Every size pays `shared_ms` once, for the layers that members share.
    """
    beliefs = tuning.members[:, np.arange(len(tuning.targets)), tuning.targets] + 1e-7
    whole = -np.log(beliefs.mean(axis=0)).mean()
    others = (beliefs.sum(axis=0) - beliefs) / max(1, len(names) - 1)
    contributions = -np.log(others).mean(axis=1) - whole if len(names) > 1 else [0.0]
    chosen: list[int] = []
    losses: list[float] = []
    while len(chosen) < len(names):
        spent_ms = shared_ms + sum(costs_ms[index] for index in chosen)
        found = -np.log((beliefs[chosen].sum(axis=0) + beliefs) / (len(chosen) + 1)).mean(axis=1)
        rest = (index for index in range(len(names)) if index not in chosen)
        _, loss, best = min((spent_ms + costs_ms[i] > budget_ms, found[i], i) for i in rest)
        chosen.append(best)
        losses.append(loss)
    accuracies = cumulative_accuracy(check.members[chosen], check.targets)
    return [
        Size(
            members=position + 1,
            added=names[index],
            ms_per_image=shared_ms + sum(costs_ms[each] for each in chosen[: position + 1]),
            tuning_log_loss=losses[position],
            check_accuracy=accuracies[position],
            contribution=contributions[index],
        )
        for position, index in enumerate(chosen)
    ]


def members_to_keep(
    sizes: Sequence[Size], most: float, budget_ms: float, shared_ms: float = 0
) -> set[str]:
    kept = {size.added for size in sizes if size.members <= most and size.ms_per_image <= budget_ms}
    if not kept:
        cheapest = shared_ms + np.diff([shared_ms, *(size.ms_per_image for size in sizes)]).min()
        raise InvalidInputError(
            f"no member fits in {budget_ms:g} ms an image; the cheapest takes {cheapest:.3g} ms"
        )
    return kept
