"""Builds the networks that members start from."""

from training.networks.blueprint import Blueprint, head_parameters

__all__ = ["Blueprint", "head_parameters"]
