"""Feature columns in their own units, for history to count and sum."""

from collections.abc import Iterator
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
    found: dict[int, np.ndarray] = {}
    for column in columns:
        own = {
            at: (kind, value)
            for at, (name, kind, value) in enumerate(chosen)
            if name == column.name
        }
        found |= {at: pieces.spilled(cells) for at, cells in _cells(column, own)}

    def rows(span: slice) -> np.ndarray:
        block = np.full((span.stop - span.start, len(chosen)), np.nan, np.float32)
        for at, cells in found.items():
            block[: len(cells[span]), at] = cells[span].clip(-_LARGEST, _LARGEST)
        return block

    spelling = {"number": "{}", "empty": "{} is empty", "value": "{}={}"}
    names = tuple(spelling[kind].format(name, value) for name, kind, value in chosen)
    return Columns(names, torch.from_numpy(pieces.joined(map(rows, pieces.spans(count)))))


def _cells(
    column: FeatureColumn, chosen: dict[int, tuple[str, str]]
) -> Iterator[tuple[int, np.ndarray]]:
    """The place and the cells of each of a feature's history columns, by its kind and value."""
    for at, (kind, _) in chosen.items():
        if kind != "value":
            yield at, column.amounts if kind == "number" else _is_empty(column).astype(np.float32)
    if not (asked := {at: value for at, (kind, value) in chosen.items() if kind == "value"}):
        return
    rows, items = _items(column)
    items = values.spelt_as(items, column.state.get("vocabulary", []))
    codes = values.codes(items, pa.array(list(asked.values()), values.TEXT))
    is_late = column.spec.is_late and column.spec.type == "category"
    to_come = _is_empty(column) if is_late else slice(0)
    for code, at in enumerate(asked):
        cells = np.zeros(len(column.table), np.float32)
        cells[rows[codes == code]], cells[to_come] = 1, np.nan
        yield at, cells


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
