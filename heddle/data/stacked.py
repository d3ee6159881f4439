"""Tables with a few rows added, and no copy made of the rest."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Columns, Features, TokenBags
from heddle.data.merged_runs import spans
from heddle.ops.cpu.sampling import offsets


class _Stacked:
    def __init__(self, old: Tensor, new: Tensor) -> None:
        self.old, self.new = old, new.to(old)

    def __len__(self) -> int:
        return self.old.shape[0] + self.new.shape[0]

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.index_select(0, rows)

    def index_select(self, dim: int, rows: Tensor) -> Tensor:
        return torch.from_numpy(rows_at(self, rows.numpy()))


def rows_at(values: Any, rows: np.ndarray) -> np.ndarray:
    """A copy of some rows of a tensor on the host, or of what `stacked` gives."""
    if not isinstance(values, _Stacked):
        return values.numpy()[rows]
    old, new = values.old.numpy(), values.new.numpy()
    if not np.count_nonzero(is_new := rows >= len(old)):
        return old[rows]
    out = new.take(rows - len(old), 0, mode="clip")
    out[~is_new] = old[rows[~is_new]]
    return out


def stacked(old: Tensor, new: Tensor) -> Any:
    """Stands in for `torch.cat([old, new])` where rows are only looked up."""
    return _Stacked(old, new) if new.shape[0] else old


def extended(old: Features, new: Features) -> Features:
    """The rows of both, for `rows_of` and history to look up."""

    def rows(a: Tensor | None, b: Tensor | None) -> Any:
        return a if a is None or b is None else stacked(a, b)

    def columns(a: Columns | None, b: Columns | None) -> Columns | None:
        return Columns(a.names, stacked(a.values, b.values)) if a and b else a

    bags = old.tokens
    if bags and new.tokens:
        bags = TokenBags(
            stacked(bags.ptr, new.tokens.ptr[1:] + len(bags.tokens)),
            stacked(bags.tokens, new.tokens.tokens),
            stacked(bags.weights, new.tokens.weights),
            bags.vocabulary_size,
        )
    return replace(
        old,
        dense=rows(old.dense, new.dense),
        tokens=bags,
        embedding_rows=rows(old.embedding_rows, new.embedding_rows),
        history_columns=columns(old.history_columns, new.history_columns),
        dates=columns(old.dates, new.dates),
    )


def rows_of(features: Features, rows: Tensor) -> Features:
    """A copy of some rows."""
    places = rows.numpy()

    def take(values: Tensor | None) -> Any:
        return None if values is None else torch.from_numpy(rows_at(values, places))

    def columns(named: Columns | None) -> Columns | None:
        return named and Columns(named.names, take(named.values))

    if bags := features.tokens:
        first = rows_at(bags.ptr, places)
        lengths = rows_at(bags.ptr, places + 1) - first
        ptr, entries = offsets(lengths), spans(first, lengths)[1]
        parts = ptr, rows_at(bags.tokens, entries), rows_at(bags.weights, entries)
        bags = TokenBags(*map(torch.from_numpy, parts), bags.vocabulary_size)  # type: ignore[call-arg, arg-type]
    return replace(
        features,
        dense=take(features.dense),
        tokens=bags,
        embedding_rows=take(features.embedding_rows),
        history_columns=columns(features.history_columns),
        dates=columns(features.dates),
    )
