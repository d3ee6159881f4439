"""A table, view or query of a database as a source of rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from heddle.ingest.cells.origin import Source
from heddle.ingest.cells.table import Part
from heddle.ingest.databases.address import locate
from heddle.ingest.databases.connect import naming, with_snapshot
from heddle.ingest.databases.rows import from_item, header_of, read_rows
from heddle.ingest.databases.snapshot import Snapshot
from heddle.ingest.files.frames import typed_part


def read_together(wanted: Mapping[Source, Sequence[str] | None]) -> dict[Source, Part]:
    """Each database is read in one snapshot, and each of its tables once."""
    groups: dict[Path | str, dict[tuple[str, str], list[Source]]] = defaultdict(dict)
    for source in wanted:
        tables = groups[locate(source.database or "", source.folder)]
        tables.setdefault((source.table or "", source.query or ""), []).append(source)
    parts: dict[Source, Part] = {}
    for location, tables in groups.items():
        reads = []
        for (table, query), sources in tables.items():
            what = f"the query '{_start(query)}'" if query else f"table '{table}'"
            lists = [wanted[source] or () for source in sources]
            columns = [column for names in lists for column in names] if all(lists) else None
            reads.append(_Read(f"{location}, {what}", table, query, columns))
        frames = with_snapshot(location, _read_all, reads)
        for read, frame, sources in zip(reads, frames, tables.values(), strict=True):
            for source in sources:
                part = typed_part(read.name, frame, wanted[source])
                parts[source] = replace(part, header=header_of(frame))
    return parts


class _Read(NamedTuple):
    name: str  # For messages.
    table: str
    query: str
    columns: list[str] | None


def _read_all(snapshot: Snapshot, reads: list[_Read]) -> list[pa.Table]:
    for name, table, query, _ in reads:  # Locked first, no table is replaced while another is read.
        with naming(f"{name},"):
            snapshot.fetch(f"SELECT 1 FROM {from_item(snapshot, name, table, query)} LIMIT 0")
    frames = []
    for read in reads:
        with naming(f"{read.name},"):
            frames.append(read_rows(snapshot, *read))
    return frames


def first_rows(source: Source, count: int) -> Source:
    """A query for the start of a table or query, so that the rest stays in the database."""
    location = locate(source.database or "", source.folder)
    rows = with_snapshot(location, from_item, source.file, source.table, source.query)
    return replace(source, table=None, query=f"SELECT * FROM {rows} LIMIT {count}")


def _start(query: str) -> str:
    text = " ".join(query.split())
    return text if len(text) <= 50 else text[:47] + "..."
