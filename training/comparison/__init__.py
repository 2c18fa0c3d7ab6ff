"""Cross-validates recipes side by side."""

from polyvote.training.comparison.cross_validation import cross_validate, make_folds
from polyvote.training.comparison.results import Comparison, gather_report_data, summarise

__all__ = ["Comparison", "cross_validate", "gather_report_data", "make_folds", "summarise"]
