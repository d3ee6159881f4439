"""Reading JSON Lines, with every value as text so that long ids stay exact."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells.engine import select
from heddle.ingest.cells.origin import Source, fold
from heddle.ingest.cells.table import Part, as_mask, check_cell_sizes, find_columns
from heddle.ingest.files.encoding import TextFile, whole_lines
from heddle.runtime.errors import HeddleError


def read_jsonl(path: Path, source: Source, wanted: Sequence[str] | None) -> Part:
    lines = pa.chunked_array(list(_lines(path, source)), pa.large_string())
    filled = as_mask(pc.not_equal(lines, ""))
    if source.comment:
        filled &= ~as_mask(pc.starts_with(lines, source.comment))
    lines, numbers = lines.filter(filled), np.flatnonzero(filled) + 1
    found = select("try(json_type(cell)) = 'OBJECT' AS valid, try(json_keys(cell)) AS keys", lines)
    valid = as_mask(found["valid"])
    if not valid.all():
        raise HeddleError(
            f"{path}, row {numbers[valid.argmin()]}: this line is not a JSON object. "
            "JSON Lines has one whole object on each line, and no array around them. "
            "If the line is a comment, give its mark with `comment`."
        )
    keys = pc.unique(pc.list_flatten(found["keys"])).to_pylist()
    columns = {}
    for name in keys if wanted is None else wanted:
        # Objects need not agree on a key's letter case, unless the exact key exists.
        spellings = [name] if name in keys else [key for key in keys if fold(key) == fold(name)]
        if not spellings and len(lines):
            find_columns(str(path), keys, [name])
        pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for key in spellings or [name]]
        value = "list_any_value(json_extract_string(cell, $pointers))"
        columns[name] = select(value, lines, pointers=pointers)[0]
        check_cell_sizes(str(path), name, columns[name], numbers)
    return Part(str(path), pa.table(columns), numbers, header=tuple(keys))


def _lines(path: Path, source: Source) -> Iterator[pa.Array]:
    for block in whole_lines(path, TextFile(path, source.encoding).blocks()):
        text = pa.array([block.removesuffix("\n").removesuffix("\r")], pa.large_string())
        yield pc.utf8_trim(
            pc.utf8_trim_whitespace(pc.split_pattern_regex(text, r"\r?\n|\r").values), "\x1a\ufeff"
        )
