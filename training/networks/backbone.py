"""Builds a network from an architecture and starting weights, and freezes its early stages."""

import functools
from collections.abc import Callable, Iterable

import safetensors
import torch
from torch import nn

from polyvote.common.errors import TrainingError
from polyvote.common.files import hash_file
from polyvote.training.activations import ACTIVATIONS, replace_activations
from polyvote.training.networks.architectures import find_architecture
from polyvote.training.networks.freezing import freeze
from polyvote.training.networks.pooling import find_stages
from polyvote.training.networks.pretrained import PRETRAINED, fetch_weights
from polyvote.training.perturbations import can_perturb
from polyvote.training.recipes import AFFECT_FREEZING, NetworkSpec, Settings


class Backbone:
    """An architecture together with its starting weights."""

    def __init__(self, architecture: str, weights: str) -> None:
        """`weights` is `imagenet`, `none`, a repository on the hub, or a safetensors file."""
        self.architecture = find_architecture(architecture)
        source = self.architecture.hub_id if weights == "imagenet" else weights
        if not source:
            raise TrainingError(f"{architecture} has no pretrained weights; pass --weights none")
        self.weights_file = None if source == "none" else fetch_weights(source)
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
        if settings.head == "ridge" and not find_stages(network):
            raise TrainingError(
                "a ridge head needs a ResNet, a ConvNeXt or a plain vision transformer, "
                f"not {settings.architecture}"
            )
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
        if settings.is_frozen or not settings.freezing_optional:
            raise TrainingError(
                f"frozen_stride = {settings.frozen_stride} would freeze nothing, since {obstacle}; "
                "set it to 0 to train every layer"
            )


class Backbones:
    """Fetches each set of starting weights once, when it is first needed."""

    def __init__(self, note: Callable[[str], None] = lambda _: None) -> None:
        self._note = note
        self._find = functools.cache(self._fetch)

    def __getitem__(self, settings: Settings) -> Backbone:
        return self._find(settings.architecture, settings.weights)

    def _fetch(self, architecture: str, weights: str) -> Backbone:
        known = PRETRAINED.get(architecture) if weights == "imagenet" else None
        if known and not known.is_downloaded:
            self._note(f"Downloading {known} from the Hugging Face hub, this once.")
        return Backbone(architecture, weights)

    def prepare(self, networks: Iterable[NetworkSpec]) -> None:
        """Fetch and refuse now what would otherwise fail once other members have trained."""
        kinds = {n.settings.model_dump_json(include=AFFECT_FREEZING): n.settings for n in networks}
        for settings in kinds.values():
            backbone, copied = self[settings], settings.perturbation != "none"
            if settings.frozen_stride and (copied or not settings.freezing_optional):
                network, _ = backbone.build(settings, classes=2, seed=0)
                if copied and not can_perturb(network, settings.perturbation):
                    raise TrainingError(
                        f"{settings.perturbation} changes convolutions only, and all of "
                        f"{settings.architecture}'s are frozen; choose another perturbation, "
                        "or a recipe with a smaller frozen_stride"
                    )
