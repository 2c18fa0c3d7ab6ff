"""Turns a classifier on the Hugging Face hub into ONNX, with its own labels and preprocessing."""

import json
import shutil
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import load_file
from timm.data import ImageNetInfo, infer_imagenet_subset  # type: ignore[attr-defined]

from polyvote.common.arrays import softmax
from polyvote.common.errors import InvalidInputError, TrainingError
from polyvote.common.files import hash_file
from polyvote.common.records import name_from, validating
from polyvote.engines.onnx_runtime import open_session
from polyvote.exchange.conventions import Embedded, transformers_conventions
from polyvote.images.inputs import as_png
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.gate import synthetic_probes
from polyvote.models.manifest import Member
from polyvote.training.export import check_export, export_onnx
from polyvote.training.networks import Backbone
from polyvote.training.networks.pretrained import download
from polyvote.training.recipes import Settings

_WEIGHTS = "model.safetensors"
_TRANSFORMERS_FILES = "config.json", "preprocessor_config.json"


def export_from_hub(repository: str, folder: Path) -> Path:
    """Only safetensors weights are read, and no code from the repository is run."""
    owner, _, model = repository.partition("/")
    path = Path(tempfile.mkdtemp(dir=folder), f"{name_from(model or owner)}.onnx")
    if owner == "timm":
        if "." not in model:
            raise InvalidInputError(
                "name a timm model with its tag, as in hf:timm/resnet50.a1_in1k"
            )
        backbone = Backbone(model, "imagenet")
        about: Any = timm.get_pretrained_cfg(model)
        settings = Settings(architecture=model, size=about.input_size[1])
        network, _ = backbone.build(settings, about.num_classes, 0)
        return _export_timm(network, about.to_dict(), _imagenet_labels(about.to_dict()), path)
    try:
        config = json.loads(download(repository, "config.json").read_bytes())
        if "pretrained_cfg" in config and "model_type" not in config:
            return _export_fine_tuned(repository, config, path)
        return _export_transformers(repository, path)
    except (KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
        raise InvalidInputError(
            f"{repository} is no image classifier of timm or Transformers: {error!r:.300}"
        ) from error


def _export_fine_tuned(repository: str, config: dict[str, Any], path: Path) -> Path:
    about, classes = config["pretrained_cfg"], config["num_classes"]
    # With a colon, the name would send timm to another repository or folder.
    if not timm.is_model(architecture := config["architecture"]) or ":" in architecture:
        raise ValueError(f"timm has no architecture {architecture}")
    arguments = {"num_classes": classes, "pretrained": False, "checkpoint_path": None}
    arguments |= {"global_pool": config["global_pool"]} if "global_pool" in config else {}
    network = timm.create_model(architecture, **config.get("model_args", {}) | arguments)
    network.load_state_dict(load_file(download(repository, _WEIGHTS)))
    names, descriptions = config.get("label_names"), config.get("label_descriptions")
    labels = names or (descriptions if isinstance(descriptions, list) else None)
    return _export_timm(network, about, labels or _imagenet_labels(about | config), path)


def _export_transformers(repository: str, path: Path) -> Path:
    """With its settings beside it, as Optimum would leave them."""
    try:
        import transformers
    except ImportError as error:
        raise TrainingError(
            f"{repository} needs Transformers; install Polyvote with the `transformers` extra"
        ) from error
    for name in _TRANSFORMERS_FILES:
        shutil.copyfile(download(repository, name), path.with_name(name))
    path.with_name(_WEIGHTS).symlink_to(download(repository, _WEIGHTS))
    network, found = transformers.AutoModelForImageClassification.from_pretrained(
        path.parent, trust_remote_code=False, output_loading_info=True, dtype=torch.float32
    )
    # Transformers would fill in a head at random.
    if found["missing_keys"]:
        raise ValueError(f"its weights lack {min(found['missing_keys'])}")
    preprocessing = Preprocessing(**transformers_conventions(path.parent).settings)
    probes = np.stack(list(map(preprocessing.resize, synthetic_probes(2))))
    images = preprocessing.normalise(probes)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        expected = network.eval()(pixel_values=torch.from_numpy(images)).logits.numpy()
        torch.onnx.export(
            network,
            f=path,
            kwargs={"pixel_values": torch.from_numpy(images)},
            dynamic_shapes={"pixel_values": {0: "batch"}},
            external_data=False,
            verbose=False,
        )
    logits, *_ = open_session(str(path), ["CPUExecutionProvider"]).run(
        None, {"pixel_values": images}
    )
    if not np.allclose(softmax(logits), softmax(expected), rtol=0.01, atol=1e-7):
        raise TrainingError(f"the export of {repository} disagrees with PyTorch")
    return path


def _export_timm(network: Any, about: dict[str, Any], labels: Any, path: Path) -> Path:
    _, height, width = about["input_size"]
    mode, share = about.get("crop_mode") or "center", about.get("crop_pct") or 0.875
    stretched = mode == "squash" and share == 1
    if height != width or not (mode == "center" or stretched):
        raise InvalidInputError(f"{path.stem} is no classifier of square, central crops")
    with validating(f"the settings of {path.stem}"):
        preprocessing = Preprocessing(
            height=height,
            width=width,
            resampling=about["interpolation"],
            mean=about["mean"],
            std=about["std"],
            crop_share=None if stretched else share,
        )
        described = Embedded(labels=labels, preprocessing=preprocessing)
    export_onnx(network.eval(), described, path)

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


def _imagenet_labels(about: dict[str, Any]) -> tuple[str, ...]:
    """Each class's first name. Where two classes share one, its WordNet id tells them apart."""
    if not (subset := infer_imagenet_subset(about)):
        raise InvalidInputError("that model is no ImageNet classifier, and names no labels")
    info: Any = ImageNetInfo(subset)
    ids = info.label_names()
    names = [info.label_name_to_description(each).partition(",")[0].strip() for each in ids]
    counts = Counter(names)
    return tuple(n if counts[n] == 1 else f"{n} ({i})" for n, i in zip(names, ids, strict=True))
