"""Makes a member of an ONNX file from outside, once it has proved to be a working classifier."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_tensor

from polyvote.common.arrays import Floats, softmax
from polyvote.common.concurrency import CrashError, run_isolated
from polyvote.common.errors import ModelError, NotFoundError
from polyvote.common.files import hash_bytes, hash_file
from polyvote.common.records import name_from
from polyvote.engines import REFERENCE
from polyvote.engines.onnx_runtime import open_session
from polyvote.exchange.adapting import InputForm, OutputForm, adapt, one_at_a_time
from polyvote.exchange.conventions import read_conventions
from polyvote.exchange.description import Stated, choose_labels, choose_preprocessing, own_scaling
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.gate import synthetic_probes
from polyvote.models.manifest import Member

TRIAL_TIMEOUT_S = 60
_TRIAL_MEMORY_BYTES = 4 << 30
_MOST_BYTES = 2_000_000_000  # that one ONNX file can hold
_TRIAL_IMAGES = 3


@dataclass(frozen=True)
class Adopted:
    member: Member
    path: Path
    """The file as it was given or, if it had to be adapted, the new one."""
    notes: tuple[str, ...]
    """What was found, adapted and assumed."""
    knows_scaling: bool
    knows_order: bool
    """Of the channels."""


def adopt_model(
    path: Path, stated: Stated, folder: Path, uploaded_as: str | None = None
) -> Adopted:
    """Check a bare ONNX file, and make a member of it. Raises `ModelError`.

    An adapted copy is written in `folder`. No file beside an upload is ever read.
    """
    shown, beside = uploaded_as or path.name, None if uploaded_as else path.parent
    call = functools.partial(_adopt, path, stated, name_from(Path(shown).stem), beside, folder)
    return _isolated(call, path, shown)


def check_member(path: Path, member: Member) -> None:
    """Check a file against the description that came with it. Raises `ModelError`."""
    _isolated(functools.partial(_confirm, path, member), path, path.name)


def _isolated[Result](call: Callable[[], Result], path: Path, shown: str) -> Result:
    if not path.is_file():
        raise NotFoundError(f"there is no file {path}")
    REFERENCE.precisions()  # a missing runtime is not the model's fault
    size = sum(each.stat().st_size for each in (path, Path(f"{path}.data")) if each.is_file())
    try:
        memory = _TRIAL_MEMORY_BYTES + 8 * size
        return run_isolated(call, timeout_s=TRIAL_TIMEOUT_S, max_memory_bytes=memory)
    except CrashError as error:
        raise ModelError(f"{shown} failed its trial run: {error}") from error
    except ModelError as error:
        raise ModelError(f"{shown} {str(error).replace(str(path), shown)}") from error


def _adopt(path: Path, stated: Stated, name: str, beside: Path | None, folder: Path) -> Adopted:
    model, external = _load(path, beside)
    known = read_conventions(model, beside)
    labels, bgr = choose_labels(stated, known), known.bgr if stated.bgr is None else stated.bgr
    if known.bgr not in (None, bgr):
        raise ModelError(f"takes {'BGR' if known.bgr else 'RGB'} by {known.source}; drop the flag")
    takes = dataclasses.replace(InputForm.of(model), bgr=bool(bgr))
    preprocessing, notes = choose_preprocessing(stated, known, takes)
    batch = _trial_batch(preprocessing, takes)

    with _running():
        session = open_session(model.SerializeToString(), ["CPUExecutionProvider"])
        runs = [session.run(None, {takes.name: takes.arrange(image)}) for image in batch]
    del session
    rows = [[np.array_split(np.ravel(x), takes.batch or 1)[0] for x in run] for run in runs]
    gives = OutputForm.of(model, rows[0], len(labels))
    expected = np.array([own[gives.position] for own in rows], float)
    if oddities := [*takes.oddities, *gives.oddities, *["external data"] * external]:
        content, outputs = _adapted(model, takes, gives, batch, expected)
        (path := folder / f"{hash_bytes(content)}.onnx").write_bytes(content)
        notes.append(f"Adapted for {', '.join(oddities)}, and checked against the original.")
    else:
        outputs = _trial_run(str(path), batch)
    member = Member(
        name=name,
        sha256=hash_file(path),
        labels=labels,
        preprocessing=preprocessing,
        output="probabilities" if gives.chances or _are_probabilities(outputs) else "logits",
    )
    knows_scaling = bool(stated.mean or stated.std or own_scaling(known, takes))
    return Adopted(member, path, tuple(notes), knows_scaling, bgr is not None or takes.grey)


def _adapted(
    model: onnx.ModelProto, takes: InputForm, gives: OutputForm, batch: Floats, expected: Floats
) -> tuple[bytes, Floats]:
    """The model in a member's form, and its outputs, which agree with those `expected`."""

    def attempt(rewrite: Callable[..., onnx.ModelProto]) -> tuple[bytes, Floats]:
        content = rewrite(model, takes, gives, *batch.shape[2:]).SerializeToString()
        found = gives.as_original(outputs := _trial_run(content, batch))
        tolerance = 0.01 * abs(expected).max() + 1e-4  # fp16 rounds differently in a batch
        if found.shape != expected.shape or abs(found - expected).max() > tolerance:
            raise ModelError("answers differently once adapted; export it with a free batch axis")
        return content, outputs

    if takes.batch:
        with suppress(ModelError):
            return attempt(adapt)
    return attempt(one_at_a_time if takes.batch else adapt)


def _confirm(path: Path, member: Member) -> None:
    takes = InputForm.of(_load(path, beside=None)[0])
    if takes.oddities:
        raise ModelError(f"has {', '.join(takes.oddities)}; import the file by itself")
    scores = _trial_run(str(path), _trial_batch(member.preprocessing, takes)).shape[1]
    if scores != len(member.labels):
        raise ModelError(f"gives {scores} scores for an image, but has {len(member.labels)} labels")


def _load(path: Path, beside: Path | None) -> tuple[onnx.ModelProto, bool]:
    """Also whether it had external data, which may lie only in the folder `beside` it."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise ModelError("is not an ONNX model") from error
    if not model.graph.output:
        raise ModelError("is not an ONNX model")
    external = [t for t in _tensors(model) if t.external_data or t.data_location == t.EXTERNAL]
    size = path.stat().st_size
    for tensor in external:
        if beside is None:
            raise ModelError(
                "keeps weights in external data; export it as one file, or use `polyvote import`"
            )
        try:
            data = beside / (location := ExternalDataInfo(tensor).location)
            if not (data.resolve().is_relative_to(beside.resolve()) and data.is_file()):
                raise ModelError(f"needs the external data {location[:80]!r} in its own folder")
            load_external_data_for_tensor(tensor, str(beside))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise ModelError(f"has external data that cannot be read: {error!s:.200}") from error
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        if (size := size + len(tensor.raw_data)) > _MOST_BYTES:
            raise ModelError(f"has over {_MOST_BYTES / 1e9:g} GB of weights, the most for a member")
    return model, bool(external)


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor, be it in a subgraph, an attribute, a function or a sparse tensor."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _tensors(child)


def _trial_batch(preprocessing: Preprocessing, takes: InputForm) -> Floats:
    for side, pixels in takes.sides.items():
        if getattr(preprocessing, side) != pixels:
            raise ModelError(f"takes images of {side} {pixels}, not {getattr(preprocessing, side)}")
    images = [preprocessing.resize(probe) for probe in synthetic_probes(_TRIAL_IMAGES)]
    return preprocessing.normalise(np.stack(images))


def _trial_run(model: str | bytes, batch: Floats) -> Floats:
    """A member's first output, as [images, scores]."""
    with _running():
        session = open_session(model, ["CPUExecutionProvider"])
        image, wanted = session.get_inputs()[0].name, [session.get_outputs()[0].name]
        together, alone = (
            np.asarray(session.run(wanted, {image: x})[0]) for x in (batch, batch[:1])
        )
    if together.dtype.kind != "f" or not np.isfinite(together).all():
        raise ModelError("gives outputs that are not finite numbers")
    if together.shape[:1] != (len(batch),) or together.size != len(batch) * alone.size:
        raise ModelError(f"gives outputs of shape {list(together.shape)} for {len(batch)} images")
    together = together.reshape(len(batch), -1)
    # Otherwise one caller's answer would depend on what other callers sent.
    if abs(softmax(together[0]) - softmax(alone.ravel())).max() > 1e-3:
        raise ModelError("answers differently in a batch; export it in evaluation mode")
    return together


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise ModelError(f"cannot run: {str(error)[:300]}") from error


def _are_probabilities(outputs: Floats) -> bool:
    return bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-3))
