"""What networks will cost on this machine, from timing a few steps."""

import contextlib
import time
from typing import NamedTuple

import torch
from pydantic import TypeAdapter

from training.fitting import statistics_images
from training.hardware import Hardware
from training.plans import Planned
from training.quantising import passes_per_member
from training.recipes import Settings
from training.stepping import Stepper
from training.trainer import Blueprints
from training.workspace import Workspace

_FORWARD_SHARE = 0.35  # of a training step
_ENGINE_SHARE = 0.25  # the same, for a pass through an exported network
_HANDLING_S_PER_BYTE = 4e-8  # building, exporting, checking and storing a network
_SIGMA_SEARCH_PASSES = 20  # 40 noisy copies, on the half of the held-out images that is for tuning
_TIMING_S = 0.5


class Pace(NamedTuple):
    seconds_per_image: float
    file_bytes: int


_PACES = TypeAdapter(dict[str, Pace])


class Costs:
    def __init__(
        self,
        blueprints: Blueprints,
        hardware: Hardware,
        space: Workspace,
        learned: int,
        held_out: int,
    ) -> None:
        """`learned` and `held_out` count images."""
        self._blueprints, self.hardware, self.space = blueprints, hardware, space
        self.learned, self.held_out = learned, held_out
        # Kept with the run, so that a resumed one comes to the same plan.
        self._paces: dict[str, Pace] = {}
        with contextlib.suppress(OSError, ValueError):
            self._paces = _PACES.validate_json((space.folder / "paces").read_bytes())

    def loop_seconds(self, planned: Planned) -> float:
        return planned.passes * self.learned * self.pace(planned.settings).seconds_per_image

    def other_seconds(self, planned: Planned) -> float:
        """What a network costs however briefly it trains."""
        pace = self.pace(planned.settings)
        seen = self.learned * planned.passes / max(1, planned.epochs)
        passes = 1 if planned.votes else _SIGMA_SEARCH_PASSES
        scored = min(seen, statistics_images(planned.settings)) + passes * self.held_out
        return (
            _FORWARD_SHARE * scored * pace.seconds_per_image
            + _HANDLING_S_PER_BYTE * pace.file_bytes
        )

    def seconds(self, networks: list[Planned]) -> float:
        return sum(self.loop_seconds(each) + self.other_seconds(each) for each in networks)

    def int8_seconds(self, networks: list[Planned]) -> float:
        passes = passes_per_member(self.learned // 8) * _ENGINE_SHARE
        paces = [self.pace(each.settings) for each in networks if each.votes]
        return sum(
            passes * p.seconds_per_image + _HANDLING_S_PER_BYTE * p.file_bytes for p in paces
        )

    def pace(self, settings: Settings) -> Pace:
        kind = f"{settings.architecture} {settings.size} {settings.activations} {self.hardware}"
        if kind not in self._paces:
            self._paces[kind] = self._time(settings)
            self.space.write("paces", _PACES.dump_json(self._paces))
        return self._paces[kind]

    def _time(self, settings: Settings) -> Pace:
        network, _ = self._blueprints[settings].build(settings, classes=2, seed=0)
        stepper, device = Stepper(network.train(), settings, self.hardware), self.hardware.device
        images = max(2, min(settings.batch_size, self.learned))
        inputs = torch.randn(images, 3, settings.size, settings.size, device=device)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        targets = torch.zeros(images, dtype=torch.long, device=device)
        steps: list[float] = []
        # The first step sets up kernels and memory, so there are always two.
        while len(steps) < 2 or sum(steps[1:]) < _TIMING_S:
            started = time.monotonic()
            stepper.step(inputs, targets, 0).item()
            steps.append(time.monotonic() - started)
        weights = sum(value.numel() for value in network.state_dict().values())
        return Pace(min(steps) / images, 4 * weights)
