"""Polyvote's own files: where they live, how they are written safely, and their hashes."""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import platformdirs

from polyvote.common.arrays import Pixels


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_pixels(pixels: Pixels) -> str:
    """Recognises a picture that was saved again without loss, which changes its file's hash."""
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()


PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file, readable by its owner only, that appears at `path` once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(PARTIAL_SUFFIX, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
    if os.name == "posix":  # the rename itself must outlast a power cut
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)


# Polyvote's own, and what a new volume or a file manager leaves in an empty folder.
_OWN_ENTRIES = (
    *("registry.db", "store", "probes", "shared", "credentials", "reserve", "runs", "scratch"),
    *("cache", "demo", "ray", "huggingface", "tmp", "lost+found", ".DS_Store"),
)


def find_home(given: Path | None = None) -> Path:
    """The folder given, else `POLYVOTE_HOME`, else the platform's folder for user data."""
    chosen = given or os.environ.get("POLYVOTE_HOME") or platformdirs.user_data_path("polyvote")
    return Path(chosen).expanduser().absolute()


def compiled_folder(home: Path) -> Path:
    """Holds a folder for each model file, by its hash, with what engines have compiled of it."""
    return home / "cache" / "compiled"


def make_home(home: Path) -> None:
    """Private, since it will hold credentials and samples of the user's images."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    mode = stat.S_IMODE(home.stat().st_mode)
    # Others keep a folder that is meant for all, as /tmp is, or that holds other things too.
    if mode & 0o077 and not mode & stat.S_ISVTX:
        with contextlib.suppress(OSError):  # it is read-only, or another user's
            if all(path.name.startswith(_OWN_ENTRIES) for path in home.iterdir()):
                home.chmod(mode & ~0o077)
