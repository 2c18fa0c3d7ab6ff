"""The main job: from labelled files to a registered version."""

import dataclasses
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from polyvote.common.files import hash_bytes
from polyvote.common.records import check_name
from polyvote.engines import REFERENCE
from polyvote.images import Reading
from polyvote.models.gate import MIN_IMAGES
from polyvote.models.manifest import Bundle, Manifest, TrainingRecord
from polyvote.registry import Registry, storage_errors
from polyvote.training.assembly import assemble, probes
from polyvote.training.cores import limited_cores
from polyvote.training.datasets import Listing, Part, list_samples
from polyvote.training.datasets.splits import SET_ASIDE
from polyvote.training.hardware import Hardware
from polyvote.training.material import Intake, Material, open_material
from polyvote.training.plans import Planned, plan_networks
from polyvote.training.progress import Progress
from polyvote.training.quantising import attach_int8
from polyvote.training.recipes import Recipe
from polyvote.training.repeating import repeating_flags, settings_as_trained
from polyvote.training.scheduling.budget import Budget
from polyvote.training.scheduling.costs import Costs
from polyvote.training.scheduling.crew import Where, hire
from polyvote.training.scheduling.making import Making
from polyvote.training.trainer import Blueprints, Trainer
from polyvote.training.workspace import Finished, Workspace, open_workspace

_INT8_SHARE = 0.1  # of a time limit, at most


@dataclass(frozen=True)
class Job:
    data: Path
    name: str
    recipe: Recipe
    seed: int = 0
    reading: Reading = field(default_factory=Reading)
    where: Where = field(default_factory=Where)
    skip_bad: bool = False
    promote: bool = False
    int8: bool = True
    time_limit_s: float | None = None
    fixed: frozenset[str] = frozenset()
    """Settings that the user named, which a time limit leaves as they are."""
    started: float = field(default_factory=time.monotonic)


def train(job: Job, registry: Registry, progress: Progress) -> Manifest:
    with limited_cores(job.where.cores):
        return _train(job, registry, progress)


def _train(job: Job, registry: Registry, progress: Progress) -> Manifest:
    # Whatever can be found wanting is looked at before the hours of training, not after.
    check_name(job.name)
    REFERENCE.precisions()
    listing = list_samples(job.data)
    registry.check_store()
    wished = plan_networks(job.recipe, job.seed)
    blueprints = Blueprints(wished)
    blueprints.check_freezing(wished)
    folder = registry.home / "runs" / _run_name(job)
    with (
        hire(job.where, wished, registry.home, progress) as crew,
        storage_errors(registry.home),
        open_workspace(folder, progress) as space,
    ):
        costs = Costs(blueprints, crew, space, *_guess_counts(listing))
        recipe, budget, int8 = _plan(job, costs, crew.hardware, space, progress)
        sizes = {planned.settings.size for planned in plan_networks(recipe, job.seed)}
        intake = Intake(job.reading, job.skip_bad, registry.home)
        known = cast(dict[str, Part], registry.placements(job.name))
        with open_material(listing, sizes, intake, progress, known=known) as material:
            progress.note(material.summary())
            costs.learned, costs.held_out = material.counts
            trainer = Trainer(material, blueprints, crew.hardware, space)
            making = Making(trainer, crew, costs, progress, "Training", export=True, budget=budget)
            recipe, made = _make_networks(job, recipe, making)
            bundle = _bundle(job, recipe, made, trainer)
            tuning, check = (probes(made.values(), material, part) for part in SET_ASIDE)
        placements = dict(zip(material.dataset.file_hashes, material.dataset.parts, strict=True))
        manifest = registry.add_version(bundle, placements=placements)
    try:
        if int8 and not manifest.guesses:
            deadline = job.started + (job.time_limit_s or math.inf) * (1 - _INT8_SHARE / 2)
            if variant := attach_int8(registry, [manifest], tuning, check, progress, deadline):
                progress.note(f"Variant {variant}.")
    except BaseException:
        progress.note(_without_int8(manifest, registry))
        raise
    # Only now, or a running server would load the version without it.
    if job.promote:
        registry.promote(manifest)
    return manifest


def _without_int8(manifest: Manifest, registry: Registry) -> str:
    name = manifest.reference
    if registry.describe(manifest.name).aliases.get("live") == manifest.version:
        status = "It is live, as the first version of its name"
    else:
        status = f"It was not promoted; to serve it, run `polyvote ensembles promote {name}`"
    return f"{name} is registered without int8, which `polyvote optimize` builds. {status}."


def _make_networks(
    job: Job, recipe: Recipe, making: Making
) -> tuple[Recipe, dict[Planned, Finished]]:
    """The networks of the plan that time allowed, and more if the plan has left time over."""
    key, budget, note = making.trainer.key, making.budget, making.progress.note
    networks = plan_networks(recipe, job.seed)
    finished = making.make(networks)
    if budget and all(key(each) in finished for each in networks):
        recipe = budget.extended(job.recipe, recipe, making.costs)
        if more := plan_networks(recipe, job.seed)[len(networks) :]:
            finished |= dataclasses.replace(making, stage="Training more").make(more)
            networks += more
    made = {each: finished[key(each)] for each in networks if key(each) in finished}
    if budget:
        flags = repeating_flags(recipe, {each: own.facts for each, own in made.items()})
        note(f"To repeat this plan, train with `{flags}` and no time limit.")
    return recipe, made


def _plan(
    job: Job, costs: Costs, hardware: Hardware, space: Workspace, progress: Progress
) -> tuple[Recipe, Budget | None, bool]:
    """The recipe as the time allows it, the time for training, and whether int8 is to follow."""
    int8 = job.int8 and hardware.device == "cpu"
    if not (seconds := job.time_limit_s or job.recipe.usual_time_s):
        return job.recipe, None, int8
    budget = Budget(seconds, job.started, bool(job.time_limit_s), job.fixed)
    # Another plan, for other workers, would have no use for the networks that are finished.
    kept = space.folder / f"plan-for-{costs.learned}"
    if space.has_networks() and kept.is_file():
        planned = Recipe.model_validate_json(kept.read_bytes())
        recipe = planned.model_copy(update={"fusion": job.recipe.fusion})
    else:
        recipe = budget.plan(job.recipe, costs)
        space.write(kept.name, recipe.model_dump_json().encode())
    if int8 and budget.fill and costs.held_out >= 2 * MIN_IMAGES:
        needed = costs.int8_seconds(plan_networks(recipe, job.seed))
        int8, budget = _make_room_for_int8(budget, needed, progress)
    return recipe, budget, int8


def _bundle(job: Job, recipe: Recipe, made: dict[Planned, Finished], trainer: Trainer) -> Bundle:
    members = {trainer.key(each): own for each, own in made.items() if each.votes}
    settings = settings_as_trained(recipe, {each: own.facts for each, own in made.items()})
    record = _record(job, settings, trainer.material, trainer.hardware)
    return assemble(job.name, members, recipe.fusion, record, trainer.material, trainer.space)


def _make_room_for_int8(budget: Budget, seconds: float, progress: Progress) -> tuple[bool, Budget]:
    if seconds <= _INT8_SHARE * budget.seconds:
        return True, dataclasses.replace(budget, seconds=budget.seconds - seconds)
    progress.note("int8 would take too much of the time limit; `polyvote optimize` builds it.")
    return False, budget


def _run_name(job: Job) -> str:
    """The same for runs that can use each other's networks."""
    # Under a time limit, how long a member trains depends on how many there are.
    timed = job.time_limit_s or job.recipe.usual_time_s
    settings = job.recipe.model_dump(exclude={"fusion"} if timed else {"fusion", "members"})
    return f"{job.name}-{hash_bytes(repr((settings, job.seed, job.time_limit_s)).encode())[:12]}"


def _guess_counts(listing: Listing) -> tuple[int, int]:
    """Images to learn from and held out, for choosing the size before any are decoded."""
    splits = [sample.split for sample in listing.samples]
    learned = round((splits.count("train") + splits.count(None)) * (1 if "val" in splits else 0.8))
    return max(1, learned), len(splits) - learned


def _record(
    job: Job, settings: dict[str, Any], material: Material, hardware: Hardware
) -> TrainingRecord:
    return TrainingRecord(
        recipe=job.recipe.name,
        seed=job.seed,
        settings=_without_folders(settings) | {"time_limit_s": job.time_limit_s},
        data_fingerprint=material.dataset.fingerprint,
        images={part: len(found) for part, found in material.parts.items()},
        device=hardware.device,
        precision=hardware.precision,
        seconds=round(time.monotonic() - job.started, 1),
    )


def _without_folders(value: Any) -> Any:
    """An export should not give away the folders of the machine that trained it."""
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_folders(each) for each in value]
    return Path(value).name if str(value).endswith(".safetensors") else value
