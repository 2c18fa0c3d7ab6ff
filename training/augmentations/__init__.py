"""Varies and enlarges a training set. Needs no torch."""

from polyvote.training.augmentations.augmented import AUGMENTATIONS, augment, growth
from polyvote.training.augmentations.sheet import contact_sheet

__all__ = ["AUGMENTATIONS", "augment", "contact_sheet", "growth"]
