"""Learns how much each member counts in a weighted mean."""

from typing import Annotated

import numpy as np
from pydantic import Field

from polyvote.arrays import Probabilities

# The pull towards equal weights is as strong as this many images.
PRIOR_IMAGES = 20
_MAX_STEPS = 10_000

Weights = tuple[Annotated[float, Field(gt=0, le=1)], ...]


def fit_weights(beliefs: Probabilities) -> Weights:
    """Minimise the log loss, given each member's probability of the right class [members, images].

    This is expectation-maximisation for a mixture under a Dirichlet prior. It has one optimum.
    """
    count = len(beliefs)
    beliefs = beliefs.clip(1e-12)  # An image that defeats every member favours none.
    weights = np.full(count, 1 / count)
    for _ in range(_MAX_STEPS):
        credit = weights * (beliefs @ (1 / (weights @ beliefs))) + PRIOR_IMAGES / count
        weights, before = credit / credit.sum(), weights
        if abs(weights - before).max() < 1e-8:
            break
    return tuple(weights.tolist())
