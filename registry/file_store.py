"""A folder of files named by their hashes, so that each is kept once."""

import hashlib
import shutil
from collections.abc import Iterable, Set
from io import BufferedIOBase
from pathlib import Path

from polyvote.common.errors import DamagedFileError
from polyvote.common.files import PARTIAL_SUFFIX, atomic_write, hash_file
from polyvote.registry.remote import Remote

_BLOCK_BYTES = 1 << 20
_DOUBT_SUFFIX = ".doubt"


class FileStore:
    """Anyone may read. Only the holder of the registry's file lock may change anything.

    A file is removed only if an operation put it in doubt, never just because the database does
    not name it: that may be a database restored from an older backup. Only a copy of what the
    remote store keeps may be dropped for that reason.
    """

    def __init__(
        self,
        folder: Path,
        remote: Remote | None,
        *,
        mirrored: bool = True,
        derived: Path | None = None,
    ) -> None:
        """`derived` may hold a folder for each file, which goes when the file does.

        Unless it is `mirrored`, only removals reach the remote store.
        """
        self._folder, self._remote, self._derived = folder, remote, derived
        self._mirror = remote if mirrored else None

    def path(self, digest: str) -> Path:
        return self._folder / digest

    def put(self, source: Path, digest: str) -> None:
        """Copy a file in, unless it is here already. A damaged copy is replaced."""
        if not self._has(digest):
            if not source.is_file():
                raise DamagedFileError(f"the file {source.name} is missing")
            self.doubt([digest])
            with source.open("rb") as original:
                self._write(original, digest, f"the file {source.name}")
        if self._mirror:
            self._mirror.put(self.path(digest), digest)

    def lacks(self, digest: str) -> bool:
        """Whether there is a remote store to ask, and no good copy here."""
        return bool(self._mirror) and not self._has(digest)

    def fetch(self, digest: str) -> None:
        if self._mirror and self.lacks(digest):
            with self._mirror.reading(digest) as original:
                if not original:
                    raise DamagedFileError(f"the file {digest} is missing from the file store")
                self._write(original, digest, f"the file {digest} in the file store")

    def doubt(self, digests: Iterable[str]) -> None:
        """Mark files whose use depends on a transaction that has yet to commit."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for digest in digests:
            self.path(digest).with_suffix(_DOUBT_SUFFIX).touch()

    def settle(self, used: Set[str]) -> None:
        """Remove the doubted files that are not in use, a killed writer's included."""
        for partial in self._folder.glob(f"*{PARTIAL_SUFFIX}"):
            partial.unlink()
        for mark in self._folder.glob(f"*{_DOUBT_SUFFIX}"):
            if mark.stem not in used:
                self.drop(mark.stem)
                if self._remote:
                    self._remote.remove(mark.stem)
            mark.unlink()

    def held(self) -> set[str]:
        """The files on this machine."""
        return {path.name for path in self._folder.glob("*") if not path.suffix}

    def drop(self, digest: str) -> None:
        """Remove this machine's copy."""
        self.path(digest).unlink(missing_ok=True)
        if self._derived:
            shutil.rmtree(self._derived / digest, ignore_errors=True)

    def _has(self, digest: str) -> bool:
        return self.path(digest).is_file() and hash_file(self.path(digest)) == digest

    def _write(self, original: BufferedIOBase, digest: str, what: str) -> None:
        found = hashlib.sha256()
        with atomic_write(self.path(digest)) as copy:
            while block := original.read(_BLOCK_BYTES):
                found.update(block)
                copy.write(block)
            if found.hexdigest() != digest:
                raise DamagedFileError(f"{what} is damaged: its hash has changed")
