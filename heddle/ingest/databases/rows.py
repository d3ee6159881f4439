"""The rows of a table, view or query, in an order that depends on nothing but those rows."""

import json
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from heddle.ingest.cells.table import find_columns
from heddle.ingest.databases.snapshot import Snapshot
from heddle.ingest.files.frames import large_type
from heddle.runtime.errors import HeddleError

_QUOTED = r"'[^']*'|\"[^\"]*\""
_COMMENT = r"--[^\n]*|/\*.*?\*/"


def from_item(snapshot: Snapshot, name: str, table: str, query: str) -> str:
    """The SQL that follows FROM. `name` is what messages call the table or query."""
    return f"(\n{_select_statement(name, query)}\n) AS query" if query else snapshot.find(table).sql


def read_rows(
    snapshot: Snapshot, name: str, table: str, query: str, wanted: Sequence[str] | None
) -> pa.Table:
    """The wanted columns, or all that this user may read. `header_of` gives the names of all."""
    rows = from_item(snapshot, name, table, query)
    key: list[str] = []
    if query:
        header = allowed = snapshot.column_names(rows)
    else:
        stored = snapshot.find(table)
        header, allowed = snapshot.table_columns(stored)
        key = [column for column in snapshot.primary_key(stored) if column in allowed]
    if not header:
        raise HeddleError(f"{name}, has no columns.")
    wanted = wanted or [column.strip() for column in allowed or header]
    chosen = {header[at] for at in find_columns(name, header, wanted)}
    columns = [*key, *(column for column in header if column in chosen and column not in key)]
    frame = snapshot.select(rows, columns).rename_columns(columns)
    for column, cells in zip(columns, frame.columns, strict=True):
        try:
            cells.validate(full=True)
        except pa.ArrowInvalid:
            raise HeddleError(
                f"{name}, column '{column}': its text is not UTF-8. Store it as UTF-8."
            ) from None
    frame = frame.cast(pa.schema((f.name, large_type(f.type)) for f in frame.schema))
    if not _is_ordered(query):
        frame = frame.take(_order(frame))
    frame = frame.select([column for column in header if column in chosen])
    return frame.replace_schema_metadata({"header": json.dumps(list(header))})


def header_of(frame: pa.Table) -> tuple[str, ...]:
    return tuple(json.loads(frame.schema.metadata[b"header"]))


def _code(query: str) -> str:
    """The query with spaces in place of its comments, and marks in place of what it quotes."""
    return re.sub(
        f"({_QUOTED})|{_COMMENT}",
        lambda found: ("?" if found[1] else " ") * len(found[0]),
        query,
        flags=re.DOTALL,
    )


def _select_statement(name: str, query: str) -> str:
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
