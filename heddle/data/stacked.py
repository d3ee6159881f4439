"""Tables with a few rows added, and no copy made of the rest."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from heddle.data.dataset import Columns, Features, TokenBags
from heddle.ops.segments import select_segments


class _Stacked:
    def __init__(self, old: Tensor, new: Tensor) -> None:
        self.old, self.new, self.device = old, new.to(old), old.device

    def __len__(self) -> int:
        return len(self.old) + len(self.new)

    def __getitem__(self, rows: Tensor | slice) -> Any:
        if isinstance(rows, slice):
            assert rows.stop is None and rows.start <= len(self.old)
            return _Stacked(self.old[rows], self.new)
        return self.index_select(0, rows)

    def index_select(self, dim: int, rows: Tensor) -> Tensor:
        is_new = rows >= len(self.old)
        if not is_new.any():
            return self.old.index_select(dim, rows)
        out = self.new.index_select(dim, (rows - len(self.old)).clamp(min=0))
        out[~is_new] = self.old.index_select(dim, rows[~is_new])
        return out


def stacked(old: Tensor, new: Tensor) -> Any:
    """Stands in for `torch.cat([old, new])` where rows are only looked up."""
    return _Stacked(old, new) if len(new) else old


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

    def take(values: Tensor | None) -> Any:
        return None if values is None else values.index_select(0, rows)

    def columns(named: Columns | None) -> Columns | None:
        return named and Columns(named.names, take(named.values))

    if bags := features.tokens:
        entries, ptr = select_segments(bags.ptr, rows)
        bags = TokenBags(ptr, bags.tokens[entries], bags.weights[entries], bags.vocabulary_size)
    return replace(
        features,
        dense=take(features.dense),
        tokens=bags,
        embedding_rows=take(features.embedding_rows),
        history_columns=columns(features.history_columns),
        dates=columns(features.dates),
    )
