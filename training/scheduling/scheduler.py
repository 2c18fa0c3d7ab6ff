"""Trains a list of networks: skips those with checkpoints, and gives the others their time."""

import math
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

from polyvote.common.cluster import connected
from polyvote.common.errors import StorageError
from polyvote.training.checkpoints import TrainedNetwork, TrainingSummary
from polyvote.training.hardware import Hardware
from polyvote.training.loop import Duration
from polyvote.training.progress import Progress
from polyvote.training.recipes import NetworkSpec
from polyvote.training.scheduling.budget import TimeBudget
from polyvote.training.scheduling.costs import CostModel
from polyvote.training.scheduling.executor import Executor, LocalExecutor, Resources, TaskProgress
from polyvote.training.trainer import Task, Trainer
from polyvote.training.wording import count, some

# Timing the machine takes a few steps, which only a run of more than this many can spare.
_LONG_RUN_STEPS = 100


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
    if trained:
        names = [each.name for each in networks if keys[each] in trained]
        progress.note(f"Resuming: {some(names, 9)} finished in an earlier run.")

    if not missing:
        return {spec: trained[key] for spec, key in keys.items()}

    spent = sum(each.summary.seconds for each in trained.values()) / executor.workers
    budget = budget and budget.after(spent)
    deadline = budget.deadline() if budget else math.inf
    kinds = {f"{each.settings.architecture} at {each.settings.size} px" for each in missing}
    progress.note(
        f"{stage}: {count(len(missing), 'network')} to train "
        f"({', '.join(sorted(kinds))}), on {executor}."
    )
    work = _estimate(missing, costs, budget, trainer.checkpoints.folder, export, progress)
    bar, copies = TaskProgress(progress, stage, work), _copy_perturbations(missing, trainer)

    done: dict[NetworkSpec, TrainingSummary] = {}
    # One at a time where possible, so that each is planned with the time that is really left.
    for group in [missing] if executor.queues_tasks else [[each] for each in missing]:
        has_member = any(each.summary.member for each in trained.values())
        durations = _durations(group, missing, done, costs, budget, has_member)
        tasks = [
            Task(spec, duration, export and spec.votes, copies[keys[spec]])
            for spec, duration in durations.items()
        ]
        for spec, network in executor.run(trainer, tasks, bar, deadline, has_member):
            trained[keys[spec]], done[spec] = network, network.summary
            bar.update(spec, 1)
            costs.profiler.observe(spec.settings, network.summary)
            _report(spec, network.summary, executor.hardware, progress)
        if len(tasks) < len(group):
            break
    if skipped := len(missing) - len(done):
        progress.note(f"Time is up, with {count(skipped, 'network')} not trained.")
    return {spec: trained[key] for spec, key in keys.items() if key in trained}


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


def _estimate(
    networks: list[NetworkSpec],
    costs: CostModel,
    budget: TimeBudget | None,
    folder: Path,
    export: bool,
    progress: Progress,
) -> dict[NetworkSpec, float]:
    """Say how much time and disk they need. Returns each network's share of the work."""
    steps = sum(
        each.images_shown(costs.train_images) / each.settings.batch_size for each in networks
    )
    if not budget and steps < _LONG_RUN_STEPS:
        return {each: each.passes + 0.5 for each in networks}

    seconds = costs.seconds(costs.longest_queue(networks))
    if budget:
        progress.note(
            "Size, members and epochs are planned to fit the time; --time-limit changes it."
        )
        seconds = min(math.inf if budget.fill else seconds, max(0, budget.left()))
    # A parent's weights are kept for its copies. An export is written, and then registered.
    files = [*{each.parent for each in networks if each.parent}, *networks * 2 * export]
    disk = sum(costs.profile(each).file_bytes for each in files)
    progress.note(
        f"That needs about {timedelta(seconds=round(seconds))} and {disk / 1e9:.1f} GB of disk."
    )
    if disk > (free := shutil.disk_usage(folder).free):
        raise StorageError(f"only {free / 1e9:.1f} GB are free in {folder}")
    return {each: costs.seconds([each]) for each in networks}


def _report(
    spec: NetworkSpec, summary: TrainingSummary, expected: Hardware, progress: Progress
) -> None:
    if summary.fallback and not expected.fallback:
        progress.note(f"Member {spec.name}'s worker used the CPU: {summary.fallback}.")
    layer = summary.details["frozen_through"]
    frozen = f"frozen through {layer}" if layer else "nothing frozen"
    checked = ", and its export matches PyTorch" if summary.member else ""
    how = f"{summary.details['epochs']} epochs, {frozen}"
    progress.note(f"Member {spec.name} is trained ({how}){checked}.")
