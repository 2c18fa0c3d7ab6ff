"""A pretrained network whose last layer reads features from every depth, not only the deepest.

The last stage knows everyday objects, but tissue, cells and defects differ in texture, which the
earlier stages see (Evci et al. 2022, "Head2Toe"). Pooling them costs next to nothing.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from timm.models import ConvNeXt, ResNet, VisionTransformer
from torch import Tensor, nn

# A transformer never changes its resolution. As where one is the backbone of a feature pyramid,
# each quarter of its blocks stands for one stage of a convolutional network.
STEM_STRIDE, STAGE_STRIDES = 2, (4, 8, 16, 32)

_CENTRE_DEVIATION = 0.35  # of the weights that favour the middle, as a share of half the side
_VARIANCE_EPSILON = 1e-6


def block_stride(number: int, depth: int) -> int:
    """The stride that a transformer's block stands for, counting the blocks from 1."""
    return STAGE_STRIDES[(len(STAGE_STRIDES) * number - 1) // depth]


class Stage(nn.Module):
    """Some consecutive layers, and the features that are pooled from their output."""

    def __init__(self, layers: nn.Module, stride: int, *, pooled: bool = True) -> None:
        super().__init__()
        self.layers, self.stride, self.pooled = layers, stride, pooled

    def pool(self, maps: Tensor) -> list[Tensor]:
        return _statistics(_in_float32(maps), (2, 3))


class _Block(Stage):
    """Of a vision transformer, whose patches follow `prefix` tokens, the class token first."""

    def __init__(self, network: Any, number: int) -> None:
        depth = len(network.blocks)
        stride = block_stride(number, depth)
        # Neighbouring blocks say much the same.
        super().__init__(network.blocks[number - 1], stride, pooled=(depth - number) % 2 == 0)
        self.prefix, self.grid = network.num_prefix_tokens, network.patch_embed.grid_size
        self.has_summary = number == depth and network.cls_token is not None

    def pool(self, maps: Tensor) -> list[Tensor]:
        tokens = nn.functional.layer_norm(_in_float32(maps), maps.shape[-1:], eps=_VARIANCE_EPSILON)
        patches = torch.unflatten(tokens[:, self.prefix :], 1, self.grid)
        return _statistics(patches, (1, 2)) + [tokens[:, 0]] * self.has_summary


def _statistics(maps: Tensor, axes: tuple[int, int]) -> list[Tensor]:
    """Each channel's mean, its mean near the middle, where the subject often is, and its spread."""
    down, across = (_bell(maps.shape[axis]) for axis in axes)
    # In NumPy, so that the exporter meets one constant, and not the steps that make it.
    bell = np.outer(down, across).reshape(len(down), len(across), *[1] * (3 - axes[1]))
    weights = maps.new_tensor(bell.tolist())
    mean = maps.mean(axes, keepdim=True)
    variance = (maps - mean).pow(2).mean(axes)
    return [mean.flatten(1), (maps * weights).mean(axes), (variance + _VARIANCE_EPSILON).sqrt()]


def _bell(cells: int) -> NDArray[np.float64]:
    weights = np.exp(-0.5 * (np.linspace(-1, 1, cells) / _CENTRE_DEVIATION) ** 2)
    return np.asarray(weights / weights.mean())


def _in_float32(maps: Tensor) -> Tensor:
    """A cast that changes nothing would still be traced, and slow the export."""
    return maps if maps.dtype == torch.float32 else maps.float()


class _Embedding(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.network._pos_embed(self.network.patch_embed(images))
        return self.network.norm_pre(tokens)  # type: ignore[no-any-return]


def find_stages(network: Any) -> list[Stage]:
    """Its layers up to the last feature maps, in order. Empty for a kind that is not known here."""
    if type(network) is VisionTransformer:
        blocks = (_Block(network, number) for number in range(1, len(network.blocks) + 1))
        return [Stage(_Embedding(network), STEM_STRIDE, pooled=False), *blocks]
    if type(network) is ConvNeXt:
        stem, stages = network.stem, list(network.stages)
    elif type(network) is ResNet:
        stem = nn.Sequential(network.conv1, network.bn1, network.act1, network.maxpool)
        stages = [network.get_submodule(f"layer{number}") for number in range(1, 5)]
    else:
        return []
    return [
        Stage(stem, STEM_STRIDE, pooled=False),
        *map(Stage, stages, STAGE_STRIDES, strict=False),
    ]


class Pooling(nn.Module):
    """Runs stages in turn. Returns the last one's output, and all that was pooled on the way."""

    def __init__(self, stages: list[Stage]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)

    def forward(self, maps: Tensor) -> tuple[Tensor, list[Tensor]]:
        parts: list[Tensor] = []
        for stage in self.stages:
            assert isinstance(stage, Stage)
            maps = stage.layers(maps)
            parts += stage.pool(maps) if stage.pooled else []
        return maps, parts


class PooledNetwork(nn.Module):
    """From images to logits, by one linear layer on the features of all stages."""

    def __init__(self, stages: list[Stage], weights: Tensor, bias: Tensor) -> None:
        """`weights` is [classes, features]."""
        super().__init__()
        self.pooling, self.head = Pooling(stages), nn.Linear(*weights.shape[::-1])
        self.head.load_state_dict({"weight": weights, "bias": bias})

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(torch.cat(self.pooling(images)[1], dim=1))
        return logits
