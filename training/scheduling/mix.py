"""Fits a mix of members into a time limit, and chooses again as each one shows the real speed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from polyvote.training.checkpoints import TrainedNetwork
from polyvote.training.datasets.training_data import TrainingData
from polyvote.training.recipes import Entry, NetworkSpec, Recipe, plan_networks
from polyvote.training.ridge_head import MAX_RANK
from polyvote.training.scheduling.budget import MIN_EPOCHS, TimeBudget
from polyvote.training.scheduling.costs import CostModel

_MIN_IMAGES_TO_FINE_TUNE = 200  # of which a fifth must say how sure the member may be
_MOST_VIEWS = 8
_SUITING_ERRORS = 0.25  # of those of always guessing the commonest class


def features_suit(trained: Iterable[TrainedNetwork], data: TrainingData) -> bool:
    """Whether the best member so far makes few of the errors that guessing would."""
    targets, tuning = data.dataset.targets[data.compared], len(data.parts["tuning"])
    shares = []
    for network in trained:
        answers = np.concatenate([network.held_out[:tuning], network.on_train])
        rows = answers.any(axis=1)
        wrong, guessed = answers[rows].argmax(axis=1) != targets[rows], np.bincount(targets[rows])
        shares.append(wrong.sum() / max(1, guessed.sum() - guessed.max()))
    return min(shares, default=0) <= _SUITING_ERRORS


@dataclass(frozen=True)
class MixPlanner:
    recipe: Recipe
    costs: CostModel
    fixed: frozenset[str]
    """Settings that the user named."""
    image_side: int
    """Of the user's files, as they usually are."""

    def plan(self, done: Sequence[Entry], budget: TimeBudget, *, suited: bool = True) -> Recipe:
        """The members that are `done`, and after them the rest of the best mix that fits.

        Where frozen features have `suited` the data, time is best spent on a larger frozen member.
        Otherwise it is best spent on fine-tuning.
        """
        choices = [(self._seconds(each, len(done)), each) for each in self._choices(done)]
        choices.sort(key=lambda choice: -choice[0])
        if not (fitting := [each for seconds, each in choices if seconds <= budget.left()]):
            return self.recipe.with_mix(done) if done and not self._counted else choices[-1][1]

        def preference(plan: Recipe) -> float:
            frozen = [spec for spec in plan_networks(plan, seed=0) if spec.is_frozen]
            largest = max(map(self.costs.loop_seconds, frozen), default=0)
            return largest if suited else plan.members - len(frozen)

        # Of equals, the first is the one that uses most of the time.
        return self._with_views(max(fitting, key=preference), len(done), budget)

    @property
    def _counted(self) -> bool:
        return bool(self.fixed & {"members", "mix"})

    def _choices(self, done: Sequence[Entry]) -> Iterator[Recipe]:
        """In each, frozen members come before those to fine-tune."""
        recipe = self.recipe
        for mix in (*recipe.smaller_mixes, recipe.mix):
            entries = recipe.entries(mix, recipe.members if self._counted else len(mix))
            if mix is not recipe.mix:
                entries = list(map(self._not_enlarged, entries))
            if self._counted and len(entries) < recipe.members:
                continue
            if not self.fixed & {"members", "mix", "epochs", "steps"}:
                entries = self._for_few_images(entries)
            for entry in done:
                if same := [each for each in entries if each.kind == entry.kind]:
                    entries.remove(same[0])
            entries.sort(key=lambda entry: not recipe.settings_for(entry).is_frozen)
            most = recipe.members if self._counted else None
            yield recipe.with_mix([*done, *entries][:most])

    def _not_enlarged(self, entry: Entry) -> Entry:
        """Enlarging small images gains less than another member does in the same time."""
        smallest = self.recipe.smallest_size
        small = entry.size and smallest and self.image_side <= smallest < entry.size
        return entry._replace(size=smallest) if small else entry

    def _for_few_images(self, entries: list[Entry]) -> list[Entry]:
        """With few images, a frozen member of the same architecture stands in for each other."""
        if self.costs.train_images >= _MIN_IMAGES_TO_FINE_TUNE:
            return entries
        kinds = {kind: self.recipe.settings_for(Entry(kind)) for kind in self.recipe.kinds}
        frozen = {own.architecture: kind for kind, own in kinds.items() if own.is_frozen}
        found: dict[str, Entry] = {}
        for entry in entries:
            if not kinds[entry.kind].is_frozen:
                kind = frozen.get(kinds[entry.kind].architecture, entry.kind)
                entry = Entry(kind, entry.size)
            found.setdefault(entry.kind, entry)
        return list(found.values())

    def _seconds(self, plan: Recipe, done: int) -> float:
        """For the members after the first `done`, fine-tuned as briefly as is worthwhile."""
        networks = [self._briefest(spec) for spec in plan_networks(plan, seed=0)[done:]]
        return self.costs.seconds(self.costs.longest_queue(networks)) if networks else 0

    def _briefest(self, spec: NetworkSpec) -> NetworkSpec:
        epochs = spec.settings.epochs
        brief = {"epochs": epochs if "epochs" in self.fixed else min(epochs, MIN_EPOCHS)}
        return replace(spec, settings=spec.settings.model_copy(update=brief))

    def _with_views(self, plan: Recipe, done: int, budget: TimeBudget) -> Recipe:
        """Where there is nothing to fine-tune, spare time goes to augmented views of the images."""
        entries = plan.entries(plan.mix, plan.members)
        if not all(plan.settings_for(entry).is_frozen for entry in entries):
            return plan
        for views in range(min(_MOST_VIEWS, math.ceil(MAX_RANK / self.costs.images)), 1, -1):
            more = (entry._replace(length=entry.length or views) for entry in entries[done:])
            richer = plan.with_mix([*entries[:done], *more])
            if self._seconds(richer, done) <= budget.left():
                return richer
        return plan
