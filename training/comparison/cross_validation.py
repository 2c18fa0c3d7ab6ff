"""Trains every recipe on every fold of every data set, and no network twice."""

import dataclasses
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from sklearn.model_selection import StratifiedGroupKFold

from polyvote.common.errors import DataError, InvalidInputError
from polyvote.common.files import hash_bytes, hash_file
from polyvote.images import Reading
from polyvote.images.preprocessing import Preprocessing
from polyvote.registry import storage_errors
from polyvote.training.assembly import gather_answers
from polyvote.training.checkpoints import TrainedNetwork, open_checkpoints
from polyvote.training.comparison.results import Trial, TrialDetails
from polyvote.training.datasets import AS_FOUND, Listing, ListOptions, Sample, list_samples
from polyvote.training.datasets.decoding import PixelCache, decode_all, link_near_duplicates
from polyvote.training.datasets.splits import find_clusters
from polyvote.training.datasets.training_data import TrainingData, load_training_data
from polyvote.training.hardware import Hardware, limited_cores
from polyvote.training.networks import Backbones
from polyvote.training.progress import Progress
from polyvote.training.recipes import NetworkSpec, Recipe, plan_networks
from polyvote.training.scheduling.costs import CostModel, Profiler
from polyvote.training.scheduling.executor import Resources
from polyvote.training.scheduling.scheduler import open_executor, train_networks
from polyvote.training.trainer import Trainer
from polyvote.training.wording import count

_LIKENESS_SIDE = 64


def cross_validate(
    datasets: Sequence[Path],
    recipes: Sequence[Recipe],
    progress: Progress,
    *,
    folds: int,
    only_folds: Sequence[str],
    seed: int,
    resources: Resources,
    reading: Reading,
    skip_bad: bool,
    options: ListOptions = AS_FOUND,
    home: Path,
) -> list[Trial]:
    names = [recipe.name for recipe in recipes]
    if len(set(names)) < len(names) or len(set(datasets)) < len(datasets):
        raise InvalidInputError("name each recipe and each data set once")
    plans = {recipe.name: plan_networks(recipe, seed) for recipe in recipes}
    networks = [spec for plan in plans.values() for spec in plan]
    backbones = Backbones(progress.note)
    backbones.prepare(networks)
    listings = {
        (str(path), name): listing
        for path in datasets
        for name, listing in _chosen_folds(path, folds, only_folds, options, reading).items()
    }

    progress.note(f"Comparing {count(len(plans), 'recipe')} on {count(len(listings), 'fold')}.")
    cache, trials = home / "cache" / "compare", []
    with (
        limited_cores(resources.cores),
        open_executor(resources, networks, home, progress) as executor,
    ):
        for number, ((path, name), listing) in enumerate(listings.items(), 1):
            stage = f"{path}, fold {name} ({number} of {len(listings)})"
            with (
                load_training_data(
                    listing,
                    {spec.settings.size for spec in networks},
                    progress,
                    reading=reading,
                    skip_bad=skip_bad,
                    scratch=home,
                    learn_from_check=True,  # only the test fold is reported on
                ) as data,
                storage_errors(cache),
                open_checkpoints(
                    cache / _cache_name(data, executor.hardware), progress, keep=True
                ) as checkpoints,
            ):
                trainer = Trainer(data, backbones, executor.hardware, checkpoints, home)
                profiler = Profiler(backbones, executor, checkpoints)
                costs = CostModel(profiler, executor.workers, *data.counts)
                trained = train_networks(
                    networks, trainer, executor, costs, progress, stage=stage, export=False
                )
                for spec in trained:  # the answers are small, and stay for the next comparison
                    checkpoints.weights_path(trainer.key(spec)).unlink(missing_ok=True)
                for recipe in recipes:
                    own = {spec: trained[spec] for spec in plans[recipe.name]}
                    trials.append(_trial(path, recipe, own, data))
    return trials


def _chosen_folds(
    path: Path, number: int, only: Sequence[str], options: ListOptions, reading: Reading
) -> dict[str, Listing]:
    folds = make_folds(list_samples(path, options), number, reading)
    if unknown := set(only) - set(folds):
        raise InvalidInputError(f"{path} has no fold {min(unknown)}; it has {', '.join(folds)}")
    return {name: fold for name, fold in folds.items() if name in (only or folds)}


def _cache_name(data: TrainingData, hardware: Hardware) -> str:
    """Answers outlive a run, so a change to the training code must not find them."""
    code = [hash_file(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hash_bytes(repr((data.dataset.fingerprint, hardware, code)).encode())[:20]


def _trial(
    path: str, recipe: Recipe, trained: dict[NetworkSpec, TrainedNetwork], data: TrainingData
) -> Trial:
    voters = [spec for spec in trained if spec.votes]
    parts, weights = gather_answers([trained[spec] for spec in voters], data)
    # A member counts together with its copies.
    last_of_family = {spec.family: position for position, spec in enumerate(voters, 1)}
    return Trial(
        data=path,
        recipe=recipe.name,
        rule=recipe.fusion,
        tuning=parts["tuning"],
        test=parts["test"],
        networks_by_members=list(last_of_family.values()),
        seconds=sum(network.summary.seconds for network in trained.values()),
        weights=weights,
        details=TrialDetails(
            labels=data.dataset.labels,
            networks=[spec.name for spec in voters],
            seconds_each=[trained[spec].summary.seconds for spec in voters],
            paths=[data.dataset.samples[index].path for index in data.parts["test"]],
            preprocessing=data.dataset.preprocessing,
        ),
    )


def make_folds(listing: Listing, count: int, reading: Reading | None = None) -> dict[str, Listing]:
    """The user's own folds, or else their test split, or else `count` stratified folds."""
    # A given test split is never learned from, so it takes no part in folds.
    samples = tuple(sample for sample in listing.samples if sample.split != "test")
    given = [sample.fold for sample in samples]
    if any(given) and not all(given):
        raise DataError(f"{samples[given.index(None)].path} has no fold, though other rows do")
    if not any(given) and len(samples) < len(listing.samples):
        return {"test": listing}
    folds = (
        [str(fold) for fold in given]
        if any(given)
        else _stratified(samples, count, reading or Reading())
    )

    def testing(name: str) -> Listing:
        marked = (
            dataclasses.replace(sample, split="test" if fold == name else "train")
            for sample, fold in zip(samples, folds, strict=True)
        )
        return dataclasses.replace(listing, samples=tuple(marked))

    return {name: testing(name) for name in sorted(set(folds))}


def _stratified(samples: tuple[Sample, ...], count: int, reading: Reading) -> list[str]:
    """Groups and copies stay together. Hashes decide, so renaming files changes nothing."""
    labels = [sample.label for sample in samples]
    groups = [
        sample.group_key or (hash_file(sample.path) if sample.path.is_file() else "")
        for sample in samples
    ]
    if len(set(linked := _with_near_duplicates(samples, groups, reading))) >= count:
        groups = linked
    if min(len(set(groups)), max(Counter(labels).values())) < count:
        raise DataError(f"there are too few images or groups for {count} folds; lower --folds")
    folds = [""] * len(samples)
    splitter = StratifiedGroupKFold(count)
    for number, (_, tested) in enumerate(splitter.split(labels, labels, groups), 1):
        for index in tested:
            folds[index] = str(number)
    return folds


def _with_near_duplicates(
    samples: Sequence[Sample], groups: list[str], reading: Reading
) -> list[str]:
    """The groups, with one name for those that near-duplicates join."""
    small = Preprocessing(height=_LIKENESS_SIDE, width=_LIKENESS_SIDE, reading=reading)
    named = [dataclasses.replace(s, group=group) for s, group in zip(samples, groups, strict=True)]
    with closing(PixelCache(Path(tempfile.gettempdir()), small.height, small.width)) as cache:
        images = link_near_duplicates(decode_all(named, small, cache, None)[1], cache.pixels_of)
    joined: dict[str, str] = {}
    for cluster in find_clusters(images):
        names = {image.sample.group or "" for image in cluster}
        joined |= dict.fromkeys(names, min(names))
    return [joined.get(group, group) for group in groups]
