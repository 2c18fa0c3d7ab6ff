"""Opens the database, brings its schema up to date, and hands out transactions."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, inspect, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from polyvote.common.errors import StorageError
from polyvote.registry.backends import Backend

MIGRATIONS = Path(__file__).parent / "migrations"
# Known here so that opening a current registry does not import Alembic.
SCHEMA_REVISION = "0003"


class Database:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        with self.reading() as session:
            current = _revision(session.connection()) == SCHEMA_REVISION
        if not current:
            with self.writing() as session:
                self._migrate(session.connection())

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with storage_errors(self._backend.place), Session(self._backend.reader) as session:
            yield session

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """A transaction that commits whole or not at all. Other writers wait their turn."""
        backend = self._backend
        with storage_errors(backend.place), Session(backend.writer) as session, session.begin():
            yield session

    @contextmanager
    def files_lock(self) -> Iterator[None]:
        with storage_errors(self._backend.place), self._backend.files_lock():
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
                f"the registry in {self._backend.place} was written by a newer release (schema "
                f"{found}), and has been left untouched; upgrade Polyvote to open it"
            )
        command.upgrade(config, "head")


@contextmanager
def storage_errors(place: Path | str) -> Iterator[None]:
    try:
        yield
    except (DBAPIError, OSError) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        raise StorageError(f"cannot use the registry in {place}: {cause}") from error


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision
