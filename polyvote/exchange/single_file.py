"""A whole version as one ONNX model, from uint8 pixels to fused probabilities."""

import json
from collections.abc import Callable

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, compose, helper, numpy_helper

from polyvote.common.errors import InvalidInputError
from polyvote.ensembling.fusion import Fusion
from polyvote.exchange.model_card import model_card
from polyvote.models.graph import Graph, normalising_model
from polyvote.models.manifest import Bundle, Manifest

_OPSET = 17
_MOST_BYTES = 2_100_000_000  # of one protobuf message, with room for the graph


def merge(bundle: Bundle) -> onnx.ModelProto:
    manifest = bundle.manifest.without_student()
    paths = [bundle.files[member.sha256] for member in manifest.members]
    if (rule := manifest.fusion.rule) not in _RULES:
        raise InvalidInputError(
            f"one ONNX file cannot hold the fusion rule {rule}, only {', '.join(_RULES)}; export a "
            "folder, or import that again with another --fusion"
        )
    bundle.verify()
    if (size := sum(path.stat().st_size for path in paths)) > _MOST_BYTES:
        raise InvalidInputError(
            f"the members take {size / 1e9:.1f} GB, and one ONNX file holds 2.1; export a folder, "
            "or prune them with `polyvote optimize --max-members`"
        )
    models = [onnx.load(path, "protobuf") for path in paths]
    opset = max(_OPSET, *(o.version for m in models for o in m.opset_import if not o.domain))
    whole = helper.make_model(helper.make_graph([], manifest.name, [], []), ir_version=10)
    graph, domains = whole.graph, {}

    def include(model: onnx.ModelProto, prefix: str, source: str) -> str:
        part = compose.add_prefix(Graph(model, opset).to_model(), f"{prefix}/")
        graph.node.append(helper.make_node("Identity", [source], [part.graph.input[0].name]))
        graph.node.extend(part.graph.node)
        graph.initializer.extend(part.graph.initializer)
        whole.functions.extend(part.functions)
        domains.update({each.domain: each.version for each in part.opset_import})
        return part.graph.output[0].name

    apply = _Nodes(graph)
    preprocessings = list(dict.fromkeys(member.preprocessing for member in manifest.members))
    images = {}
    inputs: dict[str, str] = {}
    for number, preprocessing in enumerate(preprocessings):
        # Members that differ only in how they normalise share their pixels.
        reading = preprocessing.model_dump_json(exclude={"mean", "std"})
        if reading not in inputs:
            inputs[reading] = f"pixels{len(inputs) + 1}" if inputs else "pixels"
            shape = "batch", preprocessing.height, preprocessing.width, 3
            graph.input.append(
                helper.make_tensor_value_info(inputs[reading], TensorProto.UINT8, shape)
            )
        images[preprocessing] = include(
            normalising_model(preprocessing), f"normalise/{number}", inputs[reading]
        )
    votes = []
    for member in manifest.members:
        raw = include(models.pop(0), f"members/{member.name}", images[member.preprocessing])
        flat = apply("Cast", apply("Flatten", raw), to=TensorProto.FLOAT)
        columns = np.array([member.labels.index(label) for label in manifest.labels])
        ordered = apply("Gather", flat, columns, axis=1)
        votes.append(
            apply("Softmax", ordered) if member.output == "logits" else apply.normalised(ordered)
        )
    fused, winners = _RULES[rule](apply, votes, manifest.fusion, len(manifest.labels))
    if point := manifest.operating_point:
        column = np.array([manifest.labels.index(point.label)])
        belief, threshold = apply("Gather", fused, column, axis=1), np.float32(point.threshold)
        reached = apply("GreaterOrEqual", belief, np.array(threshold))
        its_own = np.arange(len(manifest.labels)) == column
        winners = apply("Where", reached, its_own.astype(np.float32), winners)
    if fitted := manifest.calibration_for(rule, "full"):
        fused = apply.normalised(apply("Pow", fused, np.array(1 / fitted.temperature, np.float32)))
    for name, source, kind, more_axes in (
        ("probabilities", fused, TensorProto.FLOAT, [len(manifest.labels)]),
        ("label", apply("ArgMax", winners, axis=1, keepdims=0), TensorProto.INT64, []),
    ):
        graph.node.append(helper.make_node("Identity", [source], [name]))
        graph.output.append(helper.make_tensor_value_info(name, kind, ("batch", *more_axes)))
    del whole.opset_import[:]
    whole.opset_import.extend(helper.make_opsetid(*each) for each in domains.items())
    described = {name: json.loads(reading) for reading, name in inputs.items()}
    helper.set_model_props(
        whole, {"labels": json.dumps(manifest.labels), "inputs": json.dumps(described)}
    )
    whole.doc_string = model_card(_as_merged(manifest), single_file=True)
    return whole


def _as_merged(manifest: Manifest) -> Manifest:
    """What was measured in adaptive mode says nothing of all the members together."""
    manifest = manifest.model_copy(update={"detector": None})
    if manifest.mode == "full":
        return manifest
    return manifest.model_copy(update={"mode": "full", "metrics": {}})


class _Nodes:
    """Adds an operator to a graph, and returns the name of its first output."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph

    def __call__(self, op_type: str, *inputs: str | np.ndarray, **attributes: int) -> str:
        name = f"fusion/{len(self._graph.node)}"
        names = [each if isinstance(each, str) else f"{name}/{n}" for n, each in enumerate(inputs)]
        for each, given in zip(names, inputs, strict=True):
            if not isinstance(given, str):
                self._graph.initializer.append(numpy_helper.from_array(given, each))
        outputs = [name, f"{name}/indices"] if op_type == "TopK" else [name]
        self._graph.node.append(helper.make_node(op_type, names, outputs, **attributes))  # type: ignore[arg-type]
        return name

    def normalised(self, shares: str) -> str:
        return self("Div", shares, self("ReduceSum", shares, np.array([1])))

    def weighted(self, terms: list[str], weights: ArrayLike) -> list[str]:
        factors = np.asarray(weights, np.float32)
        return [self("Mul", term, np.array(f)) for term, f in zip(terms, factors, strict=True)]


# Each takes the members' probabilities, and gives the fused ones and scores that the label tops.


def _mean(apply: _Nodes, members: list[str], fusion: Fusion, classes: int) -> tuple[str, str]:
    return (fused := apply("Mean", *members)), fused


def _weighted(apply: _Nodes, members: list[str], fusion: Fusion, classes: int) -> tuple[str, str]:
    fused = apply.normalised(apply("Sum", *apply.weighted(members, fusion.weights or ())))
    return fused, fused


def _majority(apply: _Nodes, members: list[str], fusion: Fusion, classes: int) -> tuple[str, str]:
    ballots = [apply("Hardmax", members[n]) for n in fusion.ranking or range(len(members))]
    # Less than one vote, and most for the class that the best member voted for.
    tie_break = apply("Max", *apply.weighted(ballots, np.linspace(0.5, 0, len(ballots))))
    return apply("Mean", *members), apply("Sum", tie_break, *ballots)


def _ridge(apply: _Nodes, members: list[str], fusion: Fusion, classes: int) -> tuple[str, str]:
    scores = apply("Mean", *members)
    if not (fusion.ridge and fusion.ridge.coefficients):
        return scores, scores
    fitted = np.array(fusion.ridge.coefficients, np.float32).reshape(len(members), classes, -1)
    for member, own in zip(members, fitted, strict=True):
        term = apply("MatMul", member, own) if own.shape[1] > 1 else apply("Mul", member, own.T)
        scores = apply("Add", scores, term)
    # The nearest distribution, as in `fusion.ridge`.
    sums = apply("CumSum", apply("TopK", scores, np.array([classes])), np.array(1))
    excess = apply("Sub", sums, np.array(1, np.float32))
    shifts = apply("Div", excess, np.arange(1, classes + 1, dtype=np.float32))
    return apply("Relu", apply("Sub", scores, apply("TopK", shifts, np.array([1])))), scores


_RULES: dict[str, Callable[[_Nodes, list[str], Fusion, int], tuple[str, str]]] = {
    "mean": _mean,
    "weighted": _weighted,
    "majority": _majority,
    "ridge": _ridge,
}
