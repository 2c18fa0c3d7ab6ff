"""Scores each recipe over its folds, and tests whether the differences are more than chance."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from polyvote.common.records import Record
from polyvote.ensembling.fusion import RULES
from polyvote.ensembling.metrics import euc, wilson_interval
from polyvote.training.comparison.outcomes import Trial, by_recipe

_RESAMPLES = 10_000


class Score(Record):
    accuracy: float
    accuracy_interval: tuple[float, float]
    euc: float | None
    """Over the folds that test more than one class."""


class Result(Record):
    """One recipe on one data set. Accuracy is pooled over the folds, and EUC is their mean."""

    data: str
    recipe: str
    networks: int
    folds: int
    images: int
    seconds: float
    rules: dict[str, Score]
    accuracy_by_members: list[float]


class Difference(Record):
    """The accuracy of `recipe` less that of `against`, each under its own fusion rule."""

    data: str | None
    """None for the test across data sets."""
    recipe: str
    against: str
    difference: float
    interval: tuple[float, float] | None
    p_value: float


class Comparison(Record):
    results: list[Result]
    bootstrap: list[Difference]
    wilcoxon: list[Difference]


def summarise(trials: Sequence[Trial]) -> Comparison:
    folds, results, right = by_recipe(trials), [], {}
    for key, own in folds.items():
        result, right[key] = _score(own)
        results.append(result)

    datasets, recipes = (list(dict.fromkeys(names)) for names in zip(*folds, strict=True))
    bootstrap, wilcoxon = [], []
    for against, recipe in itertools.combinations(recipes, 2):
        within = [
            paired_bootstrap(right[data, recipe], right[data, against], data, recipe, against)
            for data in datasets
        ]
        bootstrap += within
        if len(within) > 1:
            gains = [each.difference for each in within]
            p_value = stats.wilcoxon(gains).pvalue if any(gains) else 1
            across = {"data": None, "difference": float(np.mean(gains)), "interval": None}
            wilcoxon.append(Difference(**dict(within[0]) | across | {"p_value": p_value}))
    return Comparison(results=results, bootstrap=bootstrap, wilcoxon=wilcoxon)


def _score(folds: list[Trial]) -> tuple[Result, NDArray[np.bool_]]:
    """Also, which test images the recipe's own rule got right."""
    first, fusions = folds[0], [fold.fusion for fold in folds]
    truth = np.concatenate([fold.test.targets for fold in folds])
    scores, right = {}, {}
    for rule in RULES:
        fused = [
            fusion.fuse(fold.test.members, rule)
            for fusion, fold in zip(fusions, folds, strict=True)
        ]
        right[rule] = np.concatenate([each.winners for each in fused]) == truth
        tested = zip(fused, (fold.test.targets for fold in folds), strict=True)
        eucs = [euc(each.probabilities, wanted) for each, wanted in tested if np.ptp(wanted)]
        accuracy = float(right[rule].mean())
        scores[rule] = Score(
            accuracy=accuracy,
            accuracy_interval=wilson_interval(accuracy, len(truth)),
            euc=float(np.mean(eucs)) if eucs else None,
        )

    def accuracy_of_first(networks: int) -> float:
        winners = [fold.test.members[:networks].mean(axis=0).argmax(axis=1) for fold in folds]
        return float((np.concatenate(winners) == truth).mean())

    result = Result(
        data=first.data,
        recipe=first.recipe,
        networks=first.networks_by_members[-1],
        folds=len(folds),
        images=len(truth),
        seconds=round(sum(fold.seconds for fold in folds), 1),
        rules=scores,
        accuracy_by_members=[accuracy_of_first(n) for n in first.networks_by_members],
    )
    return result, right[first.rule]


def paired_bootstrap(
    ours: NDArray[np.bool_], theirs: NDArray[np.bool_], data: str, recipe: str, against: str
) -> Difference:
    """Resample the test images. Each is a win, a loss or a draw, so only their counts matter."""
    images, wins, losses = len(ours), int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
    shares = np.array([wins, losses, images - wins - losses]) / images
    drawn = np.random.default_rng(0).multinomial(images, shares, _RESAMPLES)
    gains = (drawn[:, 0] - drawn[:, 1]) / images
    rarer_side = min((gains <= 0).sum(), (gains >= 0).sum())
    low, high = np.quantile(gains, [0.025, 0.975])
    return Difference(
        data=data,
        recipe=recipe,
        against=against,
        difference=(wins - losses) / images,
        interval=(low, high),
        p_value=min(1, 2 * (rarer_side + 1) / (_RESAMPLES + 1)),
    )
