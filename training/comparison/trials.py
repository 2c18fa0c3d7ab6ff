"""Trains every recipe on every fold, making no network twice."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from polyvote.errors import InvalidInputError
from polyvote.options import Device
from registry import storage_errors
from training.comparison.folds import make_folds
from training.comparison.report import Comparison, Trial, summarise
from training.datasets import Listing, list_samples
from training.datasets.wording import count
from training.fitting import Length
from training.hardware import set_up_hardware
from training.material import Intake, Material, open_material
from training.plans import Planned, plan_networks
from training.progress import Progress
from training.recipes import Recipe
from training.trainer import Blueprints, Trainer
from training.workspace import Finished, Workspace, open_workspace


@dataclass(frozen=True)
class Contest:
    data: Sequence[Path]
    recipes: Sequence[Recipe]
    folds: int
    only_folds: Sequence[str]
    seed: int
    device: Device


def compare(contest: Contest, intake: Intake, progress: Progress) -> Comparison:
    names = [recipe.name for recipe in contest.recipes]
    if len(set(names)) < len(names) or len(set(contest.data)) < len(contest.data):
        raise InvalidInputError("name each recipe and each data set once")
    plans = {recipe.name: plan_networks(recipe, contest.seed) for recipe in contest.recipes}
    networks = [planned for plan in plans.values() for planned in plan]
    hardware, blueprints = set_up_hardware(contest.device), Blueprints(networks)
    sizes = {planned.settings.size for planned in networks}
    folds = {
        (str(data), name): fold
        for data in contest.data
        for name, fold in _folds(data, contest).items()
    }

    trials = []
    for (data, name), listing in folds.items():
        # A comparison reports on the test fold, so it has no use for a check split.
        with open_material(listing, sizes, intake, progress, learn_from_check=True) as material:
            folder = intake.scratch / "cache" / "compare" / material.dataset.fingerprint[:20]
            with (
                storage_errors(intake.scratch),
                open_workspace(folder, progress, keep=True) as space,
            ):
                trainer = Trainer(material, blueprints, hardware, space)
                finished = _make_all(networks, trainer, space, f"{data}, fold {name}", progress)
            for recipe in contest.recipes:
                made = {planned: finished[trainer.key(planned)] for planned in plans[recipe.name]}
                trials.append(_trial(data, recipe, made, material))
    return summarise(trials)


def _folds(data: Path, contest: Contest) -> dict[str, Listing]:
    folds = make_folds(list_samples(data), contest.folds)
    if unknown := set(contest.only_folds) - set(folds):
        raise InvalidInputError(f"{data} has no fold {min(unknown)}; it has {', '.join(folds)}")
    return {name: fold for name, fold in folds.items() if name in (contest.only_folds or folds)}


def _make_all(
    networks: list[Planned], trainer: Trainer, space: Workspace, stage: str, progress: Progress
) -> dict[str, Finished]:
    finished, missing = trainer.take_stock(networks)
    progress.note(
        f"{stage}: {count(len(missing), 'network')} to make, {len(finished)} made before."
    )
    shares = [planned.passes + 0.5 for planned in missing]

    def report(index: int, share: float) -> None:
        progress.update(stage, sum(shares[:index]) + share * shares[index], sum(shares))

    for index, planned in enumerate(missing):
        report(index, 0)
        on_step = functools.partial(report, index)
        finished[trainer.key(planned)] = trainer.make(
            planned, Length(planned.epochs), on_step, export=False
        )
    for key in finished:  # the answers are small, and stay for the next comparison
        space.weights_path(key).unlink(missing_ok=True)
    return finished


def _trial(data: str, recipe: Recipe, made: dict[Planned, Finished], material: Material) -> Trial:
    voters = [planned for planned in made if planned.votes]
    parts = material.by_part(made[planned].held_out for planned in voters)
    # A member counts together with its copies.
    last_of_family = {
        planned.parent or planned: position for position, planned in enumerate(voters, 1)
    }
    seconds = sum(finished.facts.seconds for finished in made.values())
    return Trial(
        data,
        recipe.name,
        recipe.fusion,
        parts["tuning"],
        parts["test"],
        list(last_of_family.values()),
        seconds,
    )
