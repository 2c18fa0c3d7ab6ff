"""FG-UNET (Stoian et al. 2019) as a classifier: a U-Net beside a path that sees single pixels."""

import torch
from torch import Tensor, nn

from polyvote.common.errors import TrainingError

_DROPOUT = 0.2


def _layer(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), nn.ReLU()]


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *_layer(inputs, outputs, 3), nn.Dropout(_DROPOUT), *_layer(outputs, outputs, 3)
    )


class FgUnet(nn.Module):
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
