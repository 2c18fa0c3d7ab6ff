"""Trains a list of networks: skips those with checkpoints, and gives the others their time."""

import json
import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from polyvote.common.cluster import connected
from polyvote.common.errors import StorageError
from polyvote.training.checkpoints import TrainedNetwork, TrainingSummary
from polyvote.training.hardware import Hardware
from polyvote.training.loop import Duration
from polyvote.training.progress import Progress
from polyvote.training.recipes import Entry, NetworkSpec, Recipe, plan_networks
from polyvote.training.scheduling.budget import TimeBudget
from polyvote.training.scheduling.costs import CostModel
from polyvote.training.scheduling.executor import Executor, LocalExecutor, Resources, TaskProgress
from polyvote.training.scheduling.mix import MixPlanner, features_suit
from polyvote.training.trainer import Task, Trainer
from polyvote.training.wording import count, some

# Timing the machine takes a few steps, which only a run of more than this many can spare.
_LONG_RUN_STEPS = 100
_MAX_MIX_EPOCHS = 24  # on a fast machine, the time limit would ask for thousands
_MIX_FILE = "mix"


@contextmanager
def open_executor(
    resources: Resources, networks: list[NetworkSpec], home: Path, progress: Progress
) -> Iterator[Executor]:
    """`networks` says how thinly a cluster's cores are to be spread."""
    with connected(resources.ray, home) if resources.ray else nullcontext():
        executor: Executor
        if resources.ray:
            from polyvote.training.scheduling.ray_executor import RayExecutor

            executor = RayExecutor(resources, len({each.family for each in networks}), progress)
        else:
            executor = LocalExecutor(resources.device)
        if executor.hardware.fallback:
            progress.note(f"Using the CPU: {executor.hardware.fallback}.")
        yield executor


def train_networks(
    networks: list[NetworkSpec],
    trainer: Trainer,
    executor: Executor,
    costs: CostModel,
    progress: Progress,
    *,
    stage: str,
    export: bool,
    budget: TimeBudget | None = None,
) -> dict[NetworkSpec, TrainedNetwork]:
    """All of them, resumed or new and in the order given, but for any that time did not allow."""
    keys = {spec: trainer.key(spec) for spec in networks}
    trained, missing = trainer.find_checkpoints(networks)
    _note_resumed([each for each in networks if keys[each] in trained], progress)
    if missing:
        budget = budget and budget.after(_spent(trained.values(), executor))
        work = _announce(missing, trainer, executor, costs, budget, export, progress, stage)
        has_member = any(each.summary.member for each in trained.values())
        bar = TaskProgress(progress, stage, work)
        new = _run(missing, trainer, executor, costs, budget, bar, export, has_member)
        trained |= {keys[spec]: network for spec, network in new.items()}
    return {spec: trained[key] for spec, key in keys.items() if key in trained}


def train_mix(
    planner: MixPlanner,
    seed: int,
    trainer: Trainer,
    executor: Executor,
    budget: TimeBudget,
    progress: Progress,
) -> tuple[Recipe, dict[NetworkSpec, TrainedNetwork]]:
    """The frozen members first, planning the rest again after each. Returns the last plan too."""
    plan, trained = _resume_mix(planner.recipe, seed, trainer)
    _note_resumed(list(trained), progress)
    budget = replace(budget.after(_spent(trained.values(), executor)), max_epochs=_MAX_MIX_EPOCHS)
    costs, announced = planner.costs, set[NetworkSpec]()
    while True:
        suited = features_suit(trained.values(), trainer.data)
        plan = planner.plan(plan.entries(plan.mix, len(trained)), budget, suited=suited)
        if not (rest := plan_networks(plan, seed)[len(trained) :]):
            return plan, trained
        trainer.checkpoints.write(_MIX_FILE, json.dumps(plan.mix).encode())
        fetching = time.monotonic()
        trainer.backbones.prepare(rest)
        if not budget.fill:  # a slow download must not cost the ensemble its members
            budget = replace(budget, started=budget.started + time.monotonic() - fetching)
        if not announced.issuperset(rest):
            stage = "Planned again" if announced else "Training"
            _announce(rest, trainer, executor, costs, budget, True, progress, stage)
            announced = set(rest)
        group = [spec for spec in rest if spec.is_frozen][: executor.workers] or rest
        trainer.data.add_sizes((spec.settings.size for spec in group), trainer.checkpoints.folder)
        stage = f"Training {some([spec.name for spec in group])}"
        bar = TaskProgress(progress, stage, {spec: costs.seconds([spec]) for spec in group})
        new = _run(group, trainer, executor, costs, budget, bar, True, bool(trained))
        trained |= {spec: new[spec] for spec in group if spec in new}
        if len(new) < len(group):
            return plan, trained


def _resume_mix(
    recipe: Recipe, seed: int, trainer: Trainer
) -> tuple[Recipe, dict[NetworkSpec, TrainedNetwork]]:
    """An interrupted run's last plan, and those of its first members that were finished."""
    trained: dict[NetworkSpec, TrainedNetwork] = {}
    if (saved := trainer.checkpoints.folder / _MIX_FILE).is_file():
        recipe = recipe.with_mix([Entry.parse(each) for each in json.loads(saved.read_bytes())])
        for spec in plan_networks(recipe, seed):
            if not (network := trainer.checkpoints.load(trainer.key(spec))):
                break
            trained[spec] = network
    return recipe, trained


def _note_resumed(networks: list[NetworkSpec], progress: Progress) -> None:
    if names := [each.name for each in networks]:
        progress.note(f"Resuming: {some(names, 9)} finished in an earlier run.")


def _spent(networks: Iterable[TrainedNetwork], executor: Executor) -> float:
    return sum(each.summary.seconds for each in networks) / executor.workers


def _run(
    missing: list[NetworkSpec],
    trainer: Trainer,
    executor: Executor,
    costs: CostModel,
    budget: TimeBudget | None,
    bar: TaskProgress,
    export: bool,
    has_member: bool,
) -> dict[NetworkSpec, TrainedNetwork]:
    deadline = budget.deadline() if budget else math.inf
    copies = _copy_perturbations(missing, trainer)
    trained: dict[NetworkSpec, TrainedNetwork] = {}
    # One at a time where possible, so that each is planned with the time that is really left.
    for group in [missing] if executor.queues_tasks else [[each] for each in missing]:
        done = {spec: network.summary for spec, network in trained.items()}
        durations = _durations(group, missing, done, costs, budget, has_member)
        tasks = [
            Task(spec, duration, export and spec.votes, copies[trainer.key(spec)])
            for spec, duration in durations.items()
        ]
        for spec, network in executor.run(trainer, tasks, bar, deadline, has_member):
            trained[spec] = network
            has_member = has_member or bool(network.summary.member)
            bar.update(spec, 1)
            costs.profiler.observe(spec.settings, network.summary)
            _report(spec, network.summary, executor.hardware, bar.note)
        if len(tasks) < len(group):
            break
    if skipped := len(missing) - len(trained):
        bar.note(f"Time is up, with {count(skipped, 'network')} not trained.")
    return trained


def _durations(
    group: list[NetworkSpec],
    missing: list[NetworkSpec],
    done: dict[NetworkSpec, TrainingSummary],
    costs: CostModel,
    budget: TimeBudget | None,
    has_member: bool,
) -> dict[NetworkSpec, Duration]:
    """How long each of the group trains, up to the first for which there is no time."""
    if not budget:
        return {spec: Duration(spec.epochs, steps=spec.steps) for spec in group}
    queue_of = {each: queue for queue in costs.worker_queues(missing) for each in queue}
    last, durations = next(reversed(done.items()), None), {}
    for spec in group:
        others = [each for each in queue_of[spec] if each != spec and each not in done]
        if not (duration := budget.duration([spec, *others], costs, last, optional=has_member)):
            break
        durations[spec] = duration
    return durations


def _copy_perturbations(networks: list[NetworkSpec], trainer: Trainer) -> dict[str, frozenset[str]]:
    """By a parent's key, the perturbations of its copies among `networks`."""
    found: dict[str, frozenset[str]] = defaultdict(frozenset)
    for each in networks:
        if each.parent:
            found[trainer.key(each.parent)] |= {each.settings.perturbation}
    return found


def _announce(
    networks: list[NetworkSpec],
    trainer: Trainer,
    executor: Executor,
    costs: CostModel,
    budget: TimeBudget | None,
    export: bool,
    progress: Progress,
    stage: str,
) -> dict[NetworkSpec, float]:
    """Say what they are, and the time and disk that they need. Returns each one's share of it."""
    kinds = dict.fromkeys(
        f"{'frozen ' * each.is_frozen}{each.settings.architecture} at {each.settings.size} px"
        for each in networks
    )
    progress.note(
        f"{stage}: {count(len(networks), 'network')} to train ({', '.join(kinds)}), on {executor}."
    )
    frozen, folder = [each for each in networks if each.is_frozen], trainer.checkpoints.folder
    steps = sum(
        each.images_shown(costs.train_images) / each.settings.batch_size for each in networks
    )
    steps += sum(each.views * costs.images / each.settings.batch_size for each in frozen)
    if not budget and steps < _LONG_RUN_STEPS:
        return {each: each.passes + 0.5 for each in networks}

    seconds = costs.seconds(costs.longest_queue(networks))
    if budget:
        stretched = budget.fill and len(frozen) < len(networks)
        seconds = min(math.inf if stretched else seconds, max(0, budget.left()))
    # A parent's weights are kept for its copies. An export is written, and then registered.
    files = [*{each.parent for each in networks if each.parent}, *networks * 2 * export]
    disk = sum(costs.profile(each).file_bytes for each in files)
    progress.note(
        f"That needs about {timedelta(seconds=round(seconds))} and {disk / 1e9:.1f} GB of disk."
        + " The plan fits the time, which --time-limit changes." * bool(budget)
    )
    if disk > (free := shutil.disk_usage(folder).free):
        raise StorageError(f"only {free / 1e9:.1f} GB are free in {folder}")
    return {each: costs.seconds([each]) for each in networks}


def _report(
    spec: NetworkSpec, summary: TrainingSummary, expected: Hardware, note: Callable[[str], None]
) -> None:
    if summary.fallback and not expected.fallback:
        note(f"Member {spec.name}'s worker used the CPU: {summary.fallback}.")
    details: dict[str, Any] = summary.details
    frozen = f"frozen through {layer}" if (layer := details["frozen_through"]) else "nothing frozen"
    how = f"{details['epochs']} epochs, {frozen}"
    if spec.is_frozen:
        how = f"frozen, with a head fitted to {details['views']:.2g} times the images"
        how = "frozen, with a new head" if details["views"] == 1 else how
    checked = ", and its export matches PyTorch" if summary.member else ""
    note(f"Member {spec.name} is trained ({how}){checked}.")
