"""Cuts learnable activations down to what they do within the range that images reach.

Most of them have their knots far beyond that range. Within it they are a PReLU with a scale and
an offset, which an engine runs inside the convolution before it.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from polyvote.common.arrays import Floats
from polyvote.models.graph import Graph
from polyvote.training.quantising.qdq import ChannelStats

_ELEMENTWISE = {"Add", "Sub", "Mul", "Neg", "Relu", "PRelu", "Clip"}
_HEADROOM = 2  # times the largest value seen
_TOLERANCE = 1 / 1024  # of the output's range: a quarter of an 8-bit step


@dataclass(frozen=True)
class Activation:
    """Several elementwise nodes that turn one tensor into another."""

    source: str
    nodes: list[NodeProto]


def find_activations(graph: Graph) -> list[Activation]:
    source_of: dict[str, str] = {}
    nodes = defaultdict(list)
    for node in graph.nodes:
        sources = {source_of.get(n, n) for n in node.input if n and n not in graph.constants}
        if node.op_type in _ELEMENTWISE and len(sources) == 1:
            source_of[node.output[0]] = source = sources.pop()
            nodes[source].append(node)
    readers = graph.readers()

    def leaves(name: str) -> bool:
        outside = (source_of.get(node.output[0]) != source_of[name] for node in readers[name])
        return name in graph.outputs or any(outside)

    return [
        Activation(source, own)
        for source, own in nodes.items()
        if len(own) > 1 and not any(leaves(node.output[0]) for node in own[:-1])
    ]


def simplify_activation(graph: Graph, activation: Activation, stats: ChannelStats) -> None:
    """Replace the activation if two slopes describe it, and else leave it."""
    magnitude = _HEADROOM * np.maximum(stats.magnitude, 1e-3)[:, None]
    x = magnitude * np.linspace(-1, 1, 65, dtype=np.float32)
    y = _evaluate(graph, activation, x)
    if y.shape != x.shape:
        return
    offset = y[:, 32:33]
    left, right = (offset - y[:, :1]) / magnitude, (y[:, -1:] - offset) / magnitude
    error = abs(np.where(x < 0, left, right) * x + offset - y).max()
    if not (error <= _TOLERANCE * np.ptp(y) / _HEADROOM and abs(right).min() > 1e-3):
        return
    last, target = activation.nodes[-1], activation.nodes[-1].output[0]
    slope, scale, shift = (graph.add(each[:, :, None]) for each in (left / right, right, offset))
    position = next(index for index, node in enumerate(graph.nodes) if node is last)
    graph.nodes[position : position + 1] = [
        helper.make_node("PRelu", [activation.source, slope], [f"{target}/bent"]),
        helper.make_node("Mul", [f"{target}/bent", scale], [f"{target}/scaled"]),
        helper.make_node("Add", [f"{target}/scaled", shift], [target]),
    ]


def _evaluate(graph: Graph, activation: Activation, x: Floats) -> Floats:
    """`x` has a row for each channel."""
    used = {name for node in activation.nodes for name in node.input} & graph.constants.keys()
    # A constant that differs between positions makes it no function of the value alone.
    if any(graph.constants[name].shape[-2:] not in ((), (1,), (1, 1)) for name in used):
        return x[:0]
    ends = activation.source, activation.nodes[-1].output[0]
    given, made = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in ends)
    constants = [numpy_helper.from_array(graph.constants[name], name) for name in used]
    alone = helper.make_graph(activation.nodes, "activation", [given], [made], constants)
    [y] = ReferenceEvaluator(helper.make_model(alone)).run(None, {ends[0]: x[None, ..., None]})
    return np.asarray(y)[0, ..., 0]
