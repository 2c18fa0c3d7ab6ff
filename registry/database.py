"""Opens the database, brings its schema up to date, and hands out transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, NullPool, create_engine, event, inspect, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from polyvote.errors import StorageError

MIGRATIONS = Path(__file__).parent / "migrations"
# Known here so that opening a current registry does not import Alembic.
SCHEMA_REVISION = "0002"
_BUSY_TIMEOUT_S = 60


class Database:
    # SQLite's default journal is kept. Unlike WAL, it can be read on a full disk and over NFS.

    def __init__(self, path: Path) -> None:
        self._path = path
        self._engine = create_engine(
            URL.create("sqlite", database=str(path)),
            poolclass=NullPool,
            connect_args={"timeout": _BUSY_TIMEOUT_S, "isolation_level": None},
        )
        event.listen(self._engine, "connect", _enforce_foreign_keys)
        event.listen(self._engine, "begin", _begin)
        with self.reading() as session:
            current = _revision(session.connection()) == SCHEMA_REVISION
        if not current:
            with self.writing() as session:
                self._migrate(session.connection())

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with storage_errors(self._path.parent), Session(self._engine) as session:
            yield session

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """A transaction that commits whole or not at all. Other writers wait their turn."""
        engine = self._engine.execution_options(writes=True)
        with storage_errors(self._path.parent), Session(engine) as session, session.begin():
            yield session

    def _migrate(self, connection: Connection) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.script import ScriptDirectory

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        if (found := _revision(connection)) and found not in known:
            raise StorageError(
                f"{self._path} was written by a newer release (schema {found}), and has been left "
                "untouched; upgrade Polyvote to open it"
            )
        command.upgrade(config, "head")


@contextmanager
def storage_errors(home: Path) -> Iterator[None]:
    try:
        yield
    except (DBAPIError, OSError) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        raise StorageError(f"cannot use the registry in {home}: {cause}") from error


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision


def _enforce_foreign_keys(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")


def _begin(connection: Connection) -> None:
    # A writer that took its lock only after reading would fail at once if another got there first.
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
