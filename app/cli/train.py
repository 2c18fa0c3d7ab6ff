"""`polyvote train`."""

import importlib.util
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from app.cli.ensembles import report_new_version
from app.cli.flags import Home, Json, Promote
from app.cli.output import ProgressDisplay
from app.parsing import parse_list, parse_range
from polyvote.errors import TrainingError
from polyvote.options import Device, setting

Data = Annotated[
    Path,
    typer.Argument(
        metavar="DATA",
        help="A folder of class folders, one with train/, val/ and test/ of those, or a CSV.",
    ),
]


@dataclass(frozen=True)
class RecipeChanges:
    members: int | None = setting(None, "How many networks to train.")
    epochs: int | None = setting(None, "Passes over the data, for each.")
    size: int | None = setting(None, "The side, in pixels, that images are resized to.")
    architecture: str | None = setting(None, "`resnet50`, or the name of a timm model.")
    weights: str | None = setting(
        None, "`imagenet`, `none`, a repository on the Hugging Face hub, or a .safetensors file."
    )
    batch_size: int | None = setting(None, "Images in one step.")
    learning_rate: float | None = setting(None, "The rate, or its peak under a schedule.")
    flips: bool | None = setting(None, "Mirror images at random. Wrong for digits and text.")


@dataclass(frozen=True)
class TrainSettings:
    recipe: str = setting("default", "`default` or `re`. The flags below change its settings.")
    seed: int = setting(0, "Members' seeds derive from it.", min=0)
    device: Device = setting("auto", "`auto` takes the GPU if there is one.")
    skip_bad: bool = setting(False, "Leave out what the data check objects to.")
    channels: str | None = setting(None, "The channels to read, from 0: one to three, as in 0,2.")
    stack: Literal["max", "mean"] | None = setting(None, "How to flatten a stack of slices.")
    intensity_range: str | None = setting(
        None,
        "LOW,HIGH: the values that become black and white.",
        show_default="fitted",
        envvar="POLYVOTE_TRAIN_INTENSITY_RANGE",  # `predict` means another thing by this flag
    )


def train(
    data: Data,
    name: Annotated[str, typer.Option(help="The ensemble that gets a new version.")],
    settings: TrainSettings,
    changes: RecipeChanges,
    home: Home,
    promote: Promote = False,
    as_json: Json = False,
) -> None:
    """Train, export, check and register a new version. Run it again to resume."""
    from polyvote.images import Reading
    from polyvote.record import validating
    from training.recipes import find_recipe

    recipe = find_recipe(settings.recipe, **asdict(changes))
    with validating("cannot read images that way"):
        reading = Reading(
            channels=parse_list(settings.channels, int, "the channels"),
            stack=settings.stack,
            intensity_range=parse_range(settings.intensity_range),
        )
    registry = home.registry()
    require_training()
    from training import pipeline

    job = pipeline.Job(
        data, name, recipe, settings.seed, reading, settings.device, settings.skip_bad, promote
    )
    with ProgressDisplay() as progress:
        manifest = pipeline.train(job, registry, progress)
    report_new_version(registry, manifest, as_json)


def require_training() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "timm", "sklearn"))):
        raise TrainingError("training needs PyTorch; install Polyvote with the `train` extra")
