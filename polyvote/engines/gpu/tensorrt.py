"""Finds and loads TensorRT 10, the release that ONNX Runtime's provider is linked against."""

import contextlib
import ctypes
import importlib
import os
import sys
from pathlib import Path

from polyvote.common.errors import EngineError

if sys.platform == "win32":
    _LIBRARY, _SEARCH_PATH = "nvinfer_10.dll", "PATH"
else:
    _LIBRARY, _SEARCH_PATH = "libnvinfer.so.10", "LD_LIBRARY_PATH"
_SYSTEM_FOLDERS = "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64"


def load_tensorrt() -> int:
    """Load the library with TF32 turned off, and return its version."""
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorrt")  # pip's copy of the libraries
    try:
        library = ctypes.CDLL(_LIBRARY, winmode=0)  # without it, Windows ignores PATH
    except OSError as error:
        raise EngineError(
            'TensorRT 10 is not installed; `pip install "tensorrt<11"` installs it'
        ) from error
    # The provider has no option for it (onnxruntime#26029). An engine must be run with the
    # value that it was built with, so every precision gets the same.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    return int(library.getInferLibVersion())


def system_tensorrt() -> list[tuple[str, int]]:
    """The name and size of each copy that pip did not install, without loading any."""
    folders = [*filter(None, os.getenv(_SEARCH_PATH, "").split(os.pathsep)), *_SYSTEM_FOLDERS]
    paths = (path for folder in folders for path in Path(folder).glob(_LIBRARY))
    return [(path.resolve().name, path.stat().st_size) for path in paths if path.exists()]
