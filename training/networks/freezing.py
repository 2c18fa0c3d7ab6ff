"""Keeps a network's early stages as they were pretrained, and so the same in every member."""

from typing import Any

import torch
from torch import Tensor, nn

from polyvote.training.feature_cache import FeatureCache
from polyvote.training.networks.pooling import STEM_STRIDE, block_stride, find_stages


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


def start_training(network: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    """As `network.train()`, but frozen batch norms keep their statistics. Returns the others."""
    norms = [m for m in network.train().modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train(all(parameter.requires_grad for parameter in norm.parameters()))
    return [norm for norm in norms if norm.training]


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
    stem = {modules["patch_embed"]: STEM_STRIDE} if "patch_embed" in modules else {}
    return stem | {block: block_stride(number, len(ends)) for number, block in enumerate(ends, 1)}


class CachedFrozenStages(nn.Module):
    """Stands in for a network while it trains, and runs its frozen stages once for each image."""

    def __init__(self, network: nn.Module, stride: int, cache: FeatureCache, name: str) -> None:
        """`name` tells these frozen stages from all others in the cache."""
        super().__init__()
        self.network: Any = network
        self._cache, self._name = cache, name
        stages = find_stages(network)
        self._frozen = [stage.layers for stage in stages if stage.stride <= stride]
        self._rest = [stage.layers for stage in stages if stage.stride > stride]
        # What a transformer, or else a ConvNeXt, has between its last stage and its head.
        self._rest.append(getattr(network, "norm", getattr(network, "norm_pre", nn.Identity())))

    def forward(self, images: Tensor) -> Tensor:
        [maps] = self._cache.through(self._name, images, self._run_frozen)
        maps = maps.float()
        if maps.ndim == 4:
            maps = maps.contiguous(memory_format=torch.channels_last)
        logits: Tensor = self.network.forward_head(nn.Sequential(*self._rest)(maps))
        return logits

    def _run_frozen(self, images: Tensor) -> list[Tensor]:
        return [nn.Sequential(*self._frozen)(images).bfloat16()]  # half the disk, the same range

    def get_classifier(self) -> Any:
        return self.network.get_classifier()
