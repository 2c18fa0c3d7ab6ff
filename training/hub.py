"""Turns a pretrained timm classifier into an ONNX member, with its own labels and preprocessing."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset  # type: ignore[attr-defined]

from polyvote.common.arrays import softmax
from polyvote.common.errors import InvalidInputError
from polyvote.common.files import hash_file
from polyvote.exchange.conventions import Embedded
from polyvote.images.inputs import as_png
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.gate import synthetic_probes
from polyvote.models.manifest import Member
from polyvote.training.export import check_export, export_onnx
from polyvote.training.networks import Backbone
from polyvote.training.recipes import Settings


def export_from_hub(repository: str, folder: Path) -> Path:
    owner, _, model = repository.partition("/")
    if owner != "timm" or "." not in model:
        raise InvalidInputError("name a timm model with its tag, as in hf:timm/resnet50.a1_in1k")
    backbone = Backbone(model, "imagenet")
    about: Any = timm.get_pretrained_cfg(model)
    _, height, width = about.input_size
    subset = infer_imagenet_subset(about.to_dict())
    stretched = about.crop_mode == "squash" and about.crop_pct == 1
    if not subset or height != width or not (about.crop_mode == "center" or stretched):
        raise InvalidInputError(f"{repository} is no ImageNet classifier of square, central crops")
    preprocessing = Preprocessing(
        height=height,
        width=width,
        resampling=about.interpolation,
        mean=about.mean,
        std=about.std,
        crop_share=None if stretched else about.crop_pct,
    )
    described = Embedded(labels=_labels(ImageNetInfo(subset)), preprocessing=preprocessing)
    network, _ = backbone.build(Settings(architecture=model, size=height), about.num_classes, 0)
    export_onnx(network, described, path := folder / f"{model}.onnx")

    files = [as_png(probe) for probe in synthetic_probes(2)]
    with torch.no_grad():
        logits = network(
            torch.from_numpy(
                preprocessing.normalise(np.stack(list(map(preprocessing.decode, files))))
            )
        )
    member = Member(name="imported", sha256=hash_file(path), **dict(described))
    check_export(member, path, files, softmax(logits.numpy()))
    return path


def _labels(info: Any) -> tuple[str, ...]:
    """Each class's first name. Where two classes share one, its WordNet id tells them apart."""
    ids = info.label_names()
    names = [info.label_name_to_description(each).partition(",")[0].strip() for each in ids]
    counts = Counter(names)
    return tuple(n if counts[n] == 1 else f"{n} ({i})" for n, i in zip(names, ids, strict=True))
