"""An architecture together with its starting weights."""

from pathlib import Path

import huggingface_hub
import safetensors
import torch
from torch import nn

from polyvote.common.errors import TrainingError
from polyvote.common.files import hash_file
from polyvote.training.activations import ACTIVATIONS, replace_activations
from polyvote.training.networks.architectures import find_architecture
from polyvote.training.networks.freezing import freeze
from polyvote.training.recipes import Settings


class Blueprint:
    def __init__(self, architecture: str, weights: str) -> None:
        """`weights` is `imagenet`, `none`, a repository on the hub, or a safetensors file."""
        self.architecture = find_architecture(architecture)
        source = self.architecture.hub_id if weights == "imagenet" else weights
        if not source:
            raise TrainingError(f"{architecture} has no pretrained weights; pass --weights none")
        self.weights_file = None if source == "none" else _fetch_weights(source)
        self.weights_hash = hash_file(self.weights_file) if self.weights_file else None

    def build(self, settings: Settings, classes: int, seed: int) -> tuple[nn.Module, list[str]]:
        """A network with a new last layer, and the activations that it drew. Seeds torch."""
        torch.manual_seed(seed)
        size, pool = settings.size, settings.activations
        try:
            network = self.architecture.build(classes, size, self.weights_file)
            with torch.no_grad():
                network.eval()(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError, safetensors.SafetensorError) as error:
            raise TrainingError(
                f"cannot build {settings.architecture} for {size} px with the weights "
                f"{settings.weights}: {str(error)[:300]}"
            ) from error
        if settings.frozen_stride:
            self._freeze(network, settings)
        if not pool:
            return network, []
        names = list(ACTIVATIONS) if "all" in pool else pool
        return network, replace_activations(
            network, size, pool=names, seed=seed, max_input=settings.max_input
        )

    def _freeze(self, network: nn.Module, settings: Settings) -> None:
        """Only pretrained layers that are left as they were can do without learning."""
        if not self.weights_file:
            obstacle = "there are no pretrained weights to keep"
        elif settings.activations:
            obstacle = "every layer has to adapt to the new activations"
        elif not freeze(network, settings.frozen_stride):
            obstacle = f"{settings.architecture} lists no stage of so small a stride"
        else:
            return
        if not settings.freezing_optional:
            raise TrainingError(
                f"frozen_stride = {settings.frozen_stride} would freeze nothing, since {obstacle}; "
                "set it to 0 to train every layer"
            )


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
