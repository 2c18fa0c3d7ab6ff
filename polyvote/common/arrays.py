"""Names for the kinds of array that Polyvote passes around."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
Probabilities = NDArray[np.float64]
Indices = NDArray[np.int64]


def softmax(logits: NDArray[np.floating]) -> Probabilities:
    """Over the last axis. A row with NaN or +infinity comes out as NaN."""
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
