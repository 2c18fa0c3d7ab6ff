"""Static quantisation: measures each tensor's range, and writes a standard QDQ ONNX model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx
from onnx import NodeProto, helper

from polyvote.common.arrays import Floats
from polyvote.common.errors import EngineError
from polyvote.common.machine import usable_cores
from polyvote.engines.onnx_runtime import library
from polyvote.models.graph import Graph


@dataclass(frozen=True)
class ChannelStats:
    """Each has an entry for each channel."""

    low: Floats
    high: Floats
    mean: Floats

    @property
    def magnitude(self) -> Floats:
        return np.maximum(self.high, -self.low)

    def scaled(self, factors: Floats) -> Self:
        return type(self)(self.low * factors, self.high * factors, self.mean * factors)


def observe(
    graph: Graph, tensors: Iterable[str], inputs: Sequence[Floats]
) -> dict[str, ChannelStats]:
    """Run each of `inputs`, [3, height, width], and watch those tensors that are feature maps."""
    onnxruntime = library()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    names = sorted(set(tensors) - {graph.inputs[0].name, *graph.outputs})
    model = graph.to_model(shown=names).SerializeToString()
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise EngineError(f"a member cannot be taken apart ({str(error)[:200]})") from error
    rows: dict[str, list[tuple[Floats, ...]]] = {}
    for image in inputs if names else ():
        values = session.run(names, {graph.inputs[0].name: image[None]})
        for name, value in zip(names, values, strict=True):
            if value.ndim == 4 and value.dtype == np.float32:
                flat = value.reshape(value.shape[1], -1)
                rows.setdefault(name, []).append((flat.min(1), flat.max(1), flat.mean(1)))
    stacks = {name: np.stack(found, axis=1) for name, found in rows.items()}
    return {
        n: ChannelStats(s[0].min(axis=0), s[1].max(axis=0), s[2].mean(axis=0))
        for n, s in stacks.items()
    }


@dataclass(frozen=True)
class Method:
    """The first convolution and the last linear layer always stay in floating point."""

    name: str
    int8_shortcuts: bool
    """Faster, but every block then adds its rounding to what the later ones build on."""
    float_share: float = 0
    """Of the convolutions: the earliest, whose errors pass through the most layers."""


def candidates(graph: Graph) -> list[NodeProto]:
    """None where most layers are linear, as in a ViT or a ConvNeXt: the few others gain nothing."""
    convolutions = [node for node in graph.nodes if graph.is_dense_convolution(node)][1:]
    linear = sum(node.op_type == "MatMul" for node in graph.nodes)
    return convolutions if len(convolutions) >= linear else []


def quantise(graph: Graph, stats: dict[str, ChannelStats], method: Method) -> onnx.ModelProto:
    possible = [node for node in candidates(graph) if node.input[0] in stats]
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
                nodes += _qdq_pair(graph, source, rounded[source], stats[source])
            nodes.append(_quantise_kernel(graph, node, stats[source]))
            node.input[0] = rounded[source]
        elif node.op_type == "Add" and method.int8_shortcuts:
            node.input[:] = [rounded.get(name, name) for name in node.input]
        nodes.append(node)
    return graph.to_model(nodes)


def _qdq_pair(graph: Graph, source: str, target: str, stats: ChannelStats) -> list[NodeProto]:
    low, high = stats.low.min(initial=0), stats.high.max(initial=1e-6)
    step = (high - low) / 255
    grid = graph.add(np.array(step, np.float32)), graph.add(np.array(round(-low / step), np.uint8))
    return [
        helper.make_node("QuantizeLinear", [source, *grid], [f"{source}/levels"]),
        helper.make_node("DequantizeLinear", [f"{source}/levels", *grid], [target]),
    ]


def _quantise_kernel(graph: Graph, convolution: NodeProto, stats: ChannelStats) -> NodeProto:
    """Rewires the convolution, and returns the node that gives it its kernel."""
    kernel, bias = graph.weights(convolution)
    steps = np.maximum(abs(kernel).max(axis=(1, 2, 3), keepdims=True) / 127, np.float32(1e-12))
    levels = np.round(kernel / steps)
    # Inputs are mostly positive, so rounding errors do not cancel. The bias makes up for them.
    corrected = bias + (kernel - levels * steps).sum(axis=(2, 3)) @ stats.mean
    name = f"{convolution.output[0]}/kernel"
    convolution.input[1:] = [name, graph.add(corrected)]
    parts = levels.astype(np.int8), steps.ravel(), np.zeros(len(steps), np.int8)
    return helper.make_node("DequantizeLinear", list(map(graph.add, parts)), [name], axis=0)
