"""Keeps a pretrained network's early stages from learning."""

from typing import Any

from torch import nn

# A transformer never changes its resolution. As where one is the backbone of a feature pyramid,
# each quarter of its blocks stands for one stage of a convolutional network.
_STEM_STRIDE, _QUARTER_STRIDES = 2, (4, 8, 16, 32)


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
