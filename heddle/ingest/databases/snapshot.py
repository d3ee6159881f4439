"""What the three kinds of database have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import pyarrow as pa

from heddle.runtime.errors import HeddleError, suggest


class DatabaseError(HeddleError):
    """A database's own reason for failing, which does not yet say what was being read."""


@dataclass(frozen=True)
class CatalogueTable:
    """A table or view in a database's catalogue."""

    schema: str
    name: str
    in_default_schema: bool
    kind: str  # table, view, or partition (of another table)
    definition: str  # In a file, the SQL of a view, or of a table with columns computed on reading.
    catalog: str = ""  # DuckDB's name for the file, which a schema may have too.

    @property
    def title(self) -> str:
        """What `table` calls it in a graph.yaml."""
        return self.name if self.in_default_schema else f"{self.schema}.{self.name}"

    @property
    def sql(self) -> str:
        return ".".join(map(identifier, filter(None, (self.catalog, self.schema, self.name))))


@dataclass(frozen=True)
class ForeignKey:
    columns: tuple[str, ...]
    target: str  # A table's title.
    target_columns: tuple[str, ...]


class Snapshot(ABC):
    """One transaction. Unless it `writes`, every table in it is as it was at the same moment.

    Closing it takes back all that was not committed.
    """

    kind: ClassVar[str]

    def __init__(self, name: str, writes: bool) -> None:
        self.name, self.writes = name, writes

    @abstractmethod
    def begin(self) -> None: ...

    def keep_inside(self) -> None:  # noqa: B027
        """From now on, let no SQL open another file."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def fetch(self, sql: str, *parameters: str) -> pa.Table:
        """Run one statement. A failure is a DatabaseError."""

    @abstractmethod
    def select(self, rows: str, columns: Sequence[str]) -> pa.Table:
        """These columns of the FROM item `rows`: numbers, dates, text, or lists of those."""

    @abstractmethod
    def _list_tables(self) -> pa.Table:
        """The fields of a CatalogueTable in each row."""

    @abstractmethod
    def primary_key(self, table: CatalogueTable) -> tuple[str, ...]: ...

    @abstractmethod
    def foreign_keys(self, table: CatalogueTable) -> list[ForeignKey]: ...

    @abstractmethod
    def stage(self, name: str, rows: pa.RecordBatchReader) -> str:
        """Put rows where this connection alone sees them. Returns their FROM item."""

    @abstractmethod
    def column_types(self, table: CatalogueTable) -> dict[str, str]:
        """As the table declares them."""

    def schemas(self) -> list[str]:
        return self.fetch("SELECT schema_name::text FROM information_schema.schemata")[
            0
        ].to_pylist()

    @cached_property
    def tables(self) -> list[CatalogueTable]:
        found = [
            CatalogueTable(s, n, bool(d), *rest) for s, n, d, *rest in records(self._list_tables())
        ]
        return sorted(found, key=lambda table: (not table.in_default_schema, table.title))

    def tables_with_keys(self) -> list[tuple[CatalogueTable, tuple[str, ...], list[ForeignKey]]]:
        return [(table, self.primary_key(table), self.foreign_keys(table)) for table in self.tables]

    def matching(self, title: str) -> list[CatalogueTable]:
        """One by its exact name, with or without its schema, or else all in any letter case."""
        for spell in (str, str.casefold):
            matches = [
                table
                for table in self.tables
                if spell(title) in map(spell, (table.title, f"{table.schema}.{table.name}"))
            ]
            if matches and spell is str:
                return matches[:1]
        return matches

    def find(self, title: str) -> CatalogueTable:
        if len(matches := self.matching(title)) == 1:
            return matches[0]
        titles = [table.title for table in self.tables]
        raise HeddleError(f"{self.name} has no table '{title}'. {suggest(title, titles)}")

    def column_names(self, rows: str) -> list[str]:
        return self.fetch(f"SELECT * FROM {rows} LIMIT 0").column_names

    def table_columns(self, table: CatalogueTable) -> tuple[list[str], list[str]]:
        """All of its columns, and those that this user may read."""
        names = self.column_names(table.sql)
        return names, names

    def replaced_tables(self) -> list[str]:
        """Of the tables read so far, those whose rows were not from the snapshot's moment."""
        return []


def identifier(name: str) -> str:
    """A name as SQL, whatever characters it holds."""
    return '"' + name.replace('"', '""') + '"'


def records(table: pa.Table) -> list[tuple[Any, ...]]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def reason(error: Exception) -> str:
    """A driver's message on one line, without its status code or its copy of our SQL."""
    text = re.split(r"\n\s*(?:LINE \d+:|Query was:|query:)", str(error))[0]
    text = re.sub(r"^[A-Z_]+: (\[\w+\] )?(Failed to [\w ]+: )?(ERROR: )?", "", text)
    return " ".join(text.split()).rstrip(".")
