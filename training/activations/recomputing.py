"""Runs a formula of many elementwise steps in the memory, and near the time, of one.

Autograd would keep every step's result until the backward pass. Here only the input is kept, and
the formula runs again. Both passes take a few images at a time, so that the steps stay in cache.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Formula = Callable[..., Tensor]

_CPU_CHUNK_VALUES = 1 << 18
# A GPU pays for each launch, so its chunks only bound the temporary memory.
_GPU_CHUNK_VALUES = 1 << 23


def recomputed(formula: Formula, x: Tensor, *coefficients: Tensor) -> Tensor:
    """`formula(x, *coefficients)`, worked out in the coefficients' type and returned in x's."""
    return _Recomputed.apply(formula, x, *coefficients)  # type: ignore[no-any-return]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, x: Tensor, *coefficients: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(x, *coefficients)
        y = torch.empty_like(x)
        with torch.autocast(x.device.type, enabled=False):
            for images in _chunks(x):
                y[images] = formula(x[images].to(coefficients[0].dtype), *coefficients)
        return y

    @staticmethod
    def backward(ctx: Any, y_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *coefficients = (saved.detach() for saved in ctx.saved_tensors)
        x_gradient = torch.empty_like(x)
        with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
            for coefficient in coefficients:
                coefficient.requires_grad_()
            for images in _chunks(x):
                chunk = x[images].to(coefficients[0].dtype).requires_grad_()
                ctx.formula(chunk, *coefficients).backward(y_gradient[images].to(chunk.dtype))
                x_gradient[images] = chunk.grad
        return None, x_gradient, *(coefficient.grad for coefficient in coefficients)


def _chunks(x: Tensor) -> Iterator[slice]:
    values = _CPU_CHUNK_VALUES if x.is_cpu else _GPU_CHUNK_VALUES
    step = max(1, values // x.shape[1:].numel())
    return (slice(start, start + step) for start in range(0, len(x), step))
