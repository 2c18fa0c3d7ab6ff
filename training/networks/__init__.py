"""Builds the networks that members start from."""

from polyvote.training.networks.backbone import (
    Backbone,
    Backbones,
    head_parameters,
    last_frozen_layer,
)

__all__ = ["Backbone", "Backbones", "head_parameters", "last_frozen_layer"]
