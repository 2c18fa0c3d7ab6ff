"""An ONNX model, indexed so that it can be read and rewritten."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper, version_converter

_OPSET = 13  # the first that has a scale for each channel


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        if any(not each.domain and each.version < _OPSET for each in model.opset_import):
            model = version_converter.convert_version(model, _OPSET)
        self._model = model
        self.constants: dict[str, NDArray[Any]] = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
        }
        self.inputs = [each for each in model.graph.input if each.name not in self.constants]
        self.outputs = [each.name for each in model.graph.output]
        self.nodes: list[NodeProto] = []
        for node in model.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            elif node.op_type == "Identity" and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]]
            else:
                self.nodes.append(node)

    def readers(self) -> dict[str, list[NodeProto]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                found[name].append(node)
        return found

    def is_dense_convolution(self, node: NodeProto) -> bool:
        """Depthwise ones lose much in int8, and gain little."""
        return (
            node.op_type == "Conv"
            and all(name in self.constants for name in node.input[1:])
            and self.constants[node.input[1]].ndim == 4
            and self.constants[node.input[1]].dtype == np.float32
            and not any(each.name == "group" and each.i > 1 for each in node.attribute)
        )

    def add(self, value: NDArray[Any]) -> str:
        self.constants[name := f"polyvote/constant{len(self.constants)}"] = value
        return name

    def weights(self, convolution: NodeProto) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        kernel, *bias = (self.constants[name] for name in convolution.input[1:])
        return kernel, bias[0] if bias else np.zeros(len(kernel), np.float32)

    def set_weights(self, convolution: NodeProto, kernel: NDArray[Any], bias: NDArray[Any]) -> None:
        """As new constants, since the old ones may be shared."""
        convolution.input[1:] = [self.add(each.astype(np.float32)) for each in (kernel, bias)]

    def to_model(
        self, nodes: Iterable[NodeProto] | None = None, shown: Iterable[str] = ()
    ) -> onnx.ModelProto:
        """Without whatever leads to no output. The tensors `shown` become outputs too."""
        outputs = [*self._model.graph.output, *map(helper.make_empty_tensor_value_info, shown)]
        needed, kept = {each.name for each in outputs}, []
        for node in reversed(list(nodes or self.nodes)):
            if needed.intersection(node.output):
                needed.update(node.input)
                kept.append(node)
        constants = [
            numpy_helper.from_array(value, name)
            for name, value in self.constants.items()
            if name in needed
        ]
        graph = helper.make_graph(kept[::-1], "member", self.inputs, outputs, constants)
        return helper.make_model(
            graph,
            ir_version=max(7, self._model.ir_version),
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )
