"""How new images are asked for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polyvote.common.arrays import Pixels
from polyvote.training.imageset import Levels


class Order(NamedTuple):
    """One new image."""

    original: int
    kind: str
    random: np.random.Generator
    """Its own, so that the image does not depend on the rest of the batch."""


Maker = Callable[[Sequence[Order], Levels], Levels]
"""Makes a batch of new images, given the orders and the pixels of their originals."""


def saturate(levels: NDArray[Any]) -> Pixels:
    return levels if levels.dtype == np.uint8 else levels.round().clip(0, 255).astype(np.uint8)
