"""Writes a trained network as ONNX, and checks that the serving path gives the same answers."""

import contextlib
import gc
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch

from polyvote.common.arrays import Probabilities
from polyvote.common.errors import TrainingError
from polyvote.common.files import atomic_write
from polyvote.engines.selection import REFERENCE_OPTIONS
from polyvote.exchange.conventions import METADATA_KEY, Embedded
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.replies import Failure
from polyvote.models.manifest import Bundle, Manifest, Member
from polyvote.training.activations import for_inference
from polyvote.training.onnx_conversion import convert

# It warns of each optional library that is not installed.
logging.getLogger("torch.onnx").setLevel(logging.ERROR)


def export_onnx(network: torch.nn.Module, description: Embedded, path: Path) -> None:
    """Write a model from normalised float32 NCHW, with a free batch axis, to logits."""
    example = torch.zeros(2, 3, description.preprocessing.height, description.preprocessing.width)
    model = to_onnx(network, example)
    model.metadata_props.add(key=METADATA_KEY, value=description.model_dump_json())
    with atomic_write(path) as file:
        file.write(model.SerializeToString())


def to_onnx(network: torch.nn.Module, example: torch.Tensor) -> onnx.ModelProto:
    with warnings.catch_warnings(action="ignore"), _no_garbage_collection():
        free_batch = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.export.export(for_inference(network), (example,), dynamic_shapes=free_batch)
        model = convert(program)
    # The exporter's notes hold stack traces, which would give away this machine's folders.
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    graph.ClearField("value_info")
    for value in (graph.input[0], graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The exporter makes millions of objects, and each full collection visits all of PyTorch's."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def check_export(
    member: Member, path: Path, files: Sequence[bytes], expected: Probabilities
) -> None:
    """Serve the original files' bytes through the export, and compare with PyTorch's answers."""
    alone = Manifest.of(
        "export", [member.model_copy(update={"learned_from": None, "out_of_fold": None})]
    )
    with Ensemble(Bundle(alone, {member.sha256: path}), REFERENCE_OPTIONS) as ensemble:
        answers = ensemble.predict(files)
    for answer, wanted in zip(answers, expected, strict=True):
        if isinstance(answer, Failure):
            raise TrainingError(f"cannot check {member.name}: {answer.error.message}")
        found = np.array([answer.probabilities[label] for label in member.labels])
        # Relative, since a confident network would hide a fault from an absolute tolerance.
        if not np.allclose(found, wanted, rtol=0.01, atol=1e-9):
            raise TrainingError(
                f"the export of {member.name} disagrees with PyTorch "
                f"by up to {abs(found - wanted).max():.2g}; nothing was registered"
            )
