"""Learned tables whose gradients and updates touch only the rows that a step used."""

import ctypes
import mmap
from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.batch import Lookup
from heddle.data.transfer import send, staging
from heddle.ops import deduplicate
from heddle.ops.dispatch import kernels_for


def with_huge_pages(table: Tensor) -> Tensor:
    """Ask Linux for them, before `table` is first written. Under small pages, each scattered row of
    a large table costs a walk of the page tables."""
    if table.is_cpu and hasattr(mmap, "MADV_HUGEPAGE") and table.nbytes > 1 << 22:
        skipped = -table.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(table.data_ptr() + skipped), ctypes.c_size_t(table.nbytes - skipped)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)
    return table


class SparseTable(nn.Module):
    """A table whose gradient comes from `take_gradient`, and never appears in `weight.grad`."""

    def __init__(self, rows: int, width: int, std: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(with_huge_pages(torch.empty(rows, width)).normal_(std=std))
        self._gradients: list[tuple[Tensor, Tensor]] = []

    def forward(self, lookup: Lookup, device: torch.device | None = None) -> Tensor:
        """The weighted sum of each bag of rows, made beside the table and sent to `device`."""
        return _ReadBags.apply(self.weight, lookup, device or self.weight.device, self._gradients)

    def take_gradient(self) -> tuple[Tensor, Tensor] | None:
        """The rows used since the last call, and the summed gradient of each."""
        gradients = self._gradients.copy()
        self._gradients.clear()
        return sum_row_gradients(gradients) if gradients else None


def sparse_tables(module: nn.Module) -> list[SparseTable]:
    return [part for part in module.modules() if isinstance(part, SparseTable)]


def place_module(module: nn.Module, tables: torch.device, rest: torch.device) -> None:
    """Move the learned tables to one device, and all else to another."""
    if isinstance(module, SparseTable):
        module.to(tables)
    elif sparse_tables(module):
        for child in module.children():
            place_module(child, tables, rest)
    else:
        module.to(rest)


def sum_row_gradients(gradients: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Merge (distinct rows, their gradients) pairs into one, in a fixed order.

    Off the host, counting the distinct rows would mean a read-back. There a row keeps its repeats,
    and each has the whole sum.
    """
    if len(gradients) == 1:
        return gradients[0]
    rows = torch.cat([own for own, _ in gradients])
    if rows.is_cpu:
        rows, slots = deduplicate(rows)
    else:
        slots = torch.searchsorted(rows.sort().values, rows)
    total = gradients[0][1].new_zeros(len(rows), gradients[0][1].shape[1])
    parts = slots.long().split([len(own) for own, _ in gradients])
    for part, (_, grad) in zip(parts, gradients, strict=True):
        total.index_add_(0, part, grad)
    return rows, total if rows.is_cpu else total.index_select(0, slots)


class _ReadBags(torch.autograd.Function):
    """Reduces straight from the table, and spreads the gradient over only the rows read."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, lookup: Lookup, device: torch.device, gradients: list[Any]
    ) -> Tensor:
        ctx.lookup, ctx.gradients = lookup, gradients
        bags = lookup.ptr, lookup.ids.index_select(0, lookup.index), _weights(lookup, table)
        out = staging((len(lookup.ptr) - 1, table.shape[1]), table, device)
        return send(kernels_for(table).reduce_into(out, table, *bags, "sum"), device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        lookup = ctx.lookup
        grad = send(grad, lookup.ids.device)
        bags = lookup.ptr, lookup.index, _weights(lookup, grad)
        rows = kernels_for(grad).spread(grad, *bags, False, len(lookup.ids))
        ctx.gradients.append((lookup.ids, rows))
        return None, None, None, None


def _weights(lookup: Lookup, like: Tensor) -> Tensor | None:
    return None if lookup.weights is None else lookup.weights.to(like.dtype)
