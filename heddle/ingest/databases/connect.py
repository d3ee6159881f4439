"""Opening a database of any kind. A file is only ever opened by the helper process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from heddle.ingest.databases.address import FILE_ENDINGS, is_new
from heddle.ingest.databases.snapshot import DatabaseError, Snapshot
from heddle.runtime.errors import HeddleError
from heddle.runtime.helper_process import call_in_helper

T = TypeVar("T")
ATTEMPTS = 5


def with_snapshot(location: Path | str, function: Callable[..., T], *arguments: Any) -> T:
    """`function(snapshot, *arguments)`, on a `location` from `locate`."""
    return _where_it_opens(_on_one_snapshot, location, function, *arguments)


def with_writer(location: Path | str, function: Callable[..., T], *arguments: Any) -> T:
    """The same in a transaction that may write, and that `function` may commit. A file that does
    not exist is made, of the kind that its ending names."""
    return _where_it_opens(_on_a_writer, location, function, *arguments)


def _where_it_opens(run: Callable[..., T], location: Path | str, *arguments: Any) -> T:
    if isinstance(location, str):
        return run(location, *arguments)
    return call_in_helper(run, location.absolute(), *arguments)


def is_database(path: Path) -> bool:
    return call_in_helper(_file_kind, path.absolute()) is not None


def _on_one_snapshot(location: Path | str, function: Callable[..., T], *arguments: Any) -> T:
    for _ in range(ATTEMPTS):
        with _connect(location) as snapshot, naming(snapshot.name):
            result = function(snapshot, *arguments)
            if not (replaced := snapshot.replaced_tables()):
                return result
    raise HeddleError(
        f"{location} cannot be read: '{replaced[0]}' was truncated or replaced during each of "
        f"{ATTEMPTS} attempts. Run again when the job that fills it has finished."
    )


def _on_a_writer(location: Path | str, function: Callable[..., T], *arguments: Any) -> T:
    try:
        with closing(_open(location, writes=True)) as writer:
            writer.begin()
            return function(writer, *arguments)
    except DatabaseError as error:
        raise HeddleError(f"{location} cannot be written: {error}. Nothing has changed.") from None


@contextmanager
def _connect(location: Path | str) -> Iterator[Snapshot]:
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


def _open(location: Path | str, writes: bool = False) -> Snapshot:
    """A driver is imported only when it is needed."""
    if isinstance(location, str):
        from heddle.ingest.databases.postgres import PostgresSnapshot

        return PostgresSnapshot(location, writes)
    if writes and is_new(location):
        kind = FILE_ENDINGS.get(location.suffix.lower())
        if kind == "duckdb":
            location.unlink(missing_ok=True)  # DuckDB refuses an empty file.
    else:
        kind = _file_kind(location)
    if kind == "sqlite":
        from heddle.ingest.databases.sqlite import SqliteSnapshot

        return SqliteSnapshot(location, writes)
    if kind == "duckdb":
        from heddle.ingest.databases.duck import DuckSnapshot

        return DuckSnapshot(location, writes)
    raise DatabaseError("it is not a SQLite or DuckDB database")


def _file_kind(path: Path) -> str | None:
    """`sqlite` or `duckdb`, by the first bytes, since both go by names such as shop.db."""
    with path.open("rb") as file:
        start = file.read(16)
    if start == b"SQLite format 3\0":
        return "sqlite"
    return "duckdb" if start[8:12] == b"DUCK" else None
