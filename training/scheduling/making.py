"""Makes a list of networks: says what that will need, and then works through it."""

import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta

from polyvote.common.errors import StorageError
from polyvote.training.datasets.wording import count, some
from polyvote.training.loop.epochs import Length
from polyvote.training.plans import Planned
from polyvote.training.progress import Progress
from polyvote.training.scheduling.budget import Budget
from polyvote.training.scheduling.costs import Costs
from polyvote.training.scheduling.crew import Crew, Tally
from polyvote.training.trainer import Order, Trainer
from polyvote.training.workspace import Facts, Finished

# Timing the machine takes a few steps, which only a run of more than this many can spare.
_LONG_RUN_STEPS = 100


@dataclass(frozen=True)
class Making:
    trainer: Trainer
    crew: Crew
    costs: Costs
    progress: Progress
    stage: str
    export: bool
    budget: Budget | None = None

    def make(self, networks: list[Planned]) -> dict[str, Finished]:
        """By key: all of them, old and new, but for any that the time did not allow."""
        key, note = self.trainer.key, self.progress.note
        finished, missing = self.trainer.take_stock(networks)
        if finished:
            names = [each.name for each in networks if key(each) in finished]
            note(f"Resuming: {some(names, 9)} finished in an earlier run.")
        if not missing:
            return finished
        spent = sum(each.facts.seconds for each in finished.values()) / self.crew.width
        budget = self.budget and self.budget.after(spent)
        tally = Tally(self.progress, self.stage, self._announce(missing, budget))
        made: dict[Planned, Facts] = {}

        def usable() -> bool:
            return any(each.facts.member for each in finished.values())

        def overdue() -> bool:
            return bool(budget and time.monotonic() > budget.deadline() and usable())

        orders = self._orders(missing, made, budget, usable)
        for planned, result in self.crew.make(self.trainer, orders, tally, overdue):
            finished[key(planned)], made[planned] = result, result.facts
            tally.advance(planned, 1)
            self.costs.observe(planned, result.facts)
            self._report(planned, result.facts)
        if unmade := len(missing) - len(made):
            note(f"Time is up, with {count(unmade, 'network')} not made.")
        return finished

    def _report(self, planned: Planned, facts: Facts) -> None:
        if facts.fallback and not self.crew.hardware.fallback:
            self.progress.note(f"Member {planned.name}'s worker used the CPU: {facts.fallback}.")
        layer = facts.details["frozen_through"]
        frozen = f"frozen through {layer}" if layer else "nothing frozen"
        checked = ", and its export matches PyTorch" if facts.member else ""
        how = f"{facts.details['epochs']} epochs, {frozen}"
        self.progress.note(f"Member {planned.name} is trained ({how}){checked}.")

    def _orders(
        self,
        missing: list[Planned],
        made: dict[Planned, Facts],
        budget: Budget | None,
        usable: Callable[[], bool],
    ) -> Iterator[Order]:
        """Each is worked out as it is taken, from the clock and what has been `made` by then."""
        lane_of = {each: lane for lane in self.costs.lanes(missing) for each in lane}
        heirs: dict[str, set[str]] = defaultdict(set)
        for each in missing:
            if each.parent:
                heirs[self.trainer.key(each.parent)].add(each.settings.perturbation)
        for planned in missing:
            length: Length | None = Length(planned.epochs, steps=planned.steps)
            if budget:
                others = [each for each in lane_of[planned] if each != planned and each not in made]
                last = next(reversed(made.items()), None)
                length = budget.length([planned, *others], self.costs, last, optional=usable())
            if length is None:
                return
            own_heirs = frozenset(heirs[self.trainer.key(planned)])
            yield Order(planned, length, self.export and planned.votes, own_heirs)

    def _announce(self, networks: list[Planned], budget: Budget | None) -> dict[Planned, float]:
        """Say what is to be made and what it needs. Returns each network's share of the work."""
        costs, note = self.costs, self.progress.note
        kinds = {f"{each.settings.architecture} at {each.settings.size} px" for each in networks}
        note(
            f"{self.stage}: {count(len(networks), 'network')} to make "
            f"({', '.join(sorted(kinds))}), on {self.crew}."
        )
        steps = sum(
            each.images_shown(costs.learned) / each.settings.batch_size for each in networks
        )
        if not budget and steps < _LONG_RUN_STEPS:
            return {each: each.passes + 0.5 for each in networks}

        seconds = costs.seconds(costs.busiest(networks))
        if budget:
            note("Size, members and epochs are planned to fit the time; --time-limit changes it.")
            seconds = min(math.inf if budget.fill else seconds, max(0, budget.left()))
        # A parent's weights are kept for its copies. An export is written, and then registered.
        files = [*{each.parent for each in networks if each.parent}, *networks * 2 * self.export]
        disk = sum(costs.pace(each.settings).file_bytes for each in files)
        note(
            f"That needs about {timedelta(seconds=round(seconds))} and {disk / 1e9:.1f} GB of disk."
        )
        if disk > (free := shutil.disk_usage(self.trainer.space.folder).free):
            raise StorageError(f"only {free / 1e9:.1f} GB are free in {self.trainer.space.folder}")
        return {each: costs.seconds([each]) for each in networks}
