"""Estimates how long networks will take, from timing a few steps where they are to be trained."""

import contextlib
from dataclasses import dataclass

import numpy as np
from pydantic import TypeAdapter

from polyvote.training.checkpoints import Checkpoints, TrainingSummary
from polyvote.training.loop import batch_norm_images
from polyvote.training.networks import Backbones
from polyvote.training.networks.pooling import STAGE_STRIDES
from polyvote.training.networks.pretrained import PRETRAINED
from polyvote.training.quantising import passes_per_member
from polyvote.training.recipes import AFFECT_SPEED, NetworkSpec, Settings
from polyvote.training.ridge_head import MAX_RANK
from polyvote.training.scheduling.executor import Executor, Profile

_FORWARD_SHARE = 0.35  # of a training step
_HALF_FROZEN_SHARE = 0.5  # the same, where only half of the layers learn
_ENGINE_SHARE = 0.25  # the same, for a pass through an exported network
_HANDLING_S_PER_BYTE = 6e-8  # building, exporting, checking and storing a network
_RIDGE_HANDLING_S = 3  # each is of another kind, with a conversion and a size of its own
_RIDGE_FIT_S = 16  # at its full rank
_DRAWN_ACTIVATIONS_FACTOR = 4
_SIGMA_SEARCH_PASSES = 20  # 40 noisy copies, on the half of the held-out images that is for tuning
_PROFILES, _PROFILES_FILE = TypeAdapter(dict[str, Profile]), "profiles"


class Profiler:
    """Times each kind of network once. A resumed run finds the results with its checkpoints."""

    def __init__(self, backbones: Backbones, executor: Executor, checkpoints: Checkpoints) -> None:
        self._backbones, self._executor, self._checkpoints = backbones, executor, checkpoints
        self._profiles: dict[str, Profile] = {}
        with contextlib.suppress(OSError, ValueError):
            saved = (checkpoints.folder / _PROFILES_FILE).read_bytes()
            self._profiles = _PROFILES.validate_json(saved)

    def profile(self, settings: Settings, train_images: int) -> Profile:
        kind, work, size = self._unit(settings)
        if kind not in self._profiles:
            found = self._executor.profile(self._backbones[settings], settings, train_images)
            self._profiles[kind] = Profile(found.seconds_per_image / work, found.file_bytes / size)
            self._checkpoints.write(_PROFILES_FILE, _PROFILES.dump_json(self._profiles))
        unit = self._profiles[kind]
        return Profile(work * unit.seconds_per_image, size * unit.file_bytes)

    def observe(self, settings: Settings, summary: TrainingSummary) -> None:
        """A whole training says more about the speed than the few steps that were timed."""
        kind, work, _ = self._unit(settings)
        if summary.loop_images >= settings.batch_size and (old := self._profiles.get(kind)):
            seconds_per_image = summary.loop_seconds / summary.loop_images
            self._profiles[kind] = Profile(seconds_per_image / work, old.file_bytes)

    def _unit(self, settings: Settings) -> tuple[str, float, float]:
        """What is timed for these settings, and how many times its work and size they have."""
        return f"{settings.model_dump_json(include=AFFECT_SPEED)} {self._executor}", 1, 1


class ArithmeticProfiler(Profiler):
    """Times one network and goes by arithmetic for the others, which need not be downloaded."""

    def _unit(self, settings: Settings) -> tuple[str, float, float]:
        if not (known := PRETRAINED.get(settings.architecture)):
            return super()._unit(settings)
        learning = np.mean([stride > settings.frozen_stride for stride in STAGE_STRIDES])
        # Learning takes two more passes, over the layers that learn.
        work = known.gigaflops * (settings.size / 224) ** 2 * (1 + 2 * learning)
        return f"a gigaflop, a megabyte {self._executor}", float(work), known.megabytes


@dataclass(frozen=True)
class CostModel:
    """What networks cost on a data set of one size."""

    profiler: Profiler
    workers: int
    train_images: int
    held_out_images: int

    @property
    def images(self) -> int:
        return self.train_images + self.held_out_images

    def profile(self, spec: NetworkSpec) -> Profile:
        return self.profiler.profile(spec.settings, self.train_images)

    def loop_seconds(self, spec: NetworkSpec) -> float:
        images = (
            spec.views * self.images if spec.is_frozen else spec.images_shown(self.train_images)
        )
        return images * self.profile(spec).seconds_per_image

    def scoring_images(self, spec: NetworkSpec) -> float:
        """The passes after its loop take as long as learning from this many images."""
        if spec.is_frozen:
            return 0
        seen = self.train_images * spec.passes / max(1, spec.epochs)
        passes = 1 if spec.votes else _SIGMA_SEARCH_PASSES
        scored = min(seen, batch_norm_images(spec.settings)) + passes * self.held_out_images
        if spec.settings.head == "ridge":
            return _HALF_FROZEN_SHARE * (scored - self.held_out_images + spec.views * self.images)
        return _FORWARD_SHARE * scored

    def handling_seconds(self, spec: NetworkSpec) -> float:
        if spec.settings.head == "ridge":
            fitting = _RIDGE_FIT_S * min(1, spec.views * self.images / MAX_RANK) ** 2
            return (
                _RIDGE_HANDLING_S
                + fitting
                + _HANDLING_S_PER_BYTE / 2 * self.profile(spec).file_bytes
            )
        # Drawn activations make a large graph that no other member shares.
        factor = _DRAWN_ACTIVATIONS_FACTOR if spec.settings.activations else 1
        return factor * _HANDLING_S_PER_BYTE * self.profile(spec).file_bytes

    def overhead_seconds(self, spec: NetworkSpec) -> float:
        """What a network costs however briefly it trains."""
        scoring = self.scoring_images(spec) * self.profile(spec).seconds_per_image
        return scoring + self.handling_seconds(spec)

    def seconds(self, networks: list[NetworkSpec]) -> float:
        return sum(self.loop_seconds(each) + self.overhead_seconds(each) for each in networks)

    def worker_queues(self, networks: list[NetworkSpec]) -> list[list[NetworkSpec]]:
        """What each worker is expected to train: members in turn, each with its copies."""
        families = dict.fromkeys(each.family for each in networks)
        worker_of = {family: number % self.workers for number, family in enumerate(families)}
        queues: dict[int, list[NetworkSpec]] = {}
        for each in networks:
            queues.setdefault(worker_of[each.family], []).append(each)
        return list(queues.values())

    def longest_queue(self, networks: list[NetworkSpec]) -> list[NetworkSpec]:
        return max(self.worker_queues(networks), key=self.seconds)

    def int8_seconds(self, networks: list[NetworkSpec]) -> float:
        passes = passes_per_member(self.train_images // 8) * _ENGINE_SHARE
        return sum(
            passes * self.profile(each).seconds_per_image + self.handling_seconds(each)
            for each in networks
            if each.votes
        )
