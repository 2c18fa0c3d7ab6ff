"""From an ONNX member to an FX graph, with each run of elementwise steps compiled to one kernel.

Only those runs are compiled, and each kind of run once. Compiling whole networks would fuse no
more, and would take minutes for every member that has its own activations.
First the graph is rearranged, so that little is left to do between its convolutions.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from onnx import NodeProto, helper
from torch import Tensor, fx
from torch.fx.experimental import _config as shape_config

from polyvote.common.errors import EngineError
from polyvote.engines.interface import ModelSpec
from polyvote.engines.torch_backend.operators import ELEMENTWISE, OTHERS
from polyvote.models.graph import Graph, attributes

# Otherwise sizes that happen to be equal at first are compiled as if they always were.
shape_config.use_duck_shape = False

_ATTENTION = ["MatMul", "Mul", "Softmax", "MatMul"]

Network = Callable[..., tuple[Tensor, ...]]

# An operator, its attributes, and where its inputs stand among the values so far.
_Step = tuple[str, tuple[tuple[str, Any], ...], tuple[int | None, ...]]


def translate(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Network:
    """It takes float32 images. Its stem stays in float32, whatever the `dtype`."""
    stem, body = (None, spec.load()) if dtype == torch.float32 else spec.split_at_stem()
    rest = _translate(Graph(body, outputs=spec.output_count), device, dtype)
    if stem is None:
        return rest
    first = _translate(Graph(stem), device, torch.float32)
    return lambda images: rest(*first(images))


def _translate(onnx_graph: Graph, device: torch.device, dtype: torch.dtype) -> fx.GraphModule:
    onnx_graph.nodes = onnx_graph.needed(onnx_graph.nodes)
    if unknown := {node.op_type for node in onnx_graph.nodes} - ELEMENTWISE.keys() - OTHERS.keys():
        raise EngineError(f"it has no translation of {', '.join(sorted(unknown))}")
    _fuse_relus(onnx_graph)
    _fuse_attention(onnx_graph)
    _defer_biases(onnx_graph)
    squares = onnx_graph.squares()
    module, graph, readers = torch.nn.Module(), fx.Graph(), onnx_graph.readers()
    given = {each.name: graph.placeholder(f"input{n}") for n, each in enumerate(onnx_graph.inputs)}
    values: dict[str, Any] = {
        name: graph.call_method("to", (x, dtype)) for name, x in given.items()
    }
    values[""] = None
    buffers = (f"constant{number}" for number in itertools.count())

    def argument(name: str, dtype: torch.dtype) -> Any:
        if name in values:
            return values[name]
        if (constant := onnx_graph.constants[name]).dtype.kind != "f":
            return constant.tolist()
        tensor = torch.tensor(constant, dtype=dtype, device=device)
        if tensor.dim() == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        module.register_buffer(buffer := next(buffers), tensor)
        return graph.get_attr(buffer)

    for elementwise, group in itertools.groupby(
        onnx_graph.nodes, lambda n: n.op_type in ELEMENTWISE
    ):
        nodes = list(group)
        if not elementwise:
            for node in nodes:
                arguments = tuple(argument(name, dtype) for name in node.input)
                call = graph.call_function(OTHERS[node.op_type], arguments, attributes(node))
                values[node.output[0]] = call
            continue
        produced = [node.output[0] for node in nodes]
        inputs = [
            *dict.fromkeys(n for node in nodes for n in node.input if n and n not in produced)
        ]
        outputs = [
            name
            for name in produced
            if name in onnx_graph.outputs or any(n.output[0] not in produced for n in readers[name])
        ]
        # Coefficients stay in float32, as does the arithmetic inside a fused kernel.
        arguments = tuple(argument(name, torch.float32) for name in inputs)
        dtypes = {name: torch.float32 if name in squares else dtype for name in outputs}
        call = graph.call_function(_kernel_for(nodes, inputs, dtypes, device), arguments)
        values |= {name: fx.Proxy(call)[index].node for index, name in enumerate(outputs)}  # type: ignore[index]
    graph.output(tuple(values[name] for name in onnx_graph.outputs))
    return fx.GraphModule(module, graph)


def _kernel_for(
    nodes: Sequence[NodeProto],
    inputs: Sequence[str],
    outputs: Mapping[str, torch.dtype],
    device: torch.device,
) -> Callable[..., tuple[Tensor, ...]]:
    position = {name: n for n, name in enumerate([*inputs, *(node.output[0] for node in nodes)])}
    steps = tuple(
        (node.op_type, tuple(attributes(node).items()), tuple(map(position.get, node.input)))
        for node in nodes
    )
    results = tuple((position[name], dtype) for name, dtype in outputs.items())
    return _compiled(len(inputs), steps, results, device)


@functools.cache
def _compiled(
    inputs: int,
    steps: tuple[_Step, ...],
    outputs: tuple[tuple[int, torch.dtype], ...],
    _device: torch.device,
) -> Callable[..., tuple[Tensor, ...]]:
    """Once for each device, since PyTorch gives up on a function that it has often recompiled."""
    graph = fx.Graph()
    values = [graph.placeholder(f"x{index}") for index in range(inputs)]
    for op_type, options, positions in steps:
        arguments = tuple(None if position is None else values[position] for position in positions)
        values.append(graph.call_function(ELEMENTWISE[op_type], arguments, dict(options)))
    graph.output(tuple(graph.call_method("to", (values[n], dtype)) for n, dtype in outputs))
    module = fx.GraphModule(torch.nn.Module(), graph)
    kernel = torch.compile(module.forward, dynamic=True)

    def fused(*tensors: Tensor) -> tuple[Tensor, ...]:
        return kernel(*tensors)  # type: ignore[no-any-return]

    return fused


def _fuse_relus(graph: Graph) -> None:
    """cuDNN runs a convolution, its bias, a shortcut and a ReLU as one kernel."""
    if not any(node.op_type == "Relu" for node in graph.nodes):
        return  # working out the shapes copies all the weights
    readers, shapes = graph.readers(), graph.shapes()

    def only_reader(node: NodeProto, op_type: str) -> NodeProto | None:
        found = readers[node.output[0]]
        alone = len(found) == 1 and node.output[0] not in graph.outputs
        return found[0] if alone and found[0].op_type == op_type else None

    fused: dict[str, NodeProto] = {}
    for convolution in filter(graph.is_dense_convolution, graph.nodes):
        add = only_reader(convolution, "Add")
        shortcut = [name for name in add.input if name != convolution.output[0]] if add else []
        fits = all(shapes.get(name, 0) == shapes.get(convolution.output[0]) for name in shortcut)
        if fits and (relu := only_reader(add or convolution, "Relu")):
            inputs = [*convolution.input[:2], graph.add(graph.weights(convolution)[1]), *shortcut]
            node = helper.make_node("ConvAddRelu" if add else "ConvRelu", inputs, relu.output)
            node.attribute.extend(convolution.attribute)
            fused.setdefault(relu.output[0], node)
    graph.nodes = graph.needed([fused.get(node.output[0], node) for node in graph.nodes])


def _fuse_attention(graph: Graph) -> None:
    """PyTorch has kernels for it that never store the scores."""
    writers = {node.output[0]: node for node in graph.nodes}

    def fused(last: NodeProto) -> NodeProto:
        chain = [last]
        while len(chain) < len(_ATTENTION) and (before := writers.get(chain[-1].input[0])):
            chain.append(before)
        if [node.op_type for node in reversed(chain)] != _ATTENTION:
            return last
        _, softmax, scaling, scores = chain
        scale = graph.constants.get(scaling.input[1])
        if scale is None or scale.size != 1 or attributes(softmax).get("axis", -1) != -1:
            return last
        inputs = [*scores.input, last.input[1]]
        return helper.make_node("ScaledAttention", inputs, last.output, scale=scale.item())

    graph.nodes = graph.needed([fused(node) for node in graph.nodes])


def _defer_biases(graph: Graph) -> None:
    """A bias costs a pass of its own, unless it joins the elementwise steps that follow."""
    readers = graph.readers()
    waiting: dict[str, NodeProto] = {}

    def rearranged() -> Iterator[NodeProto]:
        for node in graph.nodes:
            yield from (waiting.pop(name) for name in node.input if name in waiting)
            name = node.output[0]
            joins = readers[name] and readers[name][0].op_type in ELEMENTWISE
            if joins and graph.is_dense_convolution(node) and len(node.input) == 3:
                bias = graph.add(graph.constants[node.input.pop()][:, None, None])
                node.output[0] = f"{name}/unbiased"
                waiting[name] = helper.make_node("Add", [node.output[0], bias], [name])
            yield node

    graph.nodes = list(rearranged())
