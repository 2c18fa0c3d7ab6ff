"""Keeps the files in step with the database.

Files are written before the transaction that names them, and removed after the one that forgets
them. So a crash at any point leaves the old state or the new, and at worst an unused file.
"""

import contextlib
import itertools
import os
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from sqlalchemy import select
from sqlalchemy.orm import Session

from polyvote.common.concurrency import map_ahead
from polyvote.common.errors import DamagedFileError, StorageError
from polyvote.common.files import compiled_folder, hash_file
from polyvote.models.manifest import Bundle, Manifest
from polyvote.models.variants import Variant
from polyvote.registry import queries
from polyvote.registry.database import Database, storage_errors
from polyvote.registry.file_store import FileStore, RemoteStore
from polyvote.registry.tables import DeletedProbesRow, FeedbackRow, VariantRow, VersionRow


@dataclass(frozen=True)
class Sharing:
    """Where a registry lies, other than in the home."""

    database_url: str | None = None
    store_url: str | None = None
    share_probes: bool = False


NOT_SHARED = Sharing()


class Storage:
    def __init__(self, home: Path, database: Database, sharing: Sharing) -> None:
        self._home, self._database, self._shared = home, database, bool(sharing.database_url)
        with database.read_session() as session:
            registry_id = queries.identity(session).id
        self._remote = remote = (
            RemoteStore(sharing.store_url, registry_id) if sharing.store_url else None
        )
        folder = home / "shared" / registry_id if self._shared else home
        self._lock = folder / "store.lock"
        self._reserve = _DiskReserve(home)
        self.files = FileStore(folder / "store", remote, derived=compiled_folder(home))
        # Apart, since they are users' images.
        self._probes = FileStore(folder / "probes", remote, mirrored=sharing.share_probes)

    def bundle(
        self, manifest: Manifest, probes: str | None, variants: Mapping[str, Variant]
    ) -> Bundle:
        paths = {digest: self.files.path(digest) for digest in manifest.digests}
        paths |= {manifest.groups: self._probes.path(manifest.groups)} if manifest.groups else {}
        for variant in variants.values():
            paths |= {digest: store.path(digest) for store, digest in self._locate(variant)}
        return Bundle(manifest, paths, self._probes.path(probes) if probes else None, variants)

    def fetch(self, bundle: Bundle) -> None:
        """Bring a version's files here. It can do without any but its members'."""
        owners = {digest: m.name for m in bundle.manifest.members for digest in m.digests}
        if not self._remote:
            if not all(bundle.files[digest].exists() for digest in owners):
                self.check_store()
            return
        stored = [(self.files, digest) for digest in bundle.manifest.digests]
        stored += [each for variant in bundle.variants.values() for each in self._locate(variant)]
        stored += [(self._probes, bundle.probes.name)] if bundle.probes else []
        stored += [(self._probes, bundle.manifest.groups)] if bundle.manifest.groups else []
        missing = map_ahead(lambda each: each[0].needs_fetch(each[1]), stored)
        for store, digest in itertools.compress(stored, missing):
            try:
                # So that the processes of one machine download a file once.
                with storage_errors(self._home), FileLock(self._lock):
                    store.fetch(digest)
            except DamagedFileError as error:
                if digest in owners:
                    self.check_store()
                    raise DamagedFileError(
                        f"{bundle.manifest.reference}, member {owners[digest]}: {error}. "
                        "Import a good copy, or train again."
                    ) from error

    def prune_cache(self) -> None:
        if not self._shared:
            return
        # A writer's new files are not in use yet, so this waits for another time.
        with contextlib.suppress(OSError, StorageError), FileLock(self._lock, blocking=False):
            used = self._referenced()
            with self._database.read_session() as session:
                # What the database merely does not name may be newer than its backup.
                for digest in self._probes.local_digests() - used:
                    if session.get(DeletedProbesRow, digest):
                        self._probes.remove_local(digest)
                copies_only = queries.identity(session).store_id is not None
            for digest in self.files.local_digests() - used if copies_only else ():
                self.files.remove_local(digest)

    def put_version(self, bundle: Bundle) -> str | None:
        """Returns the hash of its probes."""
        for digest in bundle.manifest.digests:
            self.files.put(bundle.files[digest], digest)
        for variant in bundle.variants.values():
            self.put_variant(variant, bundle.files)
        if bundle.groups:
            self._probes.put(bundle.groups, str(bundle.manifest.groups))
        if not (bundle.probes and bundle.probes.is_file()):
            return None
        self._probes.put(bundle.probes, digest := hash_file(bundle.probes))
        return digest

    def put_variant(self, variant: Variant, files: Mapping[str, Path]) -> None:
        for store, digest in self._locate(variant):
            # Its probes may have stayed on the machine that made it.
            if store is self.files or files[digest].is_file():
                store.put(files[digest], digest)

    def put_private(self, content: bytes, digest: str) -> None:
        self._probes.put_bytes(content, digest)

    def private_file(self, digest: str) -> Path | None:
        """None unless it is on this machine, or can be brought here."""
        if self._probes.needs_fetch(digest):
            missing = contextlib.suppress(DamagedFileError)
            with missing, storage_errors(self._home), FileLock(self._lock):
                self._probes.fetch(digest)
        return path if (path := self._probes.path(digest)).is_file() else None

    def delete_feedback(self, session: Session, row: FeedbackRow) -> None:
        self._mark_probes_for_gc(session, row.digest)
        session.delete(row)

    def mark_version_for_gc(self, session: Session, version: VersionRow) -> None:
        members = map(queries.read_member, version.members)
        self.files.mark_for_gc(digest for member in members for digest in member.digests)
        shared, groups = queries.own_files(version.manifest)
        self.files.mark_for_gc(shared)
        self._mark_probes_for_gc(session, groups)
        self._mark_probes_for_gc(session, version.probes)
        self.mark_variants_for_gc(session, version)

    def mark_variants_for_gc(self, session: Session, version: VersionRow) -> None:
        for variant in map(queries.read_variant, version.variants):
            self.files.mark_for_gc(variant.files.values())
            self._mark_probes_for_gc(session, variant.probes)

    def _mark_probes_for_gc(self, session: Session, digest: str | None) -> None:
        if digest:
            self._probes.mark_for_gc([digest])
            if self._shared:
                session.merge(DeletedProbesRow(digest=digest))

    @contextlib.contextmanager
    def write_lock(self, *, deleting: bool = False) -> Iterator[None]:
        """One writer at a time, so that none removes a file that another is about to name."""
        with self._database.files_lock(), storage_errors(self._home), FileLock(self._lock):
            if deleting:
                self._reserve.release()
            if not self.check_store():
                self._adopt_store()
            try:
                yield
            finally:
                # The outcome is decided by now. What cannot be tidied is left to the next writer.
                with contextlib.suppress(OSError, StorageError):
                    self._collect_garbage()
                with contextlib.suppress(OSError):
                    self._reserve.fill()

    def ensure_reserve(self) -> None:
        """For a home from a release that kept no reserve. A writer at work sees to it itself."""
        if not self._reserve.exists():
            with contextlib.suppress(OSError), FileLock(self._lock, blocking=False):
                self._reserve.fill()

    def check_store(self) -> bool:
        """Whether the store given is the registry's. Raises if its files are in another."""
        with self._database.read_session() as session:
            store_id = queries.identity(session).store_id
        matches = self._remote.has_store_id(store_id) if self._remote else not store_id
        if store_id and not matches and self._referenced():
            given = "they are not in the one given" if self._remote else "none was given"
            raise StorageError(
                f"this registry keeps its files in a store, and {given}; set POLYVOTE_STORE_URL "
                "as on the other machines"
            )
        # A registry in the home has every file there too, so any store will do.
        return not self._shared or matches

    def _adopt_store(self) -> None:
        needed, store_id = self._referenced(probes=False), uuid.uuid4().hex
        if needed - self.files.local_digests():
            raise StorageError(
                "this registry's files are on another machine; use the store from there first"
            )
        for digest in needed:
            self.files.put(self.files.path(digest), digest)
        if self._remote:
            self._remote.add_store_id(store_id)
        with self._database.write_session() as session:
            queries.identity(session).store_id = store_id if self._remote else None

    def _locate(self, variant: Variant) -> list[tuple[FileStore, str]]:
        return [(self._probes if d == variant.probes else self.files, d) for d in variant.digests]

    def _collect_garbage(self) -> None:
        used = self._referenced()
        self.files.collect_garbage(used)
        self._probes.collect_garbage(used)

    def _referenced(self, *, probes: bool = True) -> set[str]:
        with self._database.read_session() as session:
            variants = [queries.read_variant(row) for row in session.scalars(select(VariantRow))]
            used = {digest for member in queries.all_members(session) for digest in member.digests}
            used |= {digest for variant in variants for digest in variant.files.values()}
            lists = [
                queries.own_files(text) for text in session.scalars(select(VersionRow.manifest))
            ]
            private = [*session.scalars(select(VersionRow.probes)), *(v.probes for v in variants)]
            private += session.scalars(select(FeedbackRow.digest))
        used |= {digest for shared, _ in lists for digest in shared}
        private += [groups for _, groups in lists]
        return used | {digest for digest in private if digest and probes}


_MARGIN_BYTES = 1 << 17
_BLOCK_BYTES = 1 << 16


class _DiskReserve:
    """Disk space that is set aside, so that deleting still works when the disk is full.

    SQLite must write its journal before it can forget a row, and files go only after that.
    """

    def __init__(self, home: Path) -> None:
        self._path, self._database = home / "reserve", home / "registry.db"

    def exists(self) -> bool:
        return self._path.exists()

    def fill(self) -> None:
        """A journal holds each page of the database at most once, and a few bytes about it."""
        size = self._database.stat().st_size if self._database.exists() else 0
        with self._path.open("ab") as file:
            while file.tell() < size + size // 100 + _MARGIN_BYTES:
                file.write(os.urandom(_BLOCK_BYTES))  # zeros may take no space

    def release(self) -> None:
        self._path.unlink(missing_ok=True)
