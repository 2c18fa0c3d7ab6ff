"""How much arithmetic a member takes."""

import math

from polyvote.models.graph import Graph


def count_operations(model):
    """Multiplications and additions in the convolutions, for one image."""
    graph = Graph(model, outputs=len(model.graph.output))
    shapes, convolutions = graph.shapes(), (node for node in graph.nodes if node.op_type == "Conv")
    return sum(
        2 * graph.constants[node.input[1]].size * math.prod(shapes[node.output[0]][2:])
        for node in convolutions
    )
