"""Builds the int8 variant of a version. Needs no torch."""

from polyvote.training.quantising.variant import attach_int8, passes_per_member

__all__ = ["attach_int8", "passes_per_member"]
