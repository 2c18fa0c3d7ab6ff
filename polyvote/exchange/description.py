"""Settles a model's labels and preprocessing, from the user's words, its metadata, or defaults."""

from typing import Annotated, Any

import numpy as np
import onnx
from pydantic import BeforeValidator

from polyvote.common.errors import ModelError
from polyvote.common.records import Record, validating
from polyvote.exchange.adapting import InputForm
from polyvote.exchange.conventions import SCALINGS, Conventions
from polyvote.images.preprocessing import Preprocessing, Resampling, Side
from polyvote.models.manifest import Labels

DEFAULT_SIDE = 224
_GREY_SCALING = {"mean": (0.449,) * 3, "std": (0.226,) * 3}  # ImageNet's, over its channels

_ForEachChannel = Annotated[
    tuple[float, float, float] | None,
    BeforeValidator(lambda given: given * 3 if given and len(given) == 1 else given),
]


class Stated(Record):
    """What the user says about a file. Anything left out comes from the file or the defaults."""

    labels: Labels | None = None
    size: Side | None = None
    mean: _ForEachChannel = None
    std: _ForEachChannel = None
    resampling: Resampling | None = None
    bgr: bool | None = None


def choose_labels(stated: Stated, known: Conventions) -> tuple[str, ...]:
    if not (labels := stated.labels or known.labels):
        raise ModelError("does not name its classes; give its labels in the order of its outputs")
    if known.labels and labels != known.labels:
        raise ModelError(
            f"has the labels {list(known.labels[:20])} in {known.source}, not the ones given; "
            "leave those out"
        )
    return labels


def own_scaling(known: Conventions, takes: InputForm) -> dict[str, Any]:
    if takes.element_type == onnx.TensorProto.UINT8:
        return SCALINGS["from 0 to 255"]
    return {key: known.settings[key] for key in ("mean", "std") if key in known.settings}


def choose_preprocessing(
    stated: Stated, known: Conventions, takes: InputForm
) -> tuple[Preprocessing, list[str]]:
    """Also says what was found and what was assumed."""
    given = stated.model_dump(include={"mean", "std", "resampling"}, exclude_none=True)
    given |= {"height": stated.size, "width": stated.size} if stated.size else {}
    own, notes = own_scaling(known, takes), []
    for key in own.keys() & given.keys() if not known.trained_here else ():
        if not np.allclose(own[key], given[key], rtol=0.01, atol=1e-6):
            wanted = ",".join(f"{value:.4g}" for value in own[key])
            raise ModelError(f"says that its {key} is {wanted}, not the one given; leave that out")
    found = {"labels": known.labels, "size": "height" in known.settings}
    found |= {"scaling": "mean" in known.settings, "channel order": known.bgr is not None}
    if any(found.values()):
        notes.append(f"Took the {', '.join(filter(found.get, found))} from {known.source}.")

    # Keras is the exporter that puts channels last, and its models mostly scale pixels themselves.
    usual = "from 0 to 255" if takes.channels_last else "with ImageNet's mean and deviation"
    assumed = _GREY_SCALING if takes.grey and not takes.channels_last else SCALINGS[usual]
    if given.keys() & {"mean", "std"} and takes.channels_last:
        assumed = SCALINGS["from 0 to 1"]
    elif not (own or given.keys() & {"mean", "std"}):
        notes.append(f"Assumed pixels {usual}. If that is wrong, give --mean and --std, or --data.")
    settings = {"height": DEFAULT_SIDE, "width": DEFAULT_SIDE} | assumed
    if "height" not in (chosen := known.settings | takes.sides | own | given):
        notes.append(f"Assumed {DEFAULT_SIDE} pixels a side. If that is wrong, give --size.")
    with validating("the model's preprocessing"):
        return Preprocessing(**settings | chosen), notes
