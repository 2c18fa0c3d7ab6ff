"""Cross-layer equalisation: evens out the channels' ranges, so that one 8-bit scale suits them all.

ReLU, addition and max-pooling let a positive factor through. So a channel can be scaled up in the
convolutions that write it and down in those that read it, and the network stays the same.
"""

from collections import defaultdict

import numpy as np

from polyvote.models.graph import Graph
from polyvote.training.quantising.qdq import ChannelStats

_LETS_FACTORS_THROUGH = {"Relu", "LeakyRelu", "PRelu", "MaxPool", "Add", "Identity"}
# What a channel gains, the weights that read it lose, so it is scaled only part of the way.
STRENGTH = 0.5
_LARGEST_FACTOR = 8


def equalise(graph: Graph, stats: dict[str, ChannelStats]) -> None:
    """Changes the graph, and `stats` to match."""
    writers = {name: node for node in graph.nodes for name in node.output}
    readers = graph.readers()
    for stream in _scaled_together(graph):
        sources = [writers.get(name) for name in stream]
        producers = [node for node in sources if node and graph.is_dense_convolution(node)]
        consumers = [
            n for name in stream for n in readers[name] if n.op_type not in _LETS_FACTORS_THROUGH
        ]
        through = [n for n in sources if n and n.op_type in _LETS_FACTORS_THROUGH]
        closed = len(producers) + len(through) == len(stream) and stream.isdisjoint(graph.outputs)
        watched = sorted(stream & stats.keys())
        if not (
            closed and watched and consumers and all(map(graph.is_dense_convolution, consumers))
        ):
            continue
        if len({len(graph.weights(node)[0]) for node in producers}) > 1:  # an addition broadcasts
            continue
        magnitude = np.max(
            [stats[name].magnitude / (stats[name].magnitude.max() or 1) for name in watched], 0
        )
        factors = np.maximum(magnitude, _LARGEST_FACTOR ** (-1 / STRENGTH)) ** -STRENGTH
        for node in producers:
            kernel, bias = graph.weights(node)
            graph.set_weights(node, kernel * factors[:, None, None, None], bias * factors)
        for node in consumers:
            kernel, bias = graph.weights(node)
            graph.set_weights(node, kernel / factors[:, None, None], bias)
        stats.update({name: stats[name].scaled(factors) for name in watched})


def _scaled_together(graph: Graph) -> list[set[str]]:
    """The sets of tensors that would have to share their factors."""
    groups: dict[str, set[str]] = defaultdict(set)
    for node in graph.nodes:
        if node.op_type in _LETS_FACTORS_THROUGH:
            joined = {node.output[0], *node.input[: 2 if node.op_type == "Add" else 1]}
            joined = joined.union(*(groups[name] for name in joined))
            groups.update(dict.fromkeys(joined, joined))
    return list({id(group): group for group in groups.values()}.values())
