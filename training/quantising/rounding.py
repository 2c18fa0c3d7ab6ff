"""Writes a network whose convolutions run in int8, as standard ONNX."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import NodeProto, helper

from polyvote.models.graph import Graph
from polyvote.training.quantising.observing import Seen


@dataclass(frozen=True)
class Method:
    """The first convolution and the last linear layer always stay in floating point."""

    name: str
    round_shortcuts: bool
    """Faster, but every block then adds its rounding to what the later ones build on."""
    float_share: float = 0
    """Of the convolutions: the earliest, whose errors pass through the most layers."""


def candidates(graph: Graph) -> list[NodeProto]:
    return [node for node in graph.nodes if graph.is_dense_convolution(node)][1:]


def round_to_int8(graph: Graph, seen: dict[str, Seen], method: Method) -> onnx.ModelProto:
    possible = [node for node in candidates(graph) if node.input[0] in seen]
    # Convolutions of one tensor go together. With one left in float, OpenVINO 2026.5 does not
    # make the other int8, and computes it wrongly when it has several streams.
    exact = {node.input[0] for node in possible[: int(method.float_share * len(possible))]}
    chosen = {node.output[0] for node in possible if node.input[0] not in exact}
    nodes: list[NodeProto] = []
    rounded: dict[str, str] = {}
    for original in graph.nodes:
        node = NodeProto()
        node.CopyFrom(original)
        if node.output[0] in chosen:
            source = node.input[0]
            if source not in rounded:
                rounded[source] = f"{source}/rounded"
                nodes += _rounding(graph, source, rounded[source], seen[source])
            nodes.append(_round_kernel(graph, node, seen[source]))
            node.input[0] = rounded[source]
        elif node.op_type == "Add" and method.round_shortcuts:
            node.input[:] = [rounded.get(name, name) for name in node.input]
        nodes.append(node)
    return graph.to_model(nodes)


def _rounding(graph: Graph, source: str, target: str, seen: Seen) -> list[NodeProto]:
    low, high = min(0, seen.low.min()), max(1e-6, seen.high.max())
    step = (high - low) / 255
    grid = graph.add(np.array(step, np.float32)), graph.add(np.array(round(-low / step), np.uint8))
    return [
        helper.make_node("QuantizeLinear", [source, *grid], [f"{source}/levels"]),
        helper.make_node("DequantizeLinear", [f"{source}/levels", *grid], [target]),
    ]


def _round_kernel(graph: Graph, convolution: NodeProto, seen: Seen) -> NodeProto:
    """Rewires the convolution, and returns the node that gives it its kernel."""
    kernel, bias = graph.weights(convolution)
    steps = np.maximum(abs(kernel).max(axis=(1, 2, 3), keepdims=True) / 127, np.float32(1e-12))
    levels = np.round(kernel / steps)
    # Inputs are mostly positive, so rounding errors do not cancel. The bias makes up for them.
    bias = bias + (kernel - levels * steps).sum(axis=(2, 3)) @ seen.mean
    name = f"{convolution.output[0]}/kernel"
    convolution.input[1:] = [name, graph.add(bias)]
    parts = levels.astype(np.int8), steps.ravel(), np.zeros(len(steps), np.int8)
    return helper.make_node("DequantizeLinear", list(map(graph.add, parts)), [name], axis=0)
