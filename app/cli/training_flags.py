"""The flags of the commands that train."""

import importlib.util
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal

from polyvote.app.parsing import parse_list, parse_range
from polyvote.app.settings import RAY
from polyvote.common.errors import TrainingError
from polyvote.common.options import Device, setting

if TYPE_CHECKING:
    from polyvote.images import Reading
    from polyvote.training.scheduling.crew import Where

RECIPES = "default, re, se, pep, pep-all, stocda, stocda-pep, mixed, or a TOML file."
AUGMENTATIONS = "none, flips, turns, affine, or app1 to app6."


@dataclass(frozen=True)
class RecipeChanges:
    members: int | None = setting(None, "Networks to train. Perturbed copies come on top.")
    epochs: int | None = setting(None, "Passes over the data, for each.")
    steps: str | None = setting(
        None, "In place of epochs: one count for all, or one for each, as in 120,118."
    )
    size: int | None = setting(None, "The side, in pixels, that images are resized to.")
    architecture: str | None = setting(None, "resnet50, vgg16, fg-unet, or a timm model's name.")
    weights: str | None = setting(
        None, "imagenet, none, a repository on the Hugging Face hub, or a .safetensors file."
    )
    batch_size: int | None = setting(None, "Images in one step.")
    learning_rate: float | None = setting(None, "The rate, or its peak under a schedule.")
    augmentation: str | None = setting(None, AUGMENTATIONS)
    flips: bool | None = setting(None, "Let augmentation mirror images. Wrong for digits and text.")
    activations: str | None = setting(None, "`all`, or those to draw from, as in relu,melu4.")
    perturbation: str | None = setting(None, "none, dout, dcta, dctb, pepa, pepb or pep.")
    copies: int | None = setting(None, "Perturbed copies of each network.")
    fusion: str | None = setting(None, "The ensemble's own fusion rule.")

    def given(self) -> dict[str, Any]:
        values = asdict(self) | {
            "activations": parse_list(self.activations, str, "activations"),
            "steps": parse_list(self.steps, int, "the steps"),
        }
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class DataFlags:
    skip_bad: bool = setting(False, "Leave out what the data check objects to.")
    channels: str | None = setting(None, "The channels to read, from 0: one to three, as in 0,2.")
    stack: Literal["max", "mean"] | None = setting(None, "How to flatten a stack of slices.")
    intensity_range: str | None = setting(
        None,
        "LOW,HIGH: the values that become black and white.",
        show_default="fitted",
        envvar="POLYVOTE_TRAIN_INTENSITY_RANGE",  # `predict` means another thing by this flag
    )

    def reading(self) -> "Reading":
        from polyvote.common.records import validating
        from polyvote.images import Reading

        with validating("cannot read images that way"):
            return Reading(
                channels=parse_list(self.channels, int, "the channels"),
                stack=self.stack,
                intensity_range=parse_range(self.intensity_range),
            )


@dataclass(frozen=True)
class RunFlags:
    seed: int = setting(0, "Members' seeds derive from it.", min=0)
    device: Device = setting("auto", "`auto` takes the GPU if it works.")
    cores: int | None = setting(
        None, "Cores of this machine to use.", min=1, show_default="OMP_NUM_THREADS, or all"
    )
    ray: str | None = setting(None, RAY, metavar="ADDRESS")
    ray_cores: int | None = setting(
        None, "For each network on Ray.", min=1, show_default="an equal share of the cluster"
    )

    def where(self) -> "Where":
        from polyvote.training.scheduling.crew import Where

        return Where(self.device, self.ray, self.ray_cores, self.cores)


def require_training() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "timm", "sklearn"))):
        raise TrainingError("training needs PyTorch; install Polyvote with the `train` extra")
