"""Feature columns in their own units, for history to count and sum."""

from itertools import zip_longest

import numpy as np
import pyarrow as pa
import torch

from heddle.data.dataset import Columns
from heddle.features.encoders import FeatureColumn, commonest
from heddle.ingest.cells import values
from heddle.ingest.cells.table import as_mask
from heddle.runtime import pieces

MAX_HISTORY_COLUMNS = 32
MAX_VALUES = 6  # Of one category.
_LARGEST = 1e30  # Sums of many such numbers still fit in 32 bits.
# [the feature's name, kind, value], where the kind is `number`, `empty` or `value`.
HistoryColumn = list[str]


def choose_history_columns(columns: list[FeatureColumn]) -> list[HistoryColumn]:
    """Numbers come first, then empty cells, then each category's values in turn, by frequency."""
    found = [[c.name, "number", ""] for c in columns if c.spec.type == "numeric"]
    for column in columns:
        if column.spec.type != "vector":
            empty = _is_empty(column)[column.fit_rows]
            found += [[column.name, "empty", ""]] * bool(empty.any() and not empty.all())
    by_column = [_commonest(c) for c in columns if c.spec.type in ("category", "tags")]
    found += [value for same_rank in zip_longest(*by_column) for value in same_rank if value]
    return sorted(found[:MAX_HISTORY_COLUMNS], key=lambda chosen: chosen[0])


def read_history_columns(
    columns: list[FeatureColumn], chosen: list[HistoryColumn], count: int
) -> Columns | None:
    """For `count` rows, of which the table holds the first. The others are all NaN."""
    if not chosen:
        return None
    matrix = np.full((count, len(chosen)), np.nan, np.float32)
    for column in columns:
        size, asked = len(column.table), {}
        for at, (name, kind, value) in enumerate(chosen):
            if name != column.name:
                continue
            if kind == "number":
                matrix[:size, at] = column.amounts.clip(-_LARGEST, _LARGEST)
            elif kind == "empty":
                matrix[:size, at] = _is_empty(column)
            else:
                asked[at] = value
        if asked:
            rows, items = _items(column)
            items = values.spelt_as(items, column.state.get("vocabulary", []))
            codes = values.codes(items, pa.array(list(asked.values()), values.TEXT))
            places = np.fromiter(asked, np.int64)
            matrix[:size, places] = 0
            matrix[rows[codes >= 0], places[codes[codes >= 0]]] = 1
            if column.spec.is_late and column.spec.type == "category":  # It has not come yet.
                matrix[np.ix_(np.flatnonzero(_is_empty(column)), places)] = np.nan
    spelling = {"number": "{}", "empty": "{} is empty", "value": "{}={}"}
    names = tuple(spelling[kind].format(name, value) for name, kind, value in chosen)
    return Columns(names, torch.from_numpy(pieces.spilled(matrix)))


def _items(column: FeatureColumn) -> tuple[np.ndarray, values.Cells]:
    table, spec = column.table, column.spec
    if spec.type == "tags":
        rows, items = values.lists(table, spec.column, spec.separator)
    else:
        rows, items = np.arange(len(table)), values.text(table, spec.column)
    return rows, values.plain_forms(items)


def _is_empty(column: FeatureColumn) -> np.ndarray:
    if column.spec.type in ("numeric", "date"):
        return np.isnan(column.amounts)
    if column.spec.type == "tags":
        return np.bincount(_items(column)[0], minlength=len(column.table)) == 0
    return as_mask(values.text(column.table, column.spec.column).is_null())


def _commonest(column: FeatureColumn) -> list[HistoryColumn]:
    rows, items = _items(column)
    common = commonest(items.filter(column.fit_rows[rows]), MAX_VALUES)
    return [[column.name, "value", value] for value in common]
