"""Reading one table, and finding the keys of graph.yaml that it needs to be read."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from heddle.ingest.cells.origin import SPLIT_COLUMN, Source
from heddle.ingest.files.encoding import byte_blocks
from heddle.ingest.files.file_source import find_files
from heddle.ingest.init import layouts
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft
from heddle.ingest.sources import read_table
from heddle.ingest.spec.table_spec import TableSpec
from heddle.ingest.tables.keys import exploded
from heddle.ingest.tables.repeats import once_each, overlap
from heddle.runtime.errors import HeddleError

_REMEDIES = {"short_rows": "pad", "quoted": False}
_TYPED_FILE = re.compile(r"(?i)\.(parquet|pq|jsonl?|ndjson|xls\w?|ods)(\.gz)?$")


def read_draft(name: str, title: str, reading: dict[str, Any], base: Path) -> Draft:
    """`reading` names a file or table, relative to `base`."""
    reading, start = dict(reading), None
    if "file" in reading:
        start = find_files(_source(reading, base))[0]
    is_text = start is not None and not _TYPED_FILE.search(start.name)
    if start and is_text and (mark := _comment_mark(start)):
        reading["comment"] = mark
    try:
        columns = _read_plainly(title, reading, base, is_text or "sheet" in reading)
    except HeddleError as error:
        long_lines = is_text and "cells, but the table has" in str(error)
        if not (columns := _read_as_lists(reading, base) if long_lines else []):
            raise
    else:
        wide = len(columns) > 3 and all(c.could_be_key and not c.is_flag for c in columns[:3])
        if is_text and wide and reading.get("header") is False:
            columns = _read_as_lists(reading, base) or columns
    doubts: list[tuple[str | None, str]] = [(None, layouts.DOUBTS["list_from"])] * (
        "list_from" in reading
    )
    while (found := layouts.called_for(columns, reading))[0]:
        reading |= found[0]
        doubts += [(found[1], layouts.DOUBTS[key]) for key in found[0] if key in layouts.DOUBTS]
        columns = _read(reading, base)
    if len(columns[0].table.files) > 1 and "list_from" not in reading:
        # Only named columns are looked for in every file.
        table = read_table(_source(reading, base), [column.name for column in columns], [])
        if (shared := overlap(table, None)) and shared.id_column:
            reading["unique"] = shared.id_column
            doubts.append((shared.id_column, "files repeat rows, which count once by this id"))
            columns = _read(reading, base)
        elif shared:
            doubts.append(
                (None, "its files repeat rows. Name what tells rows apart under `unique`")
            )
    return Draft(name, title, reading, columns, doubts)


def _read_plainly(
    title: str, reading: dict[str, Any], base: Path, may_lack_header: bool
) -> list[Column]:
    try:
        columns = _read(reading, base)
        headerless = may_lack_header and _header_is_data(columns)
    except HeddleError as error:
        headerless = may_lack_header and bool(re.search("columns named|no rows", str(error)))
        if not headerless:  # A first row of data may repeat a value.
            raise
    if headerless:
        reading.pop("short_rows", None)
        reading["header"] = False
        return _read(reading, base)
    if ".txt" in title and any(column.name.count(" ") > 6 for column in columns):
        raise HeddleError("it holds prose.")
    return columns


def _read_as_lists(reading: dict[str, Any], base: Path) -> list[Column]:
    """The two columns of an adjacency list, if the file is one. `reading` then says so."""
    keys = {"header": False, "list_from": 1}
    with suppress(HeddleError):
        columns = _read(reading | keys, base)
        if len(columns) == 2 and layouts.is_adjacency_list(*columns):
            reading.pop("short_rows", None)
            reading |= keys
            return columns
    return []


def _source(reading: dict[str, Any], base: Path) -> Source:
    keys = {key: value for key, value in reading.items() if key in TableSpec.model_fields}
    return TableSpec.model_validate(keys).locate("", base, None)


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
    if "unique" in reading:
        table = once_each(table, [reading["unique"]], [])
    if "explode" in reading:
        table = exploded(table, reading["explode"], reading.get("separator"))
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
        below = (line for line in lines[lines.index(rows[0]) :] if re.match(mark + rb"\w", line))
        if any(line.count(delimiter) >= rows[0].count(delimiter) for line in below):
            continue  # An id such as #1001. The reader tells such rows from comments.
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
