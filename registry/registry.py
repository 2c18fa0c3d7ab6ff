"""`Registry`: the operations on versions, aliases and members."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import delete, select

from polyvote.common.errors import ConflictError, NotFoundError
from polyvote.common.files import hash_bytes, make_home
from polyvote.common.records import LIVE, Reference, check_alias
from polyvote.ensembling.metrics import PairedCounts
from polyvote.models.manifest import Bundle, Manifest, Member
from polyvote.models.variants import Variant
from polyvote.registry import queries, work_folders
from polyvote.registry.database import Database, Postgres, Sqlite, storage_errors
from polyvote.registry.feedback import FeedbackStore
from polyvote.registry.queries import EnsembleEntry
from polyvote.registry.storage import NOT_SHARED, Sharing, Storage
from polyvote.registry.tables import (
    AliasRow,
    ComparisonRow,
    EnsembleRow,
    FeedbackRow,
    MemberRow,
    PlacementRow,
    VersionRow,
    memberships,
)


@dataclass(frozen=True)
class StoredVersion:
    id: int
    """Of its row. After a backup is restored, it may come to stand for another version."""
    key: str
    """A hash of the row and its manifest, which tells whether a loaded copy is still current."""
    bundle: Bundle


def _key(version_id: int, manifest: str) -> str:
    return hash_bytes(f"{version_id} {manifest}".encode())


class Registry:
    """Safe to use from several threads, processes and machines at once."""

    def __init__(self, home: Path, sharing: Sharing = NOT_SHARED) -> None:
        self.home, url = home, sharing.database_url
        with storage_errors(home):
            make_home(home)
            backend = Postgres(url) if url else Sqlite(home / "registry.db")
        self._database = Database(backend)
        self._storage = Storage(home, self._database, sharing)
        self.feedback = FeedbackStore(self._database, self._storage)
        self.keeps_images_local = bool(url and not (sharing.store_url and sharing.share_probes))
        """Whether other machines use the registry, but never get this one's private images."""
        self.prune_cache()
        work_folders.remove_abandoned_scratch(home)
        self._storage.ensure_reserve()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder in the home. If its process is killed, the next command removes it."""
        with storage_errors(self.home), work_folders.scratch_folder(self.home) as folder:
            yield folder

    def check_store(self) -> None:
        """Raise now what storing files would, before the work of making them."""
        self._storage.check_store()

    def prune_cache(self) -> None:
        """Drop this machine's copies of what other machines have deleted."""
        self._storage.prune_cache()

    # Versions

    def names(self) -> list[str]:
        with self._database.read_session() as session:
            return queries.ensemble_names(session)

    def describe(self, name: str) -> EnsembleEntry:
        with self._database.read_session() as session:
            return queries.read_entry(session, name)

    def describe_all(self) -> list[EnsembleEntry]:
        with self._database.read_session() as session:
            return [queries.read_entry(session, name) for name in queries.ensemble_names(session)]

    def resolve(self, reference: Reference) -> StoredVersion:
        """A version, with its files on this machine."""
        stored = self.look_up(reference)
        self.fetch(stored.bundle)
        return stored

    def fetch(self, bundle: Bundle) -> None:
        self._storage.fetch(bundle)

    def look_up(self, reference: Reference) -> StoredVersion:
        """A version, whose files may have yet to be fetched."""
        with self._database.read_session() as session:
            row = queries.find_version(session, reference)
            variants = {each.precision: queries.read_variant(each) for each in row.variants}
            bundle = self._storage.bundle(queries.read_manifest(row), row.probes, variants)
            return StoredVersion(row.id, _key(row.id, row.manifest), bundle)

    def version_ids(self) -> dict[Reference, int]:
        """What every version number and alias stands for, without reading any manifest."""
        numbers = select(EnsembleRow.name, VersionRow.number, VersionRow.id).join(VersionRow)
        aliases = select(EnsembleRow.name, AliasRow.name, AliasRow.version_id).join(AliasRow)
        with self._database.read_session() as session:
            found = [*session.execute(numbers), *session.execute(aliases)]
        return {Reference(name, target): version_id for name, target, version_id in found}

    def version_keys(self, ids: Collection[int]) -> dict[int, str]:
        """The keys of those of these versions that exist. No other manifest is read."""
        query = select(VersionRow.id, VersionRow.manifest).where(VersionRow.id.in_(ids))
        with self._database.read_session() as session:
            return {each: _key(each, manifest) for each, manifest in session.execute(query)}

    def add_version(
        self, bundle: Bundle, *, promote: bool = False, placements: Mapping[str, str] | None = None
    ) -> Manifest:
        """Store a bundle under the next number. It goes live if asked to, or if it is the first.

        One that failed its checks never does, and does not count as the first.
        """
        with self._storage.write_lock():
            probes = self._storage.put_version(bundle)
            with self._database.write_session() as session:
                ensemble = queries.ensure_ensemble(session, bundle.manifest.name)
                was_live = any(m.alias == LIVE for m in queries.alias_moves(session, ensemble))
                first = not (was_live and queries.version_numbers(session, ensemble))
                ensemble.last_version += 1
                manifest = bundle.manifest.model_copy(update={"version": ensemble.last_version})
                members = {
                    member.id: queries.ensure_member(session, member) for member in manifest.members
                }
                version = VersionRow(
                    ensemble_id=ensemble.id,
                    number=manifest.version,
                    manifest=manifest.model_dump_json(),
                    probes=probes,
                    members=list(members.values()),
                )
                session.add(version)
                session.flush()
                for variant in bundle.variants.values():
                    queries.set_variant(session, version, variant)
                if (first or promote) and not manifest.failed_checks:
                    queries.move_alias(session, version, LIVE, rollback=False)
                queries.save_placements(session, ensemble, placements or {})
        return manifest

    def attach(self, version_id: int, variant: Variant, files: Mapping[str, Path]) -> None:
        """Give a version a variant, in place of any that it had of that precision."""
        with self._storage.write_lock():
            self._storage.put_variant(variant, files)
            with self._database.write_session() as session:
                if not (version := session.get(VersionRow, version_id)):
                    raise NotFoundError("the version has been deleted meanwhile")
                self._storage.mark_variants_for_gc(session, version)
                queries.set_variant(session, version, variant)

    def placements(self, name: str) -> dict[str, str]:
        """The split that each image had when this name was last trained on it, by file hash."""
        with self._database.read_session() as session:
            return queries.placements(session, name)

    def delete(self, name: str, number: int | None = None, *, force: bool = False) -> None:
        """Delete one version, or all of a name, and the files that nothing else uses.

        All of a name includes its feedback and its abandoned runs, which may be all that it has.
        """
        has_no_version = number is None and name not in self.names()
        if has_no_version and self.feedback.clear(name, queued=None) + self._remove_runs(name):
            return
        self._delete_versions(name, number, force)
        if number is None:
            self._remove_runs(name)

    def _remove_runs(self, name: str) -> int:
        with storage_errors(self.home):
            return work_folders.remove_abandoned_runs(self.home, name)

    def _delete_versions(self, name: str, number: int | None, force: bool) -> None:
        with self._storage.write_lock(deleting=True), self._database.write_session() as session:
            ensemble = queries.find_ensemble(session, name)
            numbers = queries.version_numbers(session, ensemble)
            chosen = numbers if number is None else [number]
            versions = [queries.find_version(session, Reference(name, each)) for each in chosen]
            for alias, target in queries.aliases(session, ensemble).items():
                if target in chosen and not force:
                    what = f"all {len(numbers)} version(s) of {name}" if number is None else "it"
                    raise ConflictError(
                        f"{name}@{target} is in use as {name}@{alias}; deleting {what} needs force"
                    )
            for version in versions:
                self._storage.mark_version_for_gc(session, version)
                session.delete(version)
            if number is None:
                for row in session.scalars(select(FeedbackRow).filter_by(ensemble_id=ensemble.id)):
                    self._storage.delete_feedback(session, row)
            session.flush()
            if number is None:
                session.delete(ensemble)
            elif (
                chosen == numbers
            ):  # only the feedback and the count of versions outlive the last one
                session.execute(delete(PlacementRow).filter_by(ensemble_id=ensemble.id))
            unused = MemberRow.id.not_in(select(memberships.c.member_id))
            session.execute(delete(MemberRow).where(unused, ~MemberRow.standalone))

    # Aliases

    def move_alias(
        self,
        name: str,
        alias: str,
        number: int,
        *,
        rollback: bool = False,
        expected: int | None = None,
    ) -> None:
        """Refused unless the alias is still at the version `expected`, where 0 stands for none.

        A `rollback` is also refused unless `number` is still the version to go back to.
        """
        with self._database.write_session() as session:
            queries.expect_alias(session, name, alias, expected)
            if rollback and (earlier := queries.rollback_target(session, name, alias)) != number:
                raise ConflictError(
                    f"{name}@{alias} would go back to version {earlier}, not {number}; "
                    "it was not moved"
                )
            version = queries.find_version(session, Reference(name, number))
            queries.move_alias(session, version, check_alias(alias), rollback=rollback)

    def record_comparison(self, ours: Manifest, theirs: Manifest, counts: PairedCounts) -> None:
        images, gained, lost = counts
        with self._database.write_session() as session:
            first, second = (
                queries.find_version(session, Reference(each.name, each.version)).id
                for each in (ours, theirs)
            )
            for own, other, won, missed in (
                (first, second, gained, lost),
                (second, first, lost, gained),
            ):
                session.merge(
                    ComparisonRow(
                        version_id=own, other_id=other, images=images, gained=won, lost=missed
                    )
                )

    def check_promotion(self, name: str, alias: str, number: int, *, force: bool) -> str | None:
        """Says how a version compared with the one that it would replace, if it has been.

        Raises `ConflictError` if it was clearly worse, unless that is forced.
        """
        with self._database.read_session() as session:
            version = queries.find_version(session, Reference(name, number))
            current = queries.aliases(session, queries.find_ensemble(session, name)).get(alias)
            if current in (None, number):
                return None
            other = queries.find_version(session, Reference(name, alias))
            if not (row := session.get(ComparisonRow, (version.id, other.id))):
                return None
            counts = PairedCounts(row.images, row.gained, row.lost)
        found = counts.describe(f"{name}@{number}", f"{name}@{current}")
        if counts.is_clearly_worse and not force:
            raise ConflictError(f"{found} Promoting it needs force.")
        return found

    def is_live(self, version: Manifest) -> bool:
        return self.describe(version.name).aliases.get(LIVE) == version.version

    def promote(self, version: Manifest) -> None:
        """Make a version live, unless it is, or it failed its checks."""
        if not (self.is_live(version) or version.failed_checks):
            self.check_promotion(version.name, LIVE, version.version, force=False)
            self.move_alias(version.name, LIVE, version.version)

    def remove_alias(self, name: str, alias: str, expected: int | None = None) -> None:
        if check_alias(alias) == LIVE:
            raise ConflictError(f"{name}@{LIVE} can be moved, but not removed")
        with self._database.write_session() as session:
            queries.expect_alias(session, name, alias, expected)
            version = queries.find_version(session, Reference(name, alias))
            session.execute(delete(AliasRow).filter_by(ensemble_id=version.ensemble_id, name=alias))

    def rollback_target(self, name: str, alias: str = LIVE) -> int:
        """Where the alias stood before its last promotion. Each rollback goes one further back."""
        with self._database.read_session() as session:
            return queries.rollback_target(session, name, alias)

    def expect_alias(self, name: str, alias: str, expected: int | None) -> None:
        """Raise now what `move_alias` would, before the work of checking or loading a version."""
        with self._database.read_session() as session:
            queries.expect_alias(session, name, alias, expected)

    # Members

    def members(self) -> list[Member]:
        with self._database.read_session() as session:
            return queries.all_members(session)

    def add_member(self, member: Member, path: Path) -> None:
        """Store a network that belongs to no version yet."""
        with self._storage.write_lock():
            self._storage.files.put(path, member.sha256)
            with self._database.write_session() as session:
                queries.ensure_member(session, member).standalone = True

    def combine(self, name: str, member_ids: Sequence[str], rule: str) -> Bundle:
        """A bundle of registered members, ready for `add_version`."""
        with self._database.read_session() as session:
            members = [
                queries.read_member(queries.find_member(session, each)) for each in member_ids
            ]
        self.fetch(bundle := self._storage.bundle(Manifest.of(name, members, rule), None, {}))
        return bundle

    def delete_member(self, member_id: str) -> None:
        with self._storage.write_lock(deleting=True), self._database.write_session() as session:
            member = queries.find_member(session, member_id)
            if session.scalar(select(memberships).filter_by(member_id=member_id).limit(1)):
                raise ConflictError(f"member {member_id} belongs to a version; delete that first")
            self._storage.files.mark_for_gc(queries.read_member(member).digests)
            session.delete(member)
