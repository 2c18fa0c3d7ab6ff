"""A folder of files named by their hashes, so that each is kept once."""

import hashlib
import re
from collections.abc import Set
from pathlib import Path

from polyvote.atomic import PARTIAL_SUFFIX, atomic_write
from polyvote.errors import DamagedFileError
from polyvote.hashes import hash_file

_BLOCK_BYTES = 1 << 20


class FileStore:
    """Anyone may read. Only the holder of the registry's file lock may change anything."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, digest: str) -> Path:
        return self._folder / digest

    def put(self, source: Path, digest: str) -> None:
        """Copy a file in, unless it is here already. A damaged copy is replaced."""
        target = self.path(digest)
        if target.is_file() and hash_file(target) == digest:
            return
        if not source.is_file():
            raise DamagedFileError(f"the file {source.name} is missing")
        found = hashlib.sha256()
        with source.open("rb") as original, atomic_write(target) as copy:
            while block := original.read(_BLOCK_BYTES):
                found.update(block)
                copy.write(block)
            if found.hexdigest() != digest:
                raise DamagedFileError(f"the file {source.name} is damaged: its hash has changed")

    def remove_partial_files(self) -> None:
        """What a killed writer left behind."""
        for path in self._folder.glob(f"*{PARTIAL_SUFFIX}"):
            path.unlink()

    def keep_only(self, digests: Set[str]) -> None:
        for path in self._folder.glob("*"):
            if re.fullmatch("[0-9a-f]{64}", path.name) and path.name not in digests:
                path.unlink()
