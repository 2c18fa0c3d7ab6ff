"""ONNX operators in PyTorch. Each takes its inputs in order, and its attributes by name.

An attribute that is not listed makes the call fail, so that it is never passed over in silence.
Integers, such as shapes, are Python lists, so that working with them never waits for a GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Ints = Sequence[int]


def _geometry(
    kernel_shape: Ints = (),
    strides: Ints = (1, 1),
    pads: Ints = (0, 0, 0, 0),
    dilations: Ints = (1, 1),
    group: int = 1,
    auto_pad: bytes = b"NOTSET",
) -> tuple[list[int], list[int], list[int], int]:
    if auto_pad != b"NOTSET" or list(pads[:2]) != list(pads[2:]):
        raise NotImplementedError("it pads the two sides of an image differently")
    return list(strides), list(pads[:2]), list(dilations), group


def _conv(x: Tensor, kernel: Tensor, bias: Tensor | None = None, **shape: Any) -> Tensor:
    return torch.conv2d(x, kernel, bias, *_geometry(**shape))


def _conv_relu(x: Tensor, kernel: Tensor, bias: Tensor, **shape: Any) -> Tensor:
    if x.is_cuda:
        return torch.cudnn_convolution_relu(x, kernel, bias, *_geometry(**shape))
    return _conv(x, kernel, bias, **shape).relu_()


def _conv_add_relu(x: Tensor, kernel: Tensor, bias: Tensor, other: Tensor, **shape: Any) -> Tensor:
    if x.is_cuda:
        return torch.cudnn_convolution_add_relu(x, kernel, other, 1, bias, *_geometry(**shape))
    return _conv(x, kernel, bias, **shape).add_(other).relu_()


def _max_pool(
    x: Tensor, kernel_shape: Ints, ceil_mode: int = 0, storage_order: int = 0, **shape: Any
) -> Tensor:
    return torch.max_pool2d(x, list(kernel_shape), *_geometry(**shape)[:3], bool(ceil_mode))


def _average_pool(
    x: Tensor,
    kernel_shape: Ints,
    strides: Ints = (1, 1),
    pads: Ints = (0, 0, 0, 0),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    auto_pad: bytes = b"NOTSET",
) -> Tensor:
    steps, padding, *_ = _geometry(strides=strides, pads=pads, auto_pad=auto_pad)
    options = bool(ceil_mode), bool(count_include_pad)
    return functional.avg_pool2d(x, list(kernel_shape), steps, padding, *options)


def _gemm(x: Tensor, weights: Tensor, bias: Tensor | None = None, **given: float) -> Tensor:
    left, right = x.T if given.get("transA") else x, weights.T if given.get("transB") else weights
    product = given.get("alpha", 1) * (left @ right)
    return product if bias is None else product + given.get("beta", 1) * bias


def _batch_norm(x: Tensor, *terms: Tensor, epsilon: float = 1e-5, **_training: float) -> Tensor:
    scale, shift, mean, variance = terms
    return functional.batch_norm(x, mean, variance, scale, shift, eps=epsilon)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, shift, epsilon)


def _attention(query: Tensor, transposed_key: Tensor, value: Tensor, scale: float) -> Tensor:
    return functional.scaled_dot_product_attention(query, transposed_key.mT, value, scale=scale)


def _gather(x: Any, indices: int | Ints, axis: int = 0) -> Any:
    if isinstance(x, Tensor):
        return x[(slice(None),) * (axis % x.dim()) + (indices,)]
    return x[indices]


def _unsqueeze(x: Any, axes: Ints) -> Any:
    if not isinstance(x, Tensor):
        return [x]
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _concat(*parts: Any, axis: int) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.cat(parts, axis)
    return [size for part in parts for size in part]


def _slice(x: Any, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Any:
    if not isinstance(x, Tensor):
        return x[starts[0] : ends[0] : steps[0] if steps else 1]
    index = [slice(None)] * x.dim()
    for n, (start, end) in enumerate(zip(starts, ends, strict=True)):
        index[axes[n] if axes else n] = slice(start, end, steps[n] if steps else 1)
    return x[tuple(index)]


def _reshape(x: Any, shape: Ints, allowzero: int = 0) -> Any:
    if isinstance(x, int):
        return [x]
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Pow": lambda x, exponent: x.float() ** exponent,
    "Greater": torch.gt,
    "Where": torch.where,
    "Neg": torch.neg,
    "Exp": torch.exp,
    "Sqrt": torch.sqrt,
    "Erf": torch.erf,
    "Tanh": torch.tanh,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Reciprocal": torch.reciprocal,
    "Gelu": lambda x, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Softplus": lambda x: functional.softplus(x),
    "HardSwish": lambda x: functional.hardswish(x),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: torch.where(x < 0, slope * x, x),
    "Clip": lambda x, low=None, high=None: torch.clamp(x, low, high),
}
OTHERS: dict[str, Callable[..., Any]] = {
    "Conv": _conv,
    "ConvRelu": _conv_relu,
    "ConvAddRelu": _conv_add_relu,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "ReduceMean": lambda x, axes, keepdims=1, noop_with_empty_axes=0: x.mean(
        axes, keepdim=bool(keepdims)
    ),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "ScaledAttention": _attention,
    "Gemm": _gemm,
    "MatMul": lambda x, y: x.to(y.dtype) @ y,  # a softmax leaves float32
    "Softmax": lambda x, axis=-1: x.float().softmax(axis),
    "Flatten": lambda x, axis=1: x.reshape(x.shape[:axis].numel(), -1),
    "Reshape": _reshape,
    "Transpose": lambda x, perm: x.permute(perm),
    "Concat": _concat,
    "Gather": _gather,
    "Squeeze": lambda x, axes=(): x.squeeze(*axes) if isinstance(x, Tensor) else x[0],
    "Unsqueeze": _unsqueeze,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, tuple(shape))),
    "Shape": lambda x, start=0, end=None: list(x.shape[start:end]),
    "Slice": _slice,
    "Identity": lambda x: x,
}
