"""Cross-validates recipes side by side."""

from training.comparison.report import Comparison, gather_evidence, summarise
from training.comparison.trials import Contest, compare

__all__ = ["Comparison", "Contest", "compare", "gather_evidence", "summarise"]
