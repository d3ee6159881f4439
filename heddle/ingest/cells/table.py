"""A table in memory that knows which file and row each of its rows came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells.origin import Source, fold
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError, suggest

MAX_CELL_BYTES = 1 << 20
_SPELLING_KEYS = ("decimal", "date_order", "date_format", "time_unit", "time_zone", "literal_ids")


@dataclass(frozen=True)
class Part:
    """One file's columns, under the names that were asked for."""

    name: str
    columns: pa.Table
    row_numbers: np.ndarray  # As a spreadsheet would number them.
    decimal_comma_likely: bool = False
    notes: tuple[str, ...] = ()
    delimiter: str | None = None  # Of a text file, where it is beyond doubt.
    header: tuple[str, ...] = ()  # The names of all its columns, asked for or not.


@dataclass(frozen=True)
class Table:
    source: Source
    columns: pa.Table
    files: tuple[str, ...]
    file_starts: np.ndarray  # The first position of each file.
    row_numbers: np.ndarray  # By position.
    decimal_comma_likely: bool
    positions: np.ndarray | None = None  # Each row's position, where rows were left out.
    # By column: what was inferred of its spelling, as JSON values. What is here is never inferred.
    readings: dict[str, dict[str, Any]] = field(default_factory=dict)
    header: tuple[str, ...] = ()  # The names of all columns of its files, read or not.

    def __len__(self) -> int:
        return self.columns.num_rows

    def take(self, rows: np.ndarray) -> "Table":
        positions = rows if self.positions is None else pieces.take(self.positions, rows)
        if pieces.is_long(len(self)) and (rows[1:] >= rows[:-1]).all():
            # Arrow would first copy each column into one block.
            cuts = ((s, rows.searchsorted((s.start, s.stop))) for s in pieces.spans(len(self)))
            parts = (self.columns[s].take(rows[a:b] - s.start) for s, (a, b) in cuts)
            columns = pa.concat_tables(pieces.spilled_tables(parts))
        elif len(rows) == len(self) and (rows == np.arange(len(rows))).all():
            columns = self.columns
        else:
            columns = self.columns.take(rows)
        return replace(self, columns=columns, positions=pieces.spilled(positions))

    def part(self, span: slice) -> "Table":
        """Some consecutive rows, which share its `readings`."""
        positions = np.r_[span] if self.positions is None else self.positions[span]
        return replace(self, columns=self.columns[span], positions=positions)

    def with_column(self, name: str, cells: pa.Array | pa.ChunkedArray) -> "Table":
        """In place of any that has the name."""
        columns = dict(zip(self.columns.column_names, self.columns.columns, strict=True))
        return replace(self, columns=pa.table(columns | {name: cells}))

    def reading(self, column: str) -> dict[str, Any]:
        """The column's entry of `readings`. What the source declares replaces what was there."""
        reading = self.readings.setdefault(column, {})
        declared = {key: getattr(self.source, key) for key in _SPELLING_KEYS}
        reading.update({key: value for key, value in declared.items() if value})
        return reading

    def place(self, row: int) -> str:
        position = row if self.positions is None else self.positions[row]
        file = self.files[np.searchsorted(self.file_starts, position, side="right") - 1]
        return f"{file}, row {self.row_numbers[position]}"

    def error(self, row: int, column: str, message: str) -> HeddleError:
        return HeddleError(f"{self.place(row)}, column '{column}': {message}")

    def refuse(self, rows: np.ndarray, column: str, message: str) -> None:
        """Raise the error of the first row that is flagged, if any is."""
        if rows.any():
            raise self.error(int(rows.argmax()), column, message)

    def column_error(self, column: str, message: str) -> HeddleError:
        source = self.source
        is_file = source.frame is None and source.database is None
        place = source.folder / source.file if is_file else source.file
        return HeddleError(f"{place}, column '{column}': {message}")


def find_columns(file: str, header: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Each wanted column's position: by its exact name, or else whatever its case and spacing."""
    positions = []
    for name in wanted:
        matches = [i for i, cell in enumerate(header) if cell.strip() == name]
        matches = matches or [i for i, cell in enumerate(header) if fold(cell) == fold(name)]
        if not matches:
            options = [cell.strip() for cell in header if cell.strip()]
            raise HeddleError(f"{file} has no column '{name}'. {suggest(name, options)}")
        if len(matches) > 1:
            raise HeddleError(f"{file} has {len(matches)} columns named '{name}'. Rename one.")
        positions.append(matches[0])
    return positions


def check_cell_sizes(file: str, name: str, cells: pa.Array, row_numbers: np.ndarray) -> None:
    sizes = pc.binary_length(cells)
    if (pc.max(sizes).as_py() or 0) > MAX_CELL_BYTES:
        row = row_numbers[pc.index(pc.greater(sizes, MAX_CELL_BYTES), True).as_py()]
        raise HeddleError(
            f"{file}, row {row}, column '{name}': the cell is larger than the limit of 1 MiB. "
            "Shorten it, or look for a quote that is never closed."
        )


def as_mask(flags: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Arrow's flags for NumPy, with null as false."""
    flags = flags.fill_null(False) if flags.null_count else flags
    return np.array(flags.to_numpy(zero_copy_only=False), dtype=bool)
