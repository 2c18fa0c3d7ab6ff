"""Polyvote's Python API: train an ensemble, evaluate it, and classify images with it."""

import importlib
import os
from typing import TYPE_CHECKING

# These libraries report usage to their makers unless told not to before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# OpenMP's threads spin while they wait for each other, for milliseconds by default. Beside another
# busy program they take the core from the very thread that they wait for. These are read once, as
# PyTorch is imported: the first by GNU's runtime, and the second by Intel's and LLVM's.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("KMP_BLOCKTIME", "0")

if TYPE_CHECKING:
    from polyvote.app.api.audit import audit
    from polyvote.app.api.evaluation import evaluate, load
    from polyvote.app.api.training import TrainResult, train
    from polyvote.common.errors import ImageError, PolyvoteError, ServerError
    from polyvote.evaluation.results import Evaluation
    from polyvote.images import Reading, read_image
    from polyvote.inference.client import Client
    from polyvote.inference.ensemble import Ensemble
    from polyvote.inference.replies import Failure, Prediction
    from polyvote.training.audit.results import Audit

__all__ = [
    "Audit",
    "Client",
    "Ensemble",
    "Evaluation",
    "Failure",
    "ImageError",
    "PolyvoteError",
    "Prediction",
    "Reading",
    "ServerError",
    "TrainResult",
    "audit",
    "evaluate",
    "load",
    "read_image",
    "train",
]

# Imported on first use, so that `polyvote --help` does not wait for NumPy and Pillow.
_MODULE_OF = {
    "Audit": "training.audit.results",
    "Client": "inference.client",
    "Ensemble": "inference.ensemble",
    "Evaluation": "evaluation.results",
    "Failure": "inference.replies",
    "ImageError": "common.errors",
    "PolyvoteError": "common.errors",
    "Prediction": "inference.replies",
    "Reading": "images",
    "ServerError": "common.errors",
    "TrainResult": "app.api.training",
    "audit": "app.api.audit",
    "evaluate": "app.api.evaluation",
    "load": "app.api.evaluation",
    "read_image": "images",
    "train": "app.api.training",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'polyvote' has no attribute {name!r}")
    return getattr(importlib.import_module(f"polyvote.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
