"""An ONNX model, indexed so that it can be read and rewritten."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper, version_converter

from polyvote.common.errors import EngineError
from polyvote.images.preprocessing import Preprocessing

_OPSET = 13  # the first that has a scale for each channel
_LARGEST_SHAPE_CONSTANT = 16
_STARTS_A_LAYER = {"Conv", "Gemm", "MatMul", "QuantizeLinear"}


class Graph:
    def __init__(self, model: onnx.ModelProto, opset: int = _OPSET, outputs: int = 1) -> None:
        """A model of an older `opset` is brought up to it. Only its first `outputs` count."""
        if any(not each.domain and each.version < opset for each in model.opset_import):
            try:
                model = version_converter.convert_version(model, opset)
            except (RuntimeError, version_converter.ConvertError) as error:
                raise EngineError(f"a member cannot be brought up to opset {opset}") from error
        self._model = model
        self.constants: dict[str, NDArray[Any]] = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
        }
        self.inputs = [each for each in model.graph.input if each.name not in self.constants]
        self._results = model.graph.output[:outputs]
        self.outputs = [each.name for each in self._results]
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

    def stem(self) -> list[NodeProto]:
        """The first weighted layer, with what leads to it and its activation and pooling.

        Reduced precisions leave it in float32: its rounding errors pass through every other layer.
        The last node's output is all that the rest reads. Empty if the graph has no such cut.
        """
        nodes = self.needed(self.nodes)
        layers = [index for index, node in enumerate(nodes) if node.op_type in _STARTS_A_LAYER]
        if len(layers) < 2 or len(self.inputs) > 1 or nodes[layers[0]].op_type == "QuantizeLinear":
            return []
        for end in range(layers[1], layers[0], -1):
            made = {self.inputs[0].name, *(name for node in nodes[:end] for name in node.output)}
            read = {name for node in nodes[end:] for name in all_inputs(node)}
            if made & read == {nodes[end - 1].output[0]} and made.isdisjoint(self.outputs):
                return nodes[:end]
        return []

    def squares(self) -> set[str]:
        """The tensors between a square and its root, as in a variance. They overflow fp16."""
        writers = {node.output[0]: node for node in self.nodes}
        found: set[str] = set()
        for root in (node for node in self.nodes if node.op_type == "Sqrt"):
            chain = [root.input[0]]
            while (node := writers.get(chain[-1])) and node.op_type in ("Add", "ReduceMean"):
                chain.append(node.input[0])
            if node and node.op_type == "Pow":
                found.update(chain)
        return found

    def add(self, value: NDArray[Any]) -> str:
        self.constants[name := f"polyvote/constant{len(self.constants)}"] = value
        return name

    def weights(self, convolution: NodeProto) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        kernel, *bias = (self.constants[name] for name in convolution.input[1:])
        return kernel, bias[0] if bias else np.zeros(len(kernel), np.float32)

    def set_weights(self, convolution: NodeProto, kernel: NDArray[Any], bias: NDArray[Any]) -> None:
        """As new constants, since the old ones may be shared."""
        convolution.input[1:] = [self.add(each.astype(np.float32)) for each in (kernel, bias)]

    def shapes(self) -> dict[str, list[int]]:
        """Of the tensors whose shapes follow from the model as it was given. 0 is a free axis."""
        graph = onnx.shape_inference.infer_shapes(self._model).graph
        values = (*graph.input, *graph.value_info, *graph.output)
        return {v.name: [dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in values}

    def static_types(self, shape: Sequence[int]) -> dict[str, tuple[int, tuple[int, ...]]]:
        """The element types and shapes that follow from an input of this shape, by name."""
        inputs = [helper.make_tensor_value_info(self.inputs[0].name, onnx.TensorProto.FLOAT, shape)]
        # Weights go in as inputs, since only small constants can decide a shape.
        inputs += [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.constants.items()
            if x.size > _LARGEST_SHAPE_CONSTANT
        ]
        model = self._build(self.needed(self.nodes), inputs, [])
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        types = {v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info)}
        return {each.name: (each.data_type, tuple(each.dims)) for each in graph.initializer} | {
            name: (own.elem_type, tuple(dim.dim_value for dim in own.shape.dim))
            for name, own in types.items()
            if own.HasField("shape") and all(dim.HasField("dim_value") for dim in own.shape.dim)
        }

    def needed(self, nodes: Sequence[NodeProto], shown: Iterable[str] = ()) -> list[NodeProto]:
        """Those that lead to an output, or to one of the tensors `shown`."""
        return _leading_to(nodes, {*self.outputs, *shown})

    def to_model(
        self, nodes: Sequence[NodeProto] | None = None, shown: Sequence[str] = ()
    ) -> onnx.ModelProto:
        """The tensors `shown` become outputs, after the model's own."""
        outputs = [*self._results, *map(helper.make_empty_tensor_value_info, shown)]
        return self._build(self.needed(nodes or self.nodes, shown), self.inputs, outputs)

    def between(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        """The part that computes some of its tensors from others."""
        given = {each.name for each in inputs}
        others = [node for node in self.nodes if given.isdisjoint(node.output)]
        return self._build(_leading_to(others, {each.name for each in outputs}), inputs, outputs)

    def split_at_stem(self) -> list[onnx.ModelProto]:
        """Models to run one after the other: the stem, if there is one, and the rest."""
        if not (stem := self.stem()):
            return [self.to_model()]
        cut = [helper.make_tensor_value_info(stem[-1].output[0], onnx.TensorProto.FLOAT, None)]
        # A class token is repeated for the batch, so its shape follows from a tensor's values.
        first = onnx.shape_inference.infer_shapes(self.between(self.inputs, cut), data_prop=True)
        return [first, self.between(first.graph.output, self._results)]

    def _build(
        self,
        kept: Sequence[NodeProto],
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
    ) -> onnx.ModelProto:
        needed = {name for node in kept for name in all_inputs(node)} - {i.name for i in inputs}
        constants = [
            numpy_helper.from_array(value, name)
            for name, value in self.constants.items()
            if name in needed
        ]
        graph = helper.make_graph(kept, "member", inputs, outputs, constants)
        return helper.make_model(
            graph,
            ir_version=max(7, self._model.ir_version),
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )


def _leading_to(nodes: Sequence[NodeProto], wanted: set[str]) -> list[NodeProto]:
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(all_inputs(node))
            kept.append(node)
    return kept[::-1]


def all_inputs(node: NodeProto) -> Iterator[str]:
    """A branch or a loop reads outer tensors without listing them."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from all_inputs(inner)


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def load_graph(path: Path) -> Graph:
    return Graph(onnx.load(path, "protobuf"))


def normalising_model(preprocessing: Preprocessing) -> onnx.ModelProto:
    """`preprocessing.normalise` in ONNX, from `pixels` to `image`."""
    nodes = [
        helper.make_node("Cast", ["pixels"], ["levels"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Transpose", ["levels"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Mul", ["planes", "scale"], ["scaled"]),
        helper.make_node("Add", ["scaled", "shift"], ["image"]),
    ]
    terms = map(
        numpy_helper.from_array,
        preprocessing.scale_and_shift[..., None, None],
        ("scale", "shift"),
        strict=True,
    )
    value, size = helper.make_tensor_value_info, [preprocessing.height, preprocessing.width]
    pixels = value("pixels", onnx.TensorProto.UINT8, ["batch", *size, 3])
    image = value("image", onnx.TensorProto.FLOAT, ["batch", 3, *size])
    graph = helper.make_graph(nodes, "normalise", [pixels], [image], list(terms))
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
