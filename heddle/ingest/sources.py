"""From the origins of tables to tables in memory, whatever holds them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells.origin import Source
from heddle.ingest.cells.table import Part, Table
from heddle.ingest.cells.values import Cells, is_text, plain_text, tidy
from heddle.ingest.databases import changes
from heddle.ingest.databases.source import read_together
from heddle.ingest.files.file_source import files_fingerprint, read_parts
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError


def fingerprint(sources: Sequence[Source]) -> tuple[Any, list[Path]] | None:
    """A description and files that change whenever the tables' rows do. None if there are none."""
    marks = [(changes.fingerprint if s.database else files_fingerprint)(s) for s in sources]
    known = [mark for mark in marks if mark is not None]
    if len(known) < len(marks):
        return None
    return [about for about, _ in known], [path for _, paths in known for path in paths]


def read_tables(
    wanted: Mapping[Source, Sequence[str] | None], notes: list[str]
) -> dict[Source, Table]:
    """The wanted columns of each table. The tables of one database come from one snapshot."""
    wanted = {source: names and list(dict.fromkeys(names)) for source, names in wanted.items()}
    stored = read_together({source: names for source, names in wanted.items() if source.database})
    tables = {}
    for source, names in wanted.items():
        parts = [stored.pop(source)] if source.database else read_parts(source, names)
        tables[source] = _join_parts(source, parts, notes)
    return tables


def read_table(source: Source, wanted: Sequence[str] | None, notes: list[str]) -> Table:
    """The wanted columns, or all of them. What was skipped or assumed is added to `notes`."""
    return read_tables({source: wanted}, notes)[source]


def _join_parts(source: Source, parts: list[Part], notes: list[str]) -> Table:
    notes.extend(note for part in parts for note in part.notes)
    notes.extend(f"{part.name} has no rows." for part in parts if not len(part.row_numbers))
    sizes = np.array([0, *(len(part.row_numbers) for part in parts[:-1])])
    found = {part.delimiter for part in parts}
    return Table(
        replace(source, usual_delimiter=found.pop() if len(found) == 1 else None),
        concatenate([without_marks(source.missing, part.columns) for part in parts]),
        tuple(part.name for part in parts),
        sizes.cumsum(),
        pieces.joined(part.row_numbers for part in parts),
        any(part.decimal_comma_likely for part in parts),
        header=tuple(dict.fromkeys(name for part in parts for name in part.header)),
    )


def without_marks(missing: Sequence[str], columns: pa.Table) -> pa.Table:
    """Null in place of each cell that is spelt as one of `missing`."""
    for at, cells in enumerate(columns.columns if missing else ()):
        cells = pieces.cellwise(partial(_emptied, missing), cells)
        columns = columns.set_column(at, columns.column_names[at], cells)
    return columns


def _emptied(missing: Sequence[str], cells: Cells) -> Cells:
    found = _is_spelt(cells, missing)
    return cells if found is None else pc.if_else(found, None, cells)


def _is_spelt(cells: Cells, spellings: Sequence[str]) -> Cells | None:
    """Text matches whatever the spaces around it. Stored numbers and dates match by value."""
    marks = tidy(pa.array(spellings)).drop_null()
    if is_text(cells.type):
        return pc.is_in(tidy(cells), marks.cast(cells.type))
    if pa.types.is_nested(cells.type) or pa.types.is_boolean(cells.type):
        return None
    # A timestamp with a zone is spelt as in UTC.
    kind = pa.timestamp(cells.type.unit) if pa.types.is_timestamp(cells.type) else cells.type
    typed = []
    for mark in marks:
        with suppress(pa.ArrowException):  # No value of this type is spelt so.
            typed.append(pa.array([mark]).cast(kind).cast(cells.type))
    return pc.is_in(cells, pa.concat_arrays(typed)) if typed else None


def concatenate(tables: list[pa.Table]) -> pa.Table:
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
