"""Opens the database, brings its schema up to date, and hands out transactions.

SQLite and PostgreSQL differ only in connecting and in making writers take turns.
"""

import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Protocol

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    NullPool,
    create_engine,
    event,
    inspect,
    make_url,
    text,
)
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from polyvote.common.errors import InvalidInputError, StorageError

MIGRATIONS = Path(__file__).parent / "migrations"
# Known here so that opening a current registry does not import Alembic.
SCHEMA_REVISION = "0005"

_BUSY_TIMEOUT_S = 60
# A host that has gone silent must not hang a caller for the quarter of an hour that TCP allows.
_POSTGRES_TIMEOUTS = {"connect_timeout": "10", "keepalives_idle": "10", "tcp_user_timeout": "30000"}
# A holder is idle for as long as its upload takes, but one that has vanished must be noticed.
_LOCK_SETTINGS = (
    "SET LOCAL lock_timeout = '10min'; SET LOCAL idle_in_transaction_session_timeout = 0; "
    "SET LOCAL tcp_keepalives_idle = 30; SET LOCAL tcp_keepalives_interval = 5"
)
_WRITING_LOCK, _FILES_LOCK = (int.from_bytes(b"polyvote") + number for number in range(2))


class Backend(Protocol):
    location: str
    """For messages, so it holds no password."""
    reader: Engine
    """Each transaction sees one state."""
    writer: Engine
    """Each transaction waits until the one before has ended."""

    def files_lock(self) -> AbstractContextManager[None]:
        """Keeps other machines from changing the registry's files."""


class Sqlite(Backend):
    # The default journal is kept. Unlike WAL, it can be read on a full disk and over NFS.

    def __init__(self, path: Path) -> None:
        self.location = str(path.parent)
        if not path.exists():
            path.touch(0o600)  # SQLite would let everyone read it
        self.reader = create_engine(
            URL.create("sqlite", database=str(path)),
            poolclass=NullPool,
            connect_args={"timeout": _BUSY_TIMEOUT_S, "isolation_level": None},
        )
        event.listen(self.reader, "connect", self._configure)
        event.listen(self.reader, "begin", self._begin)
        self.writer = self.reader.execution_options(writes=True)

    def files_lock(self) -> AbstractContextManager[None]:
        return nullcontext()

    @staticmethod
    def _configure(connection: sqlite3.Connection, _record: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA temp_store = MEMORY")  # the disk may be full

    @staticmethod
    def _begin(connection: Connection) -> None:
        # A writer that locked only after reading would fail at once if another got there first.
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


class Postgres(Backend):
    def __init__(self, text: str) -> None:
        url = _postgres_url(text)
        self.location = f"the PostgreSQL database {url.database or url.username} on {url.host}"
        try:
            # Each replica of a server holds its pool open, so that is kept small.
            self._engine = create_engine(url, pool_pre_ping=True, pool_size=2, max_overflow=-1)
        except ImportError as error:
            raise StorageError(
                "PostgreSQL needs psycopg; install Polyvote with the `postgres` extra"
            ) from error
        # Or the pool's connections would be dropped while open, with a warning.
        weakref.finalize(self, self._engine.dispose)
        self.reader = self._engine.execution_options(isolation_level="REPEATABLE READ")
        # So that a writer sees what was committed while it waited.
        self.writer = self._engine.execution_options(isolation_level="READ COMMITTED")
        event.listen(
            self.writer, "begin", lambda connection: _advisory_lock(connection, _WRITING_LOCK)
        )

    @contextmanager
    def files_lock(self) -> Iterator[None]:
        connection = self._engine.connect()
        try:
            _advisory_lock(connection, _FILES_LOCK)
            yield
        finally:
            with suppress(DBAPIError):  # the work may have been committed, and then it stands
                connection.close()


def _advisory_lock(connection: Connection, key: int) -> None:
    """Held until the transaction ends, however its process does."""
    connection.exec_driver_sql(f"{_LOCK_SETTINGS}; SELECT pg_advisory_xact_lock({key})")


def _postgres_url(text: str) -> URL:
    # The text is not repeated, since it may hold a password.
    invalid = InvalidInputError(
        "the database's URL must look like postgresql://USER:PASSWORD@HOST:PORT/NAME, with any of "
        "@ : / ? % in the password percent-encoded; leave it out for SQLite"
    )
    try:
        url = make_url(text.strip())
    except ArgumentError, ValueError:
        raise invalid from None
    cut_password = "@" in f"{url.host}{url.database}{[*url.query]}"
    if url.get_backend_name().lower() not in ("postgresql", "postgres") or cut_password:
        raise invalid
    return url.set(drivername="postgresql+psycopg", query={**_POSTGRES_TIMEOUTS, **url.query})


class Database:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        with self.read_session() as session:
            current = _revision(session.connection()) == SCHEMA_REVISION
        if not current:
            with self.write_session() as session:
                self._migrate(session.connection())

    @contextmanager
    def read_session(self) -> Iterator[Session]:
        with storage_errors(self._backend.location), Session(self._backend.reader) as session:
            yield session

    @contextmanager
    def write_session(self) -> Iterator[Session]:
        """A transaction that commits whole or not at all. Other writers wait their turn."""
        backend = self._backend
        with storage_errors(backend.location), Session(backend.writer) as session, session.begin():
            yield session

    @contextmanager
    def files_lock(self) -> Iterator[None]:
        with storage_errors(self._backend.location), self._backend.files_lock():
            yield

    def _migrate(self, connection: Connection) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.script import ScriptDirectory

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        if (found := _revision(connection)) and found not in known:
            raise StorageError(
                f"the registry in {self._backend.location} was written by a newer release (schema "
                f"{found}), and has been left untouched; upgrade Polyvote to open it"
            )
        command.upgrade(config, "head")


@contextmanager
def storage_errors(location: Path | str) -> Iterator[None]:
    try:
        yield
    except (DBAPIError, OSError) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        raise StorageError(f"cannot use the registry in {location}: {cause}") from error


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision
