"""Builds the int8 variant of a version. Needs no torch."""

from training.quantising.attaching import attach_int8
from training.quantising.building import MOST_IMAGES, passes_per_member

__all__ = ["MOST_IMAGES", "attach_int8", "passes_per_member"]
