"""Builds the networks that members start from."""

from polyvote.training.networks.backbone import Backbone, Backbones
from polyvote.training.networks.freezing import head_parameters, last_frozen_layer, start_training

__all__ = ["Backbone", "Backbones", "head_parameters", "last_frozen_layer", "start_training"]
