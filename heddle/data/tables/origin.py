"""Where a table comes from, and how its cells are written."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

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
    frame: pa.Table | None = field(default=None, compare=False)
    parts: tuple[tuple[str, str], ...] = ()  # Several files as one table, each with a split or "".
    comment: str | None = None  # Lines that start with this are skipped.
    short_rows: str = "error"  # Or `pad`, which takes missing last cells as empty.
    sheet: str | None = None
    missing: tuple[str, ...] = ()  # More spellings of an empty cell.
    time_unit: str | None = None  # What the numbers of a time or date column count.
    database: str | None = None  # A file or URL. Then `file` only names the table in messages.
    table: str | None = None
    query: str | None = None


def same_table(a: Source, b: Source) -> bool:
    if a.frame is not None or b.frame is not None:
        return a.frame is not None and b.frame is not None and a.frame.equals(b.frame)
    return os.path.normpath(a.folder / a.file) == os.path.normpath(b.folder / b.file)


def fold(name: str) -> str:
    """A column name without what people vary: letter case, and spaces for underscores."""
    return "_".join(name.replace("_", " ").casefold().split())
