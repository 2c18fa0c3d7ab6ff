"""Builds the networks that members start from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import timm
from torch import nn

from polyvote.errors import TrainingError
from polyvote.hashes import hash_file
from polyvote.images import Reading
from polyvote.preprocessing import Preprocessing
from training.recipes import Recipe

# Short names for timm's models. Any other name goes to timm as it is.
ARCHITECTURES = {"resnet50": "resnet50.tv_in1k"}


@dataclass(frozen=True)
class Blueprint:
    """An architecture and its starting weights."""

    model: str
    weights: Path | None
    weights_hash: str | None

    def preprocessing(self, size: int, reading: Reading) -> Preprocessing:
        settings = _settings(self.model)
        return Preprocessing(
            height=size, width=size, mean=settings.mean, std=settings.std, reading=reading
        )

    def build(self, classes: int) -> nn.Module:
        """A network with a new last layer, drawn from torch's current seed."""
        try:
            return timm.create_model(
                self.model,
                num_classes=classes,
                pretrained=self.weights is not None,
                pretrained_cfg_overlay={"file": str(self.weights)},
            )
        except (RuntimeError, safetensors.SafetensorError) as error:
            raise TrainingError(
                f"the weights in {self.weights} do not fit {self.model}: {str(error)[:300]}"
            ) from error


def find_blueprint(recipe: Recipe) -> Blueprint:
    model = ARCHITECTURES.get(recipe.architecture, recipe.architecture)
    hub_id = _settings(model).hf_hub_id
    if recipe.weights == "none":
        return Blueprint(model, None, None)
    source = hub_id if recipe.weights == "imagenet" else recipe.weights
    if not source:
        raise TrainingError(f"{model} has no pretrained weights; pass --weights none")
    weights = _fetch_weights(source)
    return Blueprint(model, weights, hash_file(weights))


def head_parameters(network: Any) -> list[nn.Parameter]:
    return list(network.get_classifier().parameters())


def _settings(model: str) -> Any:
    try:
        settings = timm.get_pretrained_cfg(model) if timm.is_model(model) else None
    except RuntimeError:  # a known architecture with an unknown tag
        settings = None
    if settings is None:
        raise TrainingError(f"there is no architecture {model!r}; use the name of a timm model")
    return settings


def _fetch_weights(source: str) -> Path:
    path = Path(source).expanduser()
    if path.suffix == ".safetensors":
        if not path.is_file():
            raise TrainingError(f"there is no file {path}")
        return path
    if path.exists():
        raise TrainingError(
            f"{path} is not a .safetensors file. Other formats are pickles, which can run code; "
            "convert it with safetensors.torch.save_file"
        )
    try:
        return Path(huggingface_hub.hf_hub_download(source, "model.safetensors"))
    except Exception as error:  # the hub's client raises its transport's errors too
        raise TrainingError(
            f"cannot download the weights {source} from the Hugging Face hub ({str(error)[:200]}). "
            "Without a network, pass --weights FILE.safetensors"
        ) from error
