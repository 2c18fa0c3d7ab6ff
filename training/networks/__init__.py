"""Builds the networks that members start from."""

from polyvote.training.networks.blueprint import Blueprint
from polyvote.training.networks.freezing import head_parameters, last_frozen_layer

__all__ = ["Blueprint", "head_parameters", "last_frozen_layer"]
