"""Recipes say how the members of an ensemble are trained. They are data, and need no torch."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from polyvote.errors import InvalidInputError
from polyvote.limits import MAX_INPUT_SIDE, MAX_MEMBERS
from polyvote.record import Record, validating


class Recipe(Record):
    """The defaults are the settings of Nanni et al. 2023."""

    name: str
    members: Annotated[int, Field(ge=1, le=MAX_MEMBERS)] = 18
    architecture: str = "resnet50"
    weights: str = "imagenet"
    """`imagenet`, `none`, a repository on the Hugging Face hub, or a safetensors file."""
    size: Annotated[int, Field(ge=8, le=MAX_INPUT_SIDE)] = 224
    epochs: PositiveInt = 20
    batch_size: Annotated[int, Field(ge=2)] = 30
    learning_rate: PositiveFloat = 0.001
    head_rate_factor: PositiveFloat = 20
    schedule: Literal["constant", "one_cycle"] = "constant"
    momentum: NonNegativeFloat = 0.9
    weight_decay: NonNegativeFloat = 1e-4
    reshuffle: bool = False
    """False keeps one order for all epochs and drops the last partial batch, as the paper does."""
    flips: bool = False


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            name="default",
            members=3,
            epochs=8,
            learning_rate=0.003,
            schedule="one_cycle",
            reshuffle=True,
            flips=True,
        ),
        Recipe(name="re"),
    )
}


def find_recipe(name: str, **changes: object) -> Recipe:
    """A built-in recipe with some settings changed. A change of None is no change."""
    if name not in RECIPES:
        raise InvalidInputError(f"there is no recipe {name!r}; choose from {', '.join(RECIPES)}")
    given = {setting: value for setting, value in changes.items() if value is not None}
    with validating("cannot train with these settings"):
        return Recipe.model_validate(RECIPES[name].model_dump() | given)
