"""Reading CSV and its relatives through Arrow, with every cell as text and no row lost."""

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from heddle.data.tables.dialect import Dialect, detect_dialect
from heddle.data.tables.encoding import detect_encoding, text_blocks
from heddle.data.tables.origin import Source
from heddle.data.tables.table import Part, as_mask, check_cell_sizes, find_columns
from heddle.errors import HeddleError

MAX_ROW_BYTES = 8 << 20
# Appended as a last, over-wide row. If it never arrives, an open quote has swallowed the rest.
_END = "heddle:end-of-file"


def read_delimited(path: Path, source: Source, wanted: Sequence[str] | None) -> Part:
    encoding = source.encoding or detect_encoding(path)
    blocks = text_blocks(path, encoding)
    head = next(blocks, "")
    dialect = detect_dialect(str(path), head, source, wanted)
    if wanted is None:
        wanted = [name.strip() for name in dialect.names if name.strip()]
    positions = find_columns(str(path), dialect.names, wanted)

    text: Iterator[str] = chain([head[dialect.skip_characters :]], blocks)
    if dialect.padded:
        text = _without_padding(text, dialect.delimiter)
    rows = _RowReader(str(path), dialect)
    batches = [
        pa.table([cells[i] for i in positions], names=list(wanted))
        for cells in rows.batches(text, source.quoted)
    ]
    empty = pa.table({name: pa.array([], pa.large_string()) for name in wanted})
    notes = []
    if encoding == "cp1252" and not source.encoding:
        notes.append(f"{path.name} is not UTF-8, and was read as Windows-1252.")
    if rows.titles(head):
        notes.append(
            f"{path.name}: skipped the text above the table, up to row {rows.titles(head)}."
        )
    if rows.repeated_headers:
        notes.append(f"{path.name}: skipped {rows.repeated_headers:,} repeats of the header.")
    numbers = np.concatenate(rows.numbers)
    if _is_total(rows.last_row):
        notes.append(f"{path.name}: skipped row {numbers[-1]}, which is a row of totals.")
        numbers = numbers[:-1]
    columns = pa.concat_tables([empty, *batches])[: len(numbers)]
    return Part(str(path), columns, numbers, dialect.delimiter == ";", tuple(notes))


def _is_total(cells: list[str]) -> bool:
    """The word Total, some sums, and empty cells under the columns that have no sum."""
    word, *sums = [cell for cell in cells if cell] or [""]
    named = re.fullmatch(r"(?i)(grand )?(totals?|sum):?", word)
    return bool(named and sums and "" in cells) and not re.search(r"[^\W\d]", "".join(sums))


def _without_padding(blocks: Iterator[str], delimiter: str) -> Iterator[str]:
    """Arrow takes a quote as one only straight after the delimiter."""
    quoted = re.compile(rf'(^|[\r\n{re.escape(delimiter)}]) *("(?:[^"]|"")*+")')
    yield quoted.sub(r"\1\2", "".join(blocks))


class _Utf8Stream:
    """Pieces of text as the binary file that Arrow reads."""

    closed = False

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._buffer = blocks, bytearray()

    def read(self, size: int) -> bytes:
        while len(self._buffer) < size and (block := next(self._blocks, None)) is not None:
            self._buffer += block.encode()
        piece = bytes(self._buffer[:size])
        del self._buffer[:size]
        return piece

    def close(self) -> None:
        pass


class _RowReader:
    """Parses the data rows, and keeps the number of each one that it passes on."""

    def __init__(self, file: str, dialect: Dialect) -> None:
        self.file, self.dialect = file, dialect
        self.numbers = [np.empty(0, np.int64)]
        self.repeated_headers = 0
        self.last_row: list[str] = []
        self._parsed = 0
        self._skipped: list[int] = []
        self._uneven: csv.InvalidRow | None = None
        self._ended = False

    def titles(self, head: str) -> int:
        """The last row above the table, if any of those rows has text."""
        above = self.dialect.skip_rows - self.dialect.has_header
        lines = head[: self.dialect.skip_characters].splitlines()[:above]
        return above if "".join(lines).replace(self.dialect.delimiter, "").strip() else 0

    def batches(self, text: Iterator[str], quoted: bool) -> Iterator[list[pa.Array]]:
        dialect = self.dialect
        names = [str(i) for i in range(dialect.width)]
        end = f"\n{dialect.delimiter * dialect.width}{_END}\n"
        try:
            reader = csv.open_csv(
                _Utf8Stream(chain(text, [end])),
                # Arrow numbers uneven rows only when it reads on one thread.
                csv.ReadOptions(column_names=names, use_threads=False, block_size=MAX_ROW_BYTES),
                csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char='"' if quoted else False,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=self._on_uneven_row,
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
            for batch in reader:
                yield self._clean(batch)
        except pa.ArrowInvalid as error:
            raise self._failure() from error
        if not self._ended:
            self._parsed -= 1
            raise self._failure()

    def _on_uneven_row(self, row: csv.InvalidRow) -> str:
        if row.text == f"{self.dialect.delimiter * self.dialect.width}{_END}":
            self._ended = True
        elif row.text.replace(self.dialect.delimiter, "").strip().strip("\x1a"):
            self._uneven = row
            return "error"
        self._skipped.append(row.number)
        return "skip"

    def _number(self, parsed: np.ndarray) -> np.ndarray:
        """The file's row numbers for positions among the rows that Arrow returned."""
        before = np.array(self._skipped, np.int64) - np.arange(len(self._skipped)) - 1
        return parsed + np.searchsorted(before, parsed, side="right") + 1 + self.dialect.skip_rows

    def _clean(self, batch: pa.RecordBatch) -> list[pa.Array]:
        names = self.dialect.names
        numbers = self._number(np.arange(self._parsed, self._parsed + len(batch)))
        self._parsed += len(batch)
        for name, column in zip(names, batch.columns, strict=False):
            check_cell_sizes(self.file, name, column, numbers)
        cells = [pc.utf8_trim_whitespace(column) for column in batch.columns]
        filled = [as_mask(pc.not_equal(column, "")) for column in cells]
        for extra in filled[len(names) :]:
            if extra.any():
                raise self._uneven_error(numbers[extra.argmax()], self.dialect.width, len(names))
        keep = np.any(filled, axis=0)
        if self.dialect.has_header and len(names) > 1:
            same = (pc.equal(c, name.strip()) for c, name in zip(cells, names, strict=False))
            repeated = as_mask(functools.reduce(pc.and_, same))
            self.repeated_headers += int(repeated.sum())
            keep &= ~repeated
        self.numbers.append(numbers[keep])
        if keep.any():
            last = int(np.flatnonzero(keep)[-1])
            self.last_row = [column[last].as_py() for column in cells]
        return cells if keep.all() else [column.filter(keep) for column in cells]

    def _failure(self) -> HeddleError:
        if self._uneven and _END not in self._uneven.text:
            row = self._uneven.number + self.dialect.skip_rows
            return self._uneven_error(row, self._uneven.actual_columns, self.dialect.width)
        if self._uneven:
            row = self._uneven.number + self.dialect.skip_rows
        else:
            row = self._number(np.array([self._parsed]))[0]
        return HeddleError(
            f"{self.file}, row {row}: a quote is never closed, or the row is larger than the "
            "limit of 8 MiB. Close the quote, or set `quoted: false` if quotes are plain text here."
        )

    def _uneven_error(self, row: int, found: int, expected: int) -> HeddleError:
        return HeddleError(
            f"{self.file}, row {row}: this row has {found} cells, but the table has {expected} "
            f"columns. Put quotes around a cell that holds {self.dialect.delimiter!r}, "
            "or set `delimiter` if that is the wrong one."
        )
