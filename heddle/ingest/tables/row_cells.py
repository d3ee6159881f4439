"""A request's rows, `{ENTRY: [{column: value}]}`, as the last rows of their tables."""

import datetime
import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa

from heddle.ingest.cells import values
from heddle.ingest.cells.origin import Source, fold
from heddle.ingest.cells.table import MAX_CELL_BYTES, Table
from heddle.ingest.files.frames import cell_text
from heddle.ingest.sources import concatenate, without_marks
from heddle.runtime.errors import HeddleError, suggest

_PLAIN = (str, int, float, Decimal, datetime.date, datetime.time)


@dataclass(frozen=True)
class Row:
    """One new row of a table. Its cells are under folded names, and None is an empty one."""

    place: str  # Such as `rows.bought[2]`.
    cells: dict[str, Any]
    fields: dict[str, str]  # Where the request has each cell.

    def field(self, column: str) -> str:
        return self.fields.get(fold(column), f"{self.place}.{column}")


def read_rows(
    name: str, given: Any, used: Collection[str], needed: Collection[str], header: Collection[str]
) -> list[Row]:
    """The rows of one entry, from a list or a frame. Each must have the `needed` columns. Other
    `used` ones are empty where it lacks them, and the rest of the table's `header`, whose names
    are folded, is ignored, as in a file."""
    for method in ("to_pylist", "to_dicts"):  # Arrow and Polars.
        given = getattr(given, method)() if hasattr(given, method) else given
    given = given.to_dict("records") if hasattr(given, "iloc") and given.ndim == 2 else given
    if not isinstance(given, list | tuple):
        raise HeddleError(f"rows.{name}: expected a list of rows, each {{column: value}}.")
    names = {fold(column): column for column in used}
    return [_row(f"rows.{name}[{at}]", row, names, needed, header) for at, row in enumerate(given)]


def _row(
    place: str, given: Any, used: dict[str, str], needed: Collection[str], header: Collection[str]
) -> Row:
    if not isinstance(given, Mapping):
        raise HeddleError(f"{place}: expected {{column: value}}, but found {given!r:.40}.")
    row, others = Row(place, {}, {}), {}
    for name, value in given.items():
        column, where = fold(str(name)), f"{place}.{name!s:.60}"
        if column in row.cells:
            raise HeddleError(f"{where}: this is the same column as {row.fields[column]}.")
        if column in used:
            row.cells[column], row.fields[column] = _cell(where, value), where
        else:
            others[column] = where
    for column in used.keys() - row.cells.keys():
        if close := get_close_matches(column, others, n=1, cutoff=0.85):
            raise HeddleError(
                f"{others[close[0]]}: no such column is in use. Did you mean '{used[column]}'? "
                "If not, give that one too, as null."
            )
    for column, where in others.items():
        if column not in header:
            hint = suggest(column[:60], used.values())
            raise HeddleError(f"{where}: the table has no such column. {hint}")
    for column in needed:
        if fold(column) not in row.cells:
            raise HeddleError(f"{row.field(column)}: the row lacks this column. Give it a value.")
    return row


def _cell(where: str, value: Any, in_list: bool = False) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple) and not in_list:
        return [_cell(where, item, in_list=True) for item in value]
    # pandas has three marks for an empty cell.
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if not isinstance(value, _PLAIN):
        raise HeddleError(f"{where}: expected text, a number, a date, a list of those, or null.")
    try:
        size = len(str(value).encode())
    except ValueError as error:  # A lone surrogate, or a number of thousands of digits.
        raise HeddleError(f"{where}: this cannot be written as text in UTF-8.") from error
    if size > MAX_CELL_BYTES:
        raise HeddleError(f"{where}: the cell is larger than the limit of 1 MiB. Shorten it.")
    return None if isinstance(value, float) and np.isnan(value) else value


def merged(rows: list[Row], more: list[Row]) -> list[Row]:
    """The rows that two entries give for one table. Two that agree in every column that they
    share, and share one, are parts of the same row."""

    def key(row: Row, columns: Collection[str]) -> tuple[str, ...]:
        return tuple(cell_text(row.cells[column]) for column in sorted(columns))

    out, taken = list(rows), set[Any]()
    by_columns = defaultdict(list)
    for at, row in enumerate(rows):
        by_columns[frozenset(row.cells)].append(at)
    indexes: dict[Any, dict[tuple[str, ...], list[int]]] = {}
    for row in more:
        found = []
        for columns, positions in by_columns.items():
            if shared := columns.intersection(row.cells):
                if (columns, shared) not in indexes:
                    indexes[columns, shared] = defaultdict(list)
                    for at in positions:
                        indexes[columns, shared][key(rows[at], shared)].append(at)
                found += indexes[columns, shared][key(row, shared)]
        if (first := min(set(found) - taken, default=None)) is None:
            out.append(row)
        else:
            twin = rows[first]
            out[first] = Row(twin.place, row.cells | twin.cells, row.fields | twin.fields)
            taken.add(first)
    return out


@dataclass(frozen=True)
class Spelling:
    """How a column's table would have written a value that is not text."""

    decimal: str = "."
    separator: str = "|"
    is_vector: bool = False
    keeps_point: bool = False  # Whether the id `1.0` differs from `1`.
    categories: Collection[str] = ()

    def text(self, value: Any) -> str | None:
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        plain = str(value) if self.keeps_point else cell_text(value)
        forms = plain, f"{plain}.0", plain.lower(), plain.upper()
        known = next((form for form in forms if form in self.categories), None)
        return known or plain.replace(".", self.decimal)

    def column(self, cells: list[Any], old: values.Cells | None) -> pa.Array:
        """Of a kind that can follow the `old` cells."""
        if old is not None and values.is_list(old.type):
            lists = pa.array(list(map(self._items, cells)), pa.list_(values.TEXT))
            return lists.cast(pa.list_(old.type.value_type))
        if any(isinstance(cell, list) for cell in cells):
            in_json = old is not None and values.holds_json_arrays(old.cast(values.TEXT))
            write = json.dumps if in_json and not self.is_vector else self.separator.join
            cells = [write(self._items(cell)) if isinstance(cell, list) else cell for cell in cells]
        return pa.array(list(map(self.text, cells)), values.TEXT)

    def _items(self, cell: Any) -> list[str]:
        if isinstance(cell, str):
            with suppress(ValueError):
                cell = found if isinstance(found := json.loads(cell), list) else cell
        if not isinstance(cell, list):
            cell = (self.text(cell) or "").split(self.separator) if cell is not None else []
        return [self.text(item) or "" for item in cell]


@dataclass(frozen=True)
class ExtendedTable(Table):
    """A table whose last rows are a request's. Errors in those name the request's field."""

    new: Sequence[Row] = field(default=())

    def are_new(self) -> np.ndarray:
        positions = np.arange(len(self)) if self.positions is None else self.positions
        return positions >= len(self.row_numbers) - len(self.new)

    def _new_row(self, row: int) -> Row | None:
        position = row if self.positions is None else self.positions[row]
        at = position - len(self.row_numbers) + len(self.new)
        return self.new[at] if at >= 0 else None

    def place(self, row: int) -> str:
        return new.place if (new := self._new_row(row)) else super().place(row)

    def error(self, row: int, column: str, message: str) -> HeddleError:
        if new := self._new_row(row):
            return HeddleError(f"{new.field(column)}: {message}")
        return super().error(row, column, message)

    def column_error(self, column: str, message: str) -> HeddleError:
        filled = (row for row in self.new if row.cells.get(fold(column)) is not None)
        return HeddleError(f"{next(filled, Row('rows', {}, {})).field(column)}: {message}")


def extended(
    source: Source, old: Table | None, rows: list[Row], spellings: dict[str, Spelling]
) -> Table:
    """The table, or an empty one, with the rows at its end. It has the columns of `spellings`."""
    if old is not None and not rows:
        return old
    cells = {
        name: spelling.column(
            [row.cells.get(fold(name)) for row in rows], old.columns[name] if old else None
        )
        for name, spelling in spellings.items()
    }
    columns, numbers = without_marks(source.missing, pa.table(cells)), np.arange(len(rows))
    if old is None:
        return ExtendedTable(source, columns, ("rows",), np.zeros(1, int), numbers, False, new=rows)
    return ExtendedTable(
        source,
        concatenate([old.columns, columns]),
        old.files,
        old.file_starts,
        np.concatenate([old.row_numbers, numbers]),
        old.decimal_comma_likely,
        new=rows,
    )
