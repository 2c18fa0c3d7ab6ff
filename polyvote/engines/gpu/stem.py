"""Splits a member after its stem, which stays in float32 when the rest runs in fp16."""

from pathlib import Path

import onnx

from polyvote.models.graph import load_graph


def split_after_stem(path: Path) -> tuple[onnx.ModelProto | None, onnx.ModelProto]:
    """The stem, if the member has one, and the body. TensorRT needs the shape between them."""
    *first, body = load_graph(path).split_at_stem()
    if not first:
        return None, body
    stem = onnx.shape_inference.infer_shapes(first[0])
    body.graph.input[0].CopyFrom(stem.graph.output[0])
    return stem, body
