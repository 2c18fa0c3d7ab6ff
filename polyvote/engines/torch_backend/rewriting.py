"""Rearranges a network so that little is left to do between its convolutions."""

from collections.abc import Iterator

from onnx import NodeProto, helper

from polyvote.engines.torch_backend.operators import ELEMENTWISE
from polyvote.models.graph import Graph


def fuse_relus(graph: Graph) -> None:
    """cuDNN runs a convolution, its bias, a shortcut and a ReLU as one kernel."""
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


def defer_biases(graph: Graph) -> None:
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
