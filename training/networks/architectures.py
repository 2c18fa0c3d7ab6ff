"""The table of architectures. Any name that is not in it is taken as a timm model's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from polyvote.common.errors import TrainingError
from polyvote.training.networks.pretrained import PRETRAINED

_DROPOUT = 0.2


@dataclass(frozen=True)
class Architecture:
    build: Callable[[int, int, Path | None], nn.Module]
    """From the number of classes, the input's side and a file of starting weights."""
    hub_id: str | None = None
    mean: tuple[float, float, float] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, float, float] = IMAGENET_DEFAULT_STD


def _from_timm(model: str, **options: Any) -> Architecture:
    try:
        about: Any = timm.get_pretrained_cfg(model) if timm.is_model(model) else None
    except RuntimeError:  # a known architecture with an unknown tag
        about = None
    if about is None:
        known = ", ".join(ARCHITECTURES)
        raise TrainingError(
            f"there is no architecture {model!r}; use {known}, or a timm model's name"
        )

    def build(classes: int, size: int, weights: Path | None) -> nn.Module:
        shape: dict[str, Any] = {"img_size": size} if about.fixed_input_size else {}
        return timm.create_model(
            model,
            num_classes=classes,
            pretrained=weights is not None,
            pretrained_cfg_overlay={"file": str(weights), "custom_load": False},
            **shape,
            **options,
        )

    return Architecture(build, about.hf_hub_id, about.mean, about.std)


def _dinov2(name: str) -> Architecture:
    """Its head reads the mean of the patches, so that every patch is fine-tuned directly."""
    return _from_timm(PRETRAINED[name].model, global_pool="avg", fc_norm=False, weight_init="skip")


def _vgg16() -> Architecture:
    """Below 224 px, timm stretches the last feature map to 7 x 7, which ONNX cannot express.

    Stretching is linear, so it is folded into the next layer. That gives the same outputs from a
    layer that, at 32 px, has 2 million weights in place of 103 million.
    """
    plain = _from_timm("vgg16.tv_in1k")

    def build(classes: int, size: int, weights: Path | None) -> nn.Module:
        network: Any = plain.build(classes, size, weights)
        side, wide = size // 32, network.pre_logits.fc1
        if 0 < side < 7:
            narrow = nn.Conv2d(wide.in_channels, wide.out_channels, side)
            if weights:
                stretch = nn.functional.adaptive_avg_pool1d(torch.eye(side), 7)
                folded = torch.einsum("oiyx,ay,bx->oiab", wide.weight, stretch, stretch)
                narrow.load_state_dict({"weight": folded, "bias": wide.bias})
            network.pre_logits.fc1, network.pre_logits.input_kernel_size = narrow, side
        built: nn.Module = network
        return built

    return replace(plain, build=build)


def _fg_unet(classes: int, size: int, weights: Path | None) -> nn.Module:
    network = FgUnet(classes, size)
    if weights:
        head = {f"head.{name}": value for name, value in network.head.state_dict().items()}
        network.load_state_dict(load_file(weights) | head)
    return network


ARCHITECTURES: dict[str, Callable[[], Architecture]] = {
    "resnet50": functools.partial(_from_timm, PRETRAINED["resnet50"].model),
    "resnet18": functools.partial(_from_timm, PRETRAINED["resnet18"].model),
    "dinov2-small": functools.partial(_dinov2, "dinov2-small"),
    "dinov2-base": functools.partial(_dinov2, "dinov2-base"),
    "convnext-tiny": functools.partial(_from_timm, PRETRAINED["convnext-tiny"].model),
    "vgg16": _vgg16,
    "fg-unet": functools.partial(Architecture, _fg_unet),
}


def find_architecture(name: str) -> Architecture:
    return ARCHITECTURES[name]() if name in ARCHITECTURES else _from_timm(name)


def _layer(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), nn.ReLU()]


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *_layer(inputs, outputs, 3), nn.Dropout(_DROPOUT), *_layer(outputs, outputs, 3)
    )


class FgUnet(nn.Module):
    """FG-UNET (Stoian et al. 2019) as a classifier: a U-Net beside a path for single pixels."""

    def __init__(self, classes: int, size: int) -> None:
        super().__init__()
        if size % 4:
            raise TrainingError(f"fg-unet needs a size that 4 divides, not {size}")
        self.down = nn.ModuleList([_block(3, 32), _block(32, 64)])
        self.bottom = _block(64, 128)
        self.up = nn.ModuleList([_block(128 + 64, 64), _block(64 + 32, 32)])
        self.pixels = nn.Sequential(
            *_layer(3, 200, 1),
            *_layer(200, 100, 1),
            nn.Dropout(_DROPOUT),
            *_layer(100, 50, 1),
            nn.Dropout(_DROPOUT),
        )
        self.head = nn.Sequential(
            *_layer(32 + 50, classes, 1), nn.Flatten(), nn.Linear(classes * size * size, classes)
        )

    def forward(self, images: Tensor) -> Tensor:
        features, skipped = images, []
        for block in self.down:
            skipped.append(block(features))
            features = nn.functional.max_pool2d(skipped[-1], 2)
        features = self.bottom(features)
        for block in self.up:
            larger = nn.functional.interpolate(features, scale_factor=2)
            features = block(torch.cat([larger, skipped.pop()], dim=1))
        logits: Tensor = self.head(torch.cat([features, self.pixels(images)], dim=1))
        return logits

    def get_classifier(self) -> nn.Module:
        """Named as in timm."""
        return self.head[-1]
