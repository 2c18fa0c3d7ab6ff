"""What networks will cost where they are made, from timing a few steps."""

import contextlib

from pydantic import TypeAdapter

from polyvote.training.loop.epochs import statistics_images
from polyvote.training.plans import Planned
from polyvote.training.quantising import passes_per_member
from polyvote.training.recipes import Settings
from polyvote.training.scheduling.crew import Crew
from polyvote.training.scheduling.pacing import Pace
from polyvote.training.trainer import Blueprints
from polyvote.training.workspace import Facts, Workspace

_FORWARD_SHARE = 0.35  # of a training step
_ENGINE_SHARE = 0.25  # the same, for a pass through an exported network
_HANDLING_S_PER_BYTE = 4e-8  # building, exporting, checking and storing a network
_SIGMA_SEARCH_PASSES = 20  # 40 noisy copies, on the half of the held-out images that is for tuning
_DECIDE_PACE = {"architecture", "weights", "size", "batch_size", "activations", "frozen_stride"}
_PACES = TypeAdapter(dict[str, Pace])


class Costs:
    def __init__(
        self,
        blueprints: Blueprints,
        crew: Crew,
        space: Workspace,
        learned: int,
        held_out: int,
    ) -> None:
        """`learned` and `held_out` count images."""
        self._blueprints, self._crew, self._space = blueprints, crew, space
        self.width = crew.width
        self.learned, self.held_out = learned, held_out
        # Kept with the run, so that a resumed one need not time them again.
        self._paces: dict[str, Pace] = {}
        with contextlib.suppress(OSError, ValueError):
            self._paces = _PACES.validate_json((space.folder / "paces").read_bytes())

    def loop_seconds(self, planned: Planned) -> float:
        return planned.images_shown(self.learned) * self.pace(planned.settings).seconds_per_image

    def scoring_images(self, planned: Planned) -> float:
        """The passes after its loop take as long as learning from this many images."""
        seen = self.learned * planned.passes / max(1, planned.epochs)
        passes = 1 if planned.votes else _SIGMA_SEARCH_PASSES
        scored = min(seen, statistics_images(planned.settings)) + passes * self.held_out
        return _FORWARD_SHARE * scored

    def handling_seconds(self, planned: Planned) -> float:
        return _HANDLING_S_PER_BYTE * self.pace(planned.settings).file_bytes

    def other_seconds(self, planned: Planned) -> float:
        """What a network costs however briefly it trains."""
        scoring = self.scoring_images(planned) * self.pace(planned.settings).seconds_per_image
        return scoring + self.handling_seconds(planned)

    def seconds(self, networks: list[Planned]) -> float:
        return sum(self.loop_seconds(each) + self.other_seconds(each) for each in networks)

    def lanes(self, networks: list[Planned]) -> list[list[Planned]]:
        """What each worker makes, on paper: members in turn, each with its copies."""
        families = dict.fromkeys(each.family for each in networks)
        turns = {family: number % self.width for number, family in enumerate(families)}
        lanes: dict[int, list[Planned]] = {}
        for each in networks:
            lanes.setdefault(turns[each.family], []).append(each)
        return list(lanes.values())

    def busiest(self, networks: list[Planned]) -> list[Planned]:
        return max(self.lanes(networks), key=self.seconds)

    def int8_seconds(self, networks: list[Planned]) -> float:
        passes = passes_per_member(self.learned // 8) * _ENGINE_SHARE
        paces = [self.pace(each.settings) for each in networks if each.votes]
        return sum(
            passes * p.seconds_per_image + _HANDLING_S_PER_BYTE * p.file_bytes for p in paces
        )

    def pace(self, settings: Settings) -> Pace:
        if (kind := self._kind(settings)) not in self._paces:
            self._paces[kind] = self._crew.pace(self._blueprints, settings, self.learned)
            self._space.write("paces", _PACES.dump_json(self._paces))
        return self._paces[kind]

    def observe(self, planned: Planned, facts: Facts) -> None:
        """A whole training says more about the pace than the few steps that were timed."""
        if facts.loop_images and (pace := self._paces.get(kind := self._kind(planned.settings))):
            self._paces[kind] = Pace(facts.loop_seconds / facts.loop_images, pace.file_bytes)

    def _kind(self, settings: Settings) -> str:
        return f"{settings.model_dump_json(include=_DECIDE_PACE)} {self._crew}"
