"""Makes fused probabilities mean what they say, and turns them into conformal prediction sets."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveFloat

from polyvote.common.arrays import Indices, Probabilities
from polyvote.common.options import Mode
from polyvote.common.records import Record
from polyvote.ensembling.fusion import Fused

# A small tuning split says little, so the temperature starts from a belief that it is near 1.
_PRIOR_LOG_DEVIATION = 0.25
MOST_CHECK_IMAGES = 5000


class Calibration(Record):
    """It holds for one rule and one mode."""

    rule: str
    mode: Mode
    temperature: PositiveFloat
    truths: tuple[float, ...]
    """The calibrated probability of the right class on each check image, from the lowest."""
    truth_classes: tuple[NonNegativeInt, ...] = ()
    """The class of each of those images. Versions from before release 0.5.0 have none."""

    def apply(self, fused: Probabilities) -> Probabilities:
        return _tempered(fused, self.temperature)

    def threshold(self, coverage: float) -> float | None:
        """The least probability that a set admits. None if the check split is too small."""
        return _conformal_threshold(self.truths, coverage)

    def class_thresholds(self, coverage: float, classes: int) -> Probabilities | None:
        """A threshold of its own for each class that has enough check images."""
        if (shared := self.threshold(coverage)) is None:
            return None
        own = [_conformal_threshold(self._by_class.get(n, ()), coverage) for n in range(classes)]
        # The shared threshold holds for all classes together, so it holds only if none is stricter.
        strictest = shared if None in own else 1
        return np.array([shared if each is None else min(each, strictest) for each in own])

    @functools.cached_property
    def _by_class(self) -> dict[int, list[float]]:
        """Kept, since every request asks."""
        found = defaultdict(list)
        for target, truth in zip(self.truth_classes, self.truths, strict=False):
            found[target].append(truth)
        return found


def _conformal_threshold(truths: Sequence[float], coverage: float) -> float | None:
    may_miss = math.floor((len(truths) + 1) * (1 - coverage) + 1e-9)
    return truths[min(may_miss, len(truths)) - 1] if may_miss else None


def fit_calibration(
    rule: str,
    mode: Mode,
    tuning: tuple[Probabilities, Indices],
    check: tuple[Probabilities, Indices],
) -> Calibration:
    """Each split is given as its fused probabilities, [images, classes], and the truth."""
    temperature = _best_temperature(*tuning)
    fused, targets = check[0][:MOST_CHECK_IMAGES], check[1][:MOST_CHECK_IMAGES]
    truths = _tempered(fused, temperature)[np.arange(len(targets)), targets]
    order = np.argsort(truths, kind="stable")
    ranked = {"truths": truths[order].tolist(), "truth_classes": targets[order].tolist()}
    return Calibration(rule=rule, mode=mode, temperature=temperature, **ranked)


def prediction_sets(fused: Fused, thresholds: Probabilities) -> NDArray[np.bool_]:
    """[images, classes]: the labels that reach their threshold, and the answer's own."""
    admitted = fused.probabilities >= thresholds
    admitted[np.arange(len(admitted)), fused.winners] = True
    return admitted


def margins(probabilities: Probabilities) -> Probabilities:
    """For [images, classes], how far the likeliest class leads the next."""
    second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
    return np.asarray(first - second)


def entropy(probabilities: Probabilities) -> Probabilities:
    """In nats, over the last axis."""
    return np.asarray(0 - (probabilities * np.log(probabilities + 1e-300)).sum(axis=-1))


def disagreement_share(members: Probabilities) -> Probabilities:
    """For each image, the share of the members' mean's entropy that comes from their differing."""
    voters = members.any(axis=2).sum(axis=0)
    whole, own = entropy(members.sum(axis=0) / voters[:, None]), entropy(members).sum(axis=0)
    return np.asarray(np.maximum(0, whole - own / voters) / (whole + 1e-300))


def _tempered(fused: Probabilities, temperature: float) -> Probabilities:
    """Temperature scaling, which keeps the order of the classes."""
    weights = (fused / fused.max(axis=1, keepdims=True)) ** (1 / temperature)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _best_temperature(fused: Probabilities, targets: Indices) -> float:
    images = np.arange(len(targets))
    runners_up = np.argsort(fused, axis=1)[:, -2]

    def cost(log_temperature: float) -> float:
        losses = -np.log(_tempered(fused, math.exp(log_temperature)) + 1e-7)
        # One imagined error, as in Platt's method: a split with none would ask for certainty.
        imagined = losses[images, runners_up].mean()
        prior = (log_temperature / _PRIOR_LOG_DEVIATION) ** 2 / 2
        return float(losses[images, targets].sum() + imagined + prior)

    return math.exp(min(np.linspace(-1.5, 1.5, 61), key=cost))
