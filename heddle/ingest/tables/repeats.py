"""Rows that a table holds more than once: `unique`, and files that repeat each other."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.data.hashing import id_keys, mix
from heddle.ingest.cells import values
from heddle.ingest.cells.origin import SPLIT_COLUMN
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.sources import read_table
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError

_MOST_PAIRS = 20  # Of files, to look at closely.
_MOST_ROWS_READ_AGAIN = 5_000_000  # On a mere suspicion.


def once_each(table: Table, unique: Sequence[str] | None, notes: list[str]) -> Table:
    """Without the rows that repeat an earlier one in the `unique` columns, unless one is empty.
    Those rows must agree in all columns that are read."""
    if not unique:
        return table
    ids = [values.ids(table, column) for column in unique]
    rows, first = np.arange(len(table)), _first_rows(_keys(ids, len(table)))
    repeated = (first != rows) & np.all([as_mask(cells.is_valid()) for cells in ids], axis=0)
    if not repeated.any():
        return table
    rows, first = rows[repeated], first[repeated]
    both = table.take(np.r_[rows, first])
    for column in _plain_columns(both):
        # One export may write 10 where another writes 10.0.
        cells = pc.replace_substring_regex(values.text(both, column), r"^(-?\d+)\.0*$", r"\1")
        again, before = _keys([cells], len(both)).reshape(2, -1)
        if column != SPLIT_COLUMN and (differs := again != before).any():
            at = int(differs.argmax())
            raise table.error(
                int(rows[at]),
                column,
                f"this row has the {' and '.join(unique)} of {table.place(first[at])}, but "
                f"{values.shown(cells[at])} here and {values.shown(cells[len(rows) + at])} there "
                f"({differs.sum():,} such rows). Remove the outdated row, or list under `unique` "
                "all of the columns that tell rows apart.",
            )
    notes.append(f"{table.source.file}: `unique` left out {len(rows):,} repeated rows.")
    return table.take(np.flatnonzero(~repeated))


@dataclass(frozen=True)
class Overlap:
    first_row: int
    row: int  # It repeats that one, in a later file.
    count: int  # Of the rows that the two files share.
    id_column: str | None  # A column that tells the rows of each file apart.


def overlap(table: Table, time: np.ndarray | None) -> Overlap | None:
    """Two files of the table that repeat each other's rows, as overlapping exports do.

    Real repeats, such as one item rung up twice, are about as common within files as between them,
    and so are no overlap. Nor are rows that differ only in columns that nothing reads, unless they
    share an id. Files that name their splits are left to the check of the split.
    """
    if len(table.files) < 2 or any(split for _, split in table.source.parts):
        return None
    positions = table.positions
    positions = pieces.spilled(np.arange(len(table))) if positions is None else positions
    file = pieces.rowwise(lambda part: np.digitize(part, table.file_starts), positions)
    keys = _row_keys(table)
    if (file == file[_first_rows(keys)]).all():
        return None
    if len(table) > _MOST_ROWS_READ_AGAIN and not _shared(keys, file, time, None):
        return None
    whole = table
    with suppress(HeddleError):  # Columns that the spec ignores need not be readable.
        whole = read_table(table.source, None, []).take(positions)
    for column in _plain_columns(whole):
        ids = _row_keys(whole, [column])
        is_id = whole.columns[column].null_count == 0 and not _repeats_in_file(ids, file).any()
        # Row numbers start again in each file, so rows that share one differ in the rest.
        is_id = is_id and (keys == keys[_first_rows(ids)]).mean() > 0.99
        if is_id and (found := _shared(mix(keys) ^ ids, file, None, column)):
            return found
    return _shared(_row_keys(whole), file, time, None)


def _shared(
    keys: np.ndarray, file: np.ndarray, time: np.ndarray | None, id_column: str | None
) -> Overlap | None:
    """Of the period that two files both cover, an overlap takes most, and chance takes little."""
    first = _first_rows(keys)
    within = _repeats_in_file(keys, file)
    again = np.flatnonzero((file != file[first]) & ~within)
    pairs = file[first[again]] * (file.max() + 1) + file[again]
    _, starts, counts = np.unique(pairs, return_index=True, return_counts=True)
    for at in np.argsort(-counts, kind="stable")[:_MOST_PAIRS]:
        row, share = int(again[starts[at]]), 0.01
        sides = [file == file[first[row]], file == file[row]]
        if time is not None:
            low, high = max(time[s].min() for s in sides), min(time[s].max() for s in sides)
            sides, share = [side & (time >= low) & (time <= high) for side in sides], 0.5
        by_chance = 4 * (within[sides[0] | sides[1]].sum() + within.any())
        if id_column or counts[at] > max(by_chance, share * min(side.sum() for side in sides)):
            return Overlap(int(first[row]), row, int(counts[at]), id_column)
    return None


def _repeats_in_file(keys: np.ndarray, file: np.ndarray) -> np.ndarray:
    both = pieces.rowwise(lambda key, number: mix(key) ^ number.astype(np.uint64), keys, file)
    return _first_rows(both) != np.arange(len(keys))


def _plain_columns(table: Table) -> list[str]:
    kinds = {column.name: column.type for column in table.columns.schema}
    return [n for n, t in kinds.items() if not (pa.types.is_nested(t) or pa.types.is_binary(t))]


def _row_keys(table: Table, columns: Sequence[str] = ()) -> np.ndarray:
    return _keys((table.columns[name] for name in columns or _plain_columns(table)), len(table))


def _keys(columns: Iterable[values.Cells], count: int) -> np.ndarray:
    """A uint64 for each row, which is the same for rows whose cells are."""
    keys = np.zeros(count, np.uint64)
    for cells in columns:
        keys = pieces.rowwise(lambda old, new: mix(old ^ new), keys, _cell_keys(cells))
    return keys


def _cell_keys(cells: values.Cells) -> np.ndarray:
    """The cells are numbered. In a long column they are hashed, which needs no table of all."""
    if not pieces.is_long(len(cells)):
        cells = cells if values.is_text(cells.type) else values.plain_text(cells)
        return values.codes(cells, pc.unique(cells)).astype(np.uint64)

    def hashed(part: values.Cells) -> np.ndarray:
        distinct = pc.unique(part).drop_null()
        text = values.plain_text(distinct)
        keys = np.where(as_mask(text.is_valid()), id_keys(text.fill_null("")), np.uint64(0))
        return np.append(keys, np.uint64(0))[values.codes(part, distinct)]

    return pieces.rowwise(hashed, cells)


def _first_rows(keys: np.ndarray) -> np.ndarray:
    """For each row, the first one with its key."""
    first = np.empty(len(keys), np.int64)
    for order in pieces.sorted_pieces([keys]) if len(keys) else ():
        ordered = keys[order]
        is_new = np.r_[True, ordered[1:] != ordered[:-1]]
        first[order] = order[is_new][is_new.cumsum() - 1]
    return pieces.spilled(first)
