"""A table, view or query of a database as a source of rows."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from heddle.ingest.cells.origin import Source
from heddle.ingest.cells.table import Part, find_columns
from heddle.ingest.databases import changes
from heddle.ingest.databases.address import locate
from heddle.ingest.databases.connect import connect, naming
from heddle.ingest.databases.snapshot import Snapshot
from heddle.ingest.files.frames import typed_part
from heddle.runtime.errors import HeddleError

_QUOTED = r"'[^']*'|\"[^\"]*\""
_COMMENT = r"--[^\n]*|/\*.*?\*/"


@dataclass(frozen=True)
class DatabaseSource:
    source: Source

    def fingerprint(self) -> tuple[Any, list[Path]] | None:
        return changes.fingerprint(self.source)

    def read(self, columns: Sequence[str] | None) -> list[Part]:
        return [read_together({self.source: columns})[self.source]]


def read_together(wanted: Mapping[Source, Sequence[str] | None]) -> dict[Source, Part]:
    """Each database is read in one snapshot, and each of its tables once."""
    groups: dict[Path | str, dict[tuple[str, str], list[Source]]] = defaultdict(dict)
    for source in wanted:
        tables = groups[locate(source.database or "", source.folder)]
        tables.setdefault((source.table or "", source.query or ""), []).append(source)
    parts: dict[Source, Part] = {}
    for location, tables in groups.items():
        with connect(location) as snapshot:
            for (table, query), sources in tables.items():
                what = f"the query '{_start(query)}'" if query else f"table '{table}'"
                name = f"{snapshot.name}, {what}"
                lists = [wanted[source] or () for source in sources]
                columns = [column for names in lists for column in names] if all(lists) else None
                with naming(f"{name},"):
                    frame = _read(snapshot, name, table, query, columns)
                parts |= {source: typed_part(name, frame, wanted[source]) for source in sources}
    return parts


def _read(
    snapshot: Snapshot, name: str, table: str, query: str, wanted: Sequence[str] | None
) -> pa.Table:
    if query:
        rows, key = f"(\n{select_statement(name, query)}\n) AS query", tuple[str, ...]()
    else:
        stored = snapshot.find(table)
        rows, key = stored.sql, snapshot.primary_key(stored)
    header = snapshot.column_names(rows)
    if not header:
        raise HeddleError(f"{name}, has no columns.")
    chosen = {
        header[at] for at in find_columns(name, header, wanted or [h.strip() for h in header])
    }
    columns = [*key, *(column for column in header if column in chosen and column not in key)]
    frame = snapshot.select(rows, columns).rename_columns(columns)
    for column, cells in zip(columns, frame.columns, strict=True):
        try:
            cells.validate(full=True)
        except pa.ArrowInvalid:
            raise HeddleError(
                f"{name}, column '{column}': its text is not UTF-8. Store it as UTF-8."
            ) from None
    if not _is_ordered(query):
        frame = frame.take(_order(frame))
    return frame.select([column for column in header if column in chosen])


def _code(query: str) -> str:
    """The query with spaces in place of its comments, and marks in place of what it quotes."""
    return re.sub(
        f"({_QUOTED})|{_COMMENT}",
        lambda found: ("?" if found[1] else " ") * len(found[0]),
        query,
        flags=re.DOTALL,
    )


def select_statement(name: str, query: str) -> str:
    """Without its last semicolon. The database refuses to write; this only explains it better."""
    code = _code(query).rstrip("; \t\r\n")
    if not re.match(r"(?i)[\s(]*(select|with|from|values|table|pivot|unpivot)\b", code):
        raise HeddleError(f"{name}, is not a SELECT. A query can only read.")
    if ";" in code and "$" not in code:  # Dollars may quote it.
        raise HeddleError(f"{name}, holds several statements. Give one SELECT.")
    return query[: len(code)]


def _is_ordered(query: str) -> bool:
    """Whether it has an ORDER BY outside all brackets."""
    code = _code(query)
    return any(
        code.count("(", 0, found.start()) == code.count(")", 0, found.start())
        for found in re.finditer(r"(?i)\border\s+by\b", code)
    )


def _order(frame: pa.Table) -> pa.ChunkedArray:
    """By the columns from left to right. Sorting here spares the server, and ignores its locale."""
    import duckdb

    names = [f"c{at}" for at in range(frame.num_columns)]
    numbered = frame.rename_columns(names).append_column("at", pa.array(np.arange(len(frame))))
    with duckdb.connect(config={"temp_directory": ""}) as connection:
        ordered = connection.from_arrow(numbered).order(", ".join(names))
        return ordered.select('"at"').to_arrow_table()[0]


def _start(query: str) -> str:
    text = " ".join(query.split())
    return text if len(text) <= 50 else text[:47] + "..."
