"""Lines that end in a list of any length, such as a user and then all of their items."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells.origin import Source
from heddle.ingest.cells.table import Part, as_mask, find_columns
from heddle.ingest.cells.values import TEXT, list_lengths
from heddle.ingest.files.encoding import TextFile, whole_lines
from heddle.runtime.errors import HeddleError


def read_adjacency(path: Path, source: Source, start: int, wanted: Sequence[str] | None) -> Part:
    """Columns go by position, and the column `start` is the list of all remaining cells."""
    blocks = whole_lines(path, TextFile(path, source.encoding, held=False).blocks(), False)
    text = pa.array(["".join(blocks).replace("\r\n", "\n").replace("\r", "\n")], TEXT)
    lines = pc.utf8_trim(pc.list_flatten(pc.split_pattern(text, "\n")), " \x1a")
    comment = re.escape(source.comment) if source.comment else "#|% "
    skipped = as_mask(pc.match_substring_regex(lines, rf"^({comment}|[\s,;]*$)"))
    rows = np.flatnonzero(~skipped)[int(bool(source.header)) :]
    cells = _split(lines.take(rows), source.delimiter, start)
    lengths, items = list_lengths(cells), pc.utf8_trim_whitespace(pc.list_flatten(cells))
    if source.quoted and pc.any(pc.starts_with(items, '"')).as_py():
        items = pc.replace_substring_regex(items, '^"(.*)"$', r"\1")
        if (is_open := as_mask(pc.starts_with(items, '"'))).any():
            raise HeddleError(
                f"{path}, row {rows.repeat(lengths)[is_open.argmax()] + 1}: a quoted cell holds "
                "the delimiter. Set another `delimiter`, or `quoted: false` if quotes are text."
            )
    first = lengths.cumsum() - lengths
    columns = [items.take(pa.array(first + at, mask=lengths <= at)) for at in range(start)]
    listed = pa.LargeListArray.from_arrays(np.r_[first, len(items)], items)
    columns.append(pc.list_slice(listed, start))
    names = [str(at) for at in range(start + 1)]
    places = find_columns(str(path), names, wanted := wanted or names)
    table = pa.table({name: columns[at] for name, at in zip(wanted, places, strict=True)})
    return Part(str(path), table, rows + 1, header=tuple(names))


def _split(lines: pa.Array, delimiter: str | None, start: int) -> pa.Array:
    """At a tab, comma or semicolon that divides the lists themselves, or else at spaces too."""
    for mark in () if delimiter else "\t;,":
        if (pc.max(pc.count_substring(pc.utf8_rtrim(lines, mark), mark)).as_py() or 0) > start:
            return pc.split_pattern(lines, mark)
    if delimiter and delimiter != " ":
        return pc.split_pattern(lines, delimiter)
    if not delimiter and pc.any(pc.match_substring_regex(lines, r"[,;]|:\s")).as_py():
        lines = pc.replace_substring_regex(lines, r"[,;]|:\s", " ")
    return pc.ascii_split_whitespace(lines)
