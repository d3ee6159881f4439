"""Where the table lies among the rows of a file or sheet: below titles, above a row of totals."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.origin import Source, fold
from heddle.ingest.cells.table import Part, Table, as_mask, check_cell_sizes, find_columns
from heddle.ingest.cells.values import TEXT
from heddle.ingest.files.limits import refuse_too_large
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError

SAMPLE_ROWS = 200
UNNAMED = "Unnamed: 0"  # A first column without a name, as pandas calls it.
Batch: TypeAlias = tuple[list[pa.Array], np.ndarray]  # Text columns, and their rows' numbers.


def is_filled(row: Sequence[str]) -> bool:
    return any(cell.strip() for cell in row)


def commonest_width(rows: Iterable[list[str]]) -> tuple[int, int]:
    """The width, and how many rows have it."""
    widths = Counter(len(row) for row in rows if is_filled(row))
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def stands_out(row: Sequence[str], data: Sequence[Sequence[str]]) -> bool:
    """Whether the row has a word in a column of numbers, or no digit where all others have one."""
    columns = ([cell for cell in column if cell.strip()] for column in zip(*data, strict=False))
    return any(
        cell.strip() and column and not shape(cell) and all(map(shape, column))
        for cell, column in zip(row, columns, strict=False)
        for shape in (re.compile(r"[-+.,\d\s]+").fullmatch, re.compile(r"\d").search)
    )


def header_names(source: Source, wanted: Sequence[str] | None) -> Sequence[str] | None:
    """The names to look for in the header, or None if columns go by position."""
    by_position = source.header is None and wanted and all(name.isdecimal() for name in wanted)
    return None if by_position or source.header is False else wanted or ()


def _short_names(cell: str) -> set[str]:
    """`id:ID(Person)`, as Neo4j and RecBole write headers, is `id` and `id:ID` too."""
    typed = re.fullmatch(r"([^:]*)(:\w+)(\[\])?(\(.*\))?(\{.*\})?", cell.strip())
    return {fold(typed[1]), fold(typed[1] + typed[2])} if typed else {fold(cell.lstrip("#% "))}


def find_header(rows: Sequence[list[str]], names: Sequence[str]) -> tuple[int, int]:
    """The most of `names` that a row holds, and the first such row that is not a title."""
    wanted = set(map(fold, names))
    most, at = 0, 0
    for i, row in enumerate(rows):
        found = len(wanted & {name for cell in row for name in (fold(cell), *_short_names(cell))})
        most, at = (found, i) if found > most else (most, at)
        if found == len(wanted):
            break
    if most and (not is_filled(rows[at][1:]) or rows[at][0].startswith(("#", "%"))):
        # A title such as `#id` gives way to a header below it that has the very names.
        pair = islice((i for i in range(at, len(rows)) if is_filled(rows[i])), 2)
        at = next((i for i in pair if len(wanted & {*map(fold, rows[i])}) == most), at)
    return most, at


@dataclass(frozen=True)
class Layout:
    file: str
    header: list[str] | None
    skip: int  # Rows before the data, the header among them.
    width: int  # Cells in a data row.
    titled: bool  # Whether text stands above the table.

    @property
    def names(self) -> list[str]:
        names = [name.strip() for name in self.header or map(str, range(self.width))]
        return [names[0] or UNNAMED * (UNNAMED not in names), *names[1:]]

    def positions(self, wanted: Sequence[str] | None) -> dict[str, int]:
        names, folded = self.names, set(map(fold, self.names))
        wanted = [name for name in names if name] if wanted is None else wanted
        positions = {}
        for name in wanted:
            header = names
            if fold(name) not in folded:
                header = [name if fold(name) in _short_names(cell) else cell for cell in names]
            [positions[name]] = find_columns(self.file, header, [name])
        return positions


def find_layout(
    file: str, rows: Sequence[list[str]], source: Source, wanted: Sequence[str] | None
) -> Layout:
    """The header is the first row that names the wanted columns, so a title above it is skipped."""
    filled = [i for i, row in enumerate(rows) if is_filled(row)]
    if not filled:
        raise HeddleError(f"{file} is empty, or its first row is too long to be a header.")
    pad, names = source.short_rows == "pad", header_names(source, wanted)
    width = max(len(rows[i]) for i in filled) if pad else commonest_width(rows)[0]
    full = [i for i in filled if len(rows[i]) == width]
    if names is None:
        if source.header is None and {*(wanted or ())} <= {c.strip() for c in rows[filled[0]]}:
            raise HeddleError(
                f"{file}: the first row could be a header or data. "
                "Say which with `header: true` or `header: false`."
            )
        # Only a lone cell is a title. A row of several is data, and is reported if it is uneven.
        skip = filled[0] if pad or any(len(rows[i]) > 1 for i in filled if i < full[0]) else full[0]
        skip = max(skip, _below_padded_title(rows, filled))
        asked = [int(name) + 1 for name in wanted or () if re.fullmatch(r"[0-9]{1,4}", name)]
        width = max([width, *asked]) if pad else len(rows[skip])
        return Layout(file, None, skip, width, skip > filled[0])
    found, at = find_header(rows, names)
    if not found:  # Then it is the first row that is as wide as the data, and mostly filled.
        used = {i: sum(bool(cell.strip()) for cell in rows[i]) for i in full}
        most = max(used.values())
        at = next(i for i in full if 2 * used[i] > most or (width == 2 and not rows[i][0]))
        at = _below_headings(rows, [i for i in full if i >= at])
    # Some programs end every data row with a delimiter, and some end only the header with one.
    named = max(i + 1 for i, name in enumerate(rows[at]) if name.strip())
    widths = {len(rows[i]) for i in filled if i > at}
    width = min(widths) if len(widths) == 1 and named <= min(widths) else len(rows[at])
    return Layout(file, rows[at][:width], at + 1, width, at > filled[0])


def _below_headings(rows: Sequence[list[str]], full: list[int]) -> int:
    """Headings that span several columns leave gaps, above a row that names every column."""
    if len(full) < 4 or all(cell.strip() for cell in rows[full[0]][1:]):
        return full[0]
    names, *data = (rows[i] for i in full[1:])
    worded = all(re.match(r"\s*[^\W\d]\D*$", cell) for cell in names)
    return full[1] if worded and stands_out(names, data) else full[0]


def _below_padded_title(rows: Sequence[list[str]], filled: list[int]) -> int:
    """A spreadsheet saves a title as wide as the table. It stands out, and has a gap below it."""
    first = next((i for i in filled if is_filled(rows[i][1:])), 0)
    apart = first > filled[0] and first - 1 not in filled and first + 1 in filled
    data, above = [rows[i] for i in filled if i >= first], [rows[i] for i in filled if i < first]
    return first if apart and all(stands_out(row, data) for row in above) else 0


def read_rows(
    layout: Layout,
    batches: Callable[[], Iterable[Batch]],
    source: Source,
    wanted: Sequence[str] | None,
    decimal_comma_likely: bool = False,
) -> Part:
    """The wanted columns, without blank rows, repeats of the header and a last row of totals."""
    columns, rows, last, repeats = _collect(layout, batches(), layout.positions(wanted))
    notes = []
    if layout.titled:
        above = layout.skip - (layout.header is not None)
        notes.append(f"skipped the text above the table, up to row {above}.")
    if repeats:
        notes.append(f"skipped {repeats:,} repeats of the header.")
    word, *sums = [i for i, cell in enumerate(last) if cell] or [0]
    if sums and re.fullmatch(r"(?i)(grand )?(totals?|sum):?", last[word]):
        summed = _collect(layout, batches(), {str(i): i for i in sums})[0]
        table = Table(source, summed, (layout.file,), np.zeros(1), rows, decimal_comma_likely)
        if _ends_in_totals(table):
            notes.append(f"skipped row {rows[-1]}, which is a row of totals.")
            columns, rows = columns[:-1], rows[:-1]
        else:
            notes.append(f"kept row {rows[-1]}, '{last[word]}': it is not the sum of the others.")
    name = re.split(r"[/\\]", layout.file)[-1]
    named = tuple(f"{name}: {note}" for note in notes)
    return Part(layout.file, columns, rows, decimal_comma_likely, named, header=tuple(layout.names))


def _collect(
    layout: Layout, batches: Iterable[Batch], positions: dict[str, int]
) -> tuple[pa.Table, np.ndarray, list[str], int]:
    """The columns, their rows' numbers, all cells of the last row, and the header's repeats."""
    numbered, last, repeats = pieces.Column(), (0, [""]), 0
    numbered.append(np.empty(0, np.int64))

    def tables() -> Iterator[pa.Table]:
        nonlocal last, repeats
        count = size = 0
        yield pa.table({name: pa.array([], TEXT) for name in positions})
        for cells, rows in batches:
            for name, column in zip(layout.names, cells, strict=False):
                check_cell_sizes(layout.file, name, column, rows)
            cells = [pc.utf8_trim_whitespace(column) for column in cells]
            keep = np.any([as_mask(pc.not_equal(column, "")) for column in cells], axis=0)
            if layout.header and len(layout.header) > 1:
                same = (pc.equal(c, n.strip()) for c, n in zip(cells, layout.header, strict=False))
                repeated = as_mask(functools.reduce(pc.and_, same))
                repeats, keep = repeats + int(repeated.sum()), keep & ~repeated
            if keep.any():
                at = int(np.flatnonzero(keep)[-1])
                last = max(last, (int(rows[at]), [column[at].as_py() for column in cells]))
            table = pa.table({name: cells[at] for name, at in positions.items()})
            table = table if keep.all() else table.filter(keep)
            numbered.append(rows[keep].astype(np.int64, copy=False))
            count, size = count + len(table), size + table.nbytes
            refuse_too_large(layout.file, count, size)
            yield table

    table, rows = pa.concat_tables(pieces.spilled_tables(tables())), numbered.finish()
    if (rows[1:] < rows[:-1]).any():  # Mended rows come after their neighbours.
        table, rows = table.take(rows.argsort()), np.sort(rows)
    return table, rows, last[1], repeats


def _ends_in_totals(table: Table) -> bool:
    """Whether the last row holds sums, and perhaps means. A sheet may show them rounded."""
    try:
        cells = np.array([numbers(table, name, True)[0] for name in table.columns.column_names])
    except HeddleError:
        return False
    last, sums = cells[:, -1], np.nansum(cells[:, :-1], axis=1)
    means = sums / np.isfinite(cells[:, :-1]).sum(axis=1).clip(min=1)
    is_sum, is_mean = np.isclose(last, sums, rtol=1e-3), np.isclose(last, means, rtol=1e-2)
    return bool((is_sum | is_mean).all() and (is_sum & (last != 0)).any())
