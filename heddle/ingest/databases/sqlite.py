"""SQLite, through ADBC."""

import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import pyarrow as pa
from adbc_driver_sqlite import StatementOptions, dbapi

from heddle.ingest.databases.snapshot import (
    CatalogueTable,
    DatabaseError,
    ForeignKey,
    Snapshot,
    identifier,
    reason,
    records,
)

# Whatever its declared type, a column may hold values of any. A float would round a large integer.
_KINDS = f"""group_concat(DISTINCT iif(
    typeof({{0}}) = 'integer' AND {{0}} + 0 NOT BETWEEN -{2**53} AND {2**53},
    'large', nullif(typeof({{0}}), 'null')))"""
_AS_TEXT = """CASE typeof({0}) WHEN 'blob' THEN lower(hex({0}))
    WHEN 'real' THEN iif({0} = CAST({0} AS INTEGER), CAST(CAST({0} AS INTEGER) AS TEXT), quote({0}))
    ELSE CAST({0} AS TEXT) END"""


class SqliteSnapshot(Snapshot):
    kind = "sqlite"

    def __init__(self, path: Path, writes: bool = False) -> None:
        super().__init__(str(path), writes)
        # To read a database in WAL mode, SQLite makes files beside it, unless it cannot change.
        journals = (path.with_name(path.name + end) for end in ("-wal", "-journal"))
        frozen = not os.access(path.parent, os.W_OK) and not any(map(Path.exists, journals))
        mode = "rwc" if writes else f"ro&immutable={int(frozen and _in_wal_mode(path))}"
        uri = f"{path.as_uri()}?mode={mode}"
        try:
            self._connection = dbapi.connect(uri, autocommit=True)
        except dbapi.Error as error:
            raise DatabaseError(reason(error)) from None

    def begin(self) -> None:
        start = ["BEGIN IMMEDIATE"] if self.writes else ["PRAGMA query_only = true", "BEGIN"]
        for statement in ("PRAGMA busy_timeout = 10000", *start):
            self.fetch(statement)

    def close(self) -> None:
        self._connection.close()

    def fetch(self, sql: str, *parameters: str) -> pa.Table:
        try:
            with self._connection.cursor() as cursor:
                # So many cells of the largest size fit in the 2 GiB that a batch can hold.
                cursor.adbc_statement.set_options(**{StatementOptions.BATCH_ROWS.value: "2000"})
                cursor.execute(sql, parameters or None)
                return cursor.fetch_arrow_table()
        except (dbapi.Error, pa.ArrowException, OSError) as error:
            raise DatabaseError(reason(error)) from None

    def select(self, rows: str, columns: Sequence[str]) -> pa.Table:
        names = [identifier(column) for column in columns]
        (kinds,) = records(self.fetch(f"SELECT {', '.join(map(_KINDS.format, names))} FROM {rows}"))
        samples, values = zip(*map(_reading, names, kinds), strict=True)
        # The driver takes its types from the first rows, which may all be null, so one row of
        # samples goes first.
        sql = f"SELECT {', '.join(samples)} UNION ALL SELECT {', '.join(values)} FROM {rows}"
        return self.fetch(sql).slice(1)

    def stage(self, name: str, rows: pa.RecordBatchReader) -> str:
        """The driver's own ingestion would commit."""
        names = ", ".join(map(identifier, rows.schema.names))
        self.fetch(f"CREATE TEMP TABLE {name} ({names})")
        insert = f"INSERT INTO temp.{name} VALUES ({', '.join('?' * len(rows.schema))})"
        try:
            with self._connection.cursor() as cursor:
                cursor.executemany(insert, rows)
        except dbapi.Error as error:
            raise DatabaseError(reason(error)) from None
        return f"temp.{name}"

    def column_types(self, table: CatalogueTable) -> dict[str, str]:
        return dict(records(self.fetch("SELECT name, type FROM pragma_table_info(?)", table.name)))

    def schemas(self) -> list[str]:
        return ["main"]

    def _list_tables(self) -> pa.Table:
        return self.fetch(
            "SELECT 'main', name, 1, type, iif(type = 'view', sql, '') FROM sqlite_schema "
            "WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        )

    def primary_key(self, table: CatalogueTable) -> tuple[str, ...]:
        sql = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
        return tuple(self.fetch(sql, table.name)[0].to_pylist())

    def foreign_keys(self, table: CatalogueTable) -> list[ForeignKey]:
        sql = 'SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id, seq'
        by_name = {stored.name.lower(): stored for stored in self.tables}
        keys = []
        for _, group in groupby(records(self.fetch(sql, table.name)), lambda row: row[0]):
            _, names, columns, targets = zip(*group, strict=True)
            if target := by_name.get(names[0].lower()):  # SQLite lets a key outlive its target.
                targets = targets if all(targets) else self.primary_key(target)
                keys.append(ForeignKey(columns, target.title, targets))
        return keys


def _reading(name: str, kinds: str | None) -> tuple[str, str]:
    """A sample of the narrowest type that holds all of a column's values, and the SQL for them."""
    found = set((kinds or "text").split(","))
    if found <= {"integer", "large"}:
        return "0", name
    if found <= {"integer", "real"}:
        return "0.5", f"CAST({name} AS REAL)"
    return "''", _AS_TEXT.format(name)


def _in_wal_mode(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(20)[18:] == b"\2\2"
