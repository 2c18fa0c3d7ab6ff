"""The 24 activations that members draw from, most of them learnable."""

from polyvote.training.activations.layers import Multipliers, for_inference, parameter_multipliers
from polyvote.training.activations.table import ACTIVATIONS, ReluSite, replace_activations

__all__ = [
    "ACTIVATIONS",
    "Multipliers",
    "ReluSite",
    "for_inference",
    "parameter_multipliers",
    "replace_activations",
]
