"""A comparison's trials, as a written report wants them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from polyvote.ensembling.calibration import fit_calibration
from polyvote.ensembling.fusion import RULES, Fused
from polyvote.evaluation.results import ReportData
from polyvote.training.comparison.outcomes import Trial, by_recipe


def gather_report_data(trials: Sequence[Trial]) -> Iterator[ReportData]:
    """For each data set and recipe, with its folds pooled."""
    for (data, recipe), folds in by_recipe(trials).items():
        abouts = [fold.about for fold in folds if fold.about]
        fusions = [(fold.fusion, fold.test.members) for fold in folds]
        rules = {
            rule: _joined(fusion.fuse(test, rule) for fusion, test in fusions) for rule in RULES
        }
        yield ReportData(
            title=f"{recipe} on {Path(data).name}",
            labels=abouts[0].labels,
            member_names=abouts[0].networks,
            members=np.concatenate([fold.test.members for fold in folds], axis=1),
            targets=np.concatenate([fold.test.targets for fold in folds]),
            paths=[path for about in abouts for path in about.paths],
            reading=abouts[0].reading,
            rule=folds[0].rule,
            fused=_joined(map(_calibrated, folds)),
            rules=rules,
            costs=np.mean([about.seconds_each for about in abouts], axis=0),
            cost_unit="s of training a fold",
        )


def _joined(parts: Iterable[Fused]) -> Fused:
    probabilities, winners = zip(*parts, strict=True)
    return Fused(np.concatenate(probabilities), np.concatenate(winners))


def _calibrated(fold: Trial) -> Fused:
    """As a version trained on that fold would answer."""
    fusion = fold.fusion
    tuning, test = (
        (fusion.fuse(fold.tuning.members).probabilities, fold.tuning.targets),
        fusion.fuse(fold.test.members),
    )
    return Fused(
        fit_calibration(fold.rule, "full", tuning, tuning).apply(test.probabilities), test.winners
    )
