"""Class activation maps (Zhou et al. 2016): where in an image the members saw the label.

A map needs a member's feature maps, which the serving engines do not return. So the members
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
from polyvote.inference.attribution import Head
from polyvote.inference.replies import Explanation
from polyvote.models.graph import Graph
from polyvote.models.manifest import Bundle, Member

_MOST_CELLS = 32  # along a side
# Of a member's weights. An open session keeps the file's bytes beside its own tensors.
_COPIES_WHILE_OPENING, _COPIES_WHILE_OPEN = 4, 2.5
_SESSION_BYTES = 2 << 20
_WORKING_BYTES = 4 << 20


class _Session(NamedTuple):
    runtime: Any
    head: Head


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
        self._sessions: dict[str, _Session | str] = {}  # or why a member has no map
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
        if isinstance(session, str):
            raise EngineError(session)
        return session


def _on_one_grid(maps: Sequence[Floats]) -> Floats:
    """[maps, height, width], on the finest of their grids."""
    height, width = np.minimum(np.max([each.shape for each in maps], axis=0), _MOST_CELLS)
    resized = (Image.fromarray(m).resize((width, height), Image.Resampling.BILINEAR) for m in maps)
    return np.stack([np.asarray(each) for each in resized])


def _fuse(maps: Sequence[Floats]) -> list[list[float]] | None:
    if not maps:
        return None
    fused = _on_one_grid(maps).mean(axis=0, dtype=float)
    scaled: list[list[float]] = ((fused - fused.min()) / (np.ptp(fused) or 1)).round(3).tolist()
    return scaled


def _maps(
    member: Member, session: _Session, images: Sequence[Pixels], labels: Sequence[str]
) -> list[Floats]:
    runtime, head = session
    maps = []
    for pixels, label in zip(images, labels, strict=True):
        inputs = {runtime.get_inputs()[0].name: member.preprocessing.normalise(pixels[None])}
        values = dict(zip(head.tensors, runtime.run(head.tensors, inputs), strict=True))
        parts = head.contributions(values, member.labels.index(label))
        maps.append(_on_one_grid(parts).sum(axis=0))
    return maps


def _open(member: Member, path: Path) -> _Session | str:
    content = path.read_bytes()
    if hash_bytes(content) != member.sha256:
        raise DamagedFileError("its file is damaged: the hash has changed")
    try:
        head = Head(Graph(onnx.load_model_from_string(content), opset=0))
    except EngineError as error:
        return str(error)
    # Protobuf merges messages that are joined, so this adds outputs without rebuilding the model.
    shown = onnx.GraphProto(output=map(onnx.helper.make_empty_tensor_value_info, head.tensors))
    content += onnx.ModelProto(graph=shown).SerializeToString()
    runtime = library()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Optimising copies the weights, and takes longer than it saves on a few images.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return _Session(runtime.InferenceSession(content, options, ["CPUExecutionProvider"]), head)
