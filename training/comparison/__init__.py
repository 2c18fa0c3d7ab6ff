"""Cross-validates recipes side by side."""

from training.comparison.report import Comparison
from training.comparison.trials import Contest, compare

__all__ = ["Comparison", "Contest", "compare"]
