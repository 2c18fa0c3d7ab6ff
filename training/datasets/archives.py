"""Unpacks a zip into a temporary folder, which lasts as long as the process."""

import functools
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from polyvote.common.errors import DataError

_MOST_FILES = 500_000
# Images hardly shrink, so only a small archive may grow by much.
_MOST_GROWTH, _SMALL_BYTES = 100, 1 << 30


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def unpack(path: Path) -> Path:
    stat = path.stat()
    return Path(_unpacked(path.resolve(), stat.st_size, stat.st_mtime_ns).name)


@functools.cache
def _unpacked(path: Path, size: int, _changed: int) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="polyvote-")
    try:
        with zipfile.ZipFile(path) as archive:
            _check(path, archive.infolist(), size, shutil.disk_usage(folder.name).free)
            archive.extractall(folder.name)  # it makes no links, and stops at a file's stated size
    except BaseException as error:
        folder.cleanup()
        if isinstance(error, zipfile.BadZipFile | zlib.error | OSError | RuntimeError | EOFError):
            raise DataError(f"{path} cannot be unpacked: {error!s:.200}") from error
        raise
    return folder


def _check(path: Path, entries: list[zipfile.ZipInfo], size: int, free_bytes: int) -> None:
    total, advice = sum(each.file_size for each in entries), "unpack it yourself"
    if len(entries) > _MOST_FILES:
        raise DataError(f"{path} holds over {_MOST_FILES:,} files; {advice}")
    if total > max(_SMALL_BYTES, _MOST_GROWTH * size):
        raise DataError(f"{path} would grow to {total / 1e9:.1f} GB, which images do not; {advice}")
    if total > free_bytes / 2:
        raise DataError(
            f"{path} would fill over half of the room in the temporary folder; {advice}"
        )
    for name in (PureWindowsPath(each.filename) for each in entries):
        if name.anchor or ".." in name.parts:
            raise DataError(f"{path} names a file outside its own folder: {name.as_posix()[:80]!r}")
