"""The networks that a recipe comes to."""

from dataclasses import dataclass

import numpy as np

from polyvote.common.errors import InvalidInputError
from polyvote.common.options import MAX_MEMBERS
from polyvote.training.augmentations import growth
from polyvote.training.recipes import ORIGINAL_PEP, Recipe, Settings


@dataclass(frozen=True)
class Planned:
    name: str
    settings: Settings
    seed: int
    parent: "Planned | None" = None
    """The network of which this is a perturbed copy."""
    votes: bool = True

    @property
    def family(self) -> "Planned":
        """The member that it is, or is a copy of."""
        return self.parent or self

    @property
    def epochs(self) -> int:
        if self.parent:
            return int(self.settings.perturbation != ORIGINAL_PEP)
        return self.settings.epochs

    @property
    def steps(self) -> int | None:
        """In place of its epochs."""
        return None if self.parent else self.settings.steps

    def images_shown(self, learned: int) -> int:
        """In all its training, if the training split has `learned` images."""
        if self.steps:
            return self.steps * min(self.settings.batch_size, learned)
        return self.passes * learned

    @property
    def passes(self) -> int:
        """How many images it is shown for each one in the training split."""
        return self.epochs * growth(self.settings.augmentation, self.settings.flips)


def plan_networks(recipe: Recipe, seed: int) -> list[Planned]:
    """Each member, followed by its copies."""
    networks = []
    for index in range(recipe.members):
        settings, name = recipe.settings_of(index), f"m{index + 1}"
        # A parent knows nothing of its copies, so recipes that differ only in them share it.
        plain = Settings(**settings.model_dump(exclude={"perturbation", "copies"}))
        # The original PEP averages the copies alone.
        parent = Planned(
            name, plain, _seed(seed, index, 0), votes=settings.perturbation != ORIGINAL_PEP
        )
        networks.append(parent)
        if settings.perturbation != "none":
            networks += [
                Planned(
                    f"{name}-{settings.perturbation}{n}", settings, _seed(seed, index, n), parent
                )
                for n in range(1, settings.copies + 1)
            ]
    if len(networks) > MAX_MEMBERS:
        raise InvalidInputError(
            f"that makes {len(networks):,} networks; the limit is {MAX_MEMBERS:,}"
        )
    return networks


def _seed(*path: int) -> int:
    return int(np.random.SeedSequence(path).generate_state(1)[0])
