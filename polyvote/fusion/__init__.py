"""The rules that turn the members' probabilities into one answer."""

from polyvote.fusion.rules import RULES, Fused, Fusion, calibrated_as, fit_fusion

__all__ = ["RULES", "Fused", "Fusion", "calibrated_as", "fit_fusion"]
