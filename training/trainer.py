"""Makes one planned network: trains or perturbs it, scores it, and exports it."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors.torch import load_file
from torch import nn

from polyvote.common.arrays import Indices
from polyvote.common.errors import TrainingError
from polyvote.common.files import hash_bytes, hash_file
from polyvote.ensembling.metrics import log_loss
from polyvote.exchange.onnx_check import Embedded
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.manifest import Member
from polyvote.training.export import check_export, export_onnx
from polyvote.training.hardware import Hardware
from polyvote.training.loop.batches import Feed
from polyvote.training.loop.centring import centred_head
from polyvote.training.loop.epochs import DivergedError, Fitted, Length, fit, predict
from polyvote.training.loop.resident import training_feed
from polyvote.training.material import Material
from polyvote.training.networks import Blueprint, last_frozen_layer
from polyvote.training.perturbations import add_kernel_noise, can_perturb, perturb, search_sigma
from polyvote.training.plans import Planned
from polyvote.training.recipes import ORIGINAL_PEP, Settings
from polyvote.training.workspace import Facts, Finished, Workspace

_SIGMA_SEARCH_COPIES = 5
_RATES_TO_TRY = 1, 0.3, 0.1
_DECIDE_FREEZING = {"architecture", "weights", "activations", "frozen_stride", "perturbation"}


@dataclass(frozen=True)
class Order:
    planned: Planned
    length: Length
    export: bool
    heirs: frozenset[str]
    """The perturbations of its copies that are still to be made."""


class Blueprints:
    """Fetches all starting weights at once, so that a wrong name shows before any training."""

    def __init__(self, networks: Iterable[Planned]) -> None:
        self._find = functools.cache(Blueprint)
        for planned in networks:
            self._find(planned.settings.architecture, planned.settings.weights)

    def __getitem__(self, settings: Settings) -> Blueprint:
        return self._find(settings.architecture, settings.weights)

    def check_freezing(self, networks: Iterable[Planned]) -> None:
        """Refuse now what would fail, or give equal copies, once other members have trained."""
        kinds = {n.settings.model_dump_json(include=_DECIDE_FREEZING): n.settings for n in networks}
        for settings in kinds.values():
            copied = settings.perturbation != "none"
            if settings.frozen_stride and (copied or not settings.freezing_optional):
                network, _ = self[settings].build(settings, classes=2, seed=0)
                if copied and not can_perturb(network, settings.perturbation):
                    raise TrainingError(
                        f"{settings.perturbation} changes convolutions only, and all of "
                        f"{settings.architecture}'s are frozen; choose another perturbation, "
                        "or a recipe with a smaller frozen_stride"
                    )


class Trainer:
    def __init__(
        self, material: Material, blueprints: Blueprints, hardware: Hardware, space: Workspace
    ) -> None:
        self.material, self.blueprints = material, blueprints
        self.hardware, self.space = hardware, space
        self._fingerprint = material.dataset.fingerprint

    def key(self, planned: Planned) -> str:
        """The same for two plans exactly when they would give the same network."""
        settings = planned.settings
        start = self.blueprints[settings].weights_hash, self._preprocessing(settings)
        facts = settings.model_dump(exclude={"weights"}), start, planned.seed, self._fingerprint
        return hash_bytes(repr(facts).encode())[:20]

    def take_stock(self, networks: list[Planned]) -> tuple[dict[str, Finished], list[Planned]]:
        """What the workspace holds already, by key, and what is still to be made, each once."""
        distinct = {self.key(planned): planned for planned in networks}
        finished = {key: found for key in distinct if (found := self.space.load(key))}
        unmade = (planned for key, planned in distinct.items() if key not in finished)
        # Its answers are no use to copies that are still to come: they need its weights.
        for key in {self.key(planned.parent) for planned in unmade if planned.parent}:
            if not self.space.weights_path(key).exists():
                finished.pop(key, None)
        return finished, [planned for key, planned in distinct.items() if key not in finished]

    def make(self, order: Order, on_step: Callable[[float], None]) -> Finished:
        """Make a network whose parent, if it has one, is in the workspace."""
        started, planned = time.monotonic(), order.planned
        settings, material = planned.settings, self.material
        network, details, fitted = self._learn(planned, order.length, on_step)
        details |= {"epochs": round(fitted.epochs, 2), "steps": fitted.steps}
        details["augmentation"] = settings.augmentation
        held_out = predict(network, self._feed(settings, material.held_out), settings)
        if order.heirs:
            self.space.save_weights(self.key(planned), network.state_dict())
        if ORIGINAL_PEP in order.heirs:  # now, or copies on different workers would each search
            self._sigma(planned, network.cpu())
        member = self._export(planned, network, details) if order.export else None
        facts = Facts(
            seconds=time.monotonic() - started,
            loop_seconds=fitted.seconds,
            details=details,
            member=member,
            loop_images=fitted.images,
            timed=fitted.timed,
            fallback=self.hardware.fallback,
        )
        self.space.save(self.key(planned), finished := Finished(facts, held_out))
        return finished

    def _learn(
        self, planned: Planned, length: Length, on_step: Callable[[float], None]
    ) -> tuple[nn.Module, dict[str, Any], Fitted]:
        if not length.epochs:
            return *self._start(planned), Fitted(0, 0)
        settings, parts = planned.settings, self.material.parts
        plain = self.material.images(settings.size, parts["train"])
        seed = planned.family.seed  # a copy learns from its parent's very images
        device, free_bytes = self.hardware.device, self.hardware.free_gpu_bytes()
        feed = training_feed(
            plain, settings, self._preprocessing(settings), device, seed, free_bytes
        )
        tuning = self._feed(settings, parts["tuning"])
        # One unlucky draw of activations must not cost a run all its other members.
        for rate in (settings.learning_rate * factor for factor in _RATES_TO_TRY):
            network, details = self._start(planned)
            gentler = settings.model_copy(update={"learning_rate": rate})
            # A copy goes on from its parent's head.
            fresh = settings.centre_head and not planned.parent
            head = centred_head(network) if fresh else contextlib.nullcontext()
            with contextlib.suppress(DivergedError), head:
                fitted = fit(
                    network, feed, tuning, gentler, self.hardware, length, planned.seed, on_step
                )
                return network, details | {"learning_rate": rate}, fitted
        raise DivergedError(
            f"{planned.name} diverged even at a rate of {rate:g}; lower --learning-rate"
        )

    def _start(self, planned: Planned) -> tuple[nn.Module, dict[str, Any]]:
        """The network before it learns, and what chance or a search decided about it."""
        settings, parent = planned.settings, planned.parent
        classes, seed = len(self.material.dataset.labels), planned.family.seed
        network, activations = self.blueprints[settings].build(settings, classes, seed)
        details: dict[str, Any] = {"activations": activations} if activations else {}
        details["weights_sha256"] = self.blueprints[settings].weights_hash
        details["frozen_through"] = frozen = last_frozen_layer(network)
        details["frozen_stride"] = settings.frozen_stride if frozen else 0
        if parent:
            network.load_state_dict(load_file(self.space.weights_path(self.key(parent))))
            details |= {"parent": parent.name, "perturbation": settings.perturbation}
            if settings.perturbation == ORIGINAL_PEP:
                details["sigma"] = self._sigma(parent, network)
                add_kernel_noise(network, details["sigma"], planned.seed)
            else:
                perturb(network, settings.perturbation, planned.seed)
        return network, details

    def _sigma(self, parent: Planned, network: nn.Module) -> float:
        tuning = self._feed(parent.settings, self.material.parts["tuning"])

        def loss(sigma: float) -> float:
            answers = []
            for seed in range(_SIGMA_SEARCH_COPIES):
                add_kernel_noise(noisy := copy.deepcopy(network), sigma, seed)
                answers.append(predict(noisy, tuning, parent.settings))
            return log_loss(np.mean(answers, axis=0), tuning.images.targets)

        if not (path := self.space.sigma_path(self.key(parent))).exists():
            self.space.write(path.name, repr(float(search_sigma(loss))).encode())
        return float(path.read_text())

    def _export(self, planned: Planned, network: nn.Module, details: dict[str, Any]) -> Member:
        settings, material = planned.settings, self.material
        expected = predict(network, self._feed(settings, material.parity_images, "cpu"), settings)
        path = self.space.model_path(self.key(planned))
        about = Embedded(
            labels=material.dataset.labels, preprocessing=self._preprocessing(settings)
        )
        export_onnx(network, about, path)
        member = Member(
            name=planned.name,
            sha256=hash_file(path),
            **dict(about),
            learned_from=self.space.save_hashes(material.learned_hashes(settings.size)),
            architecture=settings.architecture,
            seed=planned.seed,
            details=details,
        )
        check_export(member, path, material.parity_files, expected)
        return member

    def _preprocessing(self, settings: Settings) -> Preprocessing:
        architecture = self.blueprints[settings].architecture
        return Preprocessing(
            height=settings.size,
            width=settings.size,
            mean=architecture.mean,
            std=architecture.std,
            reading=self.material.dataset.preprocessing.reading,
        )

    def _feed(self, settings: Settings, chosen: Indices, device: str | None = None) -> Feed:
        images = self.material.images(settings.size, chosen)
        return Feed(images, self._preprocessing(settings), device or self.hardware.device)
