"""The keys of graph.yaml that a table's cells call for, once it has been read plainly."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.init import names
from heddle.ingest.init.columns import Column

_NO_VALUE = ("\\N", "NULL", "null", "NaN", "nan", "N/A", "n/a", "#N/A", "NaT", "<NA>")
_NO_DATE = ("0000-00-00", "0000-00-00 00:00:00")
_PERHAPS_NO_VALUE = ("NA", "None", "?", "-")  # NA is also Namibia.
# What the user should check, for each key that is a guess.
DOUBTS = {
    "list_from": "taken as a node on each line, and then all the nodes that it links to",
    "date_format": "its digits are taken as dates. Check their order in `date_format`",
    "time_unit": "may hold a spreadsheet's dates, and is read so",
    "time_zone": "its letters name several time zones. Check `time_zone`",
}


def called_for(columns: list[Column], reading: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The next keys to read the table with, if any, and the column that calls for them."""
    if "missing" not in reading and (marks := _missing_marks(columns)):
        return {"missing": marks}, None
    for column in columns:
        keys: dict[str, Any] = {}
        if column.packed_format:
            keys = {"date_format": column.packed_format}
        elif column.has_day_numbers:
            keys = {"time_unit": "spreadsheet_days"}
        elif zone := re.search(r"several time zones.*?`time_zone: (.+?)`", column.guess.doubt):
            keys = {"time_zone": zone[1]}
        elif len(aligned := _lists_beside_times(column, columns)) > 1:
            keys = {"explode": [c.name for c in aligned]}
            keys |= {"separator": column.guess.separator} if column.guess.separator else {}
        if keys and keys.keys().isdisjoint(reading):
            return keys, column.name
    return {}, None


def is_adjacency_list(owner: Column, rest: Column) -> bool:
    """Whether the cells after the first of each line are ids of one kind, in any place."""
    rows, items = rest.items
    if not owner.could_be_key or len(rest.ids) <= 10 or rest.share_like(r"^[\w:-]*\d\w*$") < 1:
        return False
    codes, starts = values.codes(items, rest.ids), np.diff(rows, prepend=-1) > 0
    edges = (starts, np.roll(starts, -1))  # The first item of each line, and the last.
    if not all(np.isin(np.unique(codes[at]), codes[~at]).mean() > 0.3 for at in edges):
        return False
    repeats = 1 - len(np.unique(rows * len(rest.ids) + codes)) / len(rows)
    if len(np.unique(np.bincount(rows))) > 2:
        return repeats < 0.5
    return not repeats and len(np.unique(codes[starts])) > 10 and owner.uniqueness > 0.3


def _lists_beside_times(column: Column, columns: list[Column]) -> list[Column]:
    """If the column holds lists of times, all whose lists are just as long in every row."""
    stored = values.is_list(column.table.columns[column.name].type)
    if not (column.is_list or stored):
        return []
    if not (
        column.says(names.TIMES) or column.share_like(r"^(1\d{9}|1\d{12}|\d{4}-\d\d-\d\d.*)$") == 1
    ):
        return []
    lists = [c for c in columns if c.is_list or c.guess.type == "vector"]
    return [c for c in lists if np.array_equal(c.items[0], column.items[0])]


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
