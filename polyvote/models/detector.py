"""Tells images that are unlike the training images, from the features that a member's head reads.

Roots of the features are standardised, and what lies along their main directions is largely
discounted. The length of the rest, over a threshold, is an image's score.
"""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from polyvote.common.arrays import Floats, Indices, Pixels
from polyvote.common.errors import DamagedFileError

MIN_IMAGES, MAX_IMAGES = 15, 400
# With a direction for every few images, the directions would come to describe single ones.
_MAX_DIRECTIONS, _IMAGES_PER_DIRECTION = 32, 12
_DEVIATION_FLOOR = 0.05  # of the median, so that rounding in a still feature raises no alarm
_MAIN_WEIGHT = 0.1  # of the usual spread along the main directions, against that in all others
_BLANK_LEVELS = 6
_FOLDS = 5
_QUANTILE, _MARGIN = 0.97, 1.2  # new patients and days lie a little further out


@dataclass(frozen=True)
class Detector:
    mean: Floats
    scale: Floats
    directions: Floats  # [directions, features], each as long as the root of what it discounts
    signed: bool  # exactly when the mean has a negative entry, so it need not be stored

    @classmethod
    def fit(cls, features: Floats, folds: Indices) -> Self | None:
        """None if the images are too few or all alike. Related images share one of the `folds`."""
        if len(features) < MIN_IMAGES or not np.ptp(features, axis=0).any():
            return None
        sides = np.unique(folds, return_inverse=True)[1] % _FOLDS
        if np.bincount(sides).max() > len(sides) / 2:
            sides = np.arange(len(sides)) % _FOLDS
        signed = bool(_roots(features, signed=True).mean(0).min() < 0)
        unseen = np.concatenate(
            [
                cls._of(features[sides != n], signed).scores(features[sides == n])
                for n in np.unique(sides)
            ]
        )
        whole = cls._of(features, signed)
        return cls(whole.mean, whole.scale / _threshold(unseen), whole.directions, signed)

    @classmethod
    def _of(cls, features: Floats, signed: bool) -> Self:
        roots = _roots(features, signed=signed)
        (images, width), mean, deviations = roots.shape, roots.mean(0), roots.std(0)
        usual = np.median(deviations[deviations > 0]) if deviations.any() else 1
        scale = 1 / (deviations + _DEVIATION_FLOOR * usual)
        rows = ((roots - mean) * scale).astype(float)
        energies, mixes = (each[..., ::-1] for each in np.linalg.eigh(rows @ rows.T))
        count = min(_MAX_DIRECTIONS, images // _IMAGES_PER_DIRECTION, width // 2)
        main = energies[:count] + 1e-12
        rest = _MAIN_WEIGHT * energies[count:].sum() / max(1, count)
        discounts = (1 - rest / main).clip(0)
        directions = (mixes[:, :count] * np.sqrt(discounts / main)).T @ rows
        return cls(mean, scale.astype(np.float32), directions.astype(np.float32), signed)

    def scores(self, features: Floats) -> Floats:
        """For [images, features]. Past 1, an image is unfamiliar."""
        return self.lengths(self.standardise(features))

    def standardise(self, features: Floats) -> Floats:
        return (_roots(features, signed=self.signed) - self.mean) * self.scale

    def lengths(self, rows: Floats) -> Floats:
        squares = np.square(rows).sum(axis=1) - np.square(rows @ self.directions.T).sum(axis=1)
        return np.asarray(np.sqrt(squares.clip(0)))

    def to_bytes(self) -> bytes:
        np.save(
            file := io.BytesIO(),
            np.vstack([self.mean, self.scale, self.directions], dtype=np.float32),
        )
        return file.getvalue()

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            # Mapped, so that a header cannot ask for more memory than the file holds.
            rows = np.array(np.load(path, mmap_mode="r"), np.float32, ndmin=2)
            mean, scale, *_ = rows
        except (ValueError, TypeError, EOFError) as error:
            raise DamagedFileError(f"{path.name} is no detector of unfamiliar images") from error
        return cls(mean, scale, rows[2:], bool(mean.min(initial=0) < 0))


def _threshold(scores: Floats) -> float:
    return max(_MARGIN * float(np.quantile(scores, _QUANTILE)), 1e-12)


def _roots(features: Floats, *, signed: bool) -> Floats:
    """Pooled activations have long tails, which would hide a shift behind a few strong images.

    Fourth roots do best, but after a ReLU they would make too much of the values near zero.
    """
    if signed:
        return np.asarray(np.copysign(np.sqrt(np.sqrt(abs(features))), features))
    return np.sqrt(features.clip(0))


def is_blank(pixels: Pixels) -> bool:
    """A ResNet's last features can look quite usual on such an image."""
    # A few pixels settle it for nearly every image.
    return all(np.ptp(pixels[::n, ::n], axis=(0, 1)).max() <= _BLANK_LEVELS for n in (16, 1))
