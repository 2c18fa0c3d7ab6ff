"""Trains one small network, the student, on an ensemble's answers."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.models import ConvNeXt, ResNet, VisionTransformer

from polyvote.common.arrays import Indices, Pixels, Probabilities
from polyvote.common.concurrency import map_ahead
from polyvote.common.errors import DataError, ImageError
from polyvote.common.files import hash_bytes, hash_file, hash_pixels
from polyvote.common.labels import clean_name
from polyvote.common.options import Device
from polyvote.common.records import distinct_names
from polyvote.exchange.conventions import Embedded
from polyvote.images import Reading
from polyvote.images.inputs import as_png, read_file
from polyvote.images.near_duplicates import HashIndex, perceptual_hash, thumbnail
from polyvote.images.preprocessing import Preprocessing
from polyvote.inference.ensemble import Ensemble
from polyvote.models.manifest import Manifest, Member
from polyvote.models.provenance import Provenance, Used, answer_list, hash_list
from polyvote.training.augmentations import augment, for_fine_tuning
from polyvote.training.data_loaders import DataLoader
from polyvote.training.datasets import ImageSet, Sample, find_images
from polyvote.training.datasets.dataset import Levels
from polyvote.training.datasets.decoding import PixelCache
from polyvote.training.datasets.folds import FOLDS
from polyvote.training.datasets.samples import SPLIT_NAMES
from polyvote.training.export import check_export, export_onnx
from polyvote.training.hardware import set_up_hardware
from polyvote.training.holdout import RefitData, run_alone
from polyvote.training.loop import Duration, FitResult, centred_head, fit, predict
from polyvote.training.networks import Backbones
from polyvote.training.networks.pooling import PooledNetwork, Pooling, find_stages
from polyvote.training.optimize_options import StudentOptions
from polyvote.training.progress import Progress
from polyvote.training.recipes import Settings
from polyvote.training.ridge_head import RidgeHead, RidgeRegression
from polyvote.training.ridge_member import FeaturePool

_MIN_IMAGES = 20
_TEACHERS_SHARE = 0.4  # of the time
_MOST_VIEWS, _MOST_EPOCHS = 10, 30
_LABEL_SMOOTHING = 0.02
# With a ridge head, these make far fewer errors than a brief fine-tuning leaves.
_KEPT_FROZEN = ConvNeXt, VisionTransformer
_HEAD_BATCH = 16


@dataclass(frozen=True)
class Student:
    member: Member
    files: dict[str, Path]
    answers: dict[str, Probabilities]
    """On the tuning and the check split."""
    learned: Used
    """What it has seen itself."""


@dataclass
class _Cached:
    """The first images in a cache, one for each target."""

    cache: PixelCache
    targets: Any

    def pixels(self, indices: Indices, epoch: int = 0) -> Pixels:
        return self.cache.read(indices.tolist())


@dataclass
class _WithAnswers:
    """Images whose targets are probabilities, which the loss takes as it takes classes."""

    images: ImageSet
    targets: Any

    def pixels(self, indices: Indices, epoch: int = 0) -> Levels:
        return self.images.pixels(indices, epoch)


def distil(
    teachers: Ensemble,
    history: Provenance,
    held_out: RefitData,
    options: StudentOptions,
    device: Device,
    folder: Path,
    progress: Progress,
) -> Student:
    """`history` has what the teachers learned, and what was set aside. It writes in `folder`."""
    deadline, manifest = time.monotonic() + options.seconds, teachers.manifest
    settings, hardware = _settings(options), set_up_hardware(device)
    backbone, largest = Backbones(progress.note)[settings], held_out.uncropped
    own: dict[str, object] = {"mean": backbone.architecture.mean, "std": backbone.architecture.std}
    own |= {"height": options.size, "width": options.size}
    preprocessing = held_out.largest.model_copy(update=own)
    network, _ = backbone.build(settings, len(manifest.labels), seed=0)

    with (
        closing(PixelCache(folder, largest.height, largest.width)) as originals,
        closing(PixelCache(folder, options.size, options.size)) as views,
    ):
        barred = history.fitted | held_out.used | held_out.tested
        samples = [*_unlabelled(options.unlabelled, barred), *held_out.others]
        ways = largest, manifest.members[0].preprocessing, preprocessing
        labels, learned = _read(
            samples, ways, barred, history.learned, manifest, originals, progress
        )
        if len(labels) < _MIN_IMAGES:
            raise DataError(
                f"a student needs {_MIN_IMAGES} images besides those for tuning and the check, and "
                f"there are {len(labels)}; add some with --unlabelled"
            )
        taught, seconds = [], _TEACHERS_SHARE * (deadline - time.monotonic())
        for original, pixels, answer in _teach(teachers, originals, labels, seconds, progress):
            views.append(preprocessing.resize(pixels))
            taught.append((original, answer))
        sources, targets = map(np.array, zip(*taught, strict=True))
        plain = _Cached(views, targets.argmax(axis=1))

        def on_step(share: float) -> None:
            progress.update("Training the student", round(1000 * share), 1000)

        if backbone.weights_file and type(network) in _KEPT_FROZEN:
            pool = FeaturePool.of(network, settings, backbone, hardware, None)
            loader = DataLoader(plain, preprocessing, "cpu")
            head = _fit_head(pool, loader, sources, len(manifest.labels), folder, on_step)
            network = PooledNetwork(find_stages(network.cpu()), head.weights, head.bias)
            result = FitResult(epochs=0, seconds=0)
        else:
            varied = augment(plain, for_fine_tuning("auto", True, plain), seed=0)
            answered = _WithAnswers(varied, targets.astype(np.float32))
            loader = DataLoader(answered, preprocessing, hardware.device)
            duration = Duration(_MOST_EPOCHS, max(1, deadline - time.monotonic()))
            with centred_head(network):
                result = fit(network, loader, loader, settings, hardware, duration, 0, on_step)
            network = _with_every_stage(network.cpu(), options.size)
        probes = _Cached(views, np.zeros(2, np.int64))
        expected = predict(network, DataLoader(probes, preprocessing, "cpu"), settings)
        files = [as_png(each) for each in views.read([0, 1])]

    described = Embedded(labels=manifest.labels, preprocessing=preprocessing)
    export_onnx(network, described, path := folder / "student.onnx")
    details = {"teachers": manifest.reference, "views": len(targets), "steps": result.steps}
    details |= {"unrecorded_teachers": n} if (n := manifest.unrecorded_members) else {}
    member = Member(
        name=distinct_names([*manifest.member_names, "student"])[-1],
        sha256=hash_file(path),
        **dict(described),
        architecture=settings.architecture,
        details=details | {"epochs": round(result.epochs, 2)},
    )
    # These files are PNGs that have been read and cropped already.
    as_they_are = preprocessing.model_copy(update={"reading": Reading(), "crop_share": None})
    check_export(member.model_copy(update={"preprocessing": as_they_are}), path, files, expected)
    return _with_records(member, path, history.learned, learned, held_out)


def _settings(options: StudentOptions) -> Settings:
    return Settings(
        architecture=options.architecture,
        weights=options.weights,
        size=options.size,
        batch_size=32,
        optimiser="adam",
        schedule="one_cycle",
        learning_rate=0.001,
        head_rate_factor=2,
        weight_decay=0,
        frozen_stride=4,
        freezing_optional=True,
    )


def _unlabelled(folders: Sequence[Path], barred: Used) -> Iterator[Sample]:
    """Leaves out what lies in a folder that is named as a held-out split or group."""
    for folder in folders:
        for path in find_images([folder]):
            names = {clean_name(part).casefold() for part in path.relative_to(folder).parts[:-1]}
            if not (names & barred.groups or set(map(SPLIT_NAMES.get, names)) & {"val", "test"}):
                yield Sample(path, "")


def _read(
    samples: Sequence[Sample],
    ways: Sequence[Preprocessing],
    barred: Used,
    known: Used,
    manifest: Manifest,
    cache: PixelCache,
    progress: Progress,
) -> tuple[Indices, Used]:
    """Caches those that no figure rests on, with a label if the teachers learned it, or -1.

    They are cached as the first of the `ways` reads them, and known again by the others.
    """
    look_alikes = HashIndex(sorted(barred.looks))
    column = {label: number for number, label in enumerate(manifest.labels)}

    def decode(sample: Sample) -> tuple[Pixels, set[str], str | None] | None:
        try:
            data = read_file(sample.path)
            pixels, *others = (way.decode(data) for way in ways)
        except ImageError:
            return None
        hashes, small = {hash_bytes(data), *map(hash_pixels, others)}, thumbnail(others[0])
        copied = small is not None and barred.looks and len(look_alikes.matches(small))
        if hashes & barred.hashes or sample.group_key in barred.groups or copied:
            return None
        return pixels, hashes, None if small is None else perceptual_hash(small)

    labels, hashes, groups, looks = [], set[str](), set[str | None](), set[str | None]()
    shuffled = random.Random(0).sample(samples, len(samples))
    for done, (sample, found) in enumerate(zip(shuffled, map_ahead(decode, shuffled), strict=True)):
        progress.update("Reading the student's images", done + 1, len(samples))
        if found and hashes.isdisjoint(found[1]):
            cache.append(found[0])
            labels.append(column.get(sample.label, -1) if found[1] & known.hashes else -1)
            hashes |= found[1]
            groups.add(sample.group_key)
            looks.add(found[2])
    if left_out := len(samples) - len(labels):
        progress.note(
            f"Left out {left_out:,} image(s): unreadable, repeated, or like held-out ones."
        )
    used = Used(*(frozenset(filter(None, each)) for each in (hashes, groups, looks)))
    return np.array(labels, np.intp), used


def _teach(
    teachers: Ensemble, cache: PixelCache, labels: Indices, seconds: float, progress: Progress
) -> Iterator[tuple[int, Pixels, Probabilities]]:
    """Views, each with its image's slot and its answer. The teachers are asked while time lasts.

    Of an image that they have learned, they would only repeat the label. So they are asked about
    the others, and then about augmented views of them all.
    """
    classes, slots = len(teachers.manifest.labels), np.arange(len(labels))
    smoothed = np.eye(classes) * (1 - _LABEL_SMOOTHING) + _LABEL_SMOOTHING / classes
    yield from ((n, cache.read([n])[0], smoothed[labels[n]]) for n in slots[labels >= 0].tolist())

    def views() -> Iterator[tuple[int, Pixels]]:
        yield from ((n, cache.read([n])[0]) for n in slots[labels < 0].tolist())
        varied = augment(_Cached(cache, labels), "auto", seed=0)
        for view in range(1, _MOST_VIEWS):
            yield from ((int(n), varied.pixels(n[None], view)[0].astype(np.uint8)) for n in slots)

    started, taught = time.monotonic(), int((labels >= 0).sum())
    for batch in batched(views(), teachers.pipeline.batch_size, strict=False):
        members = teachers.run([teachers.prepare(pixels) for _, pixels in batch]).probabilities
        answers = teachers.manifest.fuse(members, mode="full").probabilities
        yield from ((*view, answer) for view, answer in zip(batch, answers, strict=True))
        taught, spent = taught + len(batch), time.monotonic() - started
        progress.update(
            "Asking the ensemble", min(round(spent), round(seconds)), max(1, round(seconds))
        )
        if spent > seconds and taught >= _MIN_IMAGES:
            break


def _fit_head(
    pool: FeaturePool,
    loader: DataLoader,
    sources: Indices,
    classes: int,
    folder: Path,
    on_step: Callable[[float], None],
) -> RidgeHead:
    """Views with the same source share a fold. The first of them is the image as it is."""
    rows = np.arange(len(loader))

    def batches() -> Iterator[torch.Tensor]:
        chunks = np.array_split(rows, len(rows) // _HEAD_BATCH + 1)
        for done, (inputs, _) in enumerate(loader.batches(chunks), 1):
            yield inputs
            on_step(done / len(chunks))

    plain = np.isin(rows, np.unique(sources, return_index=True)[1])
    with pool.on_disk(batches(), folder) as (features, widths):
        regression = RidgeRegression(features, widths, loader.images.targets, rows, classes)
        return regression.fit(sources % FOLDS, plain)


@torch.no_grad()
def _with_every_stage(network: Any, size: int) -> torch.nn.Module:
    """The same answers, from a head that is given every stage's features.

    Unfamiliar images are told from what the head reads, and the last stage alone tells too few.
    """
    if type(network) is not ResNet:
        return network  # type: ignore[no-any-return]
    stages, head = find_stages(network.eval()), network.get_classifier()
    *earlier, _, centre, spread = Pooling(stages)(torch.zeros(1, 3, size, size))[1]
    padding = sum(part.shape[1] for part in earlier), centre.shape[1] + spread.shape[1]
    return PooledNetwork(stages, torch.nn.functional.pad(head.weight, padding), head.bias)


def _with_records(
    member: Member, path: Path, known: Used, learned: Used, held_out: RefitData
) -> Student:
    """Scores the export on the held-out images, and lists what it and its teachers learned from."""
    files = {member.sha256: path}
    answers, out_of_fold = {}, dict[str, Probabilities]()
    for part, images in held_out.images.items():
        outputs = run_alone(member, path, [image.sample for image in images])
        answers[part] = np.concatenate([each.probabilities[0] for each in outputs])
        rows = zip((image.file_hash for image in images), answers[part], strict=True)
        out_of_fold |= {key: row for key, row in rows if key in known.hashes}

    def store(content: bytes) -> str:
        digest = hash_bytes(content)
        files[digest] = path.with_name(digest)
        files[digest].write_bytes(content)
        return digest

    lists = {
        "learned_from": store(hash_list(known.hashes | learned.hashes)),
        "out_of_fold": store(answer_list(out_of_fold)) if out_of_fold else None,
    }
    return Student(member.model_copy(update=lists), files, answers, learned)
