"""Varies and enlarges a training set. Needs no torch."""

from polyvote.training.augmentations.table import (
    AUGMENTATIONS,
    augment,
    contact_sheet,
    find_augmentation,
    for_fine_tuning,
    growth,
)

__all__ = [
    "AUGMENTATIONS",
    "augment",
    "contact_sheet",
    "find_augmentation",
    "for_fine_tuning",
    "growth",
]
