"""Fits a recipe into a time limit: first on paper, then by the clock as the networks finish."""

import math
import time
from dataclasses import dataclass, replace
from typing import Self

from polyvote.training.loop.epochs import Length
from polyvote.training.plans import Planned, plan_networks
from polyvote.training.recipes import Recipe
from polyvote.training.scheduling.costs import Costs
from polyvote.training.workspace import Facts

_MOST_MEMBERS = 18  # the paper found little gain from more
_FEWEST_MEMBERS = 3  # worth giving up epochs for, down to:
_FEWEST_EPOCHS = 3
_SIZE_STEP = 32
_AIM = 0.97  # of the limit, leaving room to register
_OVERRUN = 1.05


@dataclass(frozen=True)
class Budget:
    seconds: float
    started: float
    fill: bool
    """True for the user's own limit, which is used up. A recipe's ceiling only cuts it short."""
    fixed: frozenset[str]
    """Settings that the user named."""

    def left(self) -> float:
        return _AIM * self.seconds - (time.monotonic() - self.started)

    def deadline(self) -> float:
        """When work that was handed out in advance is given up."""
        return self.started + _OVERRUN * self.seconds if self.fill else math.inf

    def after(self, earlier_seconds: float) -> Self:
        """The budget as training begins, less what an interrupted run has spent of it."""
        # A ceiling leaves out reading the images, or a large data set would get no training.
        started = self.started if self.fill else time.monotonic()
        return replace(self, started=started - earlier_seconds)

    def plan(self, recipe: Recipe, costs: Costs) -> Recipe:
        """The recipe with the size and the number of members that the time allows."""
        if recipe.smallest_size and "size" not in recipe.vary:
            size = self._size(recipe, recipe.smallest_size, costs)
            recipe = recipe.model_copy(update={"size": size})
        if "members" in self.fixed:
            return recipe

        def fits(members: int) -> bool:
            networks = costs.busiest(_first(recipe, members))
            needed = costs.seconds(networks)
            if members <= _FEWEST_MEMBERS and not self._length_is_fixed(networks[0]):
                for each in (each for each in networks if not each.parent):
                    needed -= max(0, 1 - _FEWEST_EPOCHS / each.epochs) * costs.loop_seconds(each)
            return needed <= self.seconds

        members = max(filter(fits, range(2, self._most_members(recipe) + 1)), default=1)
        return recipe.model_copy(update={"members": members})

    def extended(self, wished: Recipe, done: Recipe, costs: Costs) -> Recipe:
        """With as many more members as fit whole in what is left of the user's limit."""
        if not self.fill or "members" in self.fixed:
            return done
        made = len(_first(done, done.members))

        def fits(members: int) -> bool:
            return costs.seconds(costs.busiest(_first(done, members)[made:])) <= self.left()

        more = range(done.members + 1, self._most_members(wished) + 1)
        return done.model_copy(update={"members": max(filter(fits, more), default=done.members)})

    def _most_members(self, recipe: Recipe) -> int:
        copied = recipe.perturbation != "none" or "perturbation" in recipe.vary
        return max(recipe.members, _MOST_MEMBERS if self.fill and not copied else 1)

    def _length_is_fixed(self, planned: Planned) -> bool:
        return "epochs" in self.fixed or bool(planned.steps)

    def _size(self, recipe: Recipe, smallest: int, costs: Costs) -> int:
        """Images shrink before the fewest members lose epochs. Cost grows with the area."""
        members = recipe.members if "members" in self.fixed else _FEWEST_MEMBERS
        networks = _first(recipe.model_copy(update={"size": smallest}), members)
        needed = costs.seconds(costs.busiest(networks))
        affordable = smallest * math.sqrt(self.seconds / needed)
        return min(recipe.size, max(smallest, int(affordable / _SIZE_STEP) * _SIZE_STEP))

    def length(
        self,
        remaining: list[Planned],
        costs: Costs,
        last: tuple[Planned, Facts] | None,
        *,
        optional: bool,
    ) -> Length | None:
        """How long the first of the remaining networks trains. None ends the run without it."""
        planned = remaining[0]
        # What the last network really cost beside its loop corrects the estimate for the rest.
        error = last[1].seconds - last[1].loop_seconds - costs.other_seconds(last[0]) if last else 0
        if planned.parent:
            late = costs.seconds([planned]) + error > self.left() + (1 - _AIM) * self.seconds
            return None if late and optional else Length(planned.epochs)

        # Where time has run short, later members are given up before this one is starved.
        worthwhile = 0.1 if "members" in self.fixed else 0.5
        families = [index for index, each in enumerate(remaining) if not each.parent]
        for end in reversed([*families[1:], len(remaining)]):
            kept = remaining[:end]
            loops = sum(costs.loop_seconds(each) for each in kept if not each.parent)
            share = (self.left() - (costs.seconds(kept) - loops) - error * len(kept)) / loops
            if share * planned.epochs >= worthwhile:
                break
        else:
            if optional:
                return None
        if not (self.fill or optional):  # the only member is worth overrunning a ceiling for
            share = max(share, _FEWEST_EPOCHS / planned.epochs)
        epochs = math.inf if self.fill and not self._length_is_fixed(planned) else planned.epochs
        # The scoring's time goes with it, for the loop to divide by the pace that it really has.
        seconds = share * costs.loop_seconds(planned)
        seconds += costs.other_seconds(planned) - costs.handling_seconds(planned)
        if share * planned.epochs < worthwhile:
            # It will be the last, and no estimate may leave it untrained while there is time.
            seconds = max(seconds, self.left() - costs.handling_seconds(planned), self.left() / 2)
        return Length(epochs, max(seconds, 1e-3), costs.scoring_images(planned), planned.steps)


def _first(recipe: Recipe, members: int) -> list[Planned]:
    return plan_networks(recipe.model_copy(update={"members": members}), seed=0)
