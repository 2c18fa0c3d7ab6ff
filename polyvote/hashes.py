"""How files and images are recognised again."""

import hashlib
from pathlib import Path

import numpy as np

from polyvote.arrays import Pixels


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_pixels(pixels: Pixels) -> str:
    """Recognises a picture that was saved again without loss, which changes its file's hash."""
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()
