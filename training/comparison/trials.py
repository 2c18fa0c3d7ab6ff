"""Trains every recipe on every fold, making no network twice."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from polyvote.common.errors import InvalidInputError
from polyvote.common.files import hash_bytes, hash_file
from polyvote.registry import storage_errors
from polyvote.training.comparison.folds import make_folds
from polyvote.training.comparison.outcomes import About, Trial
from polyvote.training.cores import limited_cores
from polyvote.training.datasets import Listing, list_samples
from polyvote.training.datasets.wording import count
from polyvote.training.hardware import Hardware
from polyvote.training.material import Intake, Material, open_material
from polyvote.training.plans import Planned, plan_networks
from polyvote.training.progress import Progress
from polyvote.training.recipes import Recipe
from polyvote.training.scheduling.costs import Costs
from polyvote.training.scheduling.crew import Where, hire
from polyvote.training.scheduling.making import Making
from polyvote.training.trainer import Blueprints, Trainer
from polyvote.training.workspace import Finished, open_workspace


@dataclass(frozen=True)
class Contest:
    data: Sequence[Path]
    recipes: Sequence[Recipe]
    folds: int
    only_folds: Sequence[str]
    seed: int
    where: Where


def compare(contest: Contest, intake: Intake, progress: Progress) -> list[Trial]:
    names = [recipe.name for recipe in contest.recipes]
    if len(set(names)) < len(names) or len(set(contest.data)) < len(contest.data):
        raise InvalidInputError("name each recipe and each data set once")
    plans = {recipe.name: plan_networks(recipe, contest.seed) for recipe in contest.recipes}
    networks = [planned for plan in plans.values() for planned in plan]
    blueprints = Blueprints(networks)
    blueprints.check_freezing(networks)
    sizes = {planned.settings.size for planned in networks}
    folds = {
        (str(data), name): fold
        for data in contest.data
        for name, fold in _folds(data, contest).items()
    }

    progress.note(f"Comparing {count(len(plans), 'recipe')} on {count(len(folds), 'fold')}.")
    cache, trials = intake.scratch / "cache" / "compare", []
    with (
        limited_cores(contest.where.cores),
        hire(contest.where, networks, intake.scratch, progress) as crew,
    ):
        for number, ((data, name), listing) in enumerate(folds.items(), 1):
            stage = f"{data}, fold {name} ({number} of {len(folds)})"
            # A comparison reports on the test fold, so it has no use for a check split.
            with (
                open_material(listing, sizes, intake, progress, learn_from_check=True) as material,
                storage_errors(cache),
                open_workspace(
                    cache / _cache_name(material, crew.hardware), progress, keep=True
                ) as space,
            ):
                trainer = Trainer(material, blueprints, crew.hardware, space)
                costs = Costs(blueprints, crew, space, *material.counts)
                making = Making(trainer, crew, costs, progress, stage, export=False)
                finished = making.make(networks)
                for key in finished:  # the answers are small, and stay for the next comparison
                    space.weights_path(key).unlink(missing_ok=True)
                for recipe in contest.recipes:
                    made = {each: finished[trainer.key(each)] for each in plans[recipe.name]}
                    trials.append(_trial(data, recipe, made, material))
    return trials


def _folds(data: Path, contest: Contest) -> dict[str, Listing]:
    folds = make_folds(list_samples(data), contest.folds)
    if unknown := set(contest.only_folds) - set(folds):
        raise InvalidInputError(f"{data} has no fold {min(unknown)}; it has {', '.join(folds)}")
    return {name: fold for name, fold in folds.items() if name in (contest.only_folds or folds)}


def _cache_name(material: Material, hardware: Hardware) -> str:
    """Answers outlive a run, so a change to the training code must not find them."""
    code = [hash_file(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hash_bytes(repr((material.dataset.fingerprint, hardware, code)).encode())[:20]


def _trial(data: str, recipe: Recipe, made: dict[Planned, Finished], material: Material) -> Trial:
    voters = [planned for planned in made if planned.votes]
    parts = material.by_part(made[planned].held_out for planned in voters)
    # A member counts together with its copies.
    last_of_family = {planned.family: position for position, planned in enumerate(voters, 1)}
    seconds = sum(finished.facts.seconds for finished in made.values())
    return Trial(
        data,
        recipe.name,
        recipe.fusion,
        parts["tuning"],
        parts["test"],
        list(last_of_family.values()),
        seconds,
        About(
            labels=material.dataset.labels,
            networks=[planned.name for planned in voters],
            seconds_each=[made[planned].facts.seconds for planned in voters],
            paths=[material.dataset.samples[index].path for index in material.parts["test"]],
            reading=material.dataset.preprocessing.reading,
        ),
    )
