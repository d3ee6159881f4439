"""Feature columns as model inputs.

An encoder's state is fitted once, on the rows that training may see, and is plain JSON. Encoding
with a stored state gives a later graph the same inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from heddle.data.dataset import TokenBags
from heddle.data.mapped import join_columns
from heddle.features.pretrained import pretrained_vectors
from heddle.ingest.cells import values
from heddle.ingest.cells.dates import dates
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.spec.spec import FeatureSpec
from heddle.ingest.tables.vectors import vectors
from heddle.ops.cpu.sampling import offsets
from heddle.runtime import pieces

MAX_ONE_HOT = 32  # A category with more values gets a learned vector for each instead.
MAX_VOCABULARY = 200_000
_PERIODS = np.array([365.2425, 7, 1]) * 86_400  # Year, week and day.
_UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"


@dataclass
class FeatureColumn:
    """One feature column being encoded. With an empty `state`, it is fitted on `fit_rows`."""

    table: Table
    spec: FeatureSpec
    fit_rows: np.ndarray  # bool [rows]
    state: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    asked: np.ndarray | None = (
        None  # The time of each row's own example, for its dates to count from.
    )
    # What encoding finds, for the check of drift: the row of each value, and the values.
    rows: np.ndarray | None = None
    tokens: tuple[values.Cells, np.ndarray] | None = None  # As text, and numbered or -1.
    vectors: np.ndarray | None = None  # Of all rows.

    @property
    def name(self) -> str:
        """As it was spelt in training."""
        return self.state["column"]

    @property
    def title(self) -> str:
        return f"{self.table.source.file}, '{self.spec.column}'"

    @cached_property
    def amounts(self) -> np.ndarray:
        """The numbers or dates of a column of that type, with NaN for an empty cell."""
        read, what = (dates, "dates") if self.spec.type == "date" else (numbers, "finite numbers")
        cells, invalid = read(self.table, self.spec.column, self.spec.invalid == "missing")
        self.note(invalid, f"cells are not {what}, and count as missing")
        return pieces.spilled(cells)

    @cached_property
    def filled(self) -> np.ndarray:
        """The row of each value, once the column is encoded. An empty cell has none."""
        if self.rows is not None:
            return self.rows
        return pieces.spilled(np.flatnonzero(~np.isnan(self.amounts)).astype(np.int32))

    @cached_property
    def filled_amounts(self) -> np.ndarray:
        is_full = len(self.filled) == len(self.amounts)
        return self.amounts if is_full else pieces.take(self.amounts, self.filled)

    def fitted(self, key: str, fit: Callable[[], Any]) -> Any:
        if key not in self.state:
            self.state[key] = fit()
        return self.state[key]

    def note(self, count: int, what: str) -> None:
        if count:
            self.notes.append(f"{self.title}: {count:,} {what}.")


@dataclass(frozen=True)
class _Tokens:
    rows: np.ndarray
    tokens: np.ndarray
    weights: np.ndarray
    vocabulary_size: int


def encode(
    columns: list[FeatureColumn], count: int
) -> tuple[torch.Tensor | None, TokenBags | None]:
    """The dense inputs and token bags of `count` rows, of which the table holds the first."""
    encoded = [_ENCODERS[column.spec.type](column) for column in columns]
    for column in columns:
        if not column.spec.file and _is_empty(column):
            column.note(len(column.table), "cells, all that it has, are empty")
    blocks = [part for part in encoded if isinstance(part, np.ndarray) and part.shape[1]]
    dtype = np.float16 if all(block.dtype == np.float16 for block in blocks) else np.float32
    dense = join_columns(blocks, count, dtype) if blocks else None
    bags = [part for part in encoded if isinstance(part, _Tokens)]
    return dense, _merge(bags, count) if bags else None


def _is_empty(column: FeatureColumn) -> bool:
    cells = column.table.columns[column.spec.column]
    if len(cells) <= values.FEW_CELLS and values.is_text(cells.type):
        return not any(cells.to_pylist())
    blank = pc.sum(pc.equal(cells, "")).as_py() or 0 if values.is_text(cells.type) else 0
    return cells.null_count + blank == len(cells)


def _merge(parts: list[_Tokens], count: int) -> TokenBags:
    starts = offsets(np.array([part.vocabulary_size for part in parts]))
    rows = np.concatenate([part.rows for part in parts])
    order = np.argsort(rows, kind="stable")
    tokens = np.concatenate([p.tokens + start for p, start in zip(parts, starts, strict=False)])
    weights = np.concatenate([part.weights for part in parts])
    return TokenBags(
        torch.from_numpy(offsets(np.bincount(rows, minlength=count))),
        torch.from_numpy(tokens[order].astype(np.int32)),
        torch.from_numpy(weights[order].astype(np.float32)),
        int(starts[-1]),
    )


def _marker(column: FeatureColumn, missing: np.ndarray) -> np.ndarray:
    """A column that marks missing cells, if training has any to learn from."""
    marked = column.fitted("marker", lambda: bool(missing[column.fit_rows].any()))
    return missing[:, None][:, : int(marked)]


def _scaled(column: FeatureColumn, cells: np.ndarray) -> np.ndarray:
    """Centred on the median and scaled by the quartiles; asinh and a cap tame the outliers."""

    def fit() -> list[float]:
        seen = cells[column.fit_rows & np.isfinite(cells)]
        if len(seen) == 0:
            return [0.0, 1.0]
        low, median, high = np.quantile(seen, [0.25, 0.5, 0.75])
        # In a column of mostly one value, the typical other value sets the scale.
        others = np.abs(seen[seen != median] - median) if low == high else ()
        scale = (high - low) / 1.35 or (np.median(others) if len(others) else 1.0)
        return [float(median), float(scale)]

    centre, scale = column.fitted("scale", fit)

    def scaled(part: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            found = np.nan_to_num(np.arcsinh((part - centre) / scale).clip(-8, 8))
        return found.astype(np.float32)[:, None]

    return pieces.rowwise(scaled, cells)


def _numeric(column: FeatureColumn) -> np.ndarray:
    cells = column.amounts
    return pieces.spilled(np.hstack([_scaled(column, cells), _marker(column, np.isnan(cells))]))


def _date(column: FeatureColumn) -> np.ndarray:
    cells = column.amounts
    phases = 2 * np.pi * (cells[:, None] % _PERIODS) / _PERIODS
    cycles = np.nan_to_num(np.hstack([np.sin(phases), np.cos(phases)]))
    if column.state.get("from_event"):  # A calendar date would not carry into the future.
        cells = cells - column.asked
    return np.hstack([_scaled(column, cells), cycles, _marker(column, np.isnan(cells))])


def _vector(column: FeatureColumn) -> np.ndarray:
    cells, missing = vectors(
        column.table, column.spec.column, column.spec.file, column.state.get("width")
    )
    column.state["width"] = cells.shape[1]
    return _marked(column, cells, missing)


def _marked(column: FeatureColumn, cells: np.ndarray, missing: np.ndarray) -> np.ndarray:
    column.rows, column.vectors = np.flatnonzero(~missing), cells
    marker = _marker(column, missing)
    return join_columns([cells, marker], len(cells)).numpy() if marker.size else cells


def commonest(items: values.Cells, limit: int, min_count: int = 1) -> list[str]:
    """Equally common items come in the order of their names, so the rows' order does not matter."""
    counted = pa.Table.from_struct_array(pc.value_counts(items.drop_null()))
    common = counted.filter(pc.greater_equal(counted["counts"], min_count))
    ranked = common.sort_by([("counts", "descending"), ("values", "ascending")])
    return ranked["values"][:limit].to_pylist()


def _vocabulary(
    column: FeatureColumn, rows: np.ndarray, items: values.Cells, min_count: int
) -> np.ndarray:
    """Each item's number, or -1 for one that the vocabulary lacks."""
    items = values.plain_forms(items)

    def fit() -> list[str]:
        return sorted(commonest(items.filter(column.fit_rows[rows]), MAX_VOCABULARY, min_count))

    vocabulary = pa.array(column.fitted("vocabulary", fit), values.TEXT)
    tokens = values.codes(items, vocabulary)
    if column.spec.type != "text" and (unseen := tokens < 0).any():
        respelt = values.spelt_as(items.filter(unseen), vocabulary)
        tokens[unseen] = values.codes(respelt, vocabulary)
    filled = as_mask(pc.not_equal(items, ""))
    column.rows, known = pieces.take(rows, filled), pieces.take(tokens, filled)
    column.tokens = pieces.cellwise(lambda part: part.filter(pc.not_equal(part, "")), items), known
    return tokens


def _bags(column: FeatureColumn, rows: np.ndarray, tokens: np.ndarray) -> _Tokens:
    """Each distinct known token once, weighted so that long and short bags weigh alike."""
    size = len(column.state["vocabulary"])
    known = tokens >= 0
    rows, tokens = np.divmod(np.unique(rows[known] * max(1, size) + tokens[known]), max(1, size))
    return _Tokens(rows, tokens, np.bincount(rows)[rows] ** -0.5, size)


def _category(column: FeatureColumn) -> np.ndarray | _Tokens:
    # An empty cell is a category of its own.
    cells = values.text(column.table, column.spec.column)
    cells = pieces.cellwise(lambda part: part.fill_null(""), cells)
    rows = pieces.spilled(np.arange(len(cells)))
    tokens = _vocabulary(column, rows, cells, min_count=1)
    # A late cell is empty until it comes, which is no news.
    unseen = tokens < 0 if not column.spec.is_late else column.tokens[1] < 0  # type: ignore[index]
    column.note(int(unseen.sum()), "rows have a category that training lacks, and get none")
    size = len(column.state["vocabulary"])
    if size > MAX_ONE_HOT:
        return _bags(column, rows, tokens)
    return pieces.rowwise(lambda part: part[:, None] == np.arange(size), tokens)


def _tags(column: FeatureColumn) -> _Tokens:
    rows, items = values.lists(column.table, column.spec.column, column.spec.separator)
    return _bags(column, rows, _vocabulary(column, rows, items, min_count=1))


def _text(column: FeatureColumn) -> np.ndarray | _Tokens:
    """A trained model reads the column as it did in training, whatever the spec now says."""
    spec, state = column.spec, column.state
    is_new = not state.keys() & {"model", "vocabulary"}
    if is_new and spec.model:
        state["model"] = spec.model
    found = _pretrained(column) if "model" in state else _words(column)
    how = f"{state['model']}, revision {state['revision']}" if "model" in state else "its words"
    if is_new and spec.model:
        column.notes.append(f"{column.title}: encoded by {how}.")
    elif spec.model != state.get("model"):
        column.notes.append(f"{column.title}: encoded as in training, by {how}.")
    return found


def _pretrained(column: FeatureColumn) -> np.ndarray:
    cells, missing = pretrained_vectors(column.table, column.spec, column.fit_rows, column.state)
    return _marked(column, cells, missing)


def _words(column: FeatureColumn) -> _Tokens:
    cells = pc.utf8_lower(values.plain_forms(values.text(column.table, column.spec.column)))
    cells = pc.replace_substring_regex(cells, _UNSPACED, r" \1 ")
    words = values.whole(pc.split_pattern_regex(cells, r"[^\pL\pN\pM]+"))
    rows = np.repeat(np.arange(len(words)), values.list_lengths(words))
    items = pc.list_flatten(words)
    filled = as_mask(pc.not_equal(items, ""))
    rows, items = rows[filled], items.filter(filled)
    # A word that occurs once can only help to memorise its row.
    return _bags(column, rows, _vocabulary(column, rows, items, min_count=2))


_ENCODERS: dict[str, Callable[[FeatureColumn], np.ndarray | _Tokens]] = {
    "numeric": _numeric,
    "date": _date,
    "vector": _vector,
    "category": _category,
    "tags": _tags,
    "text": _text,
}
