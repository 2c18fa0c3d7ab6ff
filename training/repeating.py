"""What a run came to once the clock had its say, and the flags that ask for the same again."""

from typing import Any

from polyvote.training.plans import Planned
from polyvote.training.recipes import Recipe
from polyvote.training.workspace import Facts


def settings_as_trained(recipe: Recipe, made: dict[Planned, Facts]) -> dict[str, Any]:
    """The recipe's settings, with the members that were made and what was really frozen."""
    members = [facts.details for planned, facts in made.items() if not planned.parent]
    settings = recipe.model_dump(mode="json", exclude={"name"})
    strides = [details["frozen_stride"] for details in members]
    settings.update(members=len(members), frozen_stride=strides[0])
    settings["vary"].pop("frozen_stride", None)
    if len(set(strides)) > 1:
        settings["vary"]["frozen_stride"] = strides
    lengths = {unit: [details[unit] for details in members] for unit in ("epochs", "steps")}
    return settings | {"plan": lengths | {"flags": repeating_flags(recipe, made)}}


def repeating_flags(recipe: Recipe, made: dict[Planned, Facts]) -> str:
    """With these in place of a time limit, nothing is left for the clock to decide."""
    members = [facts.details for planned, facts in made.items() if not planned.parent]
    size = [] if "size" in recipe.vary else [f"--size {recipe.size}"]
    length = f"--steps {','.join(str(details['steps']) for details in members)}"
    if not any(facts.timed or planned.steps for planned, facts in made.items()):
        length = "" if "epochs" in recipe.vary else f"--epochs {recipe.epochs}"
    return " ".join([*size, f"--members {len(members)}", length]).strip()
