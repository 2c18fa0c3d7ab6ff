"""Builds a network from an architecture and starting weights, and freezes its early stages."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
from torch import nn

from polyvote.common.errors import TrainingError
from polyvote.common.files import hash_file
from polyvote.training.activations import ACTIVATIONS, replace_activations
from polyvote.training.networks.architectures import find_architecture
from polyvote.training.perturbations import can_perturb
from polyvote.training.recipes import AFFECT_FREEZING, NetworkSpec, Settings

# A transformer never changes its resolution. As where one is the backbone of a feature pyramid,
# each quarter of its blocks stands for one stage of a convolutional network.
_STEM_STRIDE, _QUARTER_STRIDES = 2, (4, 8, 16, 32)


class Backbone:
    """An architecture together with its starting weights."""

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


class Backbones:
    """Fetches all starting weights at once, so that a wrong name shows before any training."""

    def __init__(self, networks: Iterable[NetworkSpec]) -> None:
        self._find = functools.cache(Backbone)
        for spec in networks:
            self._find(spec.settings.architecture, spec.settings.weights)

    def __getitem__(self, settings: Settings) -> Backbone:
        return self._find(settings.architecture, settings.weights)

    def check_freezing(self, networks: Iterable[NetworkSpec]) -> None:
        """Refuse now what would fail, or give equal copies, once other members have trained."""
        kinds = {n.settings.model_dump_json(include=AFFECT_FREEZING): n.settings for n in networks}
        for settings in kinds.values():
            copied = settings.perturbation != "none"
            if settings.frozen_stride and (copied or not settings.freezing_optional):
                network, _ = self[settings].build(settings, classes=2, seed=0)
                if copied and not can_perturb(network, settings.perturbation):
                    raise TrainingError(
                        f"{settings.perturbation} changes convolutions only, and all of "
                        f"{settings.architecture}'s are frozen; choose another perturbation, "
                        "or a recipe with a smaller frozen_stride"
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


def freeze(network: nn.Module, stride: int) -> bool:
    """Freeze the stages that shrink the image at most `stride` times. False if there are none."""
    early = [module for module, own in _stage_ends(network).items() if own <= stride]
    if not early:
        return False
    last = [*early[-1].modules()][-1]
    for module in network.modules():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad = False
        if module is last:
            break
    for parameter in head_parameters(network):
        parameter.requires_grad = True
    return last_frozen_layer(network) is not None


def last_frozen_layer(network: nn.Module) -> str | None:
    frozen = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]
    return (frozen[-1].rpartition(".")[0] or frozen[-1]) if frozen else None


def head_parameters(network: Any) -> list[nn.Parameter]:
    heads = network.get_classifier()  # distilled transformers have two
    return [
        p for head in (heads if isinstance(heads, tuple) else [heads]) for p in head.parameters()
    ]


def _stage_ends(network: nn.Module) -> dict[nn.Module, int]:
    """The last module of each stage that timm lists, with the stage's stride."""
    modules = {name: module for name, module in network.named_modules() if name}
    ends = {
        modules[each["module"]]: each["reduction"]
        for each in getattr(network, "feature_info", [])
        if each["module"] in modules
    }
    if len(set(ends.values())) != 1:
        return ends
    stem = {modules["patch_embed"]: _STEM_STRIDE} if "patch_embed" in modules else {}
    return stem | {
        block: _QUARTER_STRIDES[(4 * number - 1) // len(ends)]
        for number, block in enumerate(ends, 1)
    }
