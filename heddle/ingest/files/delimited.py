"""Reading CSV and its relatives through Arrow, with every cell as text and no row lost."""

import io
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, islice, takewhile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from heddle.ingest.cells.origin import Source
from heddle.ingest.cells.table import Part, as_mask
from heddle.ingest.cells.values import TEXT, tidy
from heddle.ingest.files.arrow_csv import parse
from heddle.ingest.files.dialect import DELIMITERS, Dialect, choose_dialect, rival_delimiter
from heddle.ingest.files.encoding import TextFile, whole_lines
from heddle.ingest.files.layout import (
    SAMPLE_ROWS,
    Batch,
    Layout,
    find_layout,
    header_names,
    read_rows,
)
from heddle.ingest.files.limits import refuse_too_large
from heddle.runtime.errors import HeddleError

# Appended as a last, over-wide row. If it never arrives, an open quote has swallowed the rest.
_END = "heddle:end-of-file"
_MOST_SAMPLE_LINES = 5000
_SURE_SHARE = 0.8  # Of the rows that a file's first lines suggest.


class UnevenRowError(HeddleError):
    """The message ends in advice on the keys of graph.yaml, which not every reader has."""

    @property
    def problem(self) -> str:
        return "".join(str(self).rpartition(" columns.")[:2])


def read_delimited(path: Path, source: Source, wanted: Sequence[str] | None) -> Part:
    file = TextFile(path, source.encoding, held=False)
    head = "".join(islice(whole_lines(path, file.blocks()), 2))
    lines = list(islice(io.StringIO(head, newline=""), _MOST_SAMPLE_LINES))
    opening = takewhile(lambda line: line.startswith(source.comment or ("#", "%")), lines)
    # A line with an odd number of quotes up to its end lies within a cell of several lines.
    row_ends = np.flatnonzero(np.cumsum([line.count('"') for line in lines]) % 2 == 0) + 1
    size = next(iter(row_ends[len([*opening]) + SAMPLE_ROWS - 1 :]), _MOST_SAMPLE_LINES)
    lines = lines[:size]
    if 4 * head[:400].count("\0") > len(head[:400]) or re.search("\0[\r\n]|\n\0", head[:400]):
        raise HeddleError(f"{path} is not a table of text. If it is one, give its `encoding`.")
    dialect, rows = choose_dialect("".join(lines), source, wanted)
    if len(lines) == size and len(rows) > 1:
        rows.popitem()  # The sample may end within this row.
    layout = find_layout(str(path), [*rows.values()], source, wanted)
    # Later rows may be longer, and a packed file is longer than it seems. Reading judges again.
    all_lines = head.count("\n") * path.stat().st_size / max(1, _bytes_of(head, file))
    refuse_too_large(path, _SURE_SHARE * all_lines * len(rows) / len(lines))
    above = [0, *rows][layout.skip]
    sample = "".join(lines[above:])

    usual, settled = source.usual_delimiter, source.delimiter or header_names(source, wanted)
    rival = None if settled else rival_delimiter(dialect, sample, usual)
    if rival and usual:
        raise HeddleError(
            f"{path}: its rows can be split at {dialect.delimiter!r} or at {rival!r}, and in "
            f"training they were split at {usual!r}. Say which is right with the key `delimiter`."
        )

    def batches() -> Iterator[Batch]:
        blocks = file.blocks(skip=sum(map(len, lines[:above])))
        if dialect.comments or dialect.plain(sample) != sample:
            blocks = map(dialect.plain, whole_lines(path, blocks, source.quoted))
        return _Parser(layout, dialect, source.short_rows == "pad", readers).batches(blocks)

    with ExitStack() as readers:
        part = read_rows(layout, batches, source, wanted, dialect.delimiter == ";")
    notes, split = [], f"{path.name} was split at {dialect.delimiter!r}"
    if rival:
        notes.append(f"{split}, but {rival!r} fits too. If that is right, set `delimiter`.")
    elif usual and usual != dialect.delimiter and not source.delimiter:
        notes.append(f"{split}, and not at {usual!r} as in training.")
    if file.encoding == "cp1252" and not source.encoding:
        notes.append(f"{path.name} is not UTF-8, and was read as Windows-1252.")
    if dialect.comments and not source.comment:
        notes.append(f"{path.name}: skipped comments, marked by '{dialect.comments[0][0]}'.")
    marked = [n for n, row in rows.items() if n > above and row and re.match("#|%( |$)", row[0])]
    if 0 < 2 * len(marked) <= len(rows) and not source.comment:
        mark = rows[marked[0]][0][0]
        notes.append(
            f"{path.name}: line {marked[0]} starts with '{mark}', and was read as data. "
            f'If such lines are comments, set `comment: "{mark}"`.'
        )
    is_sure = not rival and layout.width > 1 and dialect.delimiter in {*DELIMITERS}
    found = dialect.delimiter if is_sure else None
    return replace(part, notes=(*notes, *part.notes), delimiter=found)


def _bytes_of(text: str, file: TextFile) -> int:
    return len(text.encode(file.encoding, "replace")) if file.encoding else len(text)


class _Parser:
    """Parses the data rows, and numbers them. Uneven ones are mended, skipped or refused."""

    def __init__(self, layout: Layout, dialect: Dialect, pad: bool, readers: ExitStack) -> None:
        self.layout, self.dialect, self.pad, self.readers = layout, dialect, pad, readers
        self._end = dialect.character * layout.width + _END
        self._skipped = array("q")
        self._mended: dict[int, list[str]] = {}
        self._uneven: csv.InvalidRow | None = None
        self._ended = False

    def batches(self, text: Iterator[str]) -> Iterator[Batch]:
        parsed = 0
        reader = parse(
            chain(text, [f"\n{self._end}\n"]),
            self.layout.width,
            self._on_uneven_row,
            delimiter=self.dialect.character,
            quote_char='"' if self.dialect.quoted else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
        )
        try:
            for batch in self.readers.enter_context(closing(reader)):
                numbers = self._number(np.arange(parsed, parsed + len(batch)))
                parsed += len(batch)
                for extra in batch.columns[len(self.layout.names) :]:
                    if (filled := as_mask(tidy(extra).is_valid())).any():
                        raise self._uneven_error(numbers[filled.argmax()], self.layout.width)
                yield batch.columns, numbers
                yield from self._mended_rows()
        except pa.ArrowInvalid as error:
            raise self._failure(parsed) from error
        if not self._ended:
            raise self._failure(parsed - 1)
        yield from self._mended_rows()

    def _on_uneven_row(self, row: csv.InvalidRow) -> str:
        if row.text == self._end:
            self._ended = True
        elif row.text.replace(self.dialect.character, "").strip().strip("\x1a"):
            cells, width = [], self.layout.width
            if self.pad or self.dialect.delimiter == " ":
                runs = self.dialect.delimiter == " " and row.actual_columns > width
                cells = next(iter(replace(self.dialect, runs=runs).split(row.text).values()), [])
            if self.pad and cells:
                cells += [""] * (width - len(cells))
            if len(cells) != width or _END in row.text:
                self._uneven = row
                return "error"
            self._mended[row.number + self.layout.skip] = cells
        self._skipped.append(row.number)
        return "skip"

    def _mended_rows(self) -> Iterator[Batch]:
        rows, self._mended = self._mended, {}
        if rows:
            yield [pa.array(c, TEXT) for c in zip(*rows.values(), strict=True)], np.array([*rows])

    def _number(self, parsed: np.ndarray) -> np.ndarray:
        """The file's row numbers for positions among the rows that Arrow returned."""
        before = np.array(self._skipped) - np.arange(len(self._skipped)) - 1
        return parsed + np.searchsorted(before, parsed, side="right") + 1 + self.layout.skip

    def _failure(self, parsed: int) -> HeddleError:
        row = self._number(np.array([parsed]))[0]
        if self._uneven:
            row = self._uneven.number + self.layout.skip
            if _END not in self._uneven.text:
                return self._uneven_error(row, self._uneven.actual_columns, self._uneven.text)
        return HeddleError(
            f"{self.layout.file}, row {row}: a quote is never closed, or the row is larger than "
            "the limit of 8 MiB. Close the quote, or set `quoted: false` if quotes are plain text."
        )

    def _uneven_error(self, row: int, found: int, text: str = "") -> HeddleError:
        width = len(self.layout.names)
        if mark := re.match("#|%|//|```", text):
            fix = f'Set `comment: "{mark[0]}"` if it is a comment'
        elif found < width:
            fix = "Set `short_rows: pad` if its last cells are empty"
        else:
            fix = f"Put quotes around a cell that holds {self.dialect.delimiter!r}"
        return UnevenRowError(
            f"{self.layout.file}, row {row}: this row has {found} cells, but the table has "
            f"{width} columns. {fix}, or set `delimiter` if {self.dialect.delimiter!r} is wrong."
        )
