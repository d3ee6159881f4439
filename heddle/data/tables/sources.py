"""From the origins of tables to tables in memory, whatever holds them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from heddle.data.tables.file_source import FileSource
from heddle.data.tables.origin import Source
from heddle.data.tables.table import Part, Table
from heddle.data.tables.values import plain_text
from heddle.errors import HeddleError


class TableSource(Protocol):
    def read(self, columns: Sequence[str] | None) -> list[Part]:
        """These columns, or all of them."""

    def fingerprint(self) -> tuple[Any, list[Path]] | None:
        """A description and files that change whenever the rows do. None if there are none."""


def open_source(source: Source) -> TableSource:
    return FileSource(source)


def fingerprint(sources: Sequence[Source]) -> tuple[Any, list[Path]] | None:
    """Of several tables together."""
    marks = [open_source(source).fingerprint() for source in sources]
    known = [mark for mark in marks if mark is not None]
    if len(known) < len(marks):
        return None
    return [about for about, _ in known], [path for _, paths in known for path in paths]


def read_tables(
    wanted: Mapping[Source, Sequence[str] | None], notes: list[str]
) -> dict[Source, Table]:
    """The wanted columns of each table."""
    return {source: read_table(source, columns, notes) for source, columns in wanted.items()}


def read_table(source: Source, wanted: Sequence[str] | None, notes: list[str]) -> Table:
    """The wanted columns, or all of them. What was skipped or assumed is added to `notes`."""
    wanted = wanted and list(dict.fromkeys(wanted))
    parts = open_source(source).read(wanted)
    notes.extend(note for part in parts for note in part.notes)
    notes.extend(f"{part.name} has no rows." for part in parts if not len(part.row_numbers))
    sizes = np.array([0, *(len(part.row_numbers) for part in parts[:-1])])
    return Table(
        source,
        _concatenate([part.columns for part in parts]),
        tuple(part.name for part in parts),
        sizes.cumsum(),
        np.concatenate([part.row_numbers for part in parts]),
        any(part.decimal_comma_likely for part in parts),
    )


def _concatenate(tables: list[pa.Table]) -> pa.Table:
    """Where files disagree on a column's type, it becomes text, which loses nothing."""
    for name in tables[0].column_names:
        kinds = {table[name].type for table in tables if name in table.column_names}
        if len(kinds) > 1 and not any(pa.types.is_nested(kind) for kind in kinds):
            tables = [
                t.set_column(t.column_names.index(name), name, plain_text(t[name])) for t in tables
            ]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise HeddleError(f"The files of one table disagree on a column's type: {error}") from error
