"""Learned tables whose gradients and updates touch only the rows that a step used."""

from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.batch import Lookup
from heddle.ops import deduplicate, segment_reduce
from heddle.ops.cpu import reduce as kernels
from heddle.ops.dispatch import run
from heddle.ops.reference import spread


class SparseTable(nn.Module):
    """A table whose gradient comes from `take_gradient`, and never appears in `weight.grad`."""

    def __init__(self, rows: int, width: int, std: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width).normal_(std=std))
        self._gradients: list[tuple[Tensor, Tensor]] = []

    def forward(self, lookup: Lookup) -> Tensor:
        """The weighted sum of each bag of rows."""
        return _ReadBags.apply(self.weight, lookup, self._gradients)

    def take_gradient(self) -> tuple[Tensor, Tensor] | None:
        """The distinct rows used since the last call, and the summed gradient of each."""
        gradients = self._gradients.copy()
        self._gradients.clear()
        return sum_row_gradients(gradients) if gradients else None


def sum_row_gradients(gradients: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Merge (distinct rows, their gradients) pairs into one."""
    if len(gradients) == 1:
        return gradients[0]
    ids, grads = (torch.cat(parts) for parts in zip(*gradients, strict=True))
    rows, index = deduplicate(ids)
    return rows, grads.new_zeros(len(rows), grads.shape[1]).index_add_(0, index, grads)


class _ReadBags(torch.autograd.Function):
    """Reduces straight from the table, and spreads the gradient over only the rows read."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, lookup: Lookup, gradients: list[Any]) -> Tensor:
        ctx.lookup, ctx.gradients = lookup, gradients
        rows = lookup.ids.index_select(0, lookup.index)
        return segment_reduce(table, lookup.ptr, rows, _weights(lookup, table))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        lookup = ctx.lookup
        bags = lookup.ptr, lookup.index, _weights(lookup, grad)
        rows = run(kernels.spread, spread, grad, *bags, False, len(lookup.ids))
        ctx.gradients.append((lookup.ids, rows))
        return None, None, None


def _weights(lookup: Lookup, like: Tensor) -> Tensor | None:
    return None if lookup.weights is None else lookup.weights.to(like.dtype)
