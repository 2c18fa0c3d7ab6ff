"""`polyvote train` and `polyvote augment`."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from polyvote.app.cli.flags import Data, Json, Promote
from polyvote.app.cli.output import ProgressDisplay, report_new_version
from polyvote.app.cli.training_flags import (
    AUGMENTATIONS,
    RECIPES,
    DataFlags,
    RecipeChanges,
    RunFlags,
    require_training,
)
from polyvote.app.settings import Home
from polyvote.common.options import setting


@dataclass(frozen=True)
class TrainFlags:
    recipe: str = setting("default", RECIPES)
    time_limit: float | None = setting(
        None, "Seconds. Members and epochs are planned to fit.", min=1
    )
    int8: bool = setting(True, "On a CPU, end by building an int8 variant.")


def train(
    data: Data,
    name: Annotated[str, typer.Option(help="The ensemble that gets a new version.")],
    flags: TrainFlags,
    changes: RecipeChanges,
    run: RunFlags,
    intake: DataFlags,
    home: Home,
    promote: Promote = False,
    as_json: Json = False,
) -> None:
    """Train, export, check and register a new version. Run it again to resume."""
    started, reading, registry = time.monotonic(), intake.reading(), home.registry()
    require_training()
    from polyvote.training import pipeline
    from polyvote.training.recipes import find_recipe

    job = pipeline.Job(
        data=data,
        name=name,
        recipe=find_recipe(flags.recipe, **changes.given()),
        seed=run.seed,
        reading=reading,
        where=run.where(),
        skip_bad=intake.skip_bad,
        promote=promote,
        int8=flags.int8,
        time_limit_s=flags.time_limit,
        fixed=frozenset(changes.given()),
        started=started,
    )
    with ProgressDisplay() as progress:
        manifest = pipeline.train(job, registry, progress)
    report_new_version(registry, manifest, as_json)


def augment(
    data: Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new PNG file.")],
    intake: DataFlags,
    home: Home,
    augmentation: Annotated[str, typer.Option(help=AUGMENTATIONS)] = "turns",
    flips: Annotated[bool, typer.Option(help="Let it mirror images.")] = True,
    size: Annotated[int, typer.Option(help="The side of each image.", min=8, max=512)] = 224,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Write a contact sheet of what training will see."""
    require_training()
    from polyvote.training.augmentations import contact_sheet
    from polyvote.training.datasets import list_samples
    from polyvote.training.material import Intake, open_material

    how = Intake(intake.reading(), intake.skip_bad, home.folder())
    with (
        ProgressDisplay() as progress,
        open_material(list_samples(data), {size}, how, progress) as material,
    ):
        images = material.images(size, material.parts["train"])
        sheet = contact_sheet(images, augmentation, seed=seed, flips=flips)
    with output.open("xb") as file:
        sheet.save(file, "PNG")
    print(f"Wrote {output}.")
