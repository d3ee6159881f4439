"""Finding a delimited file's delimiter and header from its first rows."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from heddle.data.tables.origin import Source, fold
from heddle.errors import HeddleError

DELIMITERS = "\t,;| "
SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    names: list[str]  # From the header, or the positions.
    has_header: bool
    skip_rows: int  # Rows before the data, the header among them.
    skip_characters: int
    width: int  # Cells in a data row.
    padded: bool  # Whether spaces stand between a delimiter and an opening quote.


@dataclass(frozen=True)
class _Rows:
    """The first rows, as one delimiter splits them."""

    delimiter: str
    cells: list[list[str]]
    ends: list[int]

    @property
    def filled(self) -> list[int]:
        return [i for i, row in enumerate(self.cells) if any(cell.strip() for cell in row)]

    @property
    def shape(self) -> tuple[int, int]:
        """The commonest width, and how many rows have it."""
        widths = Counter(len(self.cells[i]) for i in self.filled)
        return max(widths.items(), key=lambda item: (item[1], item[0]))

    def first_full_row(self) -> int:
        """The first row that is no title: as wide as the data, with more than a lone cell."""
        width = self.shape[0]
        candidates = [i for i in self.filled if len(self.cells[i]) == width]
        used = [sum(bool(cell.strip()) for cell in self.cells[i]) for i in candidates]
        enough = max(min(2, max(used)), max(used) // 2 + 1)
        return next(i for i, count in zip(candidates, used, strict=True) if count >= enough)


def _split(text: str, delimiter: str, quoted: bool) -> _Rows:
    stream = io.StringIO(text, newline="")
    reader = csv.reader(
        iter(stream.readline, ""),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=delimiter != " ",
    )
    rows = _Rows(delimiter, [], [])
    try:
        for cells in islice(reader, SAMPLE_ROWS):
            rows.cells.append(cells)
            rows.ends.append(stream.tell())
    except csv.Error:  # A very long cell. The rows before it are enough, and it is checked later.
        pass
    return rows


def detect_dialect(file: str, text: str, source: Source, wanted: Sequence[str] | None) -> Dialect:
    """The header is the first row that names the wanted columns, so a title above it is skipped."""
    splits = [_split(text, d, source.quoted) for d in source.delimiter or DELIMITERS]
    splits = [rows for rows in splits if rows.filled]
    if not splits:
        raise HeddleError(f"{file} is empty, or its first row is too long to be a header.")
    # A space is a delimiter only where nothing else is one.
    splits.sort(key=lambda r: (r.shape[0] > 1, r.delimiter != " ", r.shape[1]), reverse=True)
    rows, has_header = splits[0], source.header is not False
    if source.header is None and wanted and all(name.isdecimal() for name in wanted):
        has_header = False
        if set(wanted) <= {cell.strip() for cell in rows.cells[rows.filled[0]]}:
            raise HeddleError(
                f"{file}: the first row could be a header or data. "
                "Say which with `header: true` or `header: false`."
            )
    if not has_header:
        skip = next(i for i in rows.filled if len(rows.cells[i]) == rows.shape[0])
        if any(len(rows.cells[i]) > 1 for i in rows.filled if i < skip):
            skip = rows.filled[0]  # More than a title: let the uneven row be reported.
        names = [str(i) for i in range(len(rows.cells[skip]))]
    else:
        rows, header = _find_header(splits, wanted or ())
        names, skip = rows.cells[header], header + 1
    widths = Counter(len(rows.cells[i]) for i in rows.filled if i >= skip)
    # Some programs end every data row with a delimiter, and some end only the header with one.
    named = max(i + 1 for i, name in enumerate(names) if name.strip())
    width = min(widths) if len(widths) == 1 and named <= min(widths) else len(names)
    sample = text[: rows.ends[-1]]
    padded = source.quoted and _has_padded_quotes(sample, rows)
    offset = rows.ends[skip - 1] if skip else 0
    return Dialect(rows.delimiter, names[:width], has_header, skip, offset, width, padded)


def _find_header(splits: list[_Rows], wanted: Sequence[str]) -> tuple[_Rows, int]:
    names = set(map(fold, wanted))
    best, most = (splits[0], splits[0].first_full_row()), 0
    for rows in splits:
        for i in rows.filled:
            found = len(names.intersection(map(fold, rows.cells[i])))
            if found > most and (rows.delimiter != " " or rows is splits[0]):
                best, most = (rows, i), found
    return best


def _has_padded_quotes(sample: str, rows: _Rows) -> bool:
    if f'{rows.delimiter} "' not in sample and '\n "' not in sample:
        return False
    try:
        strict = list(csv.reader(io.StringIO(sample, newline=""), delimiter=rows.delimiter))
    except csv.Error:
        return True
    return any(cell.startswith(" ") and cell.strip()[:1] == '"' for row in strict for cell in row)
