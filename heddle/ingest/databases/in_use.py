"""Whether a graph reads a table of a database: by any name, or through a view or a query.

The database itself is asked, since only it knows what the names in some SQL stand for.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from heddle.ingest.cells.origin import Source
from heddle.ingest.databases.address import is_url, locate
from heddle.ingest.databases.connect import with_snapshot, with_writer
from heddle.ingest.databases.rows import from_item
from heddle.ingest.databases.snapshot import CatalogueTable, Snapshot
from heddle.runtime.errors import HeddleError


def reader_of(
    table: CatalogueTable, location: Path | str, sources: Sequence[Source]
) -> Source | None:
    """One of the sources that reads this table of the database at `location`, if any does."""
    if isinstance(location, Path):
        here = [source for source in sources if _is_in_file(source, location)]
        return with_writer(location, _needing, table, here) if here else None
    by_url = defaultdict(list)
    for source in sources:
        if source.database and is_url(source.database):
            by_url[source.database].append(source)
    for url, named in by_url.items():  # Each URL's user has a search path of its own.
        is_same = url == location or len({with_snapshot(u, _identity) for u in (url, location)}) < 2
        if is_same and (found := with_snapshot(url, _locking, table, named)):
            return found
    return None


def _is_in_file(source: Source, file: Path) -> bool:
    with suppress(HeddleError):
        if source.database and not is_url(source.database):
            return file.samefile(locate(source.database, source.folder))
    return False


def _needing(writer: Snapshot, table: CatalogueTable, sources: list[Source]) -> Source | None:
    """The first that can be read with the table and not without. The drop is never committed."""

    def can_be_read(rows: str) -> bool:
        with suppress(HeddleError):
            return writer.fetch(f"SELECT * FROM {rows} LIMIT 0") is not None
        return False

    writer.keep_inside()
    readable = {}
    for source in sources:
        with suppress(HeddleError):  # A table that is gone reads no other.
            if (rows := _rows(writer, source)) == table.sql:
                return source
            is_stored = source.table and writer.find(source.table).kind != "view"
            if not is_stored and can_be_read(rows):
                readable[rows] = source
    if readable:
        writer.fetch(f"DROP TABLE {table.sql}")
    return next((source for rows, source in readable.items() if not can_be_read(rows)), None)


def _identity(snapshot: Any) -> str:
    return snapshot.identity()


def _locking(snapshot: Any, table: CatalogueTable, sources: list[Source]) -> Source | None:
    """PostgreSQL locks what it reads. One row is fetched, so that the SQL's functions run."""
    for source in sources:
        cells = "query::text" if source.query else "1"  # A grant may cover only some columns.
        snapshot.fetch(f"SELECT {cells} FROM {_rows(snapshot, source)} LIMIT 1")
        if (table.schema, table.name) in snapshot.tables_read():
            return source
    return None


def _rows(snapshot: Snapshot, source: Source) -> str:
    return from_item(snapshot, source.file, source.table or "", source.query or "")
