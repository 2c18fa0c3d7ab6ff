"""What training takes. Each field is a flag, a `POLYVOTE_*` variable and a keyword in Python.

Light to import, so that `--help` is instant.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from polyvote.app.parsing import parse_list, parse_range
from polyvote.app.settings import RAY, Home
from polyvote.common.options import Device, setting

if TYPE_CHECKING:
    from polyvote.images import Reading
    from polyvote.training.datasets import ListOptions
    from polyvote.training.scheduling.executor import Resources

RECIPES = "default, resnet50, re, se, pep, pep-all, stocda, stocda-pep, mixed, or a TOML file."
AUGMENTATIONS = "auto, jitter, none, flips, turns, affine, or app1 to app6."


@dataclass(frozen=True, kw_only=True)
class RecipeOverrides:
    """Each replaces the recipe's setting of the same name: see `training/recipes.py`."""

    members: int | None = setting(None, "Networks to train. Perturbed copies come on top.")
    mix: Sequence[str] | None = setting(
        None,
        "The members, each with its size if you like, as in dinov2-small:224,convnext-tiny.",
        parser=partial(parse_list, kind=str, name="the mix"),
        metavar="KIND,...",
    )
    epochs: int | None = setting(None, "Passes over the data, for each that is not frozen.")
    steps: Sequence[int] | None = setting(
        None,
        "In place of epochs: one count for all, or one for each, as in 120,118.",
        parser=partial(parse_list, kind=int, name="the steps"),
        metavar="N,...",
    )
    size: int | None = setting(None, "The side, in pixels, that images are resized to.")
    architecture: str | None = setting(
        None, "One for all members: resnet50, dinov2-small, vgg16, or a timm model's name."
    )
    weights: str | None = setting(
        None, "imagenet, none, a repository on the Hugging Face hub, or a .safetensors file."
    )
    batch_size: int | None = setting(None, "Images in one step.")
    learning_rate: float | None = setting(None, "The learning rate, or its peak under a schedule.")
    augmentation: str | None = setting(None, AUGMENTATIONS)
    flips: bool | None = setting(None, "Let augmentation mirror images. Wrong for digits and text.")
    activations: Sequence[str] | None = setting(
        None,
        "`all`, or those to draw from, as in relu,melu4.",
        parser=partial(parse_list, kind=str, name="activations"),
        metavar="NAME,...",
    )
    perturbation: str | None = setting(None, "none, dout, dcta, dctb, pepa, pepb or pep.")
    copies: int | None = setting(None, "Perturbed copies of each network.")
    fusion: str | None = setting(None, "The ensemble's own fusion rule.")

    def overrides(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(RecipeOverrides)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    exclude: list[str] | None = setting(
        None,
        "Leave out the files or folders that match, as in '*_thumb.*'. Once for each.",
        metavar="GLOB",
        envvar=None,
    )
    path_column: str | None = setting(None, "A table's column of files or ids.", envvar=None)
    label_column: str | None = setting(None, "A table's column of labels.", envvar=None)
    group_column: str | None = setting(None, "A table's column of patients or scenes.", envvar=None)

    def listing(self) -> ListOptions:
        from polyvote.training.datasets import ListOptions

        columns = self.path_column, self.label_column, self.group_column
        return ListOptions(tuple(self.exclude or ()), *columns)


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(FileOptions):
    channels: Sequence[int] | None = setting(
        None,
        "The channels to read, from 0: one to three, as in 0,2.",
        parser=partial(parse_list, kind=int, name="the channels"),
        metavar="N,...",
    )
    stack: Literal["max", "mean"] | None = setting(None, "How to flatten a stack of slices.")
    intensity_range: Sequence[float] | None = setting(
        None,
        "The values that become black and white.",
        parser=parse_range,
        metavar="LOW,HIGH",
        show_default="fitted",
        envvar="POLYVOTE_TRAIN_INTENSITY_RANGE",  # `predict` means another thing by this flag
    )

    def reading(self) -> Reading:
        from polyvote.common.records import validating
        from polyvote.images import Reading

        with validating("cannot read images that way"):
            return Reading(
                channels=self.channels, stack=self.stack, intensity_range=self.intensity_range
            )


@dataclass(frozen=True, kw_only=True)
class DataOptions(ReadingOptions):
    skip_bad: bool = setting(False, "Leave out what the data check objects to.")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    seed: int = setting(0, "Members' seeds derive from it.", min=0)
    device: Device = setting("auto", "`auto` takes the GPU if it works.")
    cores: int | None = setting(
        None, "Cores of this machine to use.", min=1, show_default="OMP_NUM_THREADS, or all"
    )
    ray: str | None = setting(None, RAY, metavar="ADDRESS")
    ray_cores: int | None = setting(
        None, "For each network on Ray.", min=1, show_default="an equal share of the cluster"
    )

    def resources(self) -> Resources:
        from polyvote.training.scheduling.executor import Resources

        return Resources(self.device, self.cores, self.ray, self.ray_cores)


@dataclass(frozen=True, kw_only=True)
class _VersionOptions:
    recipe: str = setting("default", RECIPES)
    time_limit: float | None = setting(
        None, "Seconds. Members and epochs are planned to fit.", min=1
    )
    warm_start: bool = setting(
        False, "Keep the live version's members, and only fit new heads to them.", envvar=None
    )
    feedback: bool = setting(True, "Take in the feedback that was sent for this name.")
    new_label: list[str] | None = setting(
        None, "A class that only the feedback has. Once for each.", metavar="LABEL", envvar=None
    )
    int8: bool = setting(True, "On a CPU, end by building an int8 variant.")
    # No variable: one left in a shell would change what is served by surprise.
    promote: bool = setting(False, "Make the new version live at once.", envvar=None)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Home, RunOptions, DataOptions, RecipeOverrides, _VersionOptions):
    """All that `train` takes. `--help` lists the bases' fields from the last base to the first."""
