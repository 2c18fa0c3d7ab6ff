"""Splits a member's logit over the places of the image, by going backwards through its head.

The head is all that follows the pooling. For one image it is linear, once the spread of each
LayerNorm and the gate of each GELU are held at their values (Ali et al. 2022). So every pooled
feature has a weight, and every place contributes what it adds to those features. For one linear
layer on an average, that is the class activation map of Zhou et al. 2016.

A class token is pooled too: each block's attention adds a weighted mean of the patches to it
(Gandelsman et al. 2024).
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from polyvote.common.arrays import Floats
from polyvote.common.errors import EngineError
from polyvote.models.graph import Graph, attributes

NO_HEAD = "no pooled linear head"

_ATTENTION_BLOCKS = 4  # the last ones, which give a class token most of what it says
_MOST_PREFIX_TOKENS = 16  # the class token and the registers, which come before the patches
_GRIDS = {(2, 3): 1, (1, 2): 3, (1,): 2}  # the axes of places, and then that of channels

_Array = NDArray[Any]


class _Call(NamedTuple):
    """A node as it ran, and the logit's gradient with respect to its output."""

    gradient: _Array
    inputs: list[_Array]
    output: _Array
    attributes: dict[str, Any]


def _unchanged(call: _Call, position: int) -> _Array:
    return call.gradient.reshape(call.inputs[0].shape)


def _product(call: _Call, position: int) -> _Array:
    weights = call.inputs[1]
    weights = weights if call.attributes.get("transB") else weights.swapaxes(-1, -2)
    return np.asarray(call.attributes.get("alpha", 1) * call.gradient @ weights)


def _layer_norm(call: _Call, position: int) -> _Array:
    x, scale, *_ = call.inputs
    axes = tuple(range(call.attributes.get("axis", -1) % x.ndim, x.ndim))
    spread = np.sqrt(x.var(axes, keepdims=True) + call.attributes.get("epsilon", 1e-5))
    scaled = call.gradient * scale / spread
    return np.asarray(scaled - scaled.mean(axes, keepdims=True))


def _concat(call: _Call, position: int) -> _Array:
    axis = call.attributes["axis"]
    ends = np.cumsum([each.shape[axis] for each in call.inputs])
    return np.split(call.gradient, ends, axis)[position]


def _gather(call: _Call, position: int) -> _Array:
    x, indices = call.inputs
    spread = np.zeros_like(x)
    np.add.at(spread, (slice(None),) * call.attributes.get("axis", 0) + (indices,), call.gradient)
    return spread


def _slice(call: _Call, position: int) -> _Array:
    x, *given = call.inputs
    bounds = call.attributes | dict(zip(("starts", "ends", "axes", "steps"), given, strict=False))
    spread, index = np.zeros_like(x), [slice(None)] * x.ndim
    for n, axis in enumerate(bounds.get("axes", range(len(bounds["starts"])))):
        step = bounds["steps"][n] if "steps" in bounds else 1
        index[axis] = slice(bounds["starts"][n], bounds["ends"][n], step)
    spread[tuple(index)] = call.gradient
    return spread


# The gradient of one input. Any other operator, such as the Erf of a GELU, counts as a constant.
_BACKWARD: dict[str, Callable[[_Call, int], _Array]] = {
    **dict.fromkeys(("Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze"), _unchanged),
    "Dropout": _unchanged,
    "Softmax": _unchanged,  # the last one, so that the map is of the logit
    "Gemm": _product,
    "MatMul": _product,
    "LayerNormalization": _layer_norm,
    "Concat": _concat,
    "Gather": _gather,
    "Slice": _slice,
    "Transpose": lambda call, _: call.gradient.transpose(np.argsort(call.attributes["perm"])),
    "Add": lambda call, _: call.gradient,
    "Sub": lambda call, position: -call.gradient if position else call.gradient,
    "Mul": lambda call, position: call.gradient * call.inputs[1 - position],
    "Div": lambda call, _: call.gradient / call.inputs[1],
    # Twice the derivative, so that the squares' shares add up to the standard deviation.
    "Sqrt": lambda call, _: call.gradient / np.maximum(call.output, 1e-12),
}
_LINEAR_IN_EVERY_INPUT = {"Add", "Sub", "Mul", "Concat"}


class _Average(NamedTuple):
    """A mean over places, each with a weight if there are `weights`."""

    output: str
    features: str
    weights: str | None
    axes: Sequence[int]


class _Attention(NamedTuple):
    output: str
    features: str  # [batch, heads, tokens, channels]
    weights: str


class Head:
    """A member from its pooling to its logits. Raises `EngineError` if there is no such part."""

    def __init__(self, graph: Graph) -> None:
        self._logits = graph.outputs[0]
        self._pools, self._steps = _find_head(graph)
        stem = next((node.output[0] for node in graph.nodes if node.op_type == "Conv"), None)
        on_tokens = any(isinstance(p, _Attention) or len(p.axes) == 1 for p in self._pools)
        self._patches = stem if on_tokens else None
        names = {name for node in self._steps for name in (*node.input, node.output[0])}
        names.update(n for pool in self._pools for n in (pool.features, pool.weights or ""))
        names = {*names, self._logits, self._patches or ""} - {""}
        self._constants = {name: graph.constants[name] for name in names & graph.constants.keys()}
        self.tensors = sorted(names - self._constants.keys())
        """Those whose values `contributions` needs."""

    def contributions(self, computed: Mapping[str, _Array], column: int) -> list[Floats]:
        """For one image, a map for each pooling, in logits if every place were like that one."""
        values = {**self._constants, **computed}
        try:
            gradients = self._gradients(values, column)
            maps = [self._map(pool, values, gradients[pool.output]) for pool in self._pools]
        except (ValueError, LookupError) as error:  # shapes that no known head has
            raise EngineError(NO_HEAD) from error
        return [each.astype(np.float32) for each in maps]

    def _gradients(self, values: Mapping[str, _Array], column: int) -> dict[str, _Array]:
        seed = np.zeros_like(values[self._logits])
        seed.flat[column] = 1
        # What all classes share does not move a softmax.
        gradients = {self._logits: seed - seed.mean()}
        for node in self._steps:
            inputs, name = [values[each] for each in node.input if each], node.output[0]
            call = _Call(gradients.pop(name), inputs, values[name], attributes(node))
            for position, source in _linear_inputs(node):
                if source not in self._constants:
                    own = _BACKWARD[node.op_type](call, position)
                    gradients[source] = gradients.get(source, 0) + _summed_to(own, values[source])
        return gradients

    def _map(
        self, pool: _Average | _Attention, values: Mapping[str, _Array], gradient: _Array
    ) -> _Array:
        features = values[pool.features]
        if isinstance(pool, _Attention):
            evidence = gradient @ features.swapaxes(-1, -2)  # of each token, for each that asks
            weights = values[pool.weights] * features.shape[-2]
            found = _weighted(evidence, weights, (-1,)).sum(axis=(0, 1, 2))
        else:
            places = tuple(sorted(axis % features.ndim for axis in pool.axes))
            if features.ndim != len(places) + 2:
                raise EngineError(NO_HEAD)
            channels = _GRIDS[places]
            found = np.tensordot(gradient.ravel(), features, (0, channels))
            found = np.expand_dims(found, channels)
            if pool.weights:
                found = _weighted(found, values[pool.weights], places)
            found = found.squeeze((0, channels))
        return found if found.ndim == 2 else _on_grid(found, values[self._patches or ""].shape[2:])


def _weighted(evidence: _Array, weights: _Array, places: tuple[int, ...]) -> _Array:
    """Only what sets a place apart is weighted, or the map would show the weights themselves."""
    usual = evidence.mean(places, keepdims=True)
    return np.asarray(usual + weights * (evidence - usual))


def _on_grid(tokens: _Array, grid: Sequence[int]) -> _Array:
    if not 0 <= len(tokens) - math.prod(grid) <= _MOST_PREFIX_TOKENS:
        raise EngineError(NO_HEAD)
    return tokens[-math.prod(grid) :].reshape(grid)


def _summed_to(gradient: _Array, like: _Array) -> _Array:
    """Undoes broadcasting."""
    gradient = gradient.sum(tuple(range(gradient.ndim - like.ndim)))
    axes = tuple(axis for axis, size in enumerate(like.shape) if size == 1)
    return np.asarray(gradient.sum(axes, keepdims=True))


def _linear_inputs(node: NodeProto) -> Iterator[tuple[int, str]]:
    return enumerate(node.input if node.op_type in _LINEAR_IN_EVERY_INPUT else node.input[:1])


def _find_head(graph: Graph) -> tuple[list[_Average | _Attention], list[NodeProto]]:
    """The poolings, and the nodes from the logits back to them. Attention only if there is no mean,
    since a class token then only repeats, at a greater cost, what the patches say."""
    writers = {name: node for node in graph.nodes for name in node.output}
    reached, steps = {graph.outputs[0]}, []
    averages: list[_Average | _Attention] = []
    attentions: list[_Average | _Attention] = []
    for node in reversed(graph.nodes):
        if node.output[0] not in reached:
            continue
        first = writers.get(node.input[0]) if node.input else None
        if average := _as_average(graph, node, first):
            averages.append(average)
        elif node.op_type == "MatMul" and first and first.op_type == "Softmax":
            attentions.append(_Attention(node.output[0], node.input[1], node.input[0]))
        elif node.op_type in _BACKWARD:
            steps.append(node)
            reached.update(name for _, name in _linear_inputs(node))
    if not (pools := averages or attentions[:_ATTENTION_BLOCKS]):
        raise EngineError(NO_HEAD)
    leading, kept = {pool.output for pool in pools}, []
    for node in reversed(steps):
        if leading.intersection(name for _, name in _linear_inputs(node)):
            leading.add(node.output[0])
            kept.append(node)
    return pools, kept[::-1]


def _as_average(graph: Graph, node: NodeProto, source: NodeProto | None) -> _Average | None:
    if node.op_type == "GlobalAveragePool":
        axes = [2, 3]
    elif node.op_type == "ReduceMean":
        stated = (graph.constants[name] for name in node.input[1:] if name in graph.constants)
        axes = [int(axis) for axis in attributes(node).get("axes") or next(stated, ())]
    else:
        return None
    if tuple(sorted(axis % 4 for axis in axes)) not in _GRIDS:
        return None
    if source and source.op_type == "Mul" and source.input[1] in graph.constants:
        # A factor for each channel, as a learnable activation ends with, is no weight of places.
        varies = [axis for axis, n in enumerate(graph.constants[source.input[1]].shape) if n > 1]
        if len(varies) == 2:
            return _Average(node.output[0], source.input[0], source.input[1], axes)
    return _Average(node.output[0], node.input[0], None, axes)
