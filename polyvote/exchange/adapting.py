"""Rewrites a classifier to the one form that members have.

That is float32 RGB of shape [batch, 3, height, width] in, with any batch size, and a float32 score
for each class out. Only operators that have not changed since opset 9 are added.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper, version_converter

from polyvote.common.arrays import Floats, Probabilities
from polyvote.common.errors import ModelError
from polyvote.models.graph import Graph

_ELEMENT_TYPES = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_KEEPS_VALUES = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze"}
_SQUASHING, _WEIGHTED = {"HardSigmoid", "Sigmoid", "Softmax"}, {"Conv", "Gemm", "MatMul"}
_SCAN_OPSET = 9
_MOST_FIXED_IMAGES = 256


@dataclass(frozen=True)
class InputForm:
    name: str
    element_type: int
    channels_last: bool
    grey: bool
    batch: int | None
    """If it is fixed."""
    sides: dict[str, int]
    """The height and the width, where they are fixed."""
    bgr: bool = False

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Self:
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        if len(inputs) != 1:
            names = ", ".join(each.name[:40] for each in inputs[:5])
            raise ModelError(f"has {len(inputs)} inputs ({names}); it must take the image alone")
        tensor = inputs[0].type.tensor_type
        shape = [max(0, dim.dim_value) for dim in tensor.shape.dim]
        last = len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3)
        if len(shape) != 4 or not (last or shape[1] in (0, 1, 3)):
            raise ModelError(
                f"takes the shape {[each or 'any' for each in shape]}; it must take [batch, "
                "channels, height, width] or [batch, height, width, channels], with 1 or 3 channels"
            )
        if tensor.elem_type not in _ELEMENT_TYPES:
            kind = TensorProto.DataType.Name(tensor.elem_type).lower()
            raise ModelError(f"takes {kind}; export it for floating point or uint8")
        if shape[0] > _MOST_FIXED_IMAGES:
            raise ModelError(f"has a fixed batch size of {shape[0]}; export it with a free one")
        channels, *size = (shape[3], *shape[1:3]) if last else shape[1:]
        sides = {side: n for side, n in zip(("height", "width"), size, strict=True) if n}
        return cls(inputs[0].name, tensor.elem_type, last, channels == 1, shape[0] or None, sides)

    @property
    def oddities(self) -> list[str]:
        """How it differs from a member's input."""
        kind = helper.tensor_dtype_to_np_dtype(self.element_type).name
        differences = {
            "channels last": self.channels_last,
            "one grey channel": self.grey,
            "BGR order": self.bgr and not self.grey,
            f"{kind} input": self.element_type != TensorProto.FLOAT,
            f"a fixed batch size of {self.batch}": self.batch,
        }
        return [text for text, applies in differences.items() if applies]

    def arrange(self, image: Floats) -> NDArray[Any]:
        """What the original takes for one normalised image, worked out apart from the graph."""
        planes = (
            np.tensordot(_LUMA, image, 1)[None] if self.grey else image[:: -1 if self.bgr else 1]
        )
        planes = planes.transpose(1, 2, 0) if self.channels_last else planes
        planes = planes.round() if self.element_type == TensorProto.UINT8 else planes
        dtype = helper.tensor_dtype_to_np_dtype(self.element_type)
        return np.stack([planes] * (self.batch or 1)).astype(dtype)


@dataclass(frozen=True)
class OutputForm:
    name: str
    position: int
    element_type: int
    sigmoid: str | None
    """The output of the sigmoid that it ends in."""
    chances: bool
    """Whether it gives probabilities in another way, such as a sigmoid that is then rounded."""
    single: bool
    """Whether one value stands for two classes, as the chance of the second."""

    @classmethod
    def of(cls, model: onnx.ModelProto, rows: Sequence[Any], classes: int) -> Self:
        """`rows` has what each output gave for one image."""
        outputs, graph = model.graph.output, Graph(model, opset=0, outputs=0)
        sizes = [np.size(x) if np.asarray(x).dtype.kind == "f" else 0 for x in rows]
        wanted = 1 if classes == 2 and classes not in sizes else classes
        if not (fitting := [n for n, size in enumerate(sizes) if size == wanted]):
            found = " and ".join(f"{size:,}" for size in sizes[:5] if size) or "no"
            raise ModelError(f"gives {found} scores for an image, but has {classes} labels")
        # Features may be as many as the classes, but they lead to the scores.
        earlier = {
            name
            for node in graph.needed(graph.nodes, [outputs[n].name for n in fitting])
            if node.op_type in _WEIGHTED
            for name in node.input
        }
        position = min(fitting, key=lambda n: outputs[n].name in earlier)
        writers = {name: node for node in graph.nodes for name in node.output}
        last = writers.get(outputs[position].name)
        while last and last.op_type in _KEEPS_VALUES:
            last = writers.get(last.input[0])
        sigmoid = last.output[0] if last and last.op_type == "Sigmoid" else None
        while last and last.op_type not in _SQUASHING | _WEIGHTED:
            last = next((writers[name] for name in last.input if name in writers), None)
        values, squashed = np.asarray(rows[position]), last and last.op_type in _SQUASHING
        chances = bool(squashed and not sigmoid and values.min() >= 0 and values.max() <= 1)
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        return cls(outputs[position].name, position, kind, sigmoid, chances, single=wanted == 1)

    @property
    def oddities(self) -> list[str]:
        kind = helper.tensor_dtype_to_np_dtype(self.element_type).name
        differences = {
            f"its scores in the output {self.name[:40]!r}": self.position,
            f"{kind} output": self.element_type != TensorProto.FLOAT,
            "a final sigmoid": self.sigmoid,
            "one score, for the second label": self.single,
        }
        return [text for text, applies in differences.items() if applies]

    def as_original(self, adapted: Floats) -> Probabilities:
        """What the original must have given, if the adapted model gave this, [images, classes]."""
        scores = adapted[:, -1:] if self.single else adapted
        return (1 + np.tanh(scores / 2.0)) / 2 if self.sigmoid else scores.astype(float)


class _Builder:
    """Appends nodes, each of which reads the one before it."""

    def __init__(self, graph: onnx.GraphProto, start: str) -> None:
        self._graph, self.last = graph, start
        self.nodes: list[NodeProto] = []

    def add(self, op_type: str, *others: Any, output: str = "", **attributes: Any) -> None:
        inputs = [each if isinstance(each, str) else self._constant(each) for each in others]
        output = output or f"polyvote/{op_type}/{self.last}"
        self.nodes.append(helper.make_node(op_type, [self.last, *inputs], [output], **attributes))
        self.last = output

    def _constant(self, value: NDArray[Any]) -> str:
        name = f"polyvote/adapter{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def adapt(
    original: onnx.ModelProto, takes: InputForm, gives: OutputForm, height: int, width: int
) -> onnx.ModelProto:
    """A fixed batch size is freed by letting each reshape keep the batch's size.

    That does not suit every model, so the result must be checked. `one_at_a_time` always works.
    """
    model = _with_ends(original, takes, gives, height, width)
    if takes.batch:
        shapes = Graph(model, opset=0).constants
        for node in (each for each in model.graph.node if each.op_type == "Reshape"):
            shape = shapes.get(node.input[-1], np.zeros(0))
            if shape.ndim == 1 and shape[:1].tolist() == [takes.batch]:
                node.input[1] = f"polyvote/shape{len(model.graph.initializer)}"
                freed = numpy_helper.from_array(np.array([0, *shape[1:]], np.int64), node.input[1])
                model.graph.initializer.append(freed)
                node.ClearField("attribute")
    return model


def one_at_a_time(
    original: onnx.ModelProto, takes: InputForm, gives: OutputForm, height: int, width: int
) -> onnx.ModelProto:
    """Runs a model of a fixed batch size in a loop over the images."""
    if any(not each.domain and each.version < _SCAN_OPSET for each in original.opset_import):
        original = version_converter.convert_version(original, _SCAN_OPSET)
    model = _with_ends(original, takes, gives, height, width)
    graph = model.graph
    before, after = _Builder(graph, "polyvote/one"), _Builder(graph, graph.output[0].name)
    before.add("Reshape", np.array([1, 3, height, width], np.int64))
    before.add("Tile", np.array([takes.batch, 1, 1, 1], np.int64), output=graph.input[0].name)
    after.add("Gather", np.array(0, np.int64), axis=0)
    one = helper.make_tensor_value_info("polyvote/one", TensorProto.FLOAT, [3, height, width])
    row = helper.make_tensor_value_info(after.last, TensorProto.FLOAT, [None])
    body = helper.make_graph([*before.nodes, *graph.node, *after.nodes], "one", [one], [row])
    graph.input[0].name, graph.output[0].name = "polyvote/images", "polyvote/all"
    ends = [graph.input[0].name], [graph.output[0].name]
    del graph.node[:]
    graph.node.append(helper.make_node("Scan", *ends, body=body, num_scan_inputs=1))
    return model


def _with_ends(
    original: onnx.ModelProto, takes: InputForm, gives: OutputForm, height: int, width: int
) -> onnx.ModelProto:
    model = copy.deepcopy(original)
    graph, model.ir_version = model.graph, max(7, model.ir_version)
    before, after = _Builder(graph, "polyvote/image"), _Builder(graph, gives.name)
    if takes.grey:
        before.add("Conv", _LUMA.reshape(1, 3, 1, 1))
    elif takes.bgr:
        before.add("Gather", np.array([2, 1, 0], np.int64), axis=1)
    if takes.channels_last:
        before.add("Transpose", perm=[0, 2, 3, 1])
    if takes.element_type == TensorProto.UINT8:
        before.add("Add", np.float32(0.5))  # a cast rounds down
    _cast(before, TensorProto.FLOAT, takes.element_type, takes.name)
    _cast(after, gives.element_type, TensorProto.FLOAT)
    after.add("Flatten")
    if gives.single:
        after.add("MatMul", np.array([[-gives.chances, 1]], np.float32))
        after.add("Add", np.array([gives.chances, 0], np.float32))
    for node in graph.node:
        if gives.sigmoid in node.output:
            node.op_type = "Identity"  # a softmax of its inputs is the sigmoids' odds, normalised

    nodes = [*before.nodes, *map(copy.deepcopy, graph.node), *after.nodes]
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    describe = helper.make_tensor_value_info
    graph.input.append(describe("polyvote/image", TensorProto.FLOAT, ["batch", 3, height, width]))
    graph.output.append(describe(after.last, TensorProto.FLOAT, ["batch", None]))
    return model


def _cast(builder: _Builder, source: int, target: int, output: str = "") -> None:
    if source == target:
        builder.add("Identity", output=output)
    else:
        builder.add("Cast", to=target, output=output)
