"""Decides whether an ONNX file from outside is a working classifier, and describes it."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from polyvote.common.arrays import Floats, softmax
from polyvote.common.concurrency import CrashError, run_isolated
from polyvote.common.errors import ModelError, NotFoundError
from polyvote.common.files import hash_file
from polyvote.common.records import Record, name_from, validating
from polyvote.engines import REFERENCE, ModelSpec, Plan
from polyvote.images.preprocessing import Preprocessing, Resampling, Side
from polyvote.models.gate import synthetic_probes
from polyvote.models.manifest import Labels, Member

METADATA_KEY = "polyvote"
DEFAULT_SIDE = 224
TRIAL_TIMEOUT_S = 60
_TRIAL_MEMORY_BYTES = 4 << 30


class Embedded(Record):
    """What a member that Polyvote trained says about itself, in its file's metadata."""

    labels: Labels
    preprocessing: Preprocessing


class Stated(Record):
    """What the user says about a file. Anything left out comes from the file or the defaults."""

    labels: Labels | None = None
    size: Side | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    resampling: Resampling | None = None


def describe_model(path: Path, stated: Stated, filename: str | None = None) -> Member:
    """Check a bare ONNX file and make a member of it. Raises `ModelError`."""
    shown = filename or path.name
    call = functools.partial(_describe, path, stated, name_from(Path(shown).stem))
    return _isolated(call, path, shown)


def check_member(path: Path, member: Member) -> None:
    """Check a file against the description that came with it. Raises `ModelError`."""
    _isolated(functools.partial(_confirm, path, member), path, path.name)


def _isolated(call: Callable[[], Member], path: Path, shown: str) -> Member:
    if not path.is_file():
        raise NotFoundError(f"there is no file {path}")
    memory = _TRIAL_MEMORY_BYTES + 4 * path.stat().st_size
    try:
        return run_isolated(call, timeout_s=TRIAL_TIMEOUT_S, max_memory_bytes=memory)
    except CrashError as error:
        raise ModelError(f"{shown} failed its trial run: {error}") from error
    except ModelError as error:
        raise ModelError(f"{shown} {str(error).replace(str(path), shown)}") from error


def _describe(path: Path, stated: Stated, name: str) -> Member:
    fixed_size, embedded = _inspect(path)
    labels = stated.labels or (embedded.labels if embedded else None)
    if labels is None:
        raise ModelError("does not name its classes; give its labels in the order of its outputs")
    if embedded and labels != embedded.labels:
        raise ModelError(f"has the labels {list(embedded.labels)}, not the ones given")
    settings: dict[str, Any] = {"height": DEFAULT_SIDE, "width": DEFAULT_SIDE} | fixed_size
    if embedded:
        settings |= embedded.preprocessing.model_dump()
    if stated.size:
        settings |= {"height": stated.size, "width": stated.size}
    settings |= stated.model_dump(include={"mean", "std", "resampling"}, exclude_none=True)
    with validating("the model's preprocessing"):
        preprocessing = Preprocessing(**settings)
    outputs = _trial_run(path, preprocessing, fixed_size, len(labels))
    return Member(
        name=name,
        sha256=hash_file(path),
        labels=labels,
        preprocessing=preprocessing,
        output="probabilities" if _are_probabilities(outputs) else "logits",
    )


def _confirm(path: Path, member: Member) -> Member:
    fixed_size, _ = _inspect(path)
    _trial_run(path, member.preprocessing, fixed_size, len(member.labels))
    return member


def _inspect(path: Path) -> tuple[dict[str, int], Embedded | None]:
    """The input's height and width, where the file fixes them, and what it says of itself."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise ModelError("is not an ONNX model") from error
    if not model.graph.output:
        raise ModelError("is not an ONNX model")
    # External data may name any file on this machine.
    if any(t.external_data or t.data_location == t.EXTERNAL for t in _tensors(model)):
        raise ModelError("keeps weights in external data; export it as one file")

    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value.type.tensor_type for value in model.graph.input if value.name not in weights]
    shape = [dim.dim_value for dim in inputs[0].shape.dim] if len(inputs) == 1 else []
    if (
        len(shape) != 4
        or shape[1] not in (-1, 0, 3)
        or inputs[0].elem_type != onnx.TensorProto.FLOAT
    ):
        raise ModelError("must take one float32 input of shape [batch, 3, height, width]")
    if shape[0] > 0:
        raise ModelError(f"has a fixed batch size of {shape[0]}; export it with a free batch axis")

    sides = {side: n for side, n in zip(("height", "width"), shape[2:], strict=True) if n > 0}
    notes = [entry.value for entry in model.metadata_props if entry.key == METADATA_KEY]
    with validating("the model's metadata"):
        return sides, Embedded.model_validate_json(notes[0]) if notes else None


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor, be it in a subgraph, an attribute, a function or a sparse tensor."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _tensors(child)


def _trial_run(
    path: Path, preprocessing: Preprocessing, fixed_size: dict[str, int], classes: int
) -> Floats:
    for side, pixels in fixed_size.items():
        if getattr(preprocessing, side) != pixels:
            raise ModelError(f"takes images of {side} {pixels}, not {getattr(preprocessing, side)}")
    images = np.stack([preprocessing.resize(probe) for probe in synthetic_probes(3)])
    batch = preprocessing.normalise(images)
    spec = ModelSpec(path.name, path, preprocessing)
    REFERENCE.precisions()  # outside the `try`: a missing runtime is not the model's fault
    try:
        run = REFERENCE.load(spec, Plan.reference(cores=1, members=1), max_images=3, streams=1)
        [together], [alone] = run([batch]), run([batch[:1]])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise ModelError(f"cannot run: {str(error)[:300]}") from error

    if together.shape[:2] != (len(batch), classes) or together.size != len(batch) * classes:
        raise ModelError(
            f"gives outputs of shape {list(together.shape)} for {len(batch)} images, "
            f"but has {classes} labels"
        )
    if together.dtype.kind != "f" or not np.isfinite(together).all():
        raise ModelError("gives outputs that are not finite numbers")
    together = together.reshape(len(batch), classes)
    # Otherwise one caller's answer would depend on what other callers sent.
    if alone.size != classes or abs(softmax(together[0]) - softmax(alone.ravel())).max() > 1e-3:
        raise ModelError("answers differently in a batch; export it in evaluation mode")
    return together


def _are_probabilities(outputs: Floats) -> bool:
    return bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-3))
