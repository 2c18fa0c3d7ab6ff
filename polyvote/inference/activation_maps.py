"""Class activation maps (Zhou et al. 2016): where in an image the members saw the label.

A map needs a member's last feature maps, which the serving engines do not return. So the members
are opened a second time, in ONNX Runtime on the CPU, when the first explanation is asked for.
"""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from PIL import Image

from polyvote.common.arrays import Floats, Pixels
from polyvote.common.errors import DamagedFileError, EngineError
from polyvote.common.files import hash_bytes
from polyvote.common.machine import return_freed_memory
from polyvote.common.options import MOST_EXPLAINED
from polyvote.engines.onnx_runtime import library
from polyvote.images.preprocessing import Preprocessing
from polyvote.inference.replies import Explanation
from polyvote.models.graph import Graph
from polyvote.models.manifest import Bundle, Member

_MOST_CELLS = 32  # along a side
# Of a member's weights. An open session keeps the file's bytes beside its own tensors.
_COPIES_WHILE_OPENING, _COPIES_WHILE_OPEN = 4, 2.5
_SESSION_BYTES = 2 << 20
_WORKING_BYTES = 4 << 20
_RESHAPING = {"Identity", "Flatten", "Reshape", "Squeeze", "Dropout"}


class _Head(NamedTuple):
    features: str  # the tensor that is pooled
    weights: Floats  # [channels, classes]


class _Session(NamedTuple):
    runtime: Any
    head: _Head


class MemoryNeeded(NamedTuple):
    working_bytes: int  # while an explanation runs
    open_bytes: int  # besides that, to keep every member open


class Explainer:
    """Makes the maps of one version, one call at a time."""

    def __init__(self, bundle: Bundle) -> None:
        manifest = bundle.manifest
        order = manifest.early_exit_rule.order[:MOST_EXPLAINED]
        self._members, self._files = [manifest.members[index] for index in order], bundle.files
        self._crop_share = manifest.members[0].preprocessing.crop_share
        self._sessions: dict[str, _Session | None] = {}  # None for a member that has no map
        self._lock = threading.Lock()

    def memory_needed(self) -> MemoryNeeded:
        paths = (self._files[member.sha256] for member in self._members)
        sizes = [path.stat().st_size for path in paths if path.is_file()]
        return MemoryNeeded(
            working_bytes=_COPIES_WHILE_OPENING * max(sizes, default=0) + _WORKING_BYTES,
            open_bytes=sum(int(_COPIES_WHILE_OPEN * size) + _SESSION_BYTES for size in sizes),
        )

    def explain(
        self,
        images: Sequence[Mapping[Preprocessing, Pixels]],
        labels: Sequence[str],
        *,
        keep_open: bool,
    ) -> list[Explanation]:
        """For each image, the map of its label. The note names the members that cannot give one.

        Opening takes seconds. Without `keep_open`, only one member is in memory at a time.
        """
        maps: dict[str, list[Floats]] = {}
        problems = []
        with self._lock:
            for member in self._members:
                pixels = [image[member.preprocessing] for image in images]
                try:
                    maps[member.name] = _maps(
                        member, self._session(member, keep_open), pixels, labels
                    )
                except (EngineError, DamagedFileError, OSError) as error:
                    cause = error.strerror if isinstance(error, OSError) else error
                    problems.append(f"{member.name}: {cause}")
        note = "; ".join(problems) or None
        return [
            Explanation(
                map=_fuse([own[index] for own in maps.values()]), members=[*maps], note=note
            )
            for index in range(len(images))
        ]

    def close(self) -> None:
        """Free the members that were kept open. The next explanation opens them again."""
        self._sessions.clear()
        return_freed_memory()

    def _session(self, member: Member, keep_open: bool) -> _Session:
        if member.preprocessing.crop_share != self._crop_share:
            raise EngineError("it sees another crop than the first member")
        if member.sha256 in self._sessions:
            session = self._sessions[member.sha256]
        else:
            session = _open(member, self._files[member.sha256])
        if keep_open:
            self._sessions[member.sha256] = session
        if not session:
            raise EngineError("no pooled linear head")
        return session


def _fuse(maps: Sequence[Floats]) -> list[list[float]] | None:
    if not maps:
        return None
    height, width = np.minimum(np.max([each.shape for each in maps], axis=0), _MOST_CELLS)
    resized = (Image.fromarray(m).resize((width, height), Image.Resampling.BILINEAR) for m in maps)
    fused = np.mean([np.asarray(each) for each in resized], axis=0, dtype=float)
    scaled: list[list[float]] = ((fused - fused.min()) / (np.ptp(fused) or 1)).round(3).tolist()
    return scaled


def _maps(
    member: Member, session: _Session, images: Sequence[Pixels], labels: Sequence[str]
) -> list[Floats]:
    runtime, (features, weights) = session
    maps = []
    for pixels, label in zip(images, labels, strict=True):
        inputs = {runtime.get_inputs()[0].name: member.preprocessing.normalise(pixels[None])}
        own, found = weights[:, member.labels.index(label)], runtime.run([features], inputs)[0][0]
        maps.append(np.asarray(np.tensordot(own, found, 1), np.float32))
    return maps


def _open(member: Member, path: Path) -> _Session | None:
    content = path.read_bytes()
    if hash_bytes(content) != member.sha256:
        raise DamagedFileError("its file is damaged: the hash has changed")
    if not (head := _find_head(Graph(onnx.load_model_from_string(content), opset=0))):
        return None
    # What all classes share does not move a softmax.
    head = head._replace(weights=head.weights - head.weights.mean(axis=1, keepdims=True))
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
    return _Session(runtime.InferenceSession(content, options, ["CPUExecutionProvider"]), head)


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
