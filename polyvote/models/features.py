"""Brings out the features that a member's last layer reads, so that any engine can return them."""

from pathlib import Path
from typing import cast

import onnx
from onnx import helper

# What may follow the last layer.
_AFTER_HEAD = {"Add", "Flatten", "Identity", "LogSoftmax", "Reshape", "Softmax", "Squeeze"}


def count_features(path: Path) -> int | None:
    """None for a member that does not end in a linear layer of float32."""
    found = _find_head(onnx.load(path, "protobuf").graph)
    return found[1] if found else None


def with_features(path: Path) -> onnx.ModelProto:
    """A copy whose output has the features after the classes. It must have some to count."""
    model = onnx.load(path, "protobuf")
    graph, parts = model.graph, ["polyvote/classes", "polyvote/features"]
    features, _ = cast(tuple[str, int], _find_head(graph))
    for name, flat in zip((graph.output[0].name, features), parts, strict=True):
        graph.node.append(helper.make_node("Flatten", [name], [flat]))
    graph.node.append(helper.make_node("Concat", parts, ["polyvote/both"], axis=1))
    both = helper.make_tensor_value_info("polyvote/both", onnx.TensorProto.FLOAT, [None, None])
    graph.output[0].CopyFrom(both)
    return model


def _find_head(graph: onnx.GraphProto) -> tuple[str, int] | None:
    """The name and the width of its input."""
    writers = {name: node for node in graph.node for name in node.output}
    shapes = {
        tensor.name: tensor.dims
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT
    }
    node = writers.get(graph.output[0].name)
    while node and node.op_type in _AFTER_HEAD:
        node = next((writers[name] for name in node.input if name in writers), None)
    if not node or node.op_type not in ("Gemm", "MatMul"):
        return None
    switches = {each.name: each.i for each in node.attribute}
    if len(shape := shapes.get(node.input[1], ())) != 2 or switches.get("transA"):
        return None
    return node.input[0], shape[switches.get("transB", 0)]
