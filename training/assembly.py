"""Makes a version out of trained networks, with a record of what it takes to train it again."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from polyvote.common.arrays import Pixels
from polyvote.models.fitting import fit_version
from polyvote.models.gate import choose_probes, save_probes
from polyvote.models.manifest import Bundle, Manifest, TrainingRecord
from polyvote.models.provenance import Provenance
from polyvote.training.checkpoints import TrainedNetwork
from polyvote.training.datasets.splits import SET_ASIDE, Part
from polyvote.training.datasets.training_data import TrainingData
from polyvote.training.recipes import NetworkSpec, Recipe
from polyvote.training.trainer import Trainer

Trained = Mapping[NetworkSpec, TrainedNetwork]


def assemble(
    name: str, trained: Trained, rule: str, record: TrainingRecord, trainer: Trainer
) -> Bundle:
    data, checkpoints, dataset = trainer.data, trainer.checkpoints, trainer.data.dataset
    voters = {trainer.key(spec): network for spec, network in trained.items() if spec.votes}
    members = {key: each.summary.member for key, each in voters.items() if each.summary.member}
    bare = Manifest(
        name=name, labels=dataset.labels, members=tuple(members.values()), training=record
    )
    manifest = fit_version(bare, data.by_part(each.held_out for each in voters.values()), rule)

    files = {digest: checkpoints.folder / digest for digest in manifest.digests}
    files |= {member.sha256: checkpoints.model_path(key) for key, member in members.items()}
    probes = checkpoints.folder / "probes"
    save_probes(probe_images(voters.values(), data, *SET_ASIDE), probes)
    set_aside = np.concatenate([data.parts[part] for part in SET_ASIDE])
    used = Provenance(dataset.used(data.parts["train"]), dataset.used(set_aside))
    return used.record(Bundle(manifest, files, probes), checkpoints.folder)


def probe_images(networks: Iterable[TrainedNetwork], data: TrainingData, *parts: Part) -> Pixels:
    answers = data.by_part(each.held_out for each in networks if each.summary.member)
    chosen = choose_probes(np.concatenate([answers[part].members for part in parts], axis=1))
    return data.dataset.pixels(np.concatenate([data.parts[part] for part in parts])[chosen])


def training_record(
    recipe: Recipe,
    trained: Trained,
    trainer: Trainer,
    seed: int,
    time_limit_s: float | None,
    seconds: float,
) -> TrainingRecord:
    settings = _without_folders(_settings_as_trained(recipe, trained))
    return TrainingRecord(
        recipe=recipe.name,
        seed=seed,
        settings=settings | {"time_limit_s": time_limit_s},
        data_fingerprint=trainer.data.dataset.fingerprint,
        images={part: len(found) for part, found in trainer.data.parts.items()},
        device=trainer.hardware.device,
        precision=trainer.hardware.precision,
        seconds=round(seconds, 1),
        skipped_labels=trainer.data.dataset.skipped_labels,
        skipped_files=trainer.data.dataset.skipped_files,
    )


def repeating_flags(recipe: Recipe, trained: Trained) -> str:
    """With these in place of a time limit, nothing is left for the clock to decide."""
    members = _member_details(trained)
    size = [] if "size" in recipe.vary else [f"--size {recipe.size}"]
    length = f"--steps {','.join(str(details['steps']) for details in members)}"
    if not any(network.summary.timed or spec.steps for spec, network in trained.items()):
        length = "" if "epochs" in recipe.vary else f"--epochs {recipe.epochs}"
    return " ".join([*size, f"--members {len(members)}", length]).strip()


def _settings_as_trained(recipe: Recipe, trained: Trained) -> dict[str, Any]:
    """The recipe's settings, with the members that were trained and what was really frozen."""
    members = _member_details(trained)
    settings = recipe.model_dump(mode="json", exclude={"name"})
    strides = [details["frozen_stride"] for details in members]
    settings.update(members=len(members), frozen_stride=strides[0])
    settings["vary"].pop("frozen_stride", None)
    if len(set(strides)) > 1:
        settings["vary"]["frozen_stride"] = strides
    lengths = {unit: [details[unit] for details in members] for unit in ("epochs", "steps")}
    return settings | {"plan": lengths | {"flags": repeating_flags(recipe, trained)}}


def _member_details(trained: Trained) -> list[dict[str, Any]]:
    """Leaves out perturbed copies."""
    return [network.summary.details for spec, network in trained.items() if not spec.parent]


def _without_folders(value: Any) -> Any:
    """An export should not give away the folders of the machine that trained it."""
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_folders(each) for each in value]
    return Path(value).name if str(value).endswith(".safetensors") else value
