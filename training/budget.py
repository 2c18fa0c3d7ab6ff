"""Fits a recipe into a time limit: first on paper, then by the clock as the networks finish."""

import math
import time
from dataclasses import dataclass

from training.costs import Costs
from training.fitting import Length
from training.plans import Planned, plan_networks
from training.recipes import Recipe
from training.workspace import Facts

_MOST_MEMBERS = 18  # the paper found little gain from more
_FEWEST_MEMBERS = 3  # kept at the price of fewer epochs, down to this share of them:
_LEAST_SHARE_OF_EPOCHS = 0.4
_SIZE_STEP = 32
_AIM = 0.97  # of the limit, leaving room to register


@dataclass(frozen=True)
class Budget:
    seconds: float
    started: float
    fill: bool
    """Whether to use time that the recipe does not need, or only to cut the recipe short."""
    fixed: frozenset[str]
    """Settings that the user named."""

    def plan(self, recipe: Recipe, costs: Costs) -> Recipe:
        """The recipe with the size and the number of members that the time allows."""
        if recipe.smallest_size and "size" not in recipe.vary:
            recipe = recipe.model_copy(
                update={"size": self._size(recipe, recipe.smallest_size, costs)}
            )
        if "members" in self.fixed:
            return recipe

        def fits(members: int, share_of_epochs: float) -> bool:
            networks = _first(recipe, members)
            saved = (1 - share_of_epochs) * sum(
                costs.loop_seconds(n) for n in networks if not n.parent
            )
            return costs.seconds(networks) - saved <= self.seconds

        most = max(recipe.members, _MOST_MEMBERS) if self.fill else recipe.members
        least_share = 1 if "epochs" in self.fixed else _LEAST_SHARE_OF_EPOCHS
        counts = [
            n for n in range(2, most + 1) if fits(n, least_share if n <= _FEWEST_MEMBERS else 1)
        ]
        return recipe.model_copy(update={"members": max(counts, default=1)})

    def _size(self, recipe: Recipe, smallest: int, costs: Costs) -> int:
        """Images shrink before the fewest members lose epochs. Cost grows with the area."""
        members = recipe.members if "members" in self.fixed else _FEWEST_MEMBERS
        needed = costs.seconds(_first(recipe.model_copy(update={"size": smallest}), members))
        affordable = smallest * math.sqrt(self.seconds / needed)
        return min(recipe.size, max(smallest, int(affordable / _SIZE_STEP) * _SIZE_STEP))

    def length(
        self, remaining: list[Planned], costs: Costs, last: tuple[Planned, Facts] | None
    ) -> Length | None:
        """How long the first of the remaining networks may train, or None to end without it."""
        planned = remaining[0]
        if planned.parent:
            return Length(planned.epochs)
        # What the last network really cost beside its loop corrects the estimate for the rest.
        error = last[1].seconds - last[1].loop_seconds - costs.other_seconds(last[0]) if last else 0
        left = _AIM * self.seconds - (time.monotonic() - self.started)
        families = [index for index, each in enumerate(remaining) if not each.parent]
        # Where time has run short, later members are given up before this one is starved.
        for end in reversed([*families[1:], len(remaining)]):
            kept = remaining[:end]
            loops = sum(costs.loop_seconds(each) for each in kept if not each.parent)
            share = (left - (costs.seconds(kept) - loops) - error * len(kept)) / loops
            if share >= _LEAST_SHARE_OF_EPOCHS / 2 or "members" in self.fixed:
                break
        else:
            if last:
                return None
        epochs = math.inf if self.fill and "epochs" not in self.fixed else planned.epochs
        return Length(epochs, max(share * costs.loop_seconds(planned), 1e-3))


def _first(recipe: Recipe, members: int) -> list[Planned]:
    return plan_networks(recipe.model_copy(update={"members": members}), seed=0)
