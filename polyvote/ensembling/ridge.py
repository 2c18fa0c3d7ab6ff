"""Ridge regression from the members' probabilities to the error of their mean.

Regressing on the error, not the label, makes a large penalty give the mean rule.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from polyvote.common.arrays import Indices, Probabilities
from polyvote.common.records import Record

# The full model grows with the square of the classes. Past this, each class is fitted on its own.
MAX_FULL_COEFFICIENTS = 20_000
_PENALTIES_PER_MEMBER = np.logspace(-2, 3, 11)
_DECIMALS = 6

Matrix = NDArray[np.float64]


class Ridge(Record):
    penalty: float | None = None
    """None, with no coefficients, where the tuning split showed no clear gain over the mean."""
    coefficients: tuple[Annotated[float, Field(ge=-1e6, le=1e6)], ...] = ()
    """Flattened: [members, classes, classes], or [members, classes] if fitted class by class."""

    def suits(self, members: int, classes: int) -> bool:
        return len(self.coefficients) in (0, members * classes, members * classes**2)

    def predict(self, members: Probabilities) -> Probabilities:
        count, _, classes = members.shape
        mean: Probabilities = members.mean(axis=0)
        if not self.coefficients:
            return mean
        coefficients = np.array(self.coefficients).reshape(count, classes, -1)
        if coefficients.shape[2] == classes:
            correction = np.tensordot(members, coefficients, axes=((0, 2), (0, 1)))
        else:
            correction = np.einsum("mic,mc->ic", members, coefficients[..., 0])
        return _nearest_distribution(mean + correction)


def fit_ridge(members: Probabilities, targets: Indices) -> Ridge:
    """Take the penalty whose leave-one-out gain over the mean, less one standard error, is best."""
    count, images, classes = members.shape
    present, absent = np.unique(targets), np.setdiff1d(np.arange(classes), targets)
    if len(present) < 2:
        return Ridge()
    full = count * classes**2 <= MAX_FULL_COEFFICIENTS
    penalties = count * _PENALTIES_PER_MEMBER
    errors = (targets[:, None] == np.arange(classes)) - members.mean(axis=0)

    coefficients = np.zeros((len(penalties), count, classes, classes if full else 1))
    column = np.arange(classes) if full else np.zeros(classes, np.int64)
    gains = np.zeros((len(penalties), images))
    for group in [present] if full else present[:, None]:
        features = members[..., group].swapaxes(0, 1).reshape(images, -1)
        fits, gain = _regress(features, errors[:, group], penalties)
        fits = fits.reshape(len(penalties), count, len(group), len(group))
        coefficients[..., group[:, None], column[group]] = fits
        gains += gain
    # A fit would learn never to predict an absent class, so it is treated like the average one.
    typical = coefficients[..., present, column[present]].mean(axis=-1, keepdims=True)
    coefficients[..., absent, column[absent]] = typical

    assured = gains.mean(axis=1) - gains.std(axis=1, ddof=1) / np.sqrt(images)
    best = assured.argmax()
    if assured[best] <= 10.0**-_DECIMALS:
        return Ridge()
    stored = coefficients[best].round(_DECIMALS).ravel().tolist()
    return Ridge(penalty=penalties[best], coefficients=tuple(stored))


def _regress(features: Matrix, errors: Matrix, penalties: Matrix) -> tuple[Matrix, Matrix]:
    """For each penalty: the coefficients, and the squared error saved on each image left out."""
    left, singular, right = np.linalg.svd(features, full_matrices=False)
    projected = left.T @ errors
    damping = 1 / (singular**2 + penalties[:, None])
    kept = singular**2 * damping
    leverage = kept @ left.T**2
    left_out = (errors - left @ (kept[..., None] * projected)) / (1 - leverage[..., None])
    coefficients = right.T @ ((singular * damping)[..., None] * projected)
    return coefficients, (errors**2 - left_out**2).sum(axis=2)


def _nearest_distribution(scores: Matrix) -> Probabilities:
    """Shift each row so that its positive part sums to 1. This keeps the order of the classes."""
    excess = np.sort(scores, axis=1)[:, ::-1].cumsum(axis=1) - 1
    shift = (excess / np.arange(1, scores.shape[1] + 1)).max(axis=1, keepdims=True)
    return np.asarray((scores - shift).clip(0, 1))
