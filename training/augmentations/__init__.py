"""Varies and enlarges a training set. Needs no torch."""

from training.augmentations.augmented import AUGMENTATIONS, augment, growth
from training.augmentations.sheet import contact_sheet

__all__ = ["AUGMENTATIONS", "augment", "contact_sheet", "growth"]
