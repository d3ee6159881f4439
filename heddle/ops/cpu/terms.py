"""`sum_products` on the CPU: one kernel call forward, and one backward.

The functions are those of `heddle.ops.term_steps`. The tensors must be contiguous and of one dtype,
with int32 indices, since the kernels get only their addresses.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numba import types
from numba.core.registry import cpu_target
from torch import Tensor

from heddle.ops.cpu import term_blocks as columns
from heddle.ops.cpu.prefetch import QUEUE_LENGTH
from heddle.ops.cpu.runtime import task_count
from heddle.ops.cpu.term_gradients import add_parts, plan_units, term_gradients
from heddle.ops.cpu.term_sums import add_terms
from heddle.ops.cpu.vectors import multiplies_pairs
from heddle.ops.term_types import Gradients, Optionals, Term, Terms

RANGE_BAGS = 400  # Of each segment in a range of the output, on average: several whole blocks.
RANGE_BYTES = 1 << 18  # At most. A range stays in the second-level cache from term to term.
UNITS, LEAST_UNIT = 64, 4 * columns.BLOCK  # Enough to share out, and few parts to add.
# Bags of more entries than this, on average, have their sums kept for the backward pass. For
# fewer, summing them again costs less than writing a row and reading it back.
KEEP_ABOVE = 2
# The zeros of a gradient are skipped if it has so many rows, and at most this share of others.
SPARSE_ROWS, SPARSE_SHARE = 512, 0.4


@functools.cache
def rounds_to_bfloat16() -> bool:
    """Whether `Terms.low` changes anything on this processor."""
    return multiplies_pairs(cpu_target.target_context, types.float32)


def _is_paired(terms: Terms, like: Tensor) -> bool:
    return terms.low and like.dtype == torch.float32 and rounds_to_bfloat16()


def address(tensor: Tensor | None, row: int = 0) -> int:
    if tensor is None:
        return 0
    return tensor.data_ptr() + (row and row * tensor.stride(0) * tensor.itemsize)


def range_count(bags: int, segments: int, tasks: int) -> int:
    """How many ranges of the output the tasks share."""
    return tasks * max(min(tasks, 2), bags // max(1, RANGE_BAGS * segments * tasks))


def unit_length(bags: int) -> int:
    return max(LEAST_UNIT, math.ceil(bags / UNITS / columns.BLOCK) * columns.BLOCK)


class _Table:
    """The terms as `term_blocks` reads them. With `of`, only those that have a weight."""

    def __init__(self, terms: Terms, kept: Optionals, of: Gradients | None = None) -> None:
        rows, first, degree = [], 0, address(terms.to.degree) if terms.by_degree else 0
        for number, term in enumerate(terms.each):
            is_root, bags = term.dst is None, term.bags
            if term.weight is None and (of or not _is_in_order(term)):
                first += bags * is_root
                continue
            row = [address(term.rows), term.rows.shape[1], address(term.weight)]
            row += address(term.index), address(term.bag_ptr), term.mean, address(term.ptr)
            row += 1 if term.ptr is None else term.ptr.shape[0] - 1, address(term.dst), bags, first
            row += 0 if is_root else degree, address(kept[number])
            row.append(is_root and address(terms.bias, number))
            if of:
                row += address(of.weights[number]), address(of.bags[number])
                row.append(is_root and address(of.bias, number))
            rows.append(row)
            first += bags * is_root
        self.array = np.array(rows, np.int64, ndmin=2)[: len(rows)]
        self.bags = sum(row[columns.BAGS] for row in rows)
        self.segments = sum(row[columns.SEGMENTS] for row in rows)
        self.width = max((row[columns.WIDTH] for row in rows), default=0)

    def room(self, like: Tensor, buffers: int, for_weights: bool) -> tuple[np.ndarray, ...]:
        """A counter, each task's buffers and prefetch lists, row numbers, and a row of zeros."""
        k, m = self.width, like.shape[1]
        tasks, widest = task_count(self.bags * (k + m)), max(k, m) + 32
        values = max(columns.BLOCK * widest, (k + 1) * (m + 1) * for_weights)
        floats = like.new_empty(tasks, buffers, math.ceil(values / 16) * 16).numpy()
        lists, numbers = np.empty((tasks, 2, QUEUE_LENGTH), np.int64), max(k, columns.BLOCK)
        zeros = np.zeros(widest, floats.dtype)
        return np.zeros(1, np.int64), floats, lists, np.arange(numbers, dtype=np.int32), zeros


def _is_in_order(term: Term) -> bool:
    """Whether it is known in which runs the destinations ascend."""
    return term.dst is None or term.ptr is not None


def _is_kept(term: Term) -> bool:
    if term.index is None or term.weight is None:
        return False
    return term.index.shape[0] > KEEP_ABOVE * term.bags


def _is_sparse(grad: np.ndarray) -> bool:
    """Judged from 32 of its rows."""
    if len(grad) < SPARSE_ROWS:
        return False
    some = grad[:: len(grad) // 32]
    return bool(np.count_nonzero(some) <= SPARSE_SHARE * some.size)


def _shares(terms: Terms, rows: Tensor, dst: Tensor | None) -> Tensor:
    return rows / terms.to.degree[dst][:, None] if terms.by_degree else rows


def forward(terms: Terms, out: Tensor, keep: bool) -> Optionals:
    kept = [
        term.rows.new_empty(term.bags, term.rows.shape[1]) if keep and _is_kept(term) else None
        for term in terms.each
    ]
    table = _Table(terms, kept)
    room = table.room(out, 3, terms.low)
    ranges = range_count(table.bags, table.segments, len(room[1]))
    whole_blocks = table.bags // max(1, table.segments * columns.BLOCK)
    ranges = max(ranges, min(out.nbytes // RANGE_BYTES, whole_blocks))
    add_terms(len(room[1]), table.array, out.numpy(), ranges, *room, _is_paired(terms, out))
    for term in terms.messages:
        if term.dst is not None and not _is_in_order(term):
            out.index_add_(0, term.dst.long(), _shares(terms, term.rows, term.dst))
    return kept


def backward(terms: Terms, kept: Optionals, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
    def of_bags(term: Term) -> Tensor:
        if term.weight is None and term.dst is not None:
            return _shares(terms, grad.index_select(0, term.dst), term.dst)
        return grad.new_empty(term.bags, term.rows.shape[1])

    of = Gradients(
        [None if term.weight is None else torch.empty_like(term.weight) for term in terms.each],
        [of_bags(term) if on else None for term, on in zip(terms.each, wanted, strict=True)],
        None if terms.bias is None else torch.empty_like(terms.bias),
    )
    table, m = _Table(terms, kept, of), grad.shape[1]
    length = unit_length(table.bags)
    spare = table.bags // length
    units = np.empty((table.segments + spare, 5), np.int64)
    parts = grad.new_empty(spare, table.width * m).numpy()
    units = units[: plan_units(table.array, length, units, parts, m)]
    of_bias, room = grad.new_empty(len(units), m).numpy(), table.room(grad, 6, True)
    how = _is_paired(terms, grad), _is_sparse(grad.numpy())
    term_gradients(len(room[1]), table.array, grad.numpy(), units, of_bias, *room, *how)
    add_parts(table.array, units, of_bias)
    return of
