"""From an ONNX member to an FX graph, with each run of elementwise steps compiled to one kernel.

Only those runs are compiled, and each kind of run once. Compiling whole networks would fuse no
more, and would take minutes for every member that has its own activations.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import NodeProto, helper
from torch import Tensor, fx
from torch.fx.experimental import _config as shape_config

from polyvote.common.errors import EngineError
from polyvote.engines.gpu.stem import split_after_stem
from polyvote.engines.torch_backend.operators import ELEMENTWISE, OTHERS
from polyvote.engines.torch_backend.rewriting import defer_biases, fuse_relus
from polyvote.models.graph import Graph

# Otherwise sizes that happen to be equal at first are compiled as if they always were.
shape_config.use_duck_shape = False

# An operator, its attributes, and where its inputs stand among the values so far.
_Step = tuple[str, tuple[tuple[str, Any], ...], tuple[int | None, ...]]


def translate(path: Path, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    """A network that takes float32 images. Its stem stays in float32, whatever the `dtype`."""
    if dtype == torch.float32:
        return _translate(onnx.load(path, "protobuf"), device, dtype)
    stem, body = split_after_stem(path)
    body.graph.value_info.extend(body.graph.input)  # a shortcut is fused only if its shape is known
    first = [] if stem is None else [_translate(stem, device, torch.float32)]
    return torch.nn.Sequential(*first, _translate(body, device, dtype))


def _translate(model: onnx.ModelProto, device: torch.device, dtype: torch.dtype) -> fx.GraphModule:
    source = Graph(model)
    source.nodes = source.needed(source.nodes)
    if unknown := {node.op_type for node in source.nodes} - ELEMENTWISE.keys() - OTHERS.keys():
        raise EngineError(f"it has no translation of {', '.join(sorted(unknown))}")
    fuse_relus(source)
    defer_biases(source)
    module, graph, readers = torch.nn.Module(), fx.Graph(), source.readers()
    images = graph.call_method("to", (graph.placeholder("images"), dtype))
    values: dict[str, Any] = {source.inputs[0].name: images, "": None}
    buffers = (f"constant{number}" for number in itertools.count())

    def argument(name: str, dtype: torch.dtype) -> Any:
        if name in values:
            return values[name]
        if (constant := source.constants[name]).dtype.kind != "f":
            return constant.tolist()
        tensor = torch.tensor(constant, dtype=dtype, device=device)
        if tensor.dim() == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        module.register_buffer(buffer := next(buffers), tensor)
        return graph.get_attr(buffer)

    for elementwise, group in itertools.groupby(source.nodes, lambda n: n.op_type in ELEMENTWISE):
        nodes = list(group)
        if not elementwise:
            for node in nodes:
                arguments = tuple(argument(name, dtype) for name in node.input)
                call = graph.call_function(OTHERS[node.op_type], arguments, _attributes(node))
                values[node.output[0]] = call
            continue
        made = [node.output[0] for node in nodes]
        taken = [*dict.fromkeys(n for node in nodes for n in node.input if n and n not in made)]
        kept = [
            name
            for name in made
            if name in source.outputs or any(n.output[0] not in made for n in readers[name])
        ]
        # Coefficients stay in float32, as does the arithmetic inside a fused kernel.
        arguments = tuple(argument(name, torch.float32) for name in taken)
        call = graph.call_function(_kernel_for(nodes, taken, kept, dtype, device), arguments)
        values |= {name: fx.Proxy(call)[index].node for index, name in enumerate(kept)}  # type: ignore[index]
    graph.output(values[source.outputs[0]])
    return fx.GraphModule(module, graph)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _kernel_for(
    nodes: Sequence[NodeProto],
    taken: Sequence[str],
    kept: Sequence[str],
    dtype: torch.dtype,
    device: torch.device,
) -> Callable[..., tuple[Tensor, ...]]:
    place = {name: n for n, name in enumerate([*taken, *(node.output[0] for node in nodes)])}
    steps = tuple(
        (node.op_type, tuple(_attributes(node).items()), tuple(map(place.get, node.input)))
        for node in nodes
    )
    return _compiled(len(taken), steps, tuple(place[name] for name in kept), dtype, device)


@functools.cache
def _compiled(
    inputs: int,
    steps: tuple[_Step, ...],
    outputs: tuple[int, ...],
    dtype: torch.dtype,
    _device: torch.device,
) -> Callable[..., tuple[Tensor, ...]]:
    """Once for each device, since PyTorch gives up on a function that it has often recompiled."""
    graph = fx.Graph()
    values = [graph.placeholder(f"x{index}") for index in range(inputs)]
    for op_type, attributes, places in steps:
        arguments = tuple(None if place is None else values[place] for place in places)
        values.append(graph.call_function(ELEMENTWISE[op_type], arguments, dict(attributes)))
    graph.output(tuple(graph.call_method("to", (values[place], dtype)) for place in outputs))
    module = fx.GraphModule(torch.nn.Module(), graph)
    kernel = torch.compile(module.forward, dynamic=True)

    def fused(*tensors: Tensor) -> tuple[Tensor, ...]:
        return kernel(*tensors)  # type: ignore[no-any-return]

    return fused
