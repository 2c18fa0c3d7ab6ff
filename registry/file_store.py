"""Content-addressed files, each kept once: in a local folder, and optionally a remote store."""

import contextlib
import functools
import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator, Set
from io import BufferedIOBase, BytesIO
from pathlib import Path
from typing import Any

from polyvote.common.errors import DamagedFileError, InvalidInputError, PolyvoteError, StorageError
from polyvote.common.files import PARTIAL_SUFFIX, atomic_write, hash_file

_BLOCK_BYTES = 1 << 20
_GC_MARK_SUFFIX = ".doubt"  # as released versions write it, so that their marks are honoured

_STORE_ID_FILE = "claim"


class RemoteStore:
    """A registry's own folder in a store that several machines reach, such as an S3 bucket.

    Nothing is imported or connected before the first use, which a full cache never makes.
    """

    def __init__(self, url: str, registry_id: str) -> None:
        # The text is not repeated, since it may hold a password.
        if "://" not in url or re.match(r"\s*s3a?://.*@", url, re.IGNORECASE):
            raise InvalidInputError(
                "the store's URL must look like s3://BUCKET/FOLDER or file:///FOLDER; "
                "S3's keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        self._url, self._registry_id = url, registry_id

    def has_store_id(self, store_id: str | None) -> bool:
        """By this a machine knows that it has the registry's store."""
        with self.open(f"{_STORE_ID_FILE}-{store_id}") as file:
            if file:
                return True
        # Stores that were first used before release 0.5.0 have the id in one file.
        with self.open(_STORE_ID_FILE) as file:
            return file is not None and file.read().decode() == store_id

    def add_store_id(self, store_id: str) -> None:
        """A file for each, since a killed writer's upload may land after the next writer's."""
        with self._access(f"{_STORE_ID_FILE}-{store_id}", writing=True) as (store, path):
            store.pipe_file(path, store_id.encode())

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BufferedIOBase | None]:
        """None if there is no such file."""
        with self._access(name) as (store, path), contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(store.open(path, "rb"))
            except FileNotFoundError:
                file = None
            yield file

    def put(self, source: Path, digest: str) -> None:
        """Upload a file, unless a good copy is there."""
        with self.open(digest) as file:
            if file and hashlib.file_digest(file, "sha256").hexdigest() == digest:
                return
        with self._access(digest, writing=True) as (store, path):
            # Not every kind of store shows a file only once it is whole.
            store.put_file(str(source), path + PARTIAL_SUFFIX)
            store.mv(path + PARTIAL_SUFFIX, path)

    def remove(self, name: str) -> None:
        with self._access(name) as (store, path):
            for each in (path, path + PARTIAL_SUFFIX):
                with contextlib.suppress(FileNotFoundError):
                    store.rm_file(each)

    @contextlib.contextmanager
    def _access(self, name: str, *, writing: bool = False) -> Iterator[tuple[Any, str]]:
        try:
            store, root = self._filesystem
            # S3 has no folders. There this would list the whole bucket, or try to create it.
            if writing and "s3" not in store.protocol:
                store.makedirs(root, exist_ok=True)
            yield store, f"{root}/{name}"
        except PolyvoteError:
            raise
        except Exception as error:  # each kind of store raises its own library's errors
            raise StorageError(f"cannot use the file store: {error!r}") from error

    @functools.cached_property
    def _filesystem(self) -> tuple[Any, str]:
        try:
            import fsspec

            # Other machines write too, so no listing may be remembered.
            store, root = fsspec.url_to_fs(self._url.strip(), use_listings_cache=False)
        except ImportError as error:
            raise StorageError(
                f"the file store needs a library: {error}. Polyvote's `s3` extra has those for S3"
            ) from error
        return store, f"{root.rstrip('/')}/{self._registry_id}"


class FileStore:
    """Anyone may read. Only the holder of the registry's file lock may change anything.

    A file is removed only if an operation marked it for garbage collection, never just because the
    database does not name it: that may be a database restored from an older backup. Only a copy of
    what the remote store keeps may be dropped for that reason.
    """

    def __init__(
        self,
        folder: Path,
        remote: RemoteStore | None,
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
            self.mark_for_gc([digest])
            with source.open("rb") as original:
                self._write(original, digest, f"the file {source.name}")
        if self._mirror:
            self._mirror.put(self.path(digest), digest)

    def put_bytes(self, content: bytes, digest: str) -> None:
        if not self._has(digest):
            self.mark_for_gc([digest])
            self._write(BytesIO(content), digest, "the file")
        self.put(self.path(digest), digest)

    def needs_fetch(self, digest: str) -> bool:
        """Whether there is a remote store to ask, and no good copy here."""
        return bool(self._mirror) and not self._has(digest)

    def fetch(self, digest: str) -> None:
        if self._mirror and self.needs_fetch(digest):
            with self._mirror.open(digest) as original:
                if not original:
                    raise DamagedFileError(f"the file {digest} is missing from the file store")
                self._write(original, digest, f"the file {digest} in the file store")

    def mark_for_gc(self, digests: Iterable[str]) -> None:
        """Mark files whose use depends on a transaction that has yet to commit."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for digest in digests:
            self.path(digest).with_suffix(_GC_MARK_SUFFIX).touch()

    def collect_garbage(self, used: Set[str]) -> None:
        """Remove the marked files that are not in use, a killed writer's included."""
        for partial in self._folder.glob(f"*{PARTIAL_SUFFIX}"):
            partial.unlink()
        for mark in self._folder.glob(f"*{_GC_MARK_SUFFIX}"):
            if mark.stem not in used:
                self.remove_local(mark.stem)
                if self._remote:
                    self._remote.remove(mark.stem)
            mark.unlink()

    def local_digests(self) -> set[str]:
        """The files on this machine."""
        return {path.name for path in self._folder.glob("*") if not path.suffix}

    def remove_local(self, digest: str) -> None:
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
