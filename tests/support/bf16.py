"""OpenVINO as on a processor with bf16, by rounding every weight and every layer's output."""

import numpy as np
import onnx
from onnx import helper

from polyvote.engines.open_vino import OpenVinoCpu
from polyvote.models.graph import Graph

_ARITHMETIC = {"Conv", "Gemm", "MatMul", "Add", "Sub", "Mul", "GlobalAveragePool"}


class RoundingOpenVino(OpenVinoCpu):
    def __init__(self, *, everywhere=False):
        super().__init__()
        self._everywhere = everywhere

    def precisions(self):
        return "fp32", "bf16"

    def compile(self, onnx_model, shapes, settings, cache, part):
        content = onnx_model()
        if settings["INFERENCE_PRECISION_HINT"] == "bf16" or self._everywhere:
            content = rounded(onnx.load_model_from_string(content)).SerializeToString()
        settings = settings | {"INFERENCE_PRECISION_HINT": "f32"}
        return super().compile(lambda: content, shapes, settings, None, part)


def rounded(model):
    """Veltkamp's splitting keeps 8 significant bits. An engine would drop a pair of casts."""
    graph, nodes = Graph(model, outputs=len(model.graph.output)), []
    splitter = graph.add(np.float32([2**16 + 1]))

    def round_off(source, target):
        scaled, excess = f"{target}/scaled", f"{target}/excess"
        nodes.append(helper.make_node("Mul", [source, splitter], [scaled]))
        nodes.append(helper.make_node("Sub", [scaled, source], [excess]))
        nodes.append(helper.make_node("Sub", [scaled, excess], [target]))

    for node in graph.nodes:
        if node.op_type not in _ARITHMETIC:
            nodes.append(node)
            continue
        name = node.output[0]
        for position, source in enumerate(node.input[:2]):
            round_off(source, f"{name}/input{position}")
            node.input[position] = f"{name}/input{position}"
        node.output[0] = f"{name}/exact"
        nodes.append(node)
        round_off(node.output[0], name)
    return graph.to_model(nodes)
