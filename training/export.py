"""Writes a trained network as ONNX, and checks that the serving path gives the same answers."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch

from polyvote.common.arrays import Probabilities
from polyvote.common.errors import TrainingError
from polyvote.common.files import atomic_write
from polyvote.engines.choice import REFERENCE_OPTIONS
from polyvote.exchange.onnx_check import METADATA_KEY, Embedded
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.replies import Failure
from polyvote.models.manifest import Bundle, Manifest, Member


def export_onnx(network: torch.nn.Module, description: Embedded, path: Path) -> None:
    """Write a model from normalised float32 NCHW, with a free batch axis, to logits."""
    example = torch.zeros(2, 3, description.preprocessing.height, description.preprocessing.width)
    traced = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter is deprecated, but six times as fast as its successor on ResNet50.
        torch.onnx.export(
            network,
            (example,),
            traced,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=17,
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        )
    model = onnx.load_model_from_string(traced.getvalue())
    model.metadata_props.add(key=METADATA_KEY, value=description.model_dump_json())
    with atomic_write(path) as file:
        file.write(model.SerializeToString())


def check_export(
    member: Member, path: Path, files: Sequence[bytes], expected: Probabilities
) -> None:
    """Serve the original files' bytes through the export, and compare with PyTorch's answers."""
    alone = Manifest.of("export", [member.model_copy(update={"learned_from": None})])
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
