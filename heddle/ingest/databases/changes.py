"""Telling, without reading its rows, whether a table in a database may have changed."""

import re
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from heddle.ingest.cells.origin import Source
from heddle.ingest.databases.address import locate
from heddle.ingest.databases.connect import connect

# SQL whose result can change while the database does not. SQLite's date() means today.
_VOLATILE = re.compile(
    r"(?i)'now'|\b(get_)?current_(date|(local)?time)|\blocaltime"
    r"|\b(now|today|random\w*|gen_random_uuid|uuid(v\d)?|age|transaction_timestamp)\s*\("
    r"|\b(date|time|datetime|julianday|unixepoch)\s*\(\s*\)|\b(using\s+|table)sample\b"
)
# A commit reaches the log before readers can see it, and this allows for the time between.
SETTLING_SECONDS = 2


def fingerprint(source: Source) -> tuple[Any, list[Path]] | None:
    """The database's file, and its write-ahead log, which holds the latest commits."""
    path = locate(source.database or "", source.folder)
    if isinstance(path, str) or _VOLATILE.search(source.query or ""):
        return None
    files, stamps = [path], [_stamp(path)]
    start, mark, rest = str(path).partition("?")  # DuckDB takes what follows a ? for options.
    for log in (Path(f"{path}-wal"), Path(f"{start}.wal{mark}{rest}")):
        with suppress(FileNotFoundError):
            size, written_ns = stamp = _stamp(log)
            if size and abs(time.time() - written_ns / 1e9) < SETTLING_SECONDS:
                return None
            if size:  # Merely reading leaves an empty log.
                files.append(log)
                stamps.append(stamp)
    named = (source.query or source.table or "").casefold()
    if any(view in named for view in _volatile_views(path, tuple(stamps))):
        return None
    return (files, source.table, source.query), files


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@lru_cache(maxsize=64)
def _volatile_views(path: Path, stamps: tuple[tuple[int, int], ...]) -> frozenset[str]:
    """Their names, and those of views built on them. `stamps` only keys the cache."""
    with connect(path) as snapshot:
        views = [(t.name.casefold(), t.definition.casefold()) for t in snapshot.tables]
    found = {name for name, sql in views if _VOLATILE.search(sql)}
    while more := {name for name, sql in views if any(view in sql for view in found)} - found:
        found |= more
    return frozenset(found)
