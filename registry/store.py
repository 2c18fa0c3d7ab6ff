"""A folder of files named by their hashes, so that each is kept once."""

import hashlib
import shutil
from collections.abc import Iterable, Set
from pathlib import Path

from polyvote.atomic import PARTIAL_SUFFIX, atomic_write
from polyvote.errors import DamagedFileError
from polyvote.hashes import hash_file

_BLOCK_BYTES = 1 << 20
_DOUBT_SUFFIX = ".doubt"


class FileStore:
    """Anyone may read. Only the holder of the registry's file lock may change anything.

    A file is removed only if an operation put it in doubt, never just because the database does
    not name it: that may be a database restored from an older backup.
    """

    def __init__(self, folder: Path, derived: Path | None = None) -> None:
        """`derived` may hold a folder for each file, which goes when the file does."""
        self._folder, self._derived = folder, derived

    def path(self, digest: str) -> Path:
        return self._folder / digest

    def put(self, source: Path, digest: str) -> None:
        """Copy a file in, unless it is here already. A damaged copy is replaced."""
        target = self.path(digest)
        if target.is_file() and hash_file(target) == digest:
            return
        if not source.is_file():
            raise DamagedFileError(f"the file {source.name} is missing")
        self.doubt([digest])
        found = hashlib.sha256()
        with source.open("rb") as original, atomic_write(target) as copy:
            while block := original.read(_BLOCK_BYTES):
                found.update(block)
                copy.write(block)
            if found.hexdigest() != digest:
                raise DamagedFileError(f"the file {source.name} is damaged: its hash has changed")

    def doubt(self, digests: Iterable[str]) -> None:
        """Mark files whose use depends on a transaction that has yet to commit."""
        self._folder.mkdir(exist_ok=True)
        for digest in digests:
            self.path(digest).with_suffix(_DOUBT_SUFFIX).touch()

    def settle(self, used: Set[str]) -> None:
        """Remove the doubted files that are not in use, a killed writer's included."""
        for partial in self._folder.glob(f"*{PARTIAL_SUFFIX}"):
            partial.unlink()
        for mark in self._folder.glob(f"*{_DOUBT_SUFFIX}"):
            if mark.stem not in used:
                self.path(mark.stem).unlink(missing_ok=True)
                if self._derived:
                    shutil.rmtree(self._derived / mark.stem, ignore_errors=True)
            mark.unlink()
