"""What a recipe came to on one fold."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from polyvote.ensembling.fusion import Fusion, fit_fusion
from polyvote.images import Reading
from polyvote.models.fitting import LabelledOutputs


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
    about: "About | None" = None

    @functools.cached_property
    def fusion(self) -> Fusion:
        return fit_fusion(*self.tuning, self.rule)


@dataclass(frozen=True)
class About:
    """What a written report needs to know of a trial besides."""

    labels: Sequence[str]
    networks: Sequence[str]
    seconds_each: Sequence[float]
    paths: Sequence[Path]
    reading: Reading


def by_recipe(trials: Sequence[Trial]) -> dict[tuple[str, str], list[Trial]]:
    folds: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        folds[trial.data, trial.recipe].append(trial)
    return folds
