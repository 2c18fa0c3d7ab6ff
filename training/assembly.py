"""Makes a version out of trained networks, with a record of what it takes to train it again."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polyvote.common.arrays import Pixels
from polyvote.common.options import Mode
from polyvote.ensembling.fusion import MEANS, Weights, weigh_by_loss
from polyvote.ensembling.operating_point import Sensitivity
from polyvote.models import appearance
from polyvote.models.detector import is_blank
from polyvote.models.features import count_features
from polyvote.models.fitting import LabelledOutputs, fit_version
from polyvote.models.gate import choose_probes, save_probes, unlearned_views
from polyvote.models.manifest import Bundle, Manifest, TrainingRecord
from polyvote.models.provenance import Provenance, Used
from polyvote.training.checkpoints import Checkpoints, TrainedNetwork
from polyvote.training.datasets.folds import NOT_LEARNED
from polyvote.training.datasets.splits import SET_ASIDE, Part
from polyvote.training.datasets.training_data import HELD_OUT, TrainingData
from polyvote.training.recipes import Entry, NetworkSpec, Recipe, plan_networks
from polyvote.training.trainer import Trainer

Trained = Mapping[NetworkSpec, TrainedNetwork]


def assemble(
    name: str,
    voters: Mapping[str, TrainedNetwork],
    rule: str,
    record: TrainingRecord,
    data: TrainingData,
    checkpoints: Checkpoints,
    *,
    learned_before: Used | None = None,
    mode: Mode = "full",
    sensitivity: Sensitivity | None = None,
) -> Bundle:
    """The `voters` are named by their keys in the `checkpoints`."""
    dataset = data.dataset
    members = {key: each.summary.member for key, each in voters.items() if each.summary.member}
    seen = data.compared[:: math.ceil(len(data.compared) / appearance.MAX_IMAGES)]
    usual = data.images(next(iter(members.values())).preprocessing.height, seen)
    pictures = (usual.pixels(number)[0] for number in np.arange(len(seen))[:, None])
    bare = Manifest(
        name=name,
        labels=dataset.labels,
        members=tuple(members.values()),
        appearance=appearance.Appearance.of(pictures, usual.targets, len(dataset.labels)),
        training=record,
    )
    parts, weights = gather_answers(list(voters.values()), data)
    if rule not in MEANS:  # which alone can do without the votes of the fine-tuned members
        parts = {name: part for name, part in parts.items() if name in HELD_OUT}
    manifest = fit_version(bare, parts, rule, mode, weights, sensitivity)

    files = {digest: checkpoints.folder / digest for digest in manifest.digests}
    files |= {member.sha256: checkpoints.model_path(key) for key, member in members.items()}
    probes = checkpoints.folder / "probes"
    save_probes(probe_images(voters.values(), data, *SET_ASIDE), probes)
    set_aside = np.concatenate([data.parts[part] for part in SET_ASIDE])
    learned = data.parts["train"]
    if any(member.out_of_fold for member in manifest.members):
        learned = np.flatnonzero(dataset.folds != NOT_LEARNED)
    used = Provenance(dataset.used(learned) | (learned_before or Used()), dataset.used(set_aside))
    bundle = used.record(Bundle(manifest, files, probes), checkpoints.folder)
    detector = list(voters.values())[manifest.first_voter].detector.tobytes()
    if detector and count_features(files[manifest.members[manifest.first_voter].sha256]):
        blanks = any(is_blank(dataset.pixels([index])[0]) for index in data.compared)
        return bundle.with_detector(detector, checkpoints.folder, rejects_blanks=not blanks)
    return bundle


def gather_answers(
    networks: Sequence[TrainedNetwork], data: TrainingData
) -> tuple[dict[str, LabelledOutputs], Weights | None]:
    """The splits, enlarged by what cross-validation says of the training images, and any weights.

    Without a frozen member there is no cross-validation, and the weights are left to the tuning.
    """
    parts, train = data.by_part(each.held_out for each in networks), data.parts["train"]
    answers = np.stack([each.on_train for each in networks])
    if not (voters := np.asarray(answers.any(axis=2).sum(axis=0))).any():
        return parts, None
    # The user's own val says more than cross-validation can: it may come from another site.
    if data.has_val:
        return parts, weigh_by_loss(*parts["tuning"])

    def joined(names: Iterable[str], rows: NDArray[np.bool_]) -> LabelledOutputs:
        own = LabelledOutputs(answers[:, rows], data.dataset.targets[train[rows]])
        members, targets = zip(*(parts[name] for name in names), own, strict=True)
        return LabelledOutputs(np.concatenate(members, axis=1), np.concatenate(targets))

    sides, complete = data.dataset.folds[train] % 2, voters == len(networks)
    checked = complete & (sides == 1)
    # Look-alikes flatter every member, and most of all those that would do worst on new images.
    rows = np.concatenate([np.ones(len(data.parts["tuning"]), bool), (voters > 0) & ~checked])
    strict = np.stack([each.strict for each in networks])
    weights = weigh_by_loss(strict[:, rows], data.dataset.targets[data.compared[rows]])
    whole = {"cross_validation": joined(SET_ASIDE, voters > 0)}
    if not data.dataset.is_grouped:
        answered = np.asarray(strict.any(axis=(0, 2)))
        targets = data.dataset.targets[data.compared[answered]]
        whole["look_alikes_apart"] = LabelledOutputs(strict[:, answered], targets)
    halves = {
        "tuning": joined(["tuning"], complete & ~checked),
        "check": joined(["check"], checked),
    }
    return whole | parts | halves, weights


def probe_images(networks: Iterable[TrainedNetwork], data: TrainingData, *parts: Part) -> Pixels:
    members = [(each.summary.member, each.held_out) for each in networks if each.summary.member]
    answers = data.by_part(held_out for _, held_out in members)
    images = np.concatenate([data.parts[part] for part in parts])
    votes = np.concatenate([answers[part].members for part in parts], axis=1)
    # Feedback can be deleted, and a probe would outlast that.
    own = np.flatnonzero([not data.dataset.samples[index].is_feedback for index in images])
    pixels = data.dataset.pixels(images[own[choose_probes(votes[:, own])]])
    return unlearned_views(pixels) if any(member.out_of_fold for member, _ in members) else pixels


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
        device=trainer.hardware.device,
        precision=trainer.hardware.precision,
        seconds=round(seconds, 1),
        **trainer.data.facts(),
    )


def repeating_flags(recipe: Recipe, trained: Trained) -> str:
    """With these in place of a time limit, nothing is left for the clock to decide."""
    if recipe.mix:
        return f"--mix {','.join(_mix_as_trained(recipe, trained))}"
    members = _member_details(trained)
    size = [] if "size" in recipe.vary else [f"--size {recipe.size}"]
    length = f"--steps {','.join(str(details['steps']) for details in members)}"
    if not any(network.summary.timed or spec.steps for spec, network in trained.items()):
        length = "" if "epochs" in recipe.vary else f"--epochs {recipe.epochs}"
    return " ".join([*size, f"--members {len(members)}", length]).strip()


def _mix_as_trained(recipe: Recipe, trained: Trained) -> Iterator[str]:
    specs = plan_networks(recipe, seed=0)
    entries = zip(specs, recipe.entries(recipe.mix, recipe.members), strict=True)
    kinds = {spec.name: entry.kind for spec, entry in entries}
    for spec, network in trained.items():
        details: dict[str, Any] = network.summary.details
        length = details["views"] if spec.is_frozen else details["steps"]
        plain = spec.is_frozen and length == spec.settings.views == 1
        yield str(Entry(kinds[spec.name], spec.settings.size, None if plain else length))


def _settings_as_trained(recipe: Recipe, trained: Trained) -> dict[str, Any]:
    """The recipe's settings, with the members that were trained and what was really frozen."""
    members = _member_details(trained)
    settings = recipe.model_dump(mode="json", exclude={"name", "smaller_mixes"})
    settings["mix"] = list(_mix_as_trained(recipe, trained)) if recipe.mix else []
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
