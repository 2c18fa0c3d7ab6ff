"""Cross-validates recipes side by side."""

from polyvote.training.comparison.evidence import gather_report_data
from polyvote.training.comparison.report import Comparison, summarise
from polyvote.training.comparison.trials import Contest, compare

__all__ = ["Comparison", "Contest", "compare", "gather_report_data", "summarise"]
