"""Reads what an exporter has noted about a model: its labels, its size and how it scales pixels."""

import ast
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx

from polyvote.common.errors import ModelError
from polyvote.common.records import Record, validating
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.manifest import Labels

METADATA_KEY = "polyvote"


def _scaling(mean: float, std: float) -> dict[str, Any]:
    return {"mean": (mean,) * 3, "std": (std,) * 3}


SCALINGS = {
    "with ImageNet's mean and deviation": Preprocessing(height=1, width=1).model_dump(
        include={"mean", "std"}
    ),
    "from 0 to 1": _scaling(0, 1),
    "from -1 to 1": _scaling(0.5, 0.5),
    "from 0 to 255": _scaling(0, 1 / 255),
    "from 0 to 255, less Caffe's mean": {
        "mean": (123.68 / 255, 116.779 / 255, 103.939 / 255),
        "std": (1 / 255,) * 3,
    },
}
"""The usual ways in which a model wants its pixels."""

_PIXEL_RANGES = {
    "nominalrange_0_255": SCALINGS["from 0 to 255"],
    "normalized_0_1": SCALINGS["from 0 to 1"],
    "normalized_1_1": SCALINGS["from -1 to 1"],
    "nominalrange_16_235": _scaling(-16 / 219, 1 / 219),
}
_PILLOW_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_LABEL_KEYS = "names", "labels", "classes", "class_names", "id2label"
_UNCROPPED_SIDE = 384  # from here on, Transformers' ConvNeXt processor stretches the whole image


class Embedded(Record):
    """What a member that Polyvote trained says about itself, in its file's metadata."""

    labels: Labels
    preprocessing: Preprocessing


class Conventions(Record):
    source: str = "its metadata"
    labels: Labels | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """Those of `Preprocessing` that are known."""
    bgr: bool | None = None
    trained_here: bool = False


def read_conventions(model: onnx.ModelProto, folder: Path | None) -> Conventions:
    """Files beside the model are read only if its `folder` is given."""
    notes = {entry.key.casefold(): entry.value for entry in model.metadata_props}
    with validating("the model's metadata"):
        if METADATA_KEY in notes:
            own = Embedded.model_validate_json(notes[METADATA_KEY])
            settings = own.preprocessing.model_dump()
            return Conventions(labels=own.labels, settings=settings, trained_here=True)
        try:
            if "ultralytics" in notes.get("author", "").casefold():
                return _ultralytics(notes)
            takes_pixel_values = any(each.name == "pixel_values" for each in model.graph.input)
            if takes_pixel_values and folder and (folder / "config.json").is_file():
                return transformers_conventions(folder)
        except (KeyError, TypeError, AttributeError, SyntaxError, json.JSONDecodeError) as error:
            raise ModelError(f"has metadata that cannot be read: {error!r:.100}") from error
        pixel_format = notes.get("image.bitmappixelformat", "").casefold()
        return Conventions(
            labels=_labels(notes),
            settings=_PIXEL_RANGES.get(notes.get("image.nominalpixelrange", "").casefold(), {}),
            bgr=pixel_format.startswith("bgr") if pixel_format else None,
        )


def _ultralytics(notes: Mapping[str, str]) -> Conventions:
    if (task := notes.get("task", "classify")) != "classify":
        raise ModelError(f"is for the task {task[:20]!r}; Polyvote takes only classifiers")
    height, width = ast.literal_eval(notes["imgsz"])
    settings = {"height": height, "width": width, "crop_share": 1, "resampling": "bilinear"}
    return Conventions(
        source="Ultralytics' metadata",
        labels=_labels(notes),
        settings=settings | SCALINGS["from 0 to 1"],
        bgr=False,
    )


def transformers_conventions(folder: Path) -> Conventions:
    """Optimum writes the model's and the image processor's settings beside the model."""
    labels = _in_order(json.loads((folder / "config.json").read_bytes()).get("id2label"))
    if not (path := folder / "preprocessor_config.json").is_file():
        return Conventions(source="config.json", labels=labels)
    given = json.loads(path.read_bytes())
    unit = 255 * given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 255
    normalises = given.get("do_normalize", "image_mean" in given)
    mean, std = (given["image_mean"], given["image_std"]) if normalises else ([0] * 3, [1] * 3)
    # EfficientNet's processor may also subtract 1, and divide by the deviation twice.
    offset, power = given.get("rescale_offset", False), 1 + given.get("include_top", False)
    settings: dict[str, Any] = {
        "mean": tuple((each + offset) / unit for each in mean),
        "std": tuple(each**power / unit for each in std),
        "resampling": _PILLOW_RESAMPLING.get(given.get("resample"), "bilinear"),
    }
    resized = _sides(given["size"])
    height, width = _sides(given["crop_size"]) if given.get("do_center_crop") else resized
    if given.get("do_center_crop"):
        settings["crop_share"] = height / resized[0]
    elif given.get("crop_pct") and height < _UNCROPPED_SIDE:
        settings["crop_share"] = given["crop_pct"]
    return Conventions(
        source="config.json and preprocessor_config.json",
        labels=labels,
        settings=settings | {"height": height, "width": width},
        bgr=bool(given.get("do_flip_channel_order")),
    )


def _sides(size: int | Mapping[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    return (size["height"], size["width"]) if "height" in size else _sides(size["shortest_edge"])


def _labels(notes: Mapping[str, str]) -> tuple[str, ...] | None:
    """Exporters write a list or a dictionary, as JSON or as Python."""
    parsers: tuple[Callable[[str], object], ...] = json.loads, ast.literal_eval
    for text in filter(None, map(notes.get, _LABEL_KEYS)):
        for parse in parsers:
            with suppress(ValueError, SyntaxError, KeyError, TypeError):
                if labels := _in_order(parse(text)):
                    return labels
    return None


def _in_order(names: object) -> tuple[str, ...] | None:
    if isinstance(names, dict):
        by_number = {int(number): name for number, name in names.items()}
        names = [by_number[number] for number in range(len(by_number))]
    if not isinstance(names, list | tuple) or len(names) < 2:
        return None
    if all(name == f"LABEL_{number}" for number, name in enumerate(names)):  # Transformers' default
        return None
    # ImageNet has two classes called "crane".
    seen, labels = set(), []
    for number, name in enumerate(map(str, names)):
        labels.append(f"{name} ({number})" if name in seen else name)
        seen.add(name)
    return tuple(labels)
