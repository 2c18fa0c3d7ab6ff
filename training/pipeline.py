"""The main job: from labelled files to a registered version."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast, get_args

import numpy as np
import torch

from polyvote.arrays import Indices, Probabilities
from polyvote.engines import REFERENCE
from polyvote.files import read_file
from polyvote.fusion import fit_fusion
from polyvote.hashes import hash_bytes, hash_file
from polyvote.images import Reading
from polyvote.manifest import Bundle, Manifest, Member, TrainingRecord
from polyvote.metrics import measure
from polyvote.names import check_name
from polyvote.onnx_check import Embedded
from polyvote.options import Device
from polyvote.probes import MAX_PROBES, save_probes
from registry import Registry, storage_errors
from training.datasets import Dataset, Part, list_samples, prepare
from training.datasets.wording import some
from training.export import check_export, export_onnx
from training.fitting import fit, predict
from training.hardware import Hardware, set_up_hardware
from training.networks import Blueprint, find_blueprint
from training.progress import Progress
from training.recipes import Recipe
from training.workspace import Finished, Workspace, open_workspace

_PARITY_IMAGES = 6
_HELD_OUT: tuple[Part, ...] = ("tuning", "check", "test")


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


def train(job: Job, registry: Registry, progress: Progress) -> Manifest:
    started = time.monotonic()
    # Whatever can be found wanting is looked at before the hours of training, not after.
    check_name(job.name)
    REFERENCE.precisions()
    hardware = set_up_hardware(job.device)
    listing = list_samples(job.data)
    blueprint = find_blueprint(job.recipe)
    dataset = prepare(
        listing,
        blueprint.preprocessing(job.recipe.size, job.reading),
        scratch=registry.home,
        skip_bad=job.skip_bad,
        known=cast(dict[str, Part], registry.placements(job.name)),
        on_progress=functools.partial(progress.update, "Reading images"),
    )
    run = _Run(job, dataset, blueprint, hardware)
    for note in (*dataset.notes, run.summary()):
        progress.note(note)
    with (
        dataset,
        storage_errors(registry.home),
        open_workspace(registry.home, run.key(), progress) as space,
    ):
        finished = run.train_members(space, progress)
        bundle = run.assemble(finished, space, seconds=time.monotonic() - started)
        placements = dict(zip(dataset.file_hashes, dataset.parts, strict=True))
        return registry.add_version(bundle, promote=job.promote, placements=placements)


class _Run:
    def __init__(
        self, job: Job, dataset: Dataset, blueprint: Blueprint, hardware: Hardware
    ) -> None:
        self._job, self._recipe = job, job.recipe
        self._dataset, self._blueprint, self._hardware = dataset, blueprint, hardware
        # In the order of their hashes, so that moving or renaming files changes nothing.
        self._parts: dict[Part, Indices] = {
            part: np.array(sorted(dataset.indices(part), key=dataset.file_hashes.__getitem__), int)
            for part in get_args(Part)
        }
        self._held_out = np.concatenate([self._parts[part] for part in _HELD_OUT])
        # Read now: hours later, the drive that holds them may be gone.
        self._parity_images = self._parts["tuning"][:_PARITY_IMAGES]
        self._parity_files = [read_file(dataset.samples[i].path) for i in self._parity_images]

    def summary(self) -> str:
        recipe, hardware = self._recipe, self._hardware
        parts = ", ".join(
            f"{len(found):,} {part}" for part, found in self._parts.items() if len(found)
        )
        return (
            f"Classes: {some(self._dataset.labels, 12)}. Images: {parts}.\n"
            f"Training {recipe.members} x "
            f"{recipe.architecture} for {recipe.epochs} epoch(s) at {recipe.size} px, "
            f"on {hardware.device} in {hardware.precision}."
        )

    def key(self) -> str:
        """The same for two runs exactly when they would train the same members."""
        job, dataset = self._job, self._dataset
        settings = self._recipe.model_dump(exclude={"members", "weights"})
        facts = settings, self._blueprint.weights_hash, job.seed, dataset.fingerprint
        return f"{job.name}-{hash_bytes(repr((facts, dataset.preprocessing)).encode())[:16]}"

    def train_members(self, space: Workspace, progress: Progress) -> list[Finished]:
        names = [f"m{number}" for number in range(1, self._recipe.members + 1)]
        finished = {name: found for name in names if (found := space.load(name))}
        if finished:
            progress.note(f"Resuming: {', '.join(finished)} finished in an earlier run.")
        missing = [name for name in names if name not in finished]

        def report(done: int, name: str, share: float) -> None:
            detail = f"member {name[1:]} of {len(names)}"
            progress.update("Training", done + share, len(missing), detail)

        for done, name in enumerate(missing):
            report(done, name, 0)
            seed = int(
                np.random.SeedSequence([self._job.seed, names.index(name)]).generate_state(1)[0]
            )
            finished[name] = self._train_member(
                name, seed, space, functools.partial(report, done, name)
            )
            space.save(finished[name])
            progress.note(f"Member {name} is trained, and its export matches PyTorch.")
        return [finished[name] for name in names]

    def _train_member(
        self, name: str, seed: int, space: Workspace, on_step: Callable[[float], None]
    ) -> Finished:
        dataset, recipe, learned = self._dataset, self._recipe, self._parts["train"]
        torch.manual_seed(seed)
        network = self._blueprint.build(len(dataset.labels))
        fit(network, dataset, learned, recipe, self._hardware, seed, on_step)
        held_out = predict(network, dataset, self._held_out, recipe, self._hardware.device)

        path = space.model_path(name)
        description = Embedded(labels=dataset.labels, preprocessing=dataset.preprocessing)
        export_onnx(network.cpu(), description, path)
        both_hashes = dataset.file_hashes, dataset.pixel_hashes
        member = Member(
            name=name,
            sha256=hash_file(path),
            **dict(description),
            learned_from=space.save_hashes(kind[i] for kind in both_hashes for i in learned),
            architecture=recipe.architecture,
            seed=seed,
        )
        expected = predict(network, dataset, self._parity_images, recipe, "cpu")
        check_export(member, path, self._parity_files, expected)
        return Finished(member, held_out)

    def assemble(self, finished: list[Finished], space: Workspace, seconds: float) -> Bundle:
        """Fit the fusion on the tuning split, and measure on the others."""
        dataset, members = self._dataset, tuple(each.member for each in finished)
        ends = np.cumsum([len(self._parts[part]) for part in _HELD_OUT])
        stacked = np.stack([each.held_out for each in finished])
        answers: dict[Part, Probabilities] = dict(
            zip(_HELD_OUT, np.split(stacked, ends[:-1], axis=1), strict=True)
        )
        targets = {part: dataset.targets[self._parts[part]] for part in _HELD_OUT}
        fusion = fit_fusion(answers["tuning"], targets["tuning"])
        names = [member.name for member in members]
        manifest = Manifest(
            name=self._job.name,
            labels=dataset.labels,
            members=members,
            fusion=fusion,
            metrics={
                part: measure(fusion.fuse(answers[part]), answers[part], targets[part], names)
                for part in ("check", "test")
                if len(targets[part])
            },
            training=self._record(seconds),
        )
        files = {digest: space.folder / digest for digest in manifest.digests}
        files |= {member.sha256: space.model_path(member.name) for member in members}
        probes = space.folder / "probes"
        set_aside = np.concatenate([self._parts["tuning"], self._parts["check"]])
        save_probes(dataset.pixels(set_aside[:MAX_PROBES]), probes)
        return Bundle(manifest, files, probes)

    def _record(self, seconds: float) -> TrainingRecord:
        settings = self._recipe.model_dump(mode="json", exclude={"name"})
        if settings["weights"].endswith(".safetensors"):
            # An export should not give away the folders of the machine that trained it.
            settings["weights"] = Path(settings["weights"]).name
        return TrainingRecord(
            recipe=self._recipe.name,
            seed=self._job.seed,
            settings=settings | {"weights_sha256": self._blueprint.weights_hash},
            data_fingerprint=self._dataset.fingerprint,
            images={part: len(found) for part, found in self._parts.items()},
            device=self._hardware.device,
            precision=self._hardware.precision,
            seconds=round(seconds, 1),
        )
