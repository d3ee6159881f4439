"""Opening a database of any kind."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from heddle.ingest.databases.address import file_kind
from heddle.ingest.databases.snapshot import DatabaseError, Snapshot
from heddle.runtime.errors import HeddleError


@contextmanager
def connect(location: Path | str) -> Iterator[Snapshot]:
    """`location` comes from `locate`."""
    with ExitStack() as stack:
        with naming(str(location)):
            snapshot = stack.enter_context(closing(_open(location)))
            snapshot.begin()
            _ = snapshot.tables  # The first read fixes the moment that the snapshot shows.
        yield snapshot


@contextmanager
def naming(what: str) -> Iterator[None]:
    """Say what was being read when a database gave its reason for failing."""
    try:
        yield
    except DatabaseError as error:
        raise HeddleError(f"{what} cannot be read: {error}.") from None


def _open(location: Path | str) -> Snapshot:
    """A driver is imported only when it is needed."""
    if isinstance(location, str):
        from heddle.ingest.databases.postgres import PostgresSnapshot

        return PostgresSnapshot(location)
    kind = file_kind(location)
    if kind == "sqlite":
        from heddle.ingest.databases.sqlite import SqliteSnapshot

        return SqliteSnapshot(location)
    if kind == "duckdb":
        from heddle.ingest.databases.duck import DuckSnapshot

        return DuckSnapshot(location)
    raise DatabaseError("it is not a SQLite or DuckDB database")
