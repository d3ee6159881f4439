"""Telling whether a table, view or query of a database may have changed."""

import re
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from heddle.ingest.cells.origin import Source
from heddle.ingest.databases.address import locate
from heddle.ingest.databases.connect import with_snapshot
from heddle.ingest.databases.rows import read_rows
from heddle.ingest.databases.snapshot import CatalogueTable, Snapshot
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import LockedPath, stamps

# A commit reaches the log before readers can see it, and this allows for the time between.
SETTLING_SECONDS = 2
# The words that may stand before a bracket in SQL whose result depends on the stored rows alone.
# Any other function might read the clock or draw random numbers.
_STEADY_WORDS = re.compile(
    "select|from|join|on|using|where|and|or|not|in|exists|as|by|having|over|filter|values|distinct"
    "|union|all|case|when|then|else|count|count_star|sum|min|max|avg|row_number|rank|lag|lead|cast"
    "|decimal|numeric|varchar|coalesce|nullif|ifnull|iif|abs|round|floor|ceil|ln|lower|upper|trim"
    "|substr|substring|length|replace|concat|extract|date_trunc|date_part|date_diff|year|month|day"
)
_UNSTEADY_WORDS = re.compile(r"\b(current_\w+|localtime\w*|now|today|(table)?sample)\b")


def fingerprint(source: Source) -> tuple[Any, list[Path]] | None:
    """The database's file, and its write-ahead log, which holds the latest commits. SQL that may
    depend on more than those is run, and a digest of its result joins the description."""
    path = locate(source.database or "", source.folder)
    if isinstance(path, str):
        return None
    files: list[Path] = [LockedPath(path)]
    start, mark, rest = str(path).partition("?")  # DuckDB takes what follows a ? for options.
    for log in (LockedPath(f"{path}-wal"), LockedPath(f"{start}.wal{mark}{rest}")):
        with suppress(FileNotFoundError):
            if (status := log.stat()).st_size:  # Merely reading leaves an empty log.
                if abs(time.time() - status.st_mtime) < SETTLING_SECONDS:
                    return None
                files.append(log)
    table, query = source.table or "", source.query or ""
    if _is_steady(query, table, _views(path, tuple(stamps(files)))):
        return (files, table, query), files
    digest = with_snapshot(path, _result_digest, table, query)
    return ((files, table, query, digest), files) if digest else None


@lru_cache(maxsize=64)
def _views(path: Path, stamps: tuple[Any, ...]) -> tuple[CatalogueTable, ...]:
    """`stamps` only keys the cache."""
    return with_snapshot(path, _stored_views)


def _stored_views(snapshot: Snapshot) -> tuple[CatalogueTable, ...]:
    return tuple(table for table in snapshot.tables if table.definition)


@lru_cache(maxsize=256)
def _is_steady(query: str, table: str, views: tuple[CatalogueTable, ...]) -> bool:
    """Whether the query, and each view that it or `table` may lead to, is sure to give the same
    rows for as long as the file stays the same."""
    sql, pending = query.casefold(), set(views)
    while named := {view for view in pending if view.name.casefold() in table.casefold() + sql}:
        sql += "".join(f";{view.definition.casefold()}" for view in named)
        pending -= named
    called = re.findall(r"""([\w"`\]]+)\s*\(""", sql)
    return all(map(_STEADY_WORDS.fullmatch, called)) and not _UNSTEADY_WORDS.search(sql)


def _result_digest(snapshot: Snapshot, table: str, query: str) -> str | None:
    try:
        frame = read_rows(snapshot, "", table, query, None)
    except HeddleError:  # The fault may lie in an unused column. If not, reading says so.
        return None
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, frame.schema) as writer:
        writer.write_table(frame)
    return xxhash.xxh3_128_hexdigest(memoryview(sink.getvalue()))
