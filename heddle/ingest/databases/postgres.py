"""PostgreSQL, through ADBC. The driver finds the password in PGPASSWORD or ~/.pgpass."""

import os
import re
from collections.abc import Sequence

import pyarrow as pa
from adbc_driver_manager import Error

from heddle.ingest.databases.snapshot import (
    CatalogueTable,
    DatabaseError,
    ForeignKey,
    Snapshot,
    identifier,
    reason,
    records,
)

_AS_THEY_ARE = {"boolean", "smallint", "integer", "bigint", "real", "double precision", "text"}
_LOST = re.compile(
    "terminating connection|server closed|no connection|could not (send|receive)|SSL (SYSCALL|conn)"
)
# A cast to regclass would fail in a schema that the user may not use.
_TABLE = """(SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname::text = $1 AND c.relname::text = $2)"""
_COLUMNS = """ARRAY(SELECT a.attname::text FROM unnest(k.{0}) WITH ORDINALITY AS u(number, place)
    JOIN pg_attribute a ON a.attrelid = k.{1} AND a.attnum = u.number ORDER BY u.place)"""
_KEYS = f"""SELECT {_COLUMNS.format("conkey", "conrelid")},
    (SELECT n.nspname || '.' || c.relname FROM pg_class c
        JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = k.confrelid),
    {_COLUMNS.format("confkey", "confrelid")}
    FROM pg_constraint k WHERE k.conrelid = {_TABLE} AND k.contype::text = $3
    AND NOT EXISTS (SELECT FROM pg_constraint whole  -- A copy for each partition of the target.
        WHERE whole.oid = k.conparentid AND whole.conrelid = k.conrelid) ORDER BY k.conkey"""


class PostgresSnapshot(Snapshot):
    kind = "postgres"

    def __init__(self, url: str, writes: bool = False) -> None:
        super().__init__(url, writes)
        try:
            from adbc_driver_postgresql import dbapi  # type: ignore[import-untyped]
        except ImportError:
            raise DatabaseError(
                "its driver is missing. In Heddle's folder, run: pip install '.[postgres]'"
            ) from None
        if "connect_timeout=" not in url and "PGCONNECT_TIMEOUT" not in os.environ:
            url += (
                f"{'&' if '?' in url else '?'}connect_timeout=10"  # By default it never gives up.
            )
        try:
            self._connection = dbapi.connect(url, autocommit=True)
        except Error as error:
            hint = ". Put the password in PGPASSWORD or ~/.pgpass" * ("password" in str(error))
            raise DatabaseError(reason(error) + hint) from None

    def begin(self) -> None:
        for statement in (
            "SET client_encoding = 'UTF8'",
            "SET TimeZone = 'UTC'",
            "BEGIN" if self.writes else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
        ):
            self.fetch(statement)

    def close(self) -> None:
        self._connection.close()

    def fetch(self, sql: str, *parameters: str) -> pa.Table:
        try:
            with self._connection.cursor() as cursor:
                cursor.execute(sql, parameters or None)
                return cursor.fetch_arrow_table()
        except (Error, pa.ArrowException, OSError) as error:
            if _LOST.search(str(error)):
                raise DatabaseError(
                    f"the connection was lost. Check the server, and run again ({reason(error)})"
                ) from None
            raise DatabaseError(reason(error)) from None

    def select(self, rows: str, columns: Sequence[str]) -> pa.Table:
        names = [identifier(column) for column in columns]
        # The join gives one row of nulls, and coalesce turns a domain into its base type.
        kinds = ", ".join(f"pg_typeof(coalesce(q.{name}, NULL))::text" for name in names)
        no_rows = f"(SELECT {', '.join(names)} FROM {rows} LIMIT 0) AS q"
        (found,) = records(
            self.fetch(f"SELECT {kinds} FROM (SELECT) one LEFT JOIN {no_rows} ON true")
        )
        return self.fetch(f"SELECT {', '.join(map(_reading, names, found))} FROM {rows}")

    def stage(self, name: str, rows: pa.RecordBatchReader) -> str:
        try:
            with self._connection.cursor() as cursor:
                cursor.adbc_ingest(name, rows, temporary=True)
        except Error as error:
            raise DatabaseError(reason(error)) from None
        return f"pg_temp.{name}"

    def column_types(self, table: CatalogueTable) -> dict[str, str]:
        sql = f"""SELECT attname::text, format_type(atttypid, atttypmod) FROM pg_attribute
            WHERE attrelid = {_TABLE} AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
        return dict(records(self.fetch(sql, table.schema, table.name)))

    def identity(self) -> str:
        """The same for every URL that leads to this database, and for its replicas."""
        sql = "SELECT system_identifier || current_database() FROM pg_control_system()"
        return self.fetch(sql)[0][0].as_py()

    def tables_read(self) -> set[tuple[str, str]]:
        """The schema and name of those read so far, of those behind a materialised view, and of
        those that share their rows as partitions."""
        found = self.fetch(
            """WITH RECURSIVE steps(a, b) AS (
                SELECT inhrelid, inhparent FROM pg_inherits
                UNION SELECT inhparent, inhrelid FROM pg_inherits
                UNION SELECT r.ev_class, d.refobjid FROM pg_rewrite r
                JOIN pg_depend d ON d.objid = r.oid AND d.classid = 'pg_rewrite'::regclass
                AND d.refclassid = 'pg_class'::regclass
            ), reached(id) AS (
                SELECT relation FROM pg_locks WHERE pid = pg_backend_pid()
                UNION SELECT b FROM steps JOIN reached ON a = id
            ) SELECT n.nspname::text, c.relname::text FROM reached
            JOIN pg_class c ON c.oid = id JOIN pg_namespace n ON n.oid = c.relnamespace"""
        )
        return set(records(found))

    def _list_tables(self) -> pa.Table:
        return self.fetch(
            """SELECT n.nspname::text, c.relname::text, pg_table_is_visible(c.oid),
                CASE WHEN c.relispartition THEN 'partition' WHEN c.relkind IN ('v', 'm')
                THEN 'view' ELSE 'table' END, ''::text
            FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE c.relkind IN ('r', 'p', 'f', 'v', 'm')
            AND n.nspname <> 'information_schema' AND n.nspname !~ '^pg_'"""
        )

    def primary_key(self, table: CatalogueTable) -> tuple[str, ...]:
        keys = records(self.fetch(_KEYS, table.schema, table.name, "p"))
        return tuple(keys[0][0]) if keys else ()

    def foreign_keys(self, table: CatalogueTable) -> list[ForeignKey]:
        keys = records(self.fetch(_KEYS, table.schema, table.name, "f"))
        return [
            ForeignKey(tuple(columns), self.find(name).title, tuple(targets))
            for columns, name, targets in keys
        ]

    def table_columns(self, table: CatalogueTable) -> tuple[list[str], list[str]]:
        sql = f"""SELECT attname::text, has_column_privilege(attrelid, attnum, 'SELECT')
            FROM pg_attribute WHERE attrelid = {_TABLE} AND attnum > 0 AND NOT attisdropped
            ORDER BY attnum"""
        found = records(self.fetch(sql, table.schema, table.name))
        return [name for name, _ in found], [name for name, allowed in found if allowed]

    def replaced_tables(self) -> list[str]:
        """TRUNCATE, and swapping in another table, show through a snapshot until the table is
        locked. LOCK cannot come first, because it needs a grant on the whole table and the names
        behind each query. So pg_class, as the snapshot has it, is compared with the present file
        and name of each relation that reading has locked."""
        replaced = self.fetch(
            """SELECT l.relation::regclass::text
            FROM pg_locks l LEFT JOIN pg_class c ON c.oid = l.relation,
                pg_identify_object('pg_class'::regclass, l.relation, 0) AS present
            WHERE l.pid = pg_backend_pid() AND l.locktype = 'relation' AND (
                present.name IS DISTINCT FROM quote_ident(c.relname)
                OR present.schema <> c.relnamespace::regnamespace::text
                OR c.relfilenode NOT IN (0, pg_relation_filenode(l.relation))
            ) ORDER BY present.type = 'index'"""
        )
        return replaced[0].to_pylist()


def _reading(name: str, kind: str) -> str:
    """The SQL that reads a column of this type. As text, a NUMERIC keeps every digit."""
    if kind.removesuffix("[]") in _AS_THEY_ARE:
        return name
    if kind.endswith("[]"):
        return f"{name}::{'float8' if kind == 'numeric[]' else 'text'}[]"
    if kind in ("date", "timestamp with time zone", "timestamp without time zone"):
        return f"CASE WHEN isfinite({name}) THEN {name} END"
    special = {
        "interval": f"extract(epoch FROM {name})::float8",
        "money": f"{name}::numeric::text",
        "bytea": f"encode({name}, 'hex')",
    }
    return special.get(kind, f"{name}::text")
