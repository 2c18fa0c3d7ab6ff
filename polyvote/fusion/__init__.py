"""The rules that turn the members' probabilities into one answer."""

from polyvote.fusion.fused import Fused
from polyvote.fusion.rules import RULES, Fusion, fit_fusion

__all__ = ["RULES", "Fused", "Fusion", "fit_fusion"]
