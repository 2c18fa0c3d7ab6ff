"""Makes a list of networks: says what that will need, and then works through it."""

import functools
import math
import shutil
from dataclasses import dataclass
from datetime import timedelta

from polyvote.errors import StorageError
from training.budget import Budget
from training.costs import Costs
from training.datasets.wording import count, some
from training.fitting import Length
from training.plans import Planned
from training.progress import Progress
from training.trainer import Trainer
from training.workspace import Facts, Finished

# Timing the machine takes a few steps, which only a run of more than this many can spare.
_LONG_RUN_STEPS = 100


@dataclass(frozen=True)
class Making:
    trainer: Trainer
    costs: Costs
    progress: Progress
    stage: str
    export: bool
    budget: Budget | None = None

    def make(self, networks: list[Planned]) -> dict[str, Finished]:
        """By key: all of them, old and new, but for any that the time did not allow."""
        finished, missing = self.trainer.take_stock(networks)
        if finished:
            names = [each.name for each in networks if self.trainer.key(each) in finished]
            self.progress.note(f"Resuming: {some(names, 9)} finished in an earlier run.")
        budget = self.budget and self.budget.after(sum(f.facts.seconds for f in finished.values()))
        shares = self._announce(missing, budget) if missing else []

        def report(index: int, share: float) -> None:
            done = sum(shares[:index]) + share * shares[index]
            self.progress.update(
                self.stage, done, sum(shares), f"network {index + 1} of {len(shares)}"
            )

        last: tuple[Planned, Facts] | None = None
        for index, planned in enumerate(missing):
            length: Length | None = Length(planned.epochs)
            if budget:
                optional = any(each.facts.member for each in finished.values())
                length = budget.length(missing[index:], self.costs, last, optional=optional)
            if length is None:
                self.progress.note(
                    f"Time is up, with {count(len(missing) - index, 'network')} not made."
                )
                break
            report(index, 0)
            export, on_step = self.export and planned.votes, functools.partial(report, index)
            made = self.trainer.make(planned, length, on_step, export=export)
            finished[self.trainer.key(planned)], last = made, (planned, made.facts)
            epochs = made.facts.details["epochs"]
            checked = ", and its export matches PyTorch" if export else ""
            self.progress.note(f"Member {planned.name} is trained ({epochs} epochs){checked}.")
        return finished

    def _announce(self, networks: list[Planned], budget: Budget | None) -> list[float]:
        """Say what is to be made and what it needs. Returns each network's share of the work."""
        costs, note, hardware = self.costs, self.progress.note, self.costs.hardware
        kinds = {f"{each.settings.architecture} at {each.settings.size} px" for each in networks}
        note(
            f"{self.stage}: {count(len(networks), 'network')} to make "
            f"({', '.join(sorted(kinds))}), on {hardware.device} in {hardware.precision}."
        )
        steps = sum(each.passes * costs.learned / each.settings.batch_size for each in networks)
        if not budget and steps < _LONG_RUN_STEPS:
            return [each.passes + 0.5 for each in networks]

        seconds = costs.seconds(networks)
        if budget:
            note("Size, members and epochs are planned to fit the time; --time-limit changes it.")
            seconds = min(math.inf if budget.fill else seconds, max(0, budget.left()))
        # A parent's weights are kept for its copies. An export is written, and then registered.
        files = [*{each.parent for each in networks if each.parent}, *networks * 2 * self.export]
        disk = sum(costs.pace(each.settings).file_bytes for each in files)
        note(
            f"That needs about {timedelta(seconds=round(seconds))} and {disk / 1e9:.1f} GB of disk."
        )
        if disk > (free := shutil.disk_usage(costs.space.folder).free):
            raise StorageError(f"only {free / 1e9:.1f} GB are free in {costs.space.folder}")
        return [costs.seconds([each]) for each in networks]
