"""Fits a network's last layer to pooled features, by cross-validated ridge regression.

With many more features than images, this beat logistic regression, and it has a closed form.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from polyvote.common.arrays import Floats, Indices, Probabilities, softmax
from polyvote.training.datasets.folds import NOT_LEARNED

_PENALTIES = 0.02, 0.07, 0.25, 1.0, 4.0, 16.0  # an average image's features have a length of 1
# Past this many rows, the fit is made in their main directions, so its cost stops growing steeply.
MAX_RANK = 2048
_SAMPLE_ROWS = 3 * MAX_RANK
_CHUNK_ROWS = 512
_SKETCH_WIDTH = 256
_DEPTH_PREFERENCE = 1.4  # the deepest part counts four times as much as the shallowest
_DEVIATION_FLOOR = 0.05  # of the average, so that a feature that hardly varies is not blown up
_LOG_SCALE_DEVIATION, _OFFSET_DEVIATION = 0.3, 1.0  # the priors on how much the classes differ
_MAX_LOG_SCALE = 7.0


class RidgeHead(NamedTuple):
    weights: Tensor  # [classes, features], to logits
    bias: Tensor
    penalty: float
    out_of_fold: Probabilities
    """For each row, the answer of a fit that left out its fold."""


class RidgeRegression:
    def __init__(
        self,
        features: Floats,
        widths: Sequence[int],
        targets: Indices,
        learned: Indices,
        classes: int = 0,
    ) -> None:
        """`features` is [rows, features], in parts of these `widths`, and may lie on disk.

        `learned` lists the rows to learn from. `classes` counts those that no row has too.
        """
        self._features, self._targets = features, targets
        counts = torch.from_numpy(
            np.bincount(targets[learned], minlength=max(classes, int(targets.max()) + 1)) + 1
        )
        self._shares = counts / counts.sum()
        sample = np.random.default_rng(0).permutation(learned)[:_SAMPLE_ROWS]
        self._mean, self._basis = _find_basis(torch.from_numpy(features[sample]), widths)

    def fit(
        self, folds: Indices, scored: NDArray[np.bool_], penalties: Sequence[float] = _PENALTIES
    ) -> RidgeHead:
        """The rows that are `scored` choose the penalty, and make the outputs probabilities."""
        rows_of = {fold: np.flatnonzero(folds == fold) for fold in np.unique(folds).tolist()}
        sums = {fold: self._sums(rows) for fold, rows in rows_of.items() if fold != NOT_LEARNED}
        total = sum(sums.values(), torch.zeros(()))
        outputs = torch.empty(len(penalties), len(folds), len(self._shares))
        for fold, rows in rows_of.items():
            solutions = torch.stack([_solve(total - sums.get(fold, 0), p) for p in penalties])
            for chunk, inputs in self._inputs(rows):
                outputs[:, chunk] = (inputs @ solutions).float()

        def calibrate(own: Tensor, rows: Indices) -> tuple[float, Tensor, Tensor]:
            return _fit_logits(own.numpy()[rows], self._targets[rows], self._shares)

        chosen = np.random.default_rng(0).permutation(np.flatnonzero(scored))[:_SAMPLE_ROWS]
        fits = [calibrate(each, chosen) for each in outputs]
        best = int(np.argmin([loss for loss, _, _ in fits]))
        _, scales, offsets = fits[best]
        solution = scales * _solve(total, penalties[best]).float()
        weights = (self._basis @ solution[:-1]).T
        bias = solution[-1] + offsets - weights @ self._mean

        logits = scales * outputs[best] + offsets
        for fold in sums:
            # With few images, scales and offsets that were fitted to a fold would flatter it.
            if len(others := chosen[folds[chosen] != fold]):
                _, scales, offsets = calibrate(outputs[best], others)
                logits[rows_of[fold]] = scales * outputs[best, rows_of[fold]] + offsets
        return RidgeHead(weights, bias, penalties[best], softmax(logits.numpy()))

    def sketch(self, rows: Indices) -> Floats:
        """A few numbers for each row, which lie about as far apart as the rows do."""
        shape = self._basis.shape[1] + 1, _SKETCH_WIDTH
        projection = np.random.default_rng(0).normal(size=shape)
        chunks = [inputs.numpy() @ projection for _, inputs in self._inputs(rows)]
        return np.concatenate(chunks, dtype=np.float32)

    def _inputs(self, rows: Indices) -> Iterator[tuple[Indices, Tensor]]:
        """In chunks: the rows in the basis, and a last column of ones."""
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows[start : start + _CHUNK_ROWS]
            inputs = (torch.from_numpy(self._features[chunk]) - self._mean) @ self._basis
            yield chunk, nn.functional.pad(inputs, (0, 1), value=1).double()

    def _sums(self, rows: Indices) -> Tensor:
        """The inputs' Gram matrix, beside their products with the targets."""
        rank, one_hot = self._basis.shape[1] + 1, torch.eye(len(self._shares)).double()
        sums = one_hot.new_zeros(rank, rank + len(one_hot))
        for chunk, inputs in self._inputs(rows):
            sums.addmm_(inputs.T, torch.cat([inputs, one_hot[self._targets[chunk]]], dim=1))
        return sums


def _find_basis(sample: Tensor, widths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean, and a matrix that standardises features and then keeps their main directions.

    The parts run from shallow to deep. How much each counts depends on that, not on its width.
    """
    deviations, mean = torch.std_mean(sample, dim=0, correction=0)
    scales = []
    for part, level in zip(
        *(torch.split(x, list(widths)) for x in (deviations, mean)), strict=True
    ):
        # A feature map of one cell has no spread, but for rounding errors.
        varies = bool(part.mean() > 1e-4 * level.abs().mean())
        scale = 1 / (part + _DEVIATION_FLOOR * part.mean())
        scales.append(scale / (part * scale).norm() if varies else torch.zeros_like(part))
    shares = torch.linspace(0, _DEPTH_PREFERENCE, len(widths)).softmax(dim=0)
    scale = torch.cat([own * share.sqrt() for own, share in zip(scales, shares, strict=True)])
    sample = sample.sub_(mean).mul_(scale)
    directions = torch.linalg.qr(sample[:MAX_RANK].T).Q
    if len(sample) > MAX_RANK:  # one step of subspace iteration
        directions = torch.linalg.qr(sample.T @ (sample @ directions)).Q
    return mean, scale[:, None] * directions


def _solve(sums: Tensor, penalty: float) -> Tensor:
    gram, products = sums[:, : len(sums)].clone(), sums[:, len(sums) :]
    gram.diagonal().add_(penalty)
    return torch.cholesky_solve(products, torch.linalg.cholesky(gram))


def _fit_logits(values: Floats, truth: Indices, shares: Tensor) -> tuple[float, Tensor, Tensor]:
    """The log loss of the best scale and offset for each class, and then those.

    `shares` are the classes' in what was learned. A regression shrinks a rare class the most, and
    without its own scale it would never win.
    """
    outputs, (images, classes) = torch.from_numpy(values), values.shape
    # A class that these rows lack is left out, or they would only ever argue against it.
    present, targets = map(torch.from_numpy, np.unique(truth, return_inverse=True))
    shared = torch.ones((), requires_grad=True)
    own = torch.zeros(2, classes, requires_grad=True)  # in prior deviations
    optimiser = torch.optim.LBFGS([shared, own], max_iter=50, line_search_fn="strong_wolfe")

    def terms() -> tuple[Tensor, Tensor]:
        log_scales, offsets = own
        scales = (shared + _LOG_SCALE_DEVIATION * log_scales).clamp(max=_MAX_LOG_SCALE).exp()
        return scales, shares.log() - scales * shares + _OFFSET_DEVIATION * offsets

    def loss() -> Tensor:
        optimiser.zero_grad()
        scales, offsets = terms()
        # One imagined error, as in Platt's method: images with none would ask for certainty.
        logits = (scales * outputs + offsets)[:, present]
        value = nn.functional.cross_entropy(logits, targets, label_smoothing=1 / (images + 1))
        total: Tensor = value + own.square().sum() / 2 / images
        torch.autograd.backward(total)
        return total.detach()

    optimiser.step(loss)  # type: ignore[no-untyped-call]
    scales, offsets = terms()
    return loss().item(), scales.detach(), offsets.detach()
