"""From labelled files to a registered version: plan, load, train, fit, register."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from polyvote.common.arrays import Pixels
from polyvote.common.errors import NotFoundError, TrainingError
from polyvote.common.files import hash_bytes
from polyvote.common.records import Reference, check_name
from polyvote.engines import REFERENCE
from polyvote.images import Reading
from polyvote.models.gate import MIN_ORIGINALS
from polyvote.models.manifest import Bundle, Manifest
from polyvote.registry import Registry, storage_errors
from polyvote.training.assembly import assemble, probe_images, repeating_flags, training_record
from polyvote.training.checkpoints import Checkpoints, TrainedNetwork, open_checkpoints
from polyvote.training.datasets import AS_FOUND, Listing, ListOptions, Part, Sample, list_samples
from polyvote.training.datasets.corrections import with_feedback
from polyvote.training.datasets.decoding import usual_side
from polyvote.training.datasets.splits import SET_ASIDE
from polyvote.training.datasets.training_data import TrainingData, load_training_data
from polyvote.training.hardware import limited_cores
from polyvote.training.networks import Backbones
from polyvote.training.progress import Progress
from polyvote.training.quantising import attach_int8
from polyvote.training.recipes import NetworkSpec, Recipe, plan_networks
from polyvote.training.scheduling.budget import TimeBudget
from polyvote.training.scheduling.costs import ArithmeticProfiler, CostModel, Profiler
from polyvote.training.scheduling.executor import Executor, Resources
from polyvote.training.scheduling.mix import MixPlanner
from polyvote.training.scheduling.scheduler import open_executor, train_mix, train_networks
from polyvote.training.trainer import Trainer
from polyvote.training.warm_start import WarmStart
from polyvote.training.wording import count

_INT8_SHARE = 0.1  # of a time limit, at most


@dataclass(frozen=True)
class Job:
    """What the user asked for."""

    data: Path
    name: str
    recipe: Recipe
    seed: int = 0
    reading: Reading = field(default_factory=Reading)
    resources: Resources = field(default_factory=Resources)
    skip_bad: bool = False
    listing: ListOptions = AS_FOUND
    feedback: bool = True
    new_labels: tuple[str, ...] = ()
    """Classes that feedback may add to the data set's."""
    warm_start: bool = False
    promote: bool = False
    int8: bool = True
    time_limit_s: float | None = None
    fixed: frozenset[str] = frozenset()
    """Settings that the user named, which a time limit leaves as they are."""
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float | None:
        """What the plan has to fit."""
        return self.time_limit_s or self.recipe.usual_time_s


@dataclass(frozen=True)
class Plan:
    """What the time allows of a job."""

    recipe: Recipe
    budget: TimeBudget | None
    int8: bool
    planner: MixPlanner | None = None
    """Of a mix, which is planned again as its members finish."""


def train(job: Job, registry: Registry, progress: Progress) -> Manifest:
    # Whatever can be found wanting is looked at before the hours of training, not after.
    check_name(job.name)
    REFERENCE.precisions()
    listing = list_samples(job.data, job.listing)
    registry.check_store()
    if job.feedback:
        listing = _with_feedback(job, listing, registry, progress)
    with limited_cores(job.resources.cores):
        manifest, probes = (_refit if job.warm_start else _train)(job, listing, registry, progress)
        if job.promote and not manifest.guesses:
            _require_no_regression(manifest, registry)
        if probes and not manifest.guesses:
            _add_int8(job, manifest, probes, registry, progress)
    # Only now, or a running server would load the version without int8.
    if job.promote:
        registry.promote(manifest)
    return manifest


def _with_feedback(job: Job, listing: Listing, registry: Registry, progress: Progress) -> Listing:
    if not (entries := registry.feedback.entries(job.name)):
        return listing
    files = ((registry.feedback.file(each), str(each.label)) for each in entries)
    sent = [Sample(path, label) for path, label in files if path]
    if missing := len(entries) - len(sent):
        progress.note(
            f"Left out {count(missing, 'feedback image')} that only another machine has; they "
            "reach this one only with --share-probes."
        )
    live = _live(registry, job.name)
    earlier = live.training.feedback_labels if live and live.training else ()
    return with_feedback(listing, sent, {*job.new_labels, *earlier})


def _refit(
    job: Job, listing: Listing, registry: Registry, progress: Progress
) -> tuple[Manifest, list[Pixels]]:
    """As `_train`, but it only gives the live version's members new heads."""
    stored = registry.resolve(Reference(job.name)).bundle
    start = WarmStart(stored)
    with (
        registry.scratch() as scratch,
        load_training_data(
            listing,
            start.sizes,
            progress,
            reading=start.reading,
            skip_bad=job.skip_bad,
            scratch=registry.home,
            known=cast(dict[str, Part], registry.placements(job.name)),
        ) as data,
    ):
        progress.note(data.summary())
        start.require_no_leak(data)
        progress.note(f"Starting from {start.manifest.reference}. {data.folds_summary()}")
        if stored.manifest.has_student:
            progress.note(
                "Its student is left out; `polyvote optimize --distill` trains a new one."
            )
        checkpoints, members = Checkpoints(scratch), start.manifest.members
        voters = {}
        for number, member in enumerate(members):

            def on_step(share: float, done: int = number) -> None:
                progress.update(
                    "Fitting new heads", round(100 * (done + share)), 100 * len(members)
                )

            voters[member.name] = start.refit(member, data, checkpoints, registry.home, on_step)
        bundle = start.assemble(voters, data, checkpoints, time.monotonic() - job.started)
        int8 = job.int8 and "int8" in stored.variants
        return _register(bundle, voters, data, registry, int8=int8)


def _register(
    bundle: Bundle,
    voters: Mapping[str, TrainedNetwork],
    data: TrainingData,
    registry: Registry,
    *,
    int8: bool,
) -> tuple[Manifest, list[Pixels]]:
    """The version, and the tuning and check images that its `int8` variant needs, if any."""
    probes = [probe_images(voters.values(), data, part) for part in SET_ASIDE if int8]
    placements = dict(zip(data.dataset.file_hashes, data.dataset.parts, strict=True))
    return registry.add_version(bundle, placements=placements), probes


def _train(
    job: Job, listing: Listing, registry: Registry, progress: Progress
) -> tuple[Manifest, list[Pixels]]:
    requested = plan_networks(job.recipe, job.seed)
    backbones = Backbones(progress.note)
    if not (job.recipe.mix and job.seconds):  # whose weights are fetched as the plan has room
        backbones.prepare(requested)

    with (
        open_executor(job.resources, requested, registry.home, progress) as executor,
        storage_errors(registry.home),
        open_checkpoints(registry.home / "runs" / _run_name(job), progress) as checkpoints,
    ):
        # 1. Plan. It chooses the size to decode at, so it has only the listing to go by.
        timing = ArithmeticProfiler if job.recipe.mix else Profiler
        profiler = timing(backbones, executor, checkpoints)
        expected = CostModel(profiler, executor.workers, *_expected_counts(listing))
        plan = _plan(job, listing, expected, executor.hardware.device, checkpoints, progress)

        # 2. Load.
        with load_training_data(
            listing,
            {spec.settings.size for spec in plan_networks(plan.recipe, job.seed)},
            progress,
            reading=job.reading,
            skip_bad=job.skip_bad,
            scratch=registry.home,
            known=cast(dict[str, Part], registry.placements(job.name)),
        ) as data:
            progress.note(data.summary())
            if any(spec.settings.head == "ridge" for spec in requested):
                progress.note(data.folds_summary())

            # 3. Train.
            trainer = Trainer(data, backbones, executor.hardware, checkpoints, registry.home)
            costs = CostModel(profiler, executor.workers, *data.counts)
            recipe, trained = _train_members(job, plan, trainer, executor, costs, progress)

            # 4. Fit the fusion, the calibration and early exit, and measure the result.
            seconds = time.monotonic() - job.started
            record = training_record(recipe, trained, trainer, job.seed, job.time_limit_s, seconds)
            voters = {trainer.key(spec): each for spec, each in trained.items() if spec.votes}
            bundle = assemble(job.name, voters, recipe.fusion, record, data, checkpoints)

            # 5. Register.
            return _register(bundle, voters, data, registry, int8=plan.int8)


def _plan(
    job: Job,
    listing: Listing,
    costs: CostModel,
    device: str,
    checkpoints: Checkpoints,
    progress: Progress,
) -> Plan:
    # Of a mix, int8 would speed up only the ResNets, which are a small share of its work.
    int8 = job.int8 and device == "cpu" and not job.recipe.mix
    if not (seconds := job.seconds):
        return Plan(job.recipe, None, int8)

    budget = TimeBudget(seconds, job.started, bool(job.time_limit_s), job.fixed)
    if job.recipe.mix:
        side = usual_side(listing.samples, job.reading, job.recipe.size)
        planner = MixPlanner(job.recipe, costs, job.fixed, side)
        return Plan(planner.plan([], budget), budget, int8, planner)
    # Another plan, for other workers, would have no use for the networks that are finished.
    saved = checkpoints.folder / f"plan-for-{costs.train_images}"
    if checkpoints.has_networks() and saved.is_file():
        earlier = Recipe.model_validate_json(saved.read_bytes())
        recipe = earlier.model_copy(update={"fusion": job.recipe.fusion})
    else:
        recipe = budget.plan(job.recipe, costs)
        checkpoints.write(saved.name, recipe.model_dump_json().encode())

    if int8 and budget.fill and costs.held_out_images >= 2 * MIN_ORIGINALS:
        needed = costs.int8_seconds(plan_networks(recipe, job.seed))
        if needed <= _INT8_SHARE * seconds:
            return Plan(recipe, dataclasses.replace(budget, seconds=seconds - needed), int8=True)
        progress.note("int8 would take too much of the time limit; `polyvote optimize` builds it.")
        return Plan(recipe, budget, int8=False)
    return Plan(recipe, budget, int8)


def _train_members(
    job: Job, plan: Plan, trainer: Trainer, executor: Executor, costs: CostModel, progress: Progress
) -> tuple[Recipe, dict[NetworkSpec, TrainedNetwork]]:
    """The networks of the plan that time allowed, and more if the plan has left time over."""
    recipe, budget = plan.recipe, plan.budget

    def run(networks: list[NetworkSpec], stage: str) -> dict[NetworkSpec, TrainedNetwork]:
        return train_networks(
            networks, trainer, executor, costs, progress, stage=stage, export=True, budget=budget
        )

    if budget and plan.planner:
        planner = dataclasses.replace(plan.planner, costs=costs)
        recipe, trained = train_mix(planner, job.seed, trainer, executor, budget, progress)
    else:
        networks = plan_networks(recipe, job.seed)
        trained = run(networks, "Training")
        if budget and len(trained) == len(networks):
            recipe = budget.extended(job.recipe, recipe, costs)
            trained |= run(plan_networks(recipe, job.seed)[len(networks) :], "Training more")
    if budget:
        flags = repeating_flags(recipe, trained)
        progress.note(f"To repeat this plan, train with `{flags}` and no time limit.")
    return recipe, trained


def _live(registry: Registry, name: str) -> Manifest | None:
    with contextlib.suppress(NotFoundError):
        return registry.look_up(Reference(name)).bundle.manifest
    return None


def _require_no_regression(new: Manifest, registry: Registry) -> None:
    """A name keeps its splits, so its versions are checked on much the same images."""
    live = _live(registry, new.name)
    if not (live and set(live.labels) == set(new.labels) and "check" in live.metrics):
        return
    ours, theirs = new.metrics["check"], live.metrics["check"]
    if ours.accuracy_interval[1] < theirs.accuracy_interval[0]:
        raise TrainingError(
            f"{new.reference} is registered, but it is clearly worse than the live version, so it "
            f"was not promoted: it gets {ours.accuracy:.1%} of {ours.images:,} check images right, "
            f"and {live.reference} got {theirs.accuracy:.1%} of {theirs.images:,}. To serve it all "
            f"the same, run `polyvote ensembles promote {new.reference}`."
        )


def _add_int8(
    job: Job,
    manifest: Manifest,
    probes: list[Pixels],
    registry: Registry,
    progress: Progress,
) -> None:
    tuning, check = probes
    deadline = job.started + (job.time_limit_s or math.inf) * (1 - _INT8_SHARE / 2)
    try:
        if variant := attach_int8(registry, [manifest], tuning, check, progress, deadline):
            progress.note(f"Variant {variant}.")
    except BaseException:
        name = manifest.reference
        if registry.is_live(manifest):
            status = "It is live, as the first version of its name"
        else:
            status = f"It was not promoted; to serve it, run `polyvote ensembles promote {name}`"
        progress.note(
            f"{name} is registered without int8, which `polyvote optimize` builds. {status}."
        )
        raise


def _run_name(job: Job) -> str:
    """The same for runs that can use each other's networks."""
    # Under a time limit, how long a member trains depends on how many there are.
    settings = job.recipe.model_dump(exclude={"fusion"} if job.seconds else {"fusion", "members"})
    return f"{job.name}-{hash_bytes(repr((settings, job.seed, job.time_limit_s)).encode())[:12]}"


def _expected_counts(listing: Listing) -> tuple[int, int]:
    """Of the images to learn from and those held out, before any are decoded and split."""
    splits = [sample.split for sample in listing.samples]
    train = round((splits.count("train") + splits.count(None)) * (1 if "val" in splits else 0.8))
    return max(1, train), len(splits) - train
