"""Writing rows into a table, in one transaction."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from heddle.ingest.cells.values import is_list
from heddle.ingest.databases.snapshot import CatalogueTable, DatabaseError, Snapshot, identifier
from heddle.runtime.errors import HeddleError

POSTGRES_NAME_BYTES = 63  # It cuts a longer name short, with only a notice.
# For each type that Heddle writes, the declared types that keep its values as they are.
_TEXT, _FRACTION = "char|text|clob|^$", "doub|real|floa|numeric|decimal|^$"
_KEPT_BY = {
    "TEXT": _TEXT,
    "DOUBLE PRECISION": _FRACTION,
    "BIGINT": f"int|{_FRACTION}",
    "BOOLEAN": "bool|int|^$",
    "DATE": f"date|timestamp|{_TEXT}",
    "TIMESTAMP": f"datetime|timestamp|{_TEXT}",
    "TIMESTAMPTZ": f"datetime|timestamp|{_TEXT}",
}


def existing_table(writer: Snapshot, title: str, mode: str) -> CatalogueTable | None:
    """The one that a graph.yaml would read under this title."""
    found = writer.matching(title)
    if not found:
        return None
    if len(found) > 1:
        names = " or ".join(repr(table.title) for table in found)
        raise HeddleError(f"table={title}: this could be {names}. Spell it as one of them.")
    if found[0].kind == "view":
        raise HeddleError(f"table={title}: in {writer.name}, this is a view. Name a table.")
    if mode == "create":
        raise HeddleError(
            f"table={title}: {writer.name} has this table already. Choose another name, or set "
            "mode=append or mode=replace."
        )
    return found[0]


def try_out(writer: Snapshot, title: str, mode: str) -> CatalogueTable | None:
    """Refuse what can be known without the rows. Returns the table, if it exists."""
    if (table := existing_table(writer, title, mode)) is None:
        writer.fetch(f"CREATE TABLE {_new_name(writer, title)} (trial TEXT)")  # Never committed.
    return table


def try_append(writer: Snapshot, title: str, schema: pa.Schema) -> None:
    """Refuse a table that cannot take rows with these columns."""
    if table := existing_table(writer, title, "append"):
        types = {field.name: _declared(field.type, writer.kind) for field in schema}
        if problem := _misfit(types, writer.column_types(table)):
            raise _cannot_append(table, problem)


def _cannot_append(table: CatalogueTable, problem: str) -> DatabaseError:
    return DatabaseError(f"'{table.title}' {problem}. Use another table, or replace it")


def write_table(writer: Snapshot, title: str, mode: str, file: Path) -> None:
    """Write the rows of a Parquet file, and commit.

    `replace` keeps a table whose columns suit the rows, and so its views, indexes and grants.
    """
    table = existing_table(writer, title, mode)
    with parquet.ParquetFile(file) as stored:
        types = {f.name: _declared(f.type, writer.kind) for f in stored.schema_arrow}
        _refuse_long_names(writer, *types)
        schema = _plain(stored.schema_arrow.empty_table(), writer.kind).schema
        batches = (_plain(pa.table(batch), writer.kind) for batch in stored.iter_batches())
        rows = pa.RecordBatchReader.from_batches(
            schema, (b for t in batches for b in t.to_batches())
        )
        staged = writer.stage("heddle_rows", rows)
        name, creates = table.sql if table else _new_name(writer, title), table is None
        if table:
            if writer.kind == "postgres":  # Or two jobs that replace it would both add their rows.
                writer.fetch(f"LOCK TABLE {name} IN {'ROW ' * (mode == 'append')}EXCLUSIVE MODE")
            theirs = writer.column_types(table)
            if (problem := _misfit(types, theirs)) and mode == "append":
                raise _cannot_append(table, problem)
            if mode == "replace":
                creates = bool(problem) or len(theirs) > len(types)
                writer.fetch(f"{'DROP TABLE' if creates else 'DELETE FROM'} {name}")
        if creates:
            columns = ", ".join(f"{identifier(column)} {kind}" for column, kind in types.items())
            writer.fetch(f"CREATE TABLE {name} ({columns})")
        names = ", ".join(map(identifier, types))
        writer.fetch(f"INSERT INTO {name} ({names}) SELECT * FROM {staged}")
    writer.fetch("COMMIT")


def _new_name(writer: Snapshot, title: str) -> str:
    """A dot belongs to the name, unless a schema stands before it."""
    schema, _, name = title.partition(".")
    known = {each.casefold(): each for each in writer.schemas()}
    parts = [known[schema.casefold()], name] if name and schema.casefold() in known else [title]
    _refuse_long_names(writer, *parts)
    return ".".join(map(identifier, parts))


def _refuse_long_names(writer: Snapshot, *names: str) -> None:
    for name in names if writer.kind == "postgres" else ():
        if len(name.encode()) > POSTGRES_NAME_BYTES:
            raise DatabaseError(f"the name '{name}' is longer than {POSTGRES_NAME_BYTES} bytes")


def _declared(kind: pa.DataType, database: str) -> str:
    if is_list(kind) and database != "sqlite":
        is_vector = pa.types.is_floating(kind.value_type)
        size = getattr(kind, "list_size", "") if database == "duckdb" else ""
        return f"REAL[{size}]" if is_vector else "TEXT[]"
    if pa.types.is_timestamp(kind):
        return "TIMESTAMPTZ" if kind.tz else "TIMESTAMP"
    by_test = {
        "DOUBLE PRECISION": pa.types.is_floating,
        "BIGINT": pa.types.is_integer,
        "BOOLEAN": pa.types.is_boolean,
        "DATE": pa.types.is_date,
    }
    return next((name for name, test in by_test.items() if test(kind)), "TEXT")


def _plain(table: pa.Table, database: str) -> pa.Table:
    """In types that the driver takes, under names that need no care. SQLite has neither dates nor
    lists, and gets the text that its functions read: ISO dates in UTC, and JSON."""

    def plain(cells: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        kind = cells.type
        if is_list(kind) and database == "sqlite":
            texts = [
                c if c is None else json.dumps(c, ensure_ascii=False) for c in cells.to_pylist()
            ]
            return pa.array(texts, pa.string())
        if is_list(kind):
            return cells.cast(pa.list_(kind.value_type))
        if pa.types.is_temporal(kind) and database == "sqlite":
            text = (cells.cast(pa.timestamp(kind.unit)) if hasattr(kind, "tz") else cells).cast(
                "string"
            )
            return pc.replace_substring_regex(text, r"\.0+$", "")
        return cells.cast(pa.string()) if pa.types.is_null(kind) else cells

    return pa.table({f"c{at}": plain(cells) for at, cells in enumerate(table.columns)})


def _misfit(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    """Why an existing table cannot take the rows. As a number, the id 007 would become 7."""
    for name, kind in ours.items():
        if name not in theirs:
            return f"has no column '{name}'"
        item, bracket, _ = kind.partition("[")
        kept_by = _KEPT_BY.get(item, _FRACTION)
        if bool(bracket) != ("[" in theirs[name]) or not re.search(kept_by, theirs[name].lower()):
            return f"has '{name}' as {theirs[name]}, and its values need {kind}"
    return None
