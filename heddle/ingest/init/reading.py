"""Reading one table, and finding the keys of graph.yaml that it needs to be read."""

import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.origin import SPLIT_COLUMN, Source
from heddle.ingest.files.encoding import byte_blocks
from heddle.ingest.files.file_source import find_files
from heddle.ingest.init import names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft
from heddle.ingest.sources import read_table
from heddle.ingest.spec.table_spec import TableSpec
from heddle.runtime.errors import HeddleError

_NO_VALUE = ("\\N", "NULL", "null", "NaN", "nan", "N/A", "n/a", "#N/A", "NaT", "<NA>")
_NO_DATE = ("0000-00-00", "0000-00-00 00:00:00")
_PERHAPS_NO_VALUE = ("NA", "None", "?", "-")  # NA is also Namibia.
_REMEDIES = {"short_rows": "pad", "quoted": False}
_TYPED_FILE = re.compile(r"(?i)\.(parquet|pq|jsonl?|ndjson|xls\w?|ods)(\.gz)?$")


def read_draft(name: str, title: str, reading: dict[str, Any], base: Path) -> Draft:
    """`reading` names a file or table, relative to `base`."""
    reading, start = dict(reading), None
    if "file" in reading:
        start = find_files(_source(reading, base))[0]
    if start and not _TYPED_FILE.search(start.name) and (mark := _comment_mark(start)):
        reading["comment"] = mark
    may_lack_header = start and (reading.get("sheet") or not _TYPED_FILE.search(start.name))
    try:
        columns = _read(reading, base)
        headerless = may_lack_header and _header_is_data(columns)
    except HeddleError as error:
        headerless = may_lack_header and bool(re.search("columns named|no rows", str(error)))
        if not headerless:  # A first row of data may repeat a value.
            raise
    if not headerless and ".txt" in title and any(c.name.count(" ") > 6 for c in columns):
        raise HeddleError("it holds prose.")
    if headerless:
        reading.pop("short_rows", None)
        reading["header"] = False
        columns = _read(reading, base)
    if missing := _missing_marks(columns):
        reading["missing"] = missing
        columns = _read(reading, base)
    if len(columns[0].table.files) > 1:  # Only named columns are looked for in every file.
        read_table(_source(reading, base), [column.name for column in columns], [])
    return Draft(name, title, reading, columns)


def _source(reading: dict[str, Any], base: Path) -> Source:
    return TableSpec.model_validate(reading).locate("", base, None)


def _read(reading: dict[str, Any], base: Path) -> list[Column]:
    """Where the reader's message advises one of `_REMEDIES`, it is added to `reading`."""
    try:
        table = read_table(_source(reading, base), None, [])
    except HeddleError as error:
        for key, value in _REMEDIES.items():
            if f"`{key}: " in str(error) and key not in reading:
                reading[key] = value
                return _read(reading, base)
        raise
    if not len(table) or not table.columns.num_columns:
        raise HeddleError("it has no rows.")
    return [Column(table, name) for name in table.columns.column_names if name != SPLIT_COLUMN]


def _comment_mark(path: Path) -> str | None:
    """A mark that starts lines which are not shaped like the rows. `#,name` is a header."""
    lines = next(byte_blocks(path), b"").removeprefix(b"\xef\xbb\xbf").splitlines()[:10_000]
    for mark in (b"#", b"%"):
        rows = [line for line in lines if line.strip() and not line.startswith(mark)]
        marked = [line for line in lines if line.startswith(mark)]
        if not rows or not marked:
            continue
        delimiter = max((b"\t", b",", b";", b"|"), key=rows[0].count)
        if delimiter not in rows[0]:
            return mark.decode()
        in_quotes = any(row.count(b'"') % 2 for row in rows)  # A cell may span lines.
        for line in lines[:1] if in_quotes else marked:
            if line.startswith(mark) and line.count(delimiter) < rows[0].count(delimiter):
                return mark.decode()
    return None


def _header_is_data(columns: list[Column]) -> bool:
    """Whether the first row is like the others: the same numbers, values or patterns."""
    alike = 0
    for column in columns:
        name = column.name
        is_number = bool(re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?|\d[-\d/.:T ]+", name))
        if column.is_nameless and not is_number:
            continue
        if column.guess.type in ("numeric", "date") and not re.search(r"\d", name):
            return False
        pattern = re.sub(r"\d+", r"\\d+", re.escape(name))
        alike += (
            is_number
            or any(pc.any(pc.equal(other.distinct, name)).as_py() for other in columns[:20])
            or (pc.mean(pc.match_substring_regex(column.distinct, f"^{pattern}$")).as_py() or 0)
            > 0.5
            or name.startswith(("http://", "https://", "/"))
        )
    numbered = [column.name for column in columns if column.name.isdecimal()]
    by_pandas = len(numbered) > 2 and numbered == [str(at) for at in range(len(numbered))]
    return 2 * alike >= len(columns) and not (by_pandas and len(numbered) > 3)


def _missing_marks(columns: list[Column]) -> list[str]:
    """Spellings of an empty cell, where they would otherwise become a category, class or node."""
    marks = pa.array([*_NO_VALUE, *_NO_DATE, *_PERHAPS_NO_VALUE], values.TEXT)
    found: set[str] = set()
    for column in columns:
        present = set(marks.filter(pc.is_in(marks, column.distinct)).to_pylist())
        if not present:
            continue
        rest = column.distinct.filter(pc.invert(pc.is_in(column.distinct, marks)))
        all_have_digits = pc.all(pc.match_substring_regex(rest, r"\d"), min_count=0).as_py()
        if all_have_digits or (column.words[-1] in names.LABELS and len(rest) > 1):
            found |= present - ({"-", "None"} if not all_have_digits else set())
        elif column.uniqueness < 1:  # Someone's user name may be `null`.
            found |= present - set(_PERHAPS_NO_VALUE)
    return sorted(found)
