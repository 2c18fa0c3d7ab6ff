"""Keeps the files in step with the database.

Files are written before the transaction that names them, and removed after the one that forgets
them. So a crash at any point leaves the old state or the new, and at worst an unused file.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock
from sqlalchemy import select

from polyvote.errors import StorageError
from polyvote.hashes import hash_file
from polyvote.home import compiled_folder
from polyvote.manifest import Bundle, Manifest
from polyvote.variants import Variant
from registry import rows
from registry.database import Database, storage_errors
from registry.store import FileStore
from registry.tables import VariantRow, VersionRow


class Storage:
    def __init__(self, home: Path, database: Database) -> None:
        self._home, self._database = home, database
        self.files = FileStore(home / "store", compiled_folder(home))
        self._probes = FileStore(home / "probes")  # apart, since they are users' images

    def bundle(
        self, manifest: Manifest, probes: str | None, variants: Mapping[str, Variant]
    ) -> Bundle:
        paths = {digest: self.files.path(digest) for digest in manifest.digests}
        for variant in variants.values():
            paths |= {digest: store.path(digest) for store, digest in self._places(variant)}
        return Bundle(manifest, paths, self._probes.path(probes) if probes else None, variants)

    def put_version(self, bundle: Bundle) -> str | None:
        """Returns the hash of its probes."""
        for digest in bundle.manifest.digests:
            self.files.put(bundle.files[digest], digest)
        for variant in bundle.variants.values():
            self.put_variant(variant, bundle.files)
        if not bundle.probes:
            return None
        self._probes.put(bundle.probes, digest := hash_file(bundle.probes))
        return digest

    def put_variant(self, variant: Variant, files: Mapping[str, Path]) -> None:
        for store, digest in self._places(variant):
            store.put(files[digest], digest)

    def doubt_version(self, version: VersionRow) -> None:
        members = map(rows.read_member, version.members)
        self.files.doubt(digest for member in members for digest in member.digests)
        self._probes.doubt(filter(None, [version.probes]))
        self.doubt_variants(version)

    def doubt_variants(self, version: VersionRow) -> None:
        for variant in map(rows.read_variant, version.variants):
            for store, digest in self._places(variant):
                store.doubt([digest])

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """One writer at a time, so that none removes a file that another is about to name."""
        with storage_errors(self._home), FileLock(self._home / "store.lock"):
            try:
                yield
            finally:
                # The outcome is decided by now. What cannot be tidied is left to the next writer.
                with contextlib.suppress(OSError, StorageError):
                    self._settle()

    def _places(self, variant: Variant) -> list[tuple[FileStore, str]]:
        return [(self._probes if d == variant.probes else self.files, d) for d in variant.digests]

    def _settle(self) -> None:
        with self._database.reading() as session:
            variants = map(rows.read_variant, session.scalars(select(VariantRow)).all())
            used = {digest for member in rows.all_members(session) for digest in member.digests}
            used |= {digest for variant in variants for digest in variant.digests}
            used |= {digest for digest in session.scalars(select(VersionRow.probes)) if digest}
        self.files.settle(used)
        self._probes.settle(used)
