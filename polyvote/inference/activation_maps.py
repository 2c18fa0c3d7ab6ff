"""Class activation maps (Zhou et al. 2016): where in an image the members saw the label.

The members are opened a second time for this, one after another, and closed again. So serving pays
nothing until someone asks, and then the memory of one member.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from PIL import Image

from polyvote.common.arrays import Floats, Pixels
from polyvote.common.errors import DamagedFileError, EngineError
from polyvote.common.files import hash_bytes
from polyvote.common.options import MOST_EXPLAINED
from polyvote.engines.onnx_runtime import library
from polyvote.images.preprocessing import Preprocessing
from polyvote.inference.replies import Explanation
from polyvote.models.graph import Graph
from polyvote.models.manifest import Bundle, Member

_MOST_CELLS = 32  # along a side
_COPIES = 4  # of a member's weights, while it is being opened
_WORKING_BYTES = 4 << 20
_RESHAPING = {"Identity", "Flatten", "Reshape", "Squeeze", "Dropout"}


class _Head(NamedTuple):
    features: str  # the tensor that is pooled
    weights: Floats  # [channels, classes]


def memory_needed(bundle: Bundle) -> int:
    """The most bytes that `explain` takes."""
    paths = (bundle.files[member.sha256] for member in _explained(bundle))
    largest = max((path.stat().st_size for path in paths if path.is_file()), default=0)
    return _COPIES * largest + _WORKING_BYTES


def explain(
    bundle: Bundle, images: Sequence[Mapping[Preprocessing, Pixels]], labels: Sequence[str]
) -> list[Explanation]:
    """For each image, the map of its label. A member that cannot give one is named in the note."""
    maps: dict[str, list[Floats]] = {}
    lacking = []
    for member in _explained(bundle):
        try:
            if (
                member.preprocessing.crop_share
                != bundle.manifest.members[0].preprocessing.crop_share
            ):
                raise EngineError("it sees another crop than the first member")
            views = [image[member.preprocessing] for image in images]
            maps[member.name] = _maps(member, bundle.files[member.sha256], views, labels)
        except (EngineError, DamagedFileError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            lacking.append(f"{member.name}: {cause}")
    note = "; ".join(lacking) or None
    return [
        Explanation(map=_fuse([each[index] for each in maps.values()]), members=[*maps], note=note)
        for index in range(len(images))
    ]


def _explained(bundle: Bundle) -> list[Member]:
    manifest = bundle.manifest
    return [manifest.members[index] for index in manifest.early_exit_rule.order[:MOST_EXPLAINED]]


def _fuse(maps: Sequence[Floats]) -> list[list[float]] | None:
    if not maps:
        return None
    height, width = np.minimum(np.max([each.shape for each in maps], axis=0), _MOST_CELLS)
    resized = (Image.fromarray(m).resize((width, height), Image.Resampling.BILINEAR) for m in maps)
    fused = np.mean([np.asarray(each) for each in resized], axis=0, dtype=float)
    scaled: list[list[float]] = ((fused - fused.min()) / (np.ptp(fused) or 1)).round(3).tolist()
    return scaled


def _maps(
    member: Member, path: Path, views: Sequence[Pixels], labels: Sequence[str]
) -> list[Floats]:
    session, (features, weights) = _open(member, path)
    # What all classes share does not move a softmax.
    weights = weights - weights.mean(axis=1, keepdims=True)
    maps = []
    for pixels, label in zip(views, labels, strict=True):
        inputs = {session.get_inputs()[0].name: member.preprocessing.normalise(pixels[None])}
        own, found = weights[:, member.labels.index(label)], session.run([features], inputs)[0][0]
        maps.append(np.asarray(np.tensordot(own, found, 1), np.float32))
    return maps


def _open(member: Member, path: Path) -> tuple[Any, _Head]:
    content = path.read_bytes()
    if hash_bytes(content) != member.sha256:
        raise DamagedFileError("its file is damaged: the hash has changed")
    if not (head := _find_head(Graph(onnx.load_model_from_string(content), opset=0))):
        raise EngineError("no pooled linear head")
    # Protobuf merges messages that are joined, so this adds an output without rebuilding the model.
    shown = onnx.GraphProto(output=[onnx.helper.make_empty_tensor_value_info(head.features)])
    content += onnx.ModelProto(graph=shown).SerializeToString()
    runtime = library()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Optimising copies the weights, and takes longer than it saves on a few images.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return runtime.InferenceSession(content, options, ["CPUExecutionProvider"]), head


def _find_head(graph: Graph) -> _Head | None:
    writers = {name: node for node in graph.nodes for name in node.output}

    def before(name: str, passed: set[str]) -> onnx.NodeProto | None:
        while (node := writers.get(name)) and node.op_type in passed:
            varying = [each for each in node.input if each not in graph.constants]
            if node.op_type == "Add" and len(varying) > 1:
                return None
            name = varying[0]
        return node

    linear = before(graph.outputs[0], {"Softmax", "Add", *_RESHAPING})
    if not linear or linear.op_type not in ("Gemm", "MatMul"):
        return None
    pool, weights = before(linear.input[0], _RESHAPING), graph.constants.get(linear.input[1])
    if not pool or weights is None or not _pools_the_image(graph, pool):
        return None
    transposed = any(each.name == "transB" and each.i for each in linear.attribute)
    return _Head(pool.input[0], weights.T if transposed else weights)


def _pools_the_image(graph: Graph, node: onnx.NodeProto) -> bool:
    if node.op_type != "ReduceMean":
        return node.op_type == "GlobalAveragePool"
    stated: list[Any] = [each.ints for each in node.attribute if each.name == "axes"]
    stated += [graph.constants[name] for name in node.input[1:] if name in graph.constants]
    return bool(stated) and {int(axis) % 4 for axis in stated[0]} == {2, 3}
