"""`polyvote train` and `polyvote augment`."""

from pathlib import Path
from typing import Annotated

import typer

from polyvote.app.api.training import require_training, run_training
from polyvote.app.api.training_options import AUGMENTATIONS, DataOptions, TrainOptions
from polyvote.app.cli.flags import Data, Json
from polyvote.app.cli.output import report_new_version
from polyvote.app.progress import ProgressDisplay
from polyvote.app.settings import Home


def train(
    data: Data,
    name: Annotated[str, typer.Option(help="The ensemble that gets a new version.")],
    options: TrainOptions,
    as_json: Json = False,
) -> None:
    """Train, export, check and register a new version. Run it again to resume."""
    result = run_training(data, name, options)
    report_new_version(options.registry(), result.manifest, as_json)


def augment(
    data: Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new PNG file.")],
    loading: DataOptions,
    home: Home,
    augmentation: Annotated[str, typer.Option(help=AUGMENTATIONS)] = "auto",
    flips: Annotated[bool, typer.Option(help="Let it mirror images.")] = True,
    size: Annotated[int, typer.Option(help="The side of each image.", min=8, max=512)] = 224,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Write a contact sheet of what training will see."""
    require_training()
    from polyvote.training.augmentations import contact_sheet, for_fine_tuning
    from polyvote.training.datasets import list_samples
    from polyvote.training.datasets.training_data import load_training_data

    with (
        ProgressDisplay() as progress,
        load_training_data(
            list_samples(data, loading.listing()),
            {size},
            progress,
            reading=loading.reading(),
            skip_bad=loading.skip_bad,
            scratch=home.folder(),
        ) as loaded,
    ):
        images = loaded.images(size, loaded.parts["train"])
        sheet = contact_sheet(
            images, for_fine_tuning(augmentation, flips, images), seed=seed, flips=flips
        )
    with output.open("xb") as file:
        sheet.save(file, "PNG")
    print(f"Wrote {output}.")
