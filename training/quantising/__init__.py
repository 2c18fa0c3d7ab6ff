"""Builds the int8 variant of a version. Needs no torch."""

from training.quantising.building import MOST_IMAGES, passes_per_member, with_int8

__all__ = ["MOST_IMAGES", "passes_per_member", "with_int8"]
