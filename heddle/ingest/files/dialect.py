"""How a delimited file separates its cells, and its text in the plain form that Arrow reads."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import dropwhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from heddle.ingest.cells.origin import Source
from heddle.ingest.files.layout import (
    commonest_width,
    find_header,
    header_names,
    is_filled,
    stands_out,
)

DELIMITERS = "\t,;|"  # In order of preference. A space or `::` is one only where these are not.
_COMMENTS = ("# ", "## ", "###", "#\r", "#\n", "% ", "%%", "%\r", "%\n")
_STAND_IN = "\x1f"  # For a delimiter of several bytes.
_NAMES_AN_END = re.compile(r"(?i)[#%]+ *(from|source|src|head|subject|node|user)")
_QUOTED = r'"(?:[^"]++|"")*+"'
_SNIFF = """SELECT Delimiter FROM sniff_csv($1, quote = $2, escape = $2, comment = '',
    header = false, all_varchar = true, null_padding = true, parallel = false)"""
Rows: TypeAlias = dict[int, list[str]]  # Each under the number of its last line.


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool
    comments: tuple[str, ...]  # How a comment line starts.
    runs: bool = False  # Whether a run of spaces and tabs is one delimiter.
    width: int = 0  # A line of this many cells is data, however it starts.

    @property
    def character(self) -> str:
        return self.delimiter if len(self.delimiter.encode()) == 1 else _STAND_IN

    @property
    def bare(self) -> "Dialect":
        return replace(self, comments=())

    def plain(self, text: str) -> str:
        """Whole lines with comments emptied, one character between cells, and quotes unpadded."""
        pieces = [text]
        if (self.quoted and '"' in text) or any(start[0] in text for start in self.comments):
            line = r"(?<![^\r\n])"
            comment = "|".join(map(re.escape, self.comments)) or "(?!)"
            between = r"(?<![ \t])[ \t]++" if self.runs else re.escape(self.delimiter)
            padding, cell = " *+" * (self.delimiter != " "), _QUOTED if self.quoted else "(?!)"
            if self.width:
                any_cell = rf"(?:{padding}{cell})?+(?:(?!{between})[^\r\n])*+"
                row = rf"{any_cell}(?:{between}{any_cell}){{{self.width - 1}}}[ \t]*(?![^\r\n])"
                comment = f"(?!{row})(?:{comment})"
            indent = " *+" if self.runs else padding
            pattern = rf"{line}{indent}(?={comment})[^\r\n]*|({line}|{between}){padding}({cell})"
            pieces = re.split(pattern, text)
        # Every third piece is a quoted cell, or None where a comment stood.
        text = "".join(p if i % 3 == 2 else self._spaced(p) for i, p in enumerate(pieces) if p)
        return text.replace("\n ", "\n").replace("\r ", "\r").strip(" ") if self.runs else text

    def _spaced(self, text: str) -> str:
        if self.runs:
            text = re.sub("  +", " ", text.replace("\t", " "))
            return text.replace(" \r", "\r").replace(" \n", "\n")
        return text.replace(self.delimiter, self.character)

    def split(self, text: str) -> Rows:
        lines = io.StringIO(self.plain(text), newline="")
        quote = '"' if self.quoted else None
        reader, rows = csv.reader(lines, delimiter=self.character, quotechar=quote), {}
        with suppress(csv.Error):  # A very long cell. The rows before it are enough.
            for cells in reader:
                rows[reader.line_num] = cells
        return rows


def choose_dialect(
    sample: str, source: Source, wanted: Sequence[str] | None
) -> tuple[Dialect, Rows]:
    """The dialect and the sample's rows."""
    names, usual = header_names(source, wanted), source.usual_delimiter
    comments = (source.comment,) if source.comment else _opening_comments(sample.lstrip())
    choices = [Dialect(source.delimiter or "\t", source.quoted, ())]
    if not source.delimiter:
        others = [replace(choices[0], delimiter=delimiter) for delimiter in (*DELIMITERS, "::")]
        choices = [_likeliest(choices[0], sample, usual)]
        if comments and (source.comment or not _even_width(choices[0], sample)):
            without_comments = _likeliest(replace(choices[0], comments=comments), sample, usual)
            choices.insert(1 if names else 0, without_comments)
        choices = [_or_colons(choices[0], sample, wanted), *choices[1:], *others]
    choices = [_or_runs(replace(d, comments=comments), sample, wanted) for d in choices]

    def fit(dialect: Dialect) -> tuple[int, bool]:
        """How many of the names the header has, and whether the rows below it are even."""
        rows = [*dialect.split(sample).values()]
        found, at = find_header(rows, names or ())
        return found, found > 0 and len({len(row) for row in rows[at + 1 :] if is_filled(row)}) < 2

    dialect = max(choices, key=lambda d: max(map(fit, {d, d.bare}))) if names else choices[0]
    rows = dialect.split(sample)
    if comments and names is not None:  # The header itself may look like a comment.
        every = dialect.bare.split(sample)
        first = next(filter(is_filled, every.values()), [])
        full = len(first) == commonest_width(every.values())[0] > 1 and dialect.delimiter != " "
        opens = full and not source.comment
        if fit(dialect.bare)[0] > fit(dialect)[0] or (opens and not names):
            if opens:
                return dialect.bare, every
            rows = every
    if comments and not source.comment:
        return _spare_data(dialect, sample, rows, names is None)
    return dialect, rows


def _spare_data(
    dialect: Dialect, sample: str, rows: Rows, headerless: bool
) -> tuple[Dialect, Rows]:
    """Where a cell such as `% change` could be an id, a line as wide as the table is data."""
    width = commonest_width(rows.values())[0]
    data = [row for row in rows.values() if len(row) == width][not headerless :]
    sparing = replace(dialect, width=_even_width(dialect.bare, sample) or width)
    every = sparing.split(sample)
    spared = {n: row for n, row in every.items() if row and not rows.get(n)}
    if all(stands_out(row, data) for row in (["#"], *spared.values())):
        return dialect, rows
    start = next((n for n, row in rows.items() if is_filled(row)), 0)
    above = [n for n, row in dialect.bare.split(sample).items() if n < start and is_filled(row)]
    for n in reversed(above if headerless else []):  # The data starts below the last sure comment.
        if (
            n not in spared
            or stands_out(spared[n], data)
            or _NAMES_AN_END.match(" ".join(spared[n]))
        ):
            break
        start = n
    return sparing, {n: row or rows.get(n, []) if n >= start else [] for n, row in every.items()}


def _opening_comments(sample: str) -> tuple[str, ...]:
    """A file that opens with a comment may hold others. If every line looks like one, none is."""
    starts = tuple(start for start in _COMMENTS if start[0] == sample[:1])
    lines = [line.startswith(starts) for line in io.StringIO(sample, None) if line.strip()]
    return starts if lines and lines[0] and not all(lines) else ()


def _evenness(dialect: Dialect, sample: str) -> tuple[bool, int]:
    """Whether most rows have several cells, and how many rows are equally wide."""
    width, count = commonest_width(dialect.split(sample).values())
    return width > 1, count


def _even_width(dialect: Dialect, sample: str) -> int:
    """The number of cells, if all rows below the titles have the same and more than one, or 0."""
    rows = filter(is_filled, dialect.split(sample).values())
    widths = set(dropwhile(lambda width: width == 1, map(len, rows)))
    return widths.pop() if len(widths) == 1 else 0


def _likeliest(dialect: Dialect, sample: str, usual: str | None) -> Dialect:
    """The usual delimiter if it still fits, or else DuckDB's choice. A space is the last resort.

    DuckDB prefers whatever gives most cells, so a column of lists or of decimal commas misleads
    it. The true delimiter is then a tab or shows in the first cells, and splits the rows as well.
    Where a comma fits as well as DuckDB's choice, the comma is taken.
    """
    if not (usual and _even_width(found := replace(dialect, delimiter=usual), sample)):
        lines = (row for row in io.StringIO(sample, None) if not row.startswith(dialect.comments))
        found = replace(dialect, delimiter=_sniff("".join(lines), dialect.quoted))
        if rival_delimiter(found, sample, None) == ",":  # As in `a;b;c,5`.
            found = replace(found, delimiter=",")

    def rank(choice: Dialect) -> tuple[int, ...]:
        several, count = _evenness(choice, sample)
        even = several and count > 1 and _even_width(choice, sample) > 0
        return several, choice.delimiter != " ", even, count

    others = DELIMITERS if found.delimiter == "|" else "\t"  # `|` is common within cells.
    return max(_with_delimiters(found, sample, found.delimiter, *others, " "), key=rank)


def rival_delimiter(dialect: Dialect, sample: str, usual: str | None) -> str | None:
    """Another that the rows may as well have been written with. Cells never hold a tab."""
    if dialect.delimiter not in (",", ";", "|") or not _even_width(dialect, sample):
        return None
    others = (d for d in _with_delimiters(dialect, sample, usual or ",") if d != dialect)
    rivals = (d for d in others if _evenness(d, sample) >= _evenness(dialect, sample))
    return next((rival.delimiter for rival in rivals), None)


def _with_delimiters(dialect: Dialect, sample: str, *delimiters: str) -> list[Dialect]:
    """With each of these and each that a first cell holds, unless it stands only within quotes."""
    held = set("".join(row[0] for row in dialect.split(sample).values() if row)) - {" "}
    outside = re.sub(rf"(?<![^\s,;|]){_QUOTED}", "", sample) if dialect.quoted else sample
    possible = {*delimiters, *held} & {"\t", *outside}
    return [replace(dialect, delimiter=d) for d in DELIMITERS + " " if d in possible]


def _sniff(text: str, quoted: bool) -> str:
    """The delimiter that DuckDB finds. It is not started where there is nothing to choose."""
    present = [delimiter for delimiter in DELIMITERS if delimiter in text] or ["\t"]
    if len(present) == 1:
        return present[0]
    import duckdb

    with TemporaryDirectory() as folder, suppress(duckdb.Error):
        (path := Path(folder, "sample.csv")).write_text(text, "utf-8")
        [(found,)] = _sniffer().cursor().execute(_SNIFF, [str(path), '"' * quoted]).fetchall()
        return found
    return present[0]


@cache
def _sniffer() -> Any:
    import duckdb

    return duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})


def _or_colons(dialect: Dialect, sample: str, wanted: Sequence[str] | None) -> Dialect:
    """`1::F::25` is a row, but a lone column may hold ids such as `std::vector::size`."""
    lone = wanted and len(wanted) == 1 and not re.fullmatch("[1-9][0-9]*", wanted[0])
    numbered = re.search(r"(?<![^\r\n])\d+::[^\r\n]*::", sample)
    present = re.search("::" if wanted else r"::[^\r\n]*::", sample)
    if not numbered and (lone or not present or _even_width(dialect, sample)):
        return dialect
    return max(
        dialect, replace(dialect, delimiter="::"), key=lambda choice: _evenness(choice, sample)
    )


def _or_runs(single: Dialect, sample: str, wanted: Sequence[str] | None) -> Dialect:
    """Two spaces hold an empty cell, unless that makes rows uneven or a wanted column empty."""
    if single.delimiter != " ":
        return single
    runs, rows = replace(single, runs=True), single.split(sample).values()
    width = commonest_width(rows)[0]
    columns = enumerate(zip(*(row for row in rows if len(row) == width), strict=True))
    hollow = any(not is_filled(c) and (wanted is None or str(i) in wanted) for i, c in columns)
    if wanted and not hollow and _even_width(single, sample):
        return single
    choices = (runs, single) if hollow else (single, runs)
    return max(choices, key=lambda choice: _evenness(choice, sample)[1])
