"""The 24 activations that members draw from, most of them learnable."""

from polyvote.training.activations.layers import Factors, parameter_factors
from polyvote.training.activations.replacing import replace_activations
from polyvote.training.activations.table import ACTIVATIONS, Place

__all__ = ["ACTIVATIONS", "Factors", "Place", "parameter_factors", "replace_activations"]
