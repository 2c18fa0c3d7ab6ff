"""The main job: from labelled files to a registered version."""

import functools
import math
import shutil
import time
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from polyvote.engines import REFERENCE
from polyvote.errors import StorageError
from polyvote.hashes import hash_bytes
from polyvote.images import Reading
from polyvote.manifest import Bundle, Manifest, TrainingRecord
from polyvote.names import check_name
from polyvote.options import Device
from registry import Registry, storage_errors
from training.assembly import assemble
from training.budget import Budget
from training.costs import Costs
from training.datasets import Listing, Part, list_samples
from training.datasets.wording import count, some
from training.fitting import Length
from training.hardware import set_up_hardware
from training.material import Intake, Material, open_material
from training.plans import Planned, plan_networks
from training.progress import Progress
from training.recipes import Recipe
from training.trainer import Blueprints, Trainer
from training.workspace import Facts, Finished, Workspace, open_workspace

# Timing the machine takes a few steps, which only a run of more than this many can spare.
_LONG_RUN_STEPS = 100


@dataclass(frozen=True)
class Job:
    data: Path
    name: str
    recipe: Recipe
    seed: int = 0
    reading: Reading = field(default_factory=Reading)
    device: Device = "auto"
    skip_bad: bool = False
    promote: bool = False
    time_limit_s: float | None = None
    fixed: frozenset[str] = frozenset()
    """Settings that the user named, which a time limit leaves as they are."""
    started: float = field(default_factory=time.monotonic)


def train(job: Job, registry: Registry, progress: Progress) -> Manifest:
    # Whatever can be found wanting is looked at before the hours of training, not after.
    check_name(job.name)
    REFERENCE.precisions()
    listing = list_samples(job.data)
    what = job.recipe.model_dump(exclude={"members"}), job.seed, job.time_limit_s
    folder = registry.home / "runs" / f"{job.name}-{hash_bytes(repr(what).encode())[:12]}"
    with storage_errors(registry.home), open_workspace(folder, progress) as space:
        run = _Run(job, listing, space, progress)
        intake = Intake(job.reading, job.skip_bad, registry.home)
        known = cast(dict[str, Part], registry.placements(job.name))
        sizes = {planned.settings.size for planned in run.networks}
        with open_material(listing, sizes, intake, progress, known=known) as material:
            bundle = run.train(material)
            placements = dict(
                zip(material.dataset.file_hashes, material.dataset.parts, strict=True)
            )
        return registry.add_version(bundle, promote=job.promote, placements=placements)


class _Run:
    def __init__(self, job: Job, listing: Listing, space: Workspace, progress: Progress) -> None:
        self._job, self._space, self._progress = job, space, progress
        self._hardware, self._blueprints = (
            set_up_hardware(job.device),
            Blueprints(plan_networks(job.recipe, job.seed)),
        )
        # The size must be chosen before the images are decoded, so these counts are a guess.
        splits = [sample.split for sample in listing.samples]
        learned = (splits.count("train") + splits.count(None)) * (1 if "val" in splits else 0.8)
        counts = max(1, round(learned)), len(splits) - round(learned)
        self._costs = Costs(self._blueprints, self._hardware, space, *counts)
        seconds = job.time_limit_s or job.recipe.usual_time_s
        self._budget = (
            Budget(seconds, job.started, bool(job.time_limit_s), job.fixed) if seconds else None
        )
        self._recipe = self._budget.plan(job.recipe, self._costs) if self._budget else job.recipe
        self.networks = plan_networks(self._recipe, job.seed)

    def train(self, material: Material) -> Bundle:
        trainer = Trainer(material, self._blueprints, self._hardware, self._space)
        finished, missing = trainer.take_stock(self.networks)
        if finished:
            names = [each.name for each in self.networks if trainer.key(each) in finished]
            self._progress.note(f"Resuming: {some(names, 9)} finished in an earlier run.")
        finished |= self._make(trainer, missing, self._announce(material, missing))
        keys = (trainer.key(each) for each in self.networks if each.votes)
        members = {key: finished[key] for key in keys if key in finished}
        record = self._record(material)
        return assemble(self._job.name, members, self._recipe.fusion, record, material, self._space)

    def _make(
        self, trainer: Trainer, networks: list[Planned], shares: list[float]
    ) -> dict[str, Finished]:
        def report(index: int, share: float) -> None:
            done, detail = (
                sum(shares[:index]) + share * shares[index],
                f"{index + 1} of {len(networks)}",
            )
            self._progress.update("Training", done, sum(shares), f"network {detail}")

        finished: dict[str, Finished] = {}
        last: tuple[Planned, Facts] | None = None
        for index, planned in enumerate(networks):
            length: Length | None = Length(planned.epochs)
            if self._budget:
                length = self._budget.length(networks[index:], self._costs, last)
            if length is None:
                self._progress.note(
                    f"Time is up, with {len(networks) - index} network(s) not made."
                )
                break
            report(index, 0)
            made = trainer.make(
                planned, length, functools.partial(report, index), export=planned.votes
            )
            finished[trainer.key(planned)], last = made, (planned, made.facts)
            epochs = made.facts.details["epochs"]
            checked = ", and its export matches PyTorch" if planned.votes else ""
            self._progress.note(f"Member {planned.name} is trained ({epochs} epochs){checked}.")
        return finished

    def _announce(self, material: Material, networks: list[Planned]) -> list[float]:
        """Say what is to be made and what it needs. Returns each network's share of the work."""
        costs, note = self._costs, self._progress.note
        costs.learned, costs.held_out = len(material.parts["train"]), len(material.held_out)
        parts = [f"{len(found):,} {part}" for part, found in material.parts.items() if len(found)]
        kinds = {f"{each.settings.architecture} at {each.settings.size} px" for each in networks}
        note(f"Classes: {some(material.dataset.labels, 12)}. Images: {', '.join(parts)}.")
        note(
            f"Making {count(len(networks), 'network')} ({', '.join(sorted(kinds))}) "
            f"on {self._hardware.device} in {self._hardware.precision}."
        )
        steps = sum(each.passes * costs.learned / each.settings.batch_size for each in networks)
        if not self._budget and steps < _LONG_RUN_STEPS:
            return [each.passes + 0.5 for each in networks]

        seconds = costs.seconds(networks)
        if self._budget:
            note("Size, members and epochs are planned to fit the time; --time-limit changes it.")
            seconds = min(math.inf if self._budget.fill else seconds, self._budget.seconds)
        # Each is written once here, and once into the registry.
        disk = 2 * sum(costs.pace(each.settings).file_bytes for each in networks)
        note(
            f"That needs about {timedelta(seconds=round(seconds))} and {disk / 1e9:.1f} GB of disk."
        )
        if disk > (free := shutil.disk_usage(self._space.folder.parent).free):
            raise StorageError(f"only {free / 1e9:.1f} GB are free in {self._space.folder.parent}")
        return [costs.seconds([each]) for each in networks]

    def _record(self, material: Material) -> TrainingRecord:
        settings = self._recipe.model_dump(mode="json", exclude={"name"})
        return TrainingRecord(
            recipe=self._recipe.name,
            seed=self._job.seed,
            settings=_without_folders(settings) | {"time_limit_s": self._job.time_limit_s},
            data_fingerprint=material.dataset.fingerprint,
            images={part: len(found) for part, found in material.parts.items()},
            device=self._hardware.device,
            precision=self._hardware.precision,
            seconds=round(time.monotonic() - self._job.started, 1),
        )


def _without_folders(value: Any) -> Any:
    """An export should not give away the folders of the machine that trained it."""
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_folders(each) for each in value]
    return Path(value).name if str(value).endswith(".safetensors") else value
