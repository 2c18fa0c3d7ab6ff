"""Trains or perturbs one network, scores it on the held-out images, and exports it."""

import contextlib
import copy
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file
from torch import Tensor, nn

from polyvote.common.arrays import Indices, Probabilities
from polyvote.common.files import hash_bytes, hash_file
from polyvote.ensembling.metrics import log_loss
from polyvote.exchange.conventions import Embedded
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.detector import Detector
from polyvote.models.manifest import Member
from polyvote.models.provenance import answer_list, hash_list
from polyvote.training.augmentations import find_augmentation, for_fine_tuning
from polyvote.training.checkpoints import MAPS_FILE, Checkpoints, TrainedNetwork, TrainingSummary
from polyvote.training.data_loaders import DataLoader, training_loader
from polyvote.training.datasets.training_data import TrainingData
from polyvote.training.export import check_export, export_onnx
from polyvote.training.feature_cache import FeatureCache
from polyvote.training.hardware import Hardware
from polyvote.training.loop import DivergedError, Duration, FitResult, centred_head, fit, predict
from polyvote.training.networks import Backbones, last_frozen_layer
from polyvote.training.networks.freezing import CachedFrozenStages
from polyvote.training.networks.pooling import PooledNetwork, find_stages
from polyvote.training.perturbations import add_kernel_noise, perturb, search_sigma
from polyvote.training.recipes import ORIGINAL_PEP, NetworkSpec, Settings
from polyvote.training.ridge_member import FeaturePool, fit_ridge_member, frozen_name

_SIGMA_SEARCH_COPIES = 5
_LR_FACTORS_TO_TRY = 1, 0.3, 0.1
_MAP_BYTES = 8 << 30
_FEW_IMAGES = 250
_CACHED_STRIDE = 8  # earlier maps are larger, and cheaper to compute


@dataclass(frozen=True)
class Task:
    """One network to train, and for how long."""

    spec: NetworkSpec
    duration: Duration
    export: bool
    copy_perturbations: frozenset[str]
    """The perturbations of its copies that are still to be trained."""


class Trainer:
    def __init__(
        self,
        data: TrainingData,
        backbones: Backbones,
        hardware: Hardware,
        checkpoints: Checkpoints,
        home: Path | None = None,
    ) -> None:
        """With a `home`, the features that ridge heads read are kept there for later runs."""
        self.data, self.backbones = data, backbones
        self.hardware, self.checkpoints = hardware, checkpoints
        self._home = home
        self._fingerprint = data.dataset.fingerprint

    def key(self, spec: NetworkSpec) -> str:
        """The same for two specs exactly when they would give the same network."""
        settings = spec.settings
        start = self.backbones[settings].weights_hash, self._preprocessing(settings)
        inputs = settings.model_dump(exclude={"weights"}), start, spec.seed, self._fingerprint
        return hash_bytes(repr(inputs).encode())[:20]

    def find_checkpoints(
        self, networks: list[NetworkSpec]
    ) -> tuple[dict[str, TrainedNetwork], list[NetworkSpec]]:
        """The networks that have a checkpoint, by key, and those still to train, each once."""
        distinct = {self.key(spec): spec for spec in networks}
        trained = {key: found for key in distinct if (found := self.checkpoints.load(key))}
        missing = (spec for key, spec in distinct.items() if key not in trained)
        # Its answers are no use to copies that are still to come: they need its weights.
        for key in {self.key(spec.parent) for spec in missing if spec.parent}:
            if not self.checkpoints.weights_path(key).exists():
                trained.pop(key, None)
        return trained, [spec for key, spec in distinct.items() if key not in trained]

    def train(self, task: Task, on_step: Callable[[float], None]) -> TrainedNetwork:
        """Its parent, if it has one, must have a checkpoint."""
        started, spec = time.monotonic(), task.spec
        settings, data = spec.settings, self.data
        network, details, result = self._fit(spec, task.duration, on_step)
        details |= {"epochs": round(result.epochs, 2), "steps": result.steps}
        details.setdefault("augmentation", settings.augmentation)
        if settings.head == "ridge":
            pool = FeaturePool.of(
                network, settings, self.backbones[settings], self.hardware, self._home
            )
            seconds = task.duration.seconds if spec.is_frozen else math.inf
            fitted = fit_ridge_member(
                spec,
                pool,
                data,
                self._preprocessing(settings),
                seconds - (time.monotonic() - started),
                self.checkpoints.folder,
                on_step if spec.is_frozen else lambda _: None,
            )
            head, answers, strict, learned, views, detector = fitted
            network = PooledNetwork(find_stages(network), head.weights, head.bias)
            details |= {"views": views, "penalty": head.penalty, "features": pool.name}
            if spec.is_frozen:
                result = FitResult(0, pool.seconds, images=pool.images)
        else:
            learned = data.parts["train"]
            answers = strict = np.zeros((len(data.dataset), len(data.dataset.labels)))
            answers[data.held_out], detector = self._score(network, settings)
        if task.copy_perturbations:
            self.checkpoints.save_weights(self.key(spec), network.state_dict())
        if ORIGINAL_PEP in task.copy_perturbations:
            # Now, or copies on different workers would each search.
            self._sigma(spec, network.cpu())
        member = self._export(spec, network, details, learned, answers) if task.export else None
        summary = TrainingSummary(
            seconds=time.monotonic() - started,
            loop_seconds=result.seconds,
            details=details,
            member=member,
            loop_images=result.images,
            timed=result.timed,
            fallback=self.hardware.fallback,
        )
        trained = trained_network(summary, data, answers, strict, detector)
        self.checkpoints.save(self.key(spec), trained)
        return trained

    def _score(self, network: Any, settings: Settings) -> tuple[Probabilities, Detector | None]:
        """Its answers on the held-out images. The same pass gives the detector its features."""
        held_out, usual = self.data.held_out, self.data.detector_images(frozen=False)
        if not isinstance(head := network.get_classifier(), nn.Linear):
            return predict(network, self._loader(settings, held_out), settings), None
        images, seen = np.concatenate([held_out, usual[~np.isin(usual, held_out)]]), []
        wanted, start = np.isin(images, usual), 0

        def keep(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            nonlocal start
            batch = inputs[0].flatten(1).cpu().numpy()
            seen.append(batch[wanted[start : (start := start + len(batch))]])

        with head.register_forward_pre_hook(keep):
            answers = predict(network, self._loader(settings, images), settings)
        return answers[: len(held_out)], self.data.fit_detector(
            images[wanted], np.concatenate(seen)
        )

    def _with_cached_stages(self, network: nn.Module, settings: Settings) -> nn.Module:
        """Where that saves time. A GPU computes the stages faster than a disk can read them."""
        repeats = find_augmentation(settings.augmentation, settings.flips).repeats
        worthwhile = self.hardware.device == "cpu" and settings.frozen_stride >= _CACHED_STRIDE
        if not (worthwhile and repeats and last_frozen_layer(network) and find_stages(network)):
            return network
        (folder := self.checkpoints.folder).mkdir(parents=True, exist_ok=True)
        room = min(_MAP_BYTES, shutil.disk_usage(folder).free // 4)
        cache = FeatureCache(folder / MAPS_FILE, room)
        name = frozen_name(settings, self.backbones[settings], self.hardware)
        return CachedFrozenStages(network, settings.frozen_stride, cache, name)

    def _fit(
        self, spec: NetworkSpec, duration: Duration, on_step: Callable[[float], None]
    ) -> tuple[nn.Module, dict[str, Any], FitResult]:
        if not duration.epochs:
            return *self._initialise(spec), FitResult(0, 0)
        settings, parts = spec.settings, self.data.parts
        plain = self.data.images(settings.size, parts["train"])
        chosen = for_fine_tuning(settings.augmentation, settings.flips, plain)
        settings = settings.model_copy(update={"augmentation": chosen})
        seed = spec.family.seed  # a copy learns from its parent's very images
        device, free_bytes = self.hardware.device, self.hardware.free_gpu_bytes()
        loader = training_loader(
            plain, settings, self._preprocessing(settings), device, seed, free_bytes
        )
        tuning = self._loader(settings, parts["tuning"])
        # One unlucky draw of activations must not cost a run all its other members.
        for lr in (settings.learning_rate * factor for factor in _LR_FACTORS_TO_TRY):
            network, details = self._initialise(spec)
            gentler = settings.model_copy(update={"learning_rate": lr})
            # A copy goes on from its parent's head.
            fresh = settings.centre_head and not spec.parent
            head = centred_head(network) if fresh else contextlib.nullcontext()
            with contextlib.suppress(DivergedError), head:
                learner = self._with_cached_stages(network, settings)
                result = fit(
                    learner, loader, tuning, gentler, self.hardware, duration, spec.seed, on_step
                )
                return network, details | {"learning_rate": lr, "augmentation": chosen}, result
        raise DivergedError(
            f"{spec.name} diverged even at a learning rate of {lr:g}; lower --learning-rate"
        )

    def _initialise(self, spec: NetworkSpec) -> tuple[nn.Module, dict[str, Any]]:
        """The network before it learns, and what chance or a search decided about it."""
        settings, parent = spec.settings, spec.parent
        classes, seed = len(self.data.dataset.labels), spec.family.seed
        network, activations = self.backbones[settings].build(settings, classes, seed)
        details: dict[str, Any] = {"activations": activations} if activations else {}
        details["weights_sha256"] = self.backbones[settings].weights_hash
        details["frozen_through"] = frozen = last_frozen_layer(network)
        details["frozen_stride"] = settings.frozen_stride if frozen else 0
        if parent:
            network.load_state_dict(load_file(self.checkpoints.weights_path(self.key(parent))))
            details |= {"parent": parent.name, "perturbation": settings.perturbation}
            if settings.perturbation == ORIGINAL_PEP:
                details["sigma"] = self._sigma(parent, network)
                add_kernel_noise(network, details["sigma"], spec.seed)
            else:
                perturb(network, settings.perturbation, spec.seed)
        return network, details

    def _sigma(self, parent: NetworkSpec, network: nn.Module) -> float:
        tuning = self._loader(parent.settings, self.data.parts["tuning"])

        def loss(sigma: float) -> float:
            answers = []
            for seed in range(_SIGMA_SEARCH_COPIES):
                add_kernel_noise(noisy := copy.deepcopy(network), sigma, seed)
                answers.append(predict(noisy, tuning, parent.settings))
            return log_loss(np.mean(answers, axis=0), tuning.images.targets)

        if not (path := self.checkpoints.sigma_path(self.key(parent))).exists():
            self.checkpoints.write(path.name, repr(float(search_sigma(loss))).encode())
        return float(path.read_text())

    def _export(
        self,
        spec: NetworkSpec,
        network: nn.Module,
        details: dict[str, Any],
        learned: Indices,
        answers: Probabilities,
    ) -> Member:
        settings, data = spec.settings, self.data
        expected = predict(network, self._loader(settings, data.parity_images, "cpu"), settings)
        path = self.checkpoints.model_path(self.key(spec))
        about = Embedded(labels=data.dataset.labels, preprocessing=self._preprocessing(settings))
        export_onnx(network, about, path)
        member = Member(
            name=spec.name,
            sha256=hash_file(path),
            **dict(about),
            **record_learning(data, self.checkpoints, about, learned, answers),
            architecture=settings.architecture,
            seed=spec.seed,
            details=details,
        )
        check_export(member, path, data.parity_files, expected)
        return member

    def _preprocessing(self, settings: Settings) -> Preprocessing:
        architecture = self.backbones[settings].architecture
        return Preprocessing(
            height=settings.size,
            width=settings.size,
            mean=architecture.mean,
            std=architecture.std,
            reading=self.data.dataset.preprocessing.reading,
        )

    def _loader(self, settings: Settings, chosen: Indices, device: str | None = None) -> DataLoader:
        images = self.data.images(settings.size, chosen)
        return DataLoader(images, self._preprocessing(settings), device or self.hardware.device)


def record_learning(
    data: TrainingData,
    checkpoints: Checkpoints,
    about: Embedded,
    learned: Indices,
    answers: Probabilities,
    earlier: frozenset[str] = frozenset(),
) -> dict[str, Any]:
    """Stores a member's lists of images, and returns its fields that name them."""
    # For `optimize`. Of few images, the splits alone would be too small to fit anything to.
    kept = learned[answers[learned].any(axis=1)]
    if len(kept) > _FEW_IMAGES or data.has_val:
        kept = np.setdiff1d(kept, data.parts["train"])
    out_of_fold = {data.dataset.file_hashes[index]: answers[index] for index in kept}
    hashes = data.learned_hashes(about.preprocessing.height, learned) | earlier
    return {
        "learned_from": checkpoints.store(hash_list(hashes)),
        "out_of_fold": checkpoints.store(answer_list(out_of_fold)) if out_of_fold else None,
    }


def trained_network(
    summary: TrainingSummary,
    data: TrainingData,
    answers: Probabilities,
    strict: Probabilities,
    detector: Detector | None,
) -> TrainedNetwork:
    """From its answers on every image of the data set."""
    return TrainedNetwork(
        summary,
        answers[data.held_out],
        answers[data.parts["train"]],
        strict[data.compared],
        np.frombuffer(detector.to_bytes() if detector else b"", np.uint8),
    )
