"""Finds the leading layers that members have in common, so that those can be computed once.

Every tensor gets a hash of all that it is computed from, so names do not matter. Tensors that occur
in the same set of members form one part, and what is left of each member is a part too.
"""

import hashlib
import math
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import onnx
from onnx import NodeProto, TensorProto, helper

from polyvote.common.concurrency import map_ahead
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.graph import Graph, all_inputs

# Multiplications an image. Below this, a call of its own costs more than sharing saves.
MIN_WORK = 5_000_000
_WEIGHTED = {"Conv", "Gemm", "MatMul"}
_PASSED_TYPES = {TensorProto.FLOAT, TensorProto.UINT8}

Source = Callable[[], onnx.ModelProto]


@dataclass(frozen=True)
class Tensor:
    """One that a shared part hands on."""

    key: str
    shape: tuple[int, ...]
    """For one image."""
    element_type: int


@dataclass(frozen=True)
class Part:
    key: str
    """The same exactly for the same layers between the same tensors."""
    members: tuple[int, ...]
    """Those that need it, by their position among the sources."""
    reads: tuple[Preprocessing | Tensor, ...]
    """A preprocessing stands for the image."""
    writes: tuple[Tensor, ...]
    """None for the rest of a member, which ends in the member's own output."""
    source: Source


def find_parts(sources: Sequence[Source], preprocessing: Preprocessing) -> list[Part]:
    """In an order in which they can run. A member that shares nothing is left out."""
    outlines = list(map_ahead(partial(_Outline, preprocessing=preprocessing), sources))
    owners: dict[str, tuple[int, ...]] = defaultdict(tuple)
    for member, outline in enumerate(outlines):
        for key in set(outline.keys.values()):
            owners[key] += (member,)
    groups = _worth_sharing(outlines, owners)
    offered = {
        key: tensor
        for outline in reversed(outlines)
        for key, tensor in outline.tensors.items()
        if owners[key] in groups
    }

    rests = [outline.cut([outline.output], offered) for outline in outlines] if groups else []
    parts = [
        outline.part((member,), reads, ())
        for member, (outline, reads) in enumerate(zip(outlines, rests, strict=False))
        if any(isinstance(each, Tensor) for each in reads)
    ]
    # The fewer members have a part, the later it comes, so its readers are known by now.
    for group in sorted(groups, key=lambda group: (len(group), group)):
        users = [(tensor, part) for part in parts for tensor in part.reads]
        wanted = [
            (t, part) for t, part in users if isinstance(t, Tensor) and owners[t.key] == group
        ]
        if writes := tuple(dict.fromkeys(tensor for tensor, _ in wanted)):
            earlier = {key: each for key, each in offered.items() if owners[key] != group}
            reads = outlines[group[0]].cut([tensor.key for tensor in writes], earlier)
            members = tuple(sorted({member for _, part in wanted for member in part.members}))
            parts.insert(0, outlines[group[0]].part(members, reads, writes))
    return parts


def _worth_sharing(
    outlines: Sequence[_Outline], owners: Mapping[str, tuple[int, ...]]
) -> set[tuple[int, ...]]:
    """A lone layer does not count: it may be the stem, which reduced precisions treat apart."""
    work: Counter[tuple[int, ...]] = Counter()
    layers: Counter[tuple[int, ...]] = Counter()
    for key, amount in {k: n for outline in outlines for k, n in outline.work.items()}.items():
        work[owners[key]] += amount
        layers[owners[key]] += 1
    return {
        group for group in work if min(len(group), layers[group]) > 1 and work[group] >= MIN_WORK
    }


class _Outline:
    """What is known of a member's tensors. It holds no weights, so many fit in memory."""

    def __init__(self, source: Source, preprocessing: Preprocessing) -> None:
        self._source, self._preprocessing = source, preprocessing
        graph = Graph(model := source(), opset=0)
        nodes = graph.needed(graph.nodes)
        self.keys = _hash_tensors(model, graph, nodes, repr(preprocessing))
        self._names = {key: name for name, key in self.keys.items()}
        self._image, self.output = self.keys[graph.inputs[0].name], self.keys[graph.outputs[0]]
        self._inputs = {
            self.keys[output]: [self.keys[name] for name in all_inputs(node) if name in self.keys]
            for node in nodes
            for output in filter(None, node.output)
        }
        size = preprocessing.height, preprocessing.width
        one, two = (graph.static_types((images, 3, *size)) for images in (1, 2))
        self.tensors: dict[str, Tensor] = {}
        # An engine runs a layer in int8 only if it is given the levels, and not their values.
        for node in (n for n in nodes if len(n.output) == 1 and n.op_type != "DequantizeLinear"):
            kind, shape = one.get(name := node.output[0], (0, ()))
            by_image = shape[:1] == (1,) and two.get(name) == (kind, (2, *shape[1:]))
            if by_image and kind in _PASSED_TYPES:
                self.tensors[self.keys[name]] = Tensor(self.keys[name], shape[1:], kind)
        self.work = {
            self.keys[node.output[0]]: _multiplications(node, one)
            for node in nodes
            if node.op_type in _WEIGHTED
        }

    def cut(
        self, ends: Iterable[str], offered: Mapping[str, Tensor]
    ) -> tuple[Preprocessing | Tensor, ...]:
        """What must be read to compute the `ends`, going back no further than what is offered."""
        reads: dict[str, Preprocessing | Tensor] = {}
        waiting, seen = [key for end in ends for key in self._inputs.get(end, ())], set()
        while waiting:
            if (key := waiting.pop()) in seen:
                continue
            seen.add(key)
            if key == self._image or key in offered:
                reads[key] = offered.get(key, self._preprocessing)
            else:
                waiting += self._inputs.get(key, ())
        return tuple(reads[key] for key in sorted(reads))

    def part(
        self,
        members: tuple[int, ...],
        reads: tuple[Preprocessing | Tensor, ...],
        writes: tuple[Tensor, ...],
    ) -> Part:
        key = _hash(repr((reads, writes or self.output)).encode())
        return Part(key, members, reads, writes, partial(self._extract, reads, writes))

    def _extract(
        self, reads: Sequence[Preprocessing | Tensor], writes: Sequence[Tensor]
    ) -> onnx.ModelProto:
        graph = Graph(model := self._source(), opset=0)

        def describe(tensor: Preprocessing | Tensor) -> onnx.ValueInfoProto:
            if isinstance(tensor, Preprocessing):
                return graph.inputs[0]
            shape: list[str | int] = ["batch", *tensor.shape]
            return helper.make_tensor_value_info(
                self._names[tensor.key], tensor.element_type, shape
            )

        # A member may compute one tensor twice, under two names.
        given = {tensor.key for tensor in reads if isinstance(tensor, Tensor)}
        for node in graph.nodes:
            node.input[:] = [
                self._names[self.keys[name]] if self.keys.get(name) in given else name
                for name in node.input
            ]
        outputs = [*map(describe, writes)] or [model.graph.output[0]]
        return graph.between([*map(describe, reads)], outputs)


def _hash_tensors(
    model: onnx.ModelProto, graph: Graph, nodes: Sequence[NodeProto], image: str
) -> dict[str, str]:
    """By name."""
    definitions = (*model.opset_import, *model.functions)
    meaning = _hash(*(each.SerializeToString() for each in definitions))
    if model.graph.sparse_initializer:  # `Graph` does not read these, so nothing may match
        meaning = uuid.uuid4().hex
    keys = {graph.inputs[0].name: _hash(image.encode())}
    for name, value in graph.constants.items():
        content = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
        keys[name] = _hash(repr((value.dtype, value.shape)).encode(), content)
    for node in nodes:
        # An optional input that is left out has no name, and a branch has names of its own.
        inputs = [keys.get(name, "") for name in all_inputs(node)]
        settings = sorted(each.SerializeToString() for each in node.attribute)
        own = repr((meaning, node.domain, node.op_type, inputs, len(node.output))).encode()
        key = _hash(own, *settings)
        keys |= {name: f"{key}/{number}" for number, name in enumerate(node.output) if name}
    return keys


def _hash(*pieces: bytes) -> str:
    found = hashlib.sha256()
    for piece in pieces:
        found.update(piece)
    return found.hexdigest()


def _multiplications(node: NodeProto, types: Mapping[str, tuple[int, tuple[int, ...]]]) -> int:
    left, right, result = (
        types.get(name, (0, (0,)))[1] for name in (*node.input[:2], *node.output)
    )
    return math.prod(result) * math.prod(right[1:] if node.op_type == "Conv" else left[-1:])
