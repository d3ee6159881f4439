"""DuckDB, through its own driver."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from heddle.ingest.databases.snapshot import (
    CatalogueTable,
    DatabaseError,
    ForeignKey,
    Snapshot,
    identifier,
    reason,
    records,
)

_AS_THEY_ARE = {
    "boolean", "tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger",
    "ubigint", "float", "double", "decimal", "varchar",
}  # fmt: skip
_KEYS = """SELECT constraint_column_names, referenced_table, referenced_column_names
    FROM duckdb_constraints() WHERE database_name = current_database()
    AND schema_name = ? AND table_name = ? AND constraint_type = ? ORDER BY constraint_index"""


class DuckSnapshot(Snapshot):
    kind = "duckdb"

    def __init__(self, path: Path, writes: bool = False) -> None:
        super().__init__(str(path), writes)
        settings: Any = {"autoinstall_known_extensions": False, "temp_directory": ""}
        try:
            self._connection = duckdb.connect(path, read_only=not writes, config=settings)
        except duckdb.Error as error:
            advice = (
                ". DuckDB writes only a file that nobody else has open, so close it there"
                if writes
                else ". DuckDB lets nobody read a file that is open for writing, so close any such "
                "connection, or read a copy"
            )
            is_held = re.search("set lock|already open", str(error))
            raise DatabaseError(reason(error) + (advice if is_held else "")) from None

    def begin(self) -> None:
        for statement in (
            "SET enable_progress_bar = false",
            "SET arrow_large_buffer_size = true",  # Or a batch of text holds 2 GiB at most.
            "SET TimeZone = 'UTC'",
        ):
            self.fetch(statement)
        if not self.writes:  # A commit needs the log, which may count as another file.
            self.keep_inside()
        self.fetch("BEGIN TRANSACTION" if self.writes else "BEGIN TRANSACTION READ ONLY")

    def keep_inside(self) -> None:
        self.fetch("SET enable_external_access = false")  # A change there would go unseen.
        self.fetch("SET lock_configuration = true")

    def close(self) -> None:
        self._connection.close()

    def fetch(self, sql: str, *parameters: str) -> pa.Table:
        try:
            statement, *more = self._connection.extract_statements(sql)
            if more:
                raise DatabaseError("it holds several statements")
            result = self._connection.sql(statement, params=parameters or None)
            return pa.table({}) if result is None else result.to_arrow_table()
        except duckdb.PermissionException as error:
            raise DatabaseError(
                f"{reason(error)}. Only what the database itself stores is read, so name other "
                "files with `file`"
            ) from None
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise DatabaseError(reason(error)) from None

    def select(self, rows: str, columns: Sequence[str]) -> pa.Table:
        names = [identifier(column) for column in columns]
        described = self.fetch(f"DESCRIBE SELECT {', '.join(names)} FROM {rows}")
        values = map(_reading, names, described["column_type"].to_pylist())
        return self.fetch(f"SELECT {', '.join(values)} FROM {rows}")

    def stage(self, name: str, rows: pa.RecordBatchReader) -> str:
        self._connection.register(name, rows)
        return f"temp.main.{name}"

    def column_types(self, table: CatalogueTable) -> dict[str, str]:
        return dict(records(self.fetch(f"DESCRIBE {table.sql}").select([0, 1])))

    def _list_tables(self) -> pa.Table:
        return self.fetch(
            """SELECT schema_name, name, schema_name = 'main', kind, sql, database_name FROM (
                SELECT database_name, schema_name, table_name AS name, 'table' AS kind,
                    if(sql LIKE '%GENERATED ALWAYS%', sql, '') AS sql
                FROM duckdb_tables() UNION ALL
                SELECT database_name, schema_name, view_name, 'view', sql FROM duckdb_views()
            ) WHERE database_name = current_database()"""
        )

    def primary_key(self, table: CatalogueTable) -> tuple[str, ...]:
        keys = records(self.fetch(_KEYS, table.schema, table.name, "PRIMARY KEY"))
        return tuple(keys[0][0]) if keys else ()

    def foreign_keys(self, table: CatalogueTable) -> list[ForeignKey]:
        keys = records(self.fetch(_KEYS, table.schema, table.name, "FOREIGN KEY"))
        return [  # A key cannot leave its schema.
            ForeignKey(tuple(columns), self.find(f"{table.schema}.{name}").title, tuple(targets))
            for columns, name, targets in keys
        ]


def _reading(name: str, kind: str) -> str:
    """The SQL that reads a column of this type."""
    is_list, base = kind.endswith("]"), kind.lower().partition("(")[0].partition("[")[0]
    if is_list:
        item = "DOUBLE" if base == "decimal" else base if base in _AS_THEY_ARE else "VARCHAR"
        return f"CAST({name} AS {'VARCHAR' if '][' in kind else item}[])"
    if base in _AS_THEY_ARE:
        return name
    if base == "date" or base.startswith("timestamp"):
        return f"CASE WHEN isfinite({name}) THEN {name} END"
    special = {"interval": f"epoch({name})", "blob": f"lower(hex({name}))"}
    return special.get(base, f"CAST({name} AS VARCHAR)")
