"""Folders that a process works in, and what becomes of them when it is killed.

A folder is in use while the file beside it, `FOLDER.lock`, is locked. The lock ends with its
process, however that ends.
"""

import contextlib
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

_RUN = re.compile(r"(.+)-[0-9a-f]{12}")
# Earlier releases worked in the home's own tmp* folders, and locked nothing.
_UNLOCKED_SCRATCH = re.compile(r"tmp[a-z0-9_]{8}")
_SCRATCH_FILE = re.compile(r"[0-9a-f]{64}|check|probes")
_ABANDONED_AFTER_S = 24 * 3600


@dataclass(frozen=True)
class AbandonedRun:
    """The finished members of a training that was interrupted."""

    name: str
    folder: Path
    size_bytes: int


@contextlib.contextmanager
def scratch_folder(home: Path) -> Iterator[Path]:
    folder = home / "scratch" / uuid.uuid4().hex
    try:
        with _lock(folder):
            folder.mkdir(mode=0o700)
            yield folder
    finally:
        _remove_scratch(folder)


def remove_abandoned_scratch(home: Path) -> None:
    """What cannot be removed now is left for the next time."""
    for folder in home.glob("scratch/" + "?" * 32):
        with contextlib.suppress(OSError):  # which a lock that is held raises too
            with _lock(folder).acquire(blocking=False):
                pass  # a name is used once, so nobody will take this lock again
            _remove_scratch(folder)
    for folder in home.glob("tmp*"):
        with contextlib.suppress(OSError):
            if _is_old_scratch(folder):
                shutil.rmtree(folder)


def abandoned_runs(home: Path) -> list[AbandonedRun]:
    found = []
    for name, folder in _runs(home):
        with contextlib.suppress(OSError), _lock(folder).acquire(blocking=False):
            if size := sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()):
                found.append(AbandonedRun(name, folder, size))
    return found


def remove_abandoned_runs(home: Path, name: str) -> int:
    """Returns how many there were."""
    removed = 0
    for folder in (folder for owner, folder in _runs(home) if owner == name):
        with contextlib.suppress(TimeoutError), _lock(folder).acquire(blocking=False):
            shutil.rmtree(folder)
            removed += 1
    return removed


def _runs(home: Path) -> list[tuple[str, Path]]:
    folders = sorted(home.glob("runs/*"))
    return [(match[1], each) for each in folders if (match := _RUN.fullmatch(each.name))]


def _lock(folder: Path) -> FileLock:
    return FileLock(f"{folder}.lock")


def _remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        Path(f"{folder}.lock").unlink()


def _is_old_scratch(folder: Path) -> bool:
    """The home may be a folder that other programs use too, so the contents must fit as well."""
    if not _UNLOCKED_SCRATCH.fullmatch(folder.name):
        return False
    paths = list(folder.rglob("*"))
    changed = max(path.lstat().st_mtime for path in (folder, *paths))
    ours = bool(paths) and all(_SCRATCH_FILE.fullmatch(path.name) for path in paths)
    return ours and time.time() - changed > _ABANDONED_AFTER_S
