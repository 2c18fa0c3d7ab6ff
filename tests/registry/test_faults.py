import os
import resource
import subprocess
from contextlib import contextmanager

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import NullPool, create_engine, text

from polyvote.common.errors import StorageError
from polyvote.common.records import Reference
from polyvote.exchange.exports import write_export
from polyvote.registry import Registry
from polyvote.registry.database import SCHEMA_REVISION
from polyvote.registry.tables import Base
from tests.support.models import colour_bundle
from tests.support.scenarios import kill_writers
from tests.support.server import POLYVOTE, open_registry, partial_files, stored_files


@contextmanager
def database_of(home):
    url = os.environ.get("POLYVOTE_DATABASE_URL", f"sqlite:///{home / 'registry.db'}")
    with create_engine(url, poolclass=NullPool).begin() as connection:
        yield connection


def test_the_migrations_build_the_schema_that_the_code_uses(registry, home):
    with database_of(home) as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == SCHEMA_REVISION
        assert compare_metadata(context, Base.metadata) == []


def test_a_newer_releases_registry_is_refused_and_untouched(registry, home):
    def state():
        with database_of(home) as database:
            revision = database.scalar(text("SELECT version_num FROM alembic_version"))
        return revision, {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}

    with database_of(home) as database:
        database.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    before = state()
    with pytest.raises(StorageError, match="newer release"):
        open_registry(home)
    assert state() == before


def test_a_killed_writer_loses_nothing_and_leaves_nothing(place, home, tmp_path):
    assert kill_writers(home, tmp_path, kills=6) > 0
    open_registry(home).delete("busy", force=True)
    assert stored_files(home) == []


def test_writers_that_start_together_on_a_new_home_all_succeed(place, home, tmp_path):
    for gain in range(1, 5):
        write_export(colour_bundle(tmp_path, gains=[gain]), tmp_path / f"export{gain}")
    commands = (
        # With a home each, they stand for four machines.
        [
            *POLYVOTE,
            "import",
            "all",
            folder,
            "--home",
            folder / "home" if place == "shared" else home,
        ]
        for folder in tmp_path.glob("export*")
    )
    writers = [subprocess.Popen(command) for command in commands]
    assert [writer.wait() for writer in writers] == [0] * 4
    versions = open_registry(home).describe("all").versions
    assert [manifest.version for manifest in versions] == [1, 2, 3, 4]


@pytest.mark.parametrize("operation", ["add", "delete"])
def test_a_full_disk_leaves_the_old_state_or_the_new(tmp_path, operation):
    """Files are held to ever larger sizes, so that each write in turn is the one that fails."""
    old, new = colour_bundle(tmp_path), colour_bundle(tmp_path, gains=[5, 6], layers=1)
    unlimited, outcomes = resource.getrlimit(resource.RLIMIT_FSIZE), set()
    for limit in range(0, 140_000, 9_000):
        registry = Registry(tmp_path / f"home{limit}")
        registry.add_version(old)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
        try:
            registry.add_version(new) if operation == "add" else registry.delete(
                "colours", force=True
            )
            kept = [old, new] if operation == "add" else []
        except StorageError:
            kept = [old]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)

        reopened = Registry(registry.home)
        assert sum(len(entry.versions) for entry in reopened.describe_all()) == len(kept)
        for number in range(1, len(kept) + 1):
            reopened.resolve(Reference("colours", number)).bundle.verify()
        assert not partial_files(registry.home)
        outcomes.add(len(kept))
    assert len(outcomes) == 2, "the limits must span both failure and success"


def test_files_that_a_restored_database_does_not_know_are_kept(home, tmp_path):
    registry = Registry(home)
    registry.add_version(colour_bundle(tmp_path, "old", [1]))
    backup = (home / "registry.db").read_bytes()
    newer = colour_bundle(tmp_path, "new", [2])
    registry.add_version(newer)
    (home / "registry.db").write_bytes(backup)
    registry.delete("old", force=True)
    assert stored_files(home) == list(newer.files)
