"""Fits a recipe into a time limit: first by estimate, then by the clock as networks finish."""

import math
import time
from dataclasses import dataclass, replace
from typing import Self

from polyvote.training.checkpoints import TrainingSummary
from polyvote.training.loop import Duration
from polyvote.training.recipes import NetworkSpec, Recipe, plan_networks
from polyvote.training.scheduling.costs import CostModel

_MAX_MEMBERS = 18  # the paper found little gain from more
_MIN_MEMBERS = 3  # worth giving up epochs for, down to:
MIN_EPOCHS = 3
_SIZE_STEP = 32
_TARGET_SHARE = 0.97  # of the limit, leaving room to register
_OVERRUN = 1.05


@dataclass(frozen=True)
class TimeBudget:
    seconds: float
    started: float
    fill: bool
    """True for the user's own limit, which is used up. A recipe's ceiling only cuts it short."""
    fixed: frozenset[str]
    """Settings that the user named."""
    max_epochs: float = math.inf
    """How far a member may be stretched to use up the limit."""

    def left(self) -> float:
        return _TARGET_SHARE * self.seconds - (time.monotonic() - self.started)

    def deadline(self) -> float:
        """When work that was handed out in advance is given up."""
        return self.started + _OVERRUN * self.seconds if self.fill else math.inf

    def after(self, earlier_seconds: float) -> Self:
        """The budget as training begins, less what an interrupted run has spent of it."""
        # A ceiling leaves out reading the images, or a large data set would get no training.
        started = self.started if self.fill else time.monotonic()
        return replace(self, started=started - earlier_seconds)

    def plan(self, recipe: Recipe, costs: CostModel) -> Recipe:
        """The recipe with the size and the number of members that the time allows."""
        if recipe.smallest_size and "size" not in recipe.vary:
            size = self._size(recipe, recipe.smallest_size, costs)
            recipe = recipe.model_copy(update={"size": size})
        if "members" in self.fixed:
            return recipe

        def fits(members: int) -> bool:
            networks = costs.longest_queue(_first(recipe, members))
            needed = costs.seconds(networks)
            if members <= _MIN_MEMBERS and not self._duration_is_fixed(networks[0]):
                for each in (each for each in networks if not each.parent):
                    needed -= max(0, 1 - MIN_EPOCHS / each.epochs) * costs.loop_seconds(each)
            return needed <= self.seconds

        members = max(filter(fits, range(2, self._max_members(recipe) + 1)), default=1)
        return recipe.model_copy(update={"members": members})

    def extended(self, requested: Recipe, done: Recipe, costs: CostModel) -> Recipe:
        """With as many more members as fit whole in what is left of the user's limit."""
        if not self.fill or "members" in self.fixed:
            return done
        trained = len(_first(done, done.members))

        def fits(members: int) -> bool:
            return (
                costs.seconds(costs.longest_queue(_first(done, members)[trained:])) <= self.left()
            )

        more = range(done.members + 1, self._max_members(requested) + 1)
        return done.model_copy(update={"members": max(filter(fits, more), default=done.members)})

    def _max_members(self, recipe: Recipe) -> int:
        copied = recipe.perturbation != "none" or "perturbation" in recipe.vary
        return max(recipe.members, _MAX_MEMBERS if self.fill and not copied else 1)

    def _duration_is_fixed(self, spec: NetworkSpec) -> bool:
        return "epochs" in self.fixed or bool(spec.steps)

    def _size(self, recipe: Recipe, smallest: int, costs: CostModel) -> int:
        """Images shrink before the fewest members lose epochs. Cost grows with the area."""
        members = recipe.members if "members" in self.fixed else _MIN_MEMBERS
        networks = _first(recipe.model_copy(update={"size": smallest}), members)
        needed = costs.seconds(costs.longest_queue(networks))
        affordable = smallest * math.sqrt(self.seconds / needed)
        return min(recipe.size, max(smallest, int(affordable / _SIZE_STEP) * _SIZE_STEP))

    def duration(
        self,
        remaining: list[NetworkSpec],
        costs: CostModel,
        last: tuple[NetworkSpec, TrainingSummary] | None,
        *,
        optional: bool,
    ) -> Duration | None:
        """How long the first of the remaining networks trains. None ends the run without it."""
        spec = remaining[0]
        # What the last network really cost beside its loop corrects the estimate for the rest.
        error = (
            last[1].seconds - last[1].loop_seconds - costs.overhead_seconds(last[0]) if last else 0
        )
        if spec.is_frozen:
            # It can stop after any image, but only the first member is worth much less than half.
            seconds = self.left() - costs.handling_seconds(spec)
            if optional and seconds < costs.loop_seconds(spec) / spec.views / 2:
                return None
            return Duration(0, seconds if self.fill or optional else math.inf)
        if spec.parent:
            late = costs.seconds([spec]) + error > self.left() + (1 - _TARGET_SHARE) * self.seconds
            return None if late and optional else Duration(spec.epochs)

        # Where time has run short, later members are given up before this one is starved.
        worthwhile = 0.1 if "members" in self.fixed else 0.5
        families = [index for index, each in enumerate(remaining) if not each.parent]
        for end in reversed([*families[1:], len(remaining)]):
            kept = remaining[:end]
            loops = sum(costs.loop_seconds(each) for each in kept if not each.parent)
            share = (self.left() - (costs.seconds(kept) - loops) - error * len(kept)) / loops
            if share * spec.epochs >= worthwhile:
                break
        else:
            if optional:
                return None
        if not (self.fill or optional):  # the only member is worth overrunning a ceiling for
            share = max(share, MIN_EPOCHS / spec.epochs)
        stretched = self.fill and not self._duration_is_fixed(spec)
        epochs = max(self.max_epochs, spec.epochs) if stretched else spec.epochs
        # The scoring's time goes with it, for the loop to divide by the speed that it really has.
        seconds = share * costs.loop_seconds(spec)
        seconds += costs.overhead_seconds(spec) - costs.handling_seconds(spec)
        if share * spec.epochs < worthwhile:
            # It will be the last, and no estimate may leave it untrained while there is time.
            seconds = max(seconds, self.left() - costs.handling_seconds(spec), self.left() / 2)
        return Duration(epochs, max(seconds, 1e-3), costs.scoring_images(spec), spec.steps)


def _first(recipe: Recipe, members: int) -> list[NetworkSpec]:
    return plan_networks(recipe.model_copy(update={"members": members}), seed=0)
