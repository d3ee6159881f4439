"""Where a table comes from, and how its cells are written."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TIME_UNITS = (
    "steps", "years", "yyyymm", "yyyymmdd", "yyyymmddhhmmss", "spreadsheet_days",
    "unix_s", "unix_ms", "unix_us", "unix_ns",
)  # fmt: skip
SPLIT_COLUMN = "(file)"  # Added to a table whose `parts` name splits. It holds each row's.


@dataclass(frozen=True)
class Source:
    """One table: a file, a glob, or a frame in memory. None leaves a choice to detection."""

    folder: Path
    file: str
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    quoted: bool = True
    decimal: str | None = None
    date_order: str | None = None
    date_format: str | None = None
    frame: Any = field(default=None, compare=False)  # Of pandas, Polars or Arrow.
    parts: tuple[tuple[str, str], ...] = ()  # Several files as one table, each with a split or "".
    comment: str | None = None  # Lines that start with this are skipped.
    short_rows: str = "error"  # Or `pad`, which takes missing last cells as empty.
    sheet: str | None = None
    missing: tuple[str, ...] = ()  # More spellings of an empty cell.
    time_unit: str | None = None  # What the numbers of a time or date column count.
    time_zone: str | None = None  # Of times without an offset, and of letters such as BST.
    literal_ids: bool = False  # An id such as 5.4E+12 is meant as it is written.
    list_from: int | None = None  # The cells from this column to each line's end are one list.
    database: str | None = None  # A file or URL. Then `file` only names the table in messages.
    table: str | None = None
    query: str | None = None
    # The delimiter that was found when the table was read before. It is tried first.
    usual_delimiter: str | None = field(default=None, compare=False)


def same_table(a: Source, b: Source) -> bool:
    if a.frame is not None or b.frame is not None:
        comparable = type(a.frame) is type(b.frame) and hasattr(a.frame, "equals")
        return a.frame is b.frame or (comparable and a.frame.equals(b.frame))
    # Only a workbook with one filled sheet is read without naming it.
    return _place(a) == _place(b) and (a.sheet == b.sheet or None in (a.sheet, b.sheet))


def _place(source: Source) -> tuple[Any, ...]:
    files = [file for file, _ in source.parts] or [source.file]
    paths = [os.path.normpath(source.folder / file) for file in files]
    return paths, source.database, source.table, source.query


def fold(name: str) -> str:
    """A column name without what people vary: letter case, and spaces for underscores."""
    return "_".join(name.replace("_", " ").casefold().split())
