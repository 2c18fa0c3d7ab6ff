"""Scores each recipe over its folds, and tests whether the differences are more than chance."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from polyvote.common.records import Record
from polyvote.ensembling.class_metrics import wilson_interval
from polyvote.ensembling.fusion import RULES, Fused, Fusion, Weights, fit_fusion
from polyvote.ensembling.metrics import cumulative_accuracy, euc
from polyvote.evaluation.results import ReportData
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.fitting import LabelledOutputs, fit_version
from polyvote.models.manifest import Manifest, Member

_RESAMPLES = 10_000


@dataclass(frozen=True)
class Trial:
    """One recipe on one fold."""

    data: str
    recipe: str
    rule: str
    tuning: LabelledOutputs
    test: LabelledOutputs
    networks_by_members: list[int]
    """How many networks the first member comes to, the first two, and so on."""
    seconds: float
    details: TrialDetails | None = None
    weights: Weights | None = None
    """Where cross-validation gave better ones than the tuning split can."""

    @functools.cached_property
    def fusion(self) -> Fusion:
        return fit_fusion(*self.tuning, self.rule, self.weights)


@dataclass(frozen=True)
class TrialDetails:
    """What a written report needs to know of a trial besides."""

    labels: Sequence[str]
    networks: Sequence[str]
    seconds_each: Sequence[float]
    paths: Sequence[Path]
    preprocessing: Preprocessing


def by_recipe(trials: Sequence[Trial]) -> dict[tuple[str, str], list[Trial]]:
    folds: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        folds[trial.data, trial.recipe].append(trial)
    return folds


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

    members = np.concatenate([fold.test.members for fold in folds], axis=1)
    accuracies = cumulative_accuracy(members, truth)
    result = Result(
        data=first.data,
        recipe=first.recipe,
        networks=first.networks_by_members[-1],
        folds=len(folds),
        images=len(truth),
        seconds=round(sum(fold.seconds for fold in folds), 1),
        rules=scores,
        accuracy_by_members=[accuracies[n - 1] for n in first.networks_by_members],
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


def gather_report_data(trials: Sequence[Trial]) -> Iterator[ReportData]:
    """What a written report shows of each data set and recipe, with its folds pooled."""
    for (data, recipe), folds in by_recipe(trials).items():
        described = [fold.details for fold in folds if fold.details]
        fusions = [(fold.fusion, fold.test.members) for fold in folds]
        rules = {
            rule: _joined(fusion.fuse(test, rule) for fusion, test in fusions) for rule in RULES
        }
        yield ReportData(
            title=f"{recipe} on {Path(data).name}",
            labels=described[0].labels,
            member_names=described[0].networks,
            members=np.concatenate([fold.test.members for fold in folds], axis=1),
            targets=np.concatenate([fold.test.targets for fold in folds]),
            paths=[path for details in described for path in details.paths],
            reading=described[0].preprocessing.reading,
            rule=folds[0].rule,
            fused=_joined(map(_calibrated, folds)),
            rules=rules,
            costs=np.mean([details.seconds_each for details in described], axis=0),
            cost_unit="s of training a fold",
        )


def _joined(parts: Iterable[Fused]) -> Fused:
    probabilities, winners = zip(*parts, strict=True)
    return Fused(np.concatenate(probabilities), np.concatenate(winners))


def _calibrated(fold: Trial) -> Fused:
    """As a version trained on that fold would answer."""
    assert fold.details
    # A comparison exports nothing, so its members have no files.
    shared = {"labels": fold.details.labels, "preprocessing": fold.details.preprocessing}
    members = [Member(name=name, sha256="0" * 64, **shared) for name in fold.details.networks]
    parts = {"tuning": fold.tuning, "check": fold.tuning}
    version = fit_version(Manifest.of("fold", members), parts, fold.rule, weights=fold.weights)
    return version.fuse(fold.test.members)
