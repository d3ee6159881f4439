"""`sum_products` on the CPU: one kernel call forward, and one backward.

`Table` does what the functions of `heddle.ops.term_steps` do. The rows and weights must be of one
dtype, since the kernels get only their addresses.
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
_UNSET = (0,) * (columns.OF_BIAS - columns.DEGREE)  # The columns after the degree.


@functools.cache
def rounds_to_bfloat16() -> bool:
    """Whether `Terms.low` changes anything on this processor."""
    return multiplies_pairs(cpu_target.target_context, types.float32)


def _is_paired(terms: Terms, like: Tensor) -> columns.Paired:
    return True if terms.low and like.dtype == torch.float32 and rounds_to_bfloat16() else None


def address(tensor: Tensor | None, row: int = 0) -> int:
    if tensor is None:
        return 0
    return tensor.data_ptr() + (row and row * tensor.stride(0) * tensor.itemsize)


def range_count(bags: int, segments: int, tasks: int) -> int:
    """How many ranges of the output the tasks share."""
    return tasks * max(min(tasks, 2), bags // max(1, RANGE_BAGS * segments * tasks))


def unit_length(bags: int) -> int:
    return max(LEAST_UNIT, math.ceil(bags / UNITS / columns.BLOCK) * columns.BLOCK)


@functools.cache
def _constants(count: int, width: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers, and a row of zeros. The kernels only read them."""
    return np.arange(count, dtype=np.int32), np.zeros(width, dtype)


class Table:
    """The terms as `term_blocks` reads them, for both passes."""

    def __init__(self, terms: Terms, width: int) -> None:
        self.terms, self.each, self._copies = terms, terms.each, list[Tensor]()
        self.bags = self.segments = self.width = first = 0
        rows, residuals, at, short, long = [], [], self._address, torch.int32, torch.int64
        degree = at(terms.to.degree, long) if terms.by_degree else 0
        bias = at(terms.bias, None)
        for number, term in enumerate(self.each):
            (values, weight, index, bag_ptr, mean, ptr, dst), bags = term, term.bags
            k, segments = values.shape[1], 1 if ptr is None else ptr.shape[0] - 1
            row = [at(values, None), k, 0, at(index, short), at(bag_ptr, long), mean, at(ptr, long)]
            row += [segments, at(dst, short), bags, first, 0 if dst is None else degree, *_UNSET]
            if dst is None:
                first += bags
                residuals += [row.copy()] if terms.residual and bags else []
                row[columns.BIAS] = bias and bias + number * width * values.itemsize
            row[columns.WEIGHT] = at(weight, None)
            rows.append(row)
            self.bags, self.segments = self.bags + bags, self.segments + segments
            self.width = max(self.width, k)
        self.array = np.array(rows + residuals, np.int64)

    def _address(self, tensor: Tensor | None, dtype: torch.dtype | None) -> int:
        if tensor is None:
            return 0
        if not tensor.is_contiguous() or (dtype and tensor.dtype != dtype):
            self._copies.append(tensor := tensor.to(dtype).contiguous())
        return tensor.data_ptr()

    def _point_at(self, column: int, tensors: Optionals) -> None:
        for row, tensor in enumerate(tensors):
            if tensor is not None:
                self.array[row, column] = tensor.data_ptr()

    def _room(self, like: Tensor, buffers: int, for_weights: bool) -> tuple[np.ndarray, ...]:
        """A counter, each task's buffers and prefetch lists, row numbers, and a row of zeros."""
        k, m = self.width, like.shape[1]
        tasks, widest = task_count(self.bags * (k + m)), max(k, m) + 32
        values = max(columns.BLOCK * widest, (k + 1) * (m + 1) * for_weights)
        floats = like.new_empty(tasks, buffers, math.ceil(values / 16) * 16).numpy()
        lists = np.empty((tasks, 2, QUEUE_LENGTH), np.int64)
        constants = _constants(max(k, columns.BLOCK), widest, floats.dtype)
        return np.zeros(1, np.int64), floats, lists, *constants

    def forward(self, out: Tensor, keep: bool) -> Optionals:
        terms = self.terms
        kept = [
            out.new_empty(term.bags, term.rows.shape[1]) if keep and _is_kept(term) else None
            for term in self.each
        ]
        self._point_at(columns.KEPT, kept)
        room = self._room(out, 3, terms.low)
        tasks, whole_blocks = len(room[1]), self.bags // max(1, self.segments * columns.BLOCK)
        small = min(out.nbytes // RANGE_BYTES, whole_blocks) // tasks * tasks
        ranges = max(range_count(self.bags, self.segments, tasks), small)
        add_terms(tasks, self.array, out.numpy(), ranges, *room, _is_paired(terms, out))
        return kept

    def backward(self, kept: Optionals, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        def of_bags(term: Term) -> Tensor:
            if term.weight is None and term.dst is not None:
                return _shares(terms, grad.index_select(0, term.dst), term.dst)
            return grad.new_empty(term.bags, term.rows.shape[1])

        terms, each, m = self.terms, self.each, grad.shape[1]
        of = Gradients(
            [None if term.weight is None else grad.new_empty(term.weight.shape) for term in each],
            [of_bags(term) if on else None for term, on in zip(each, wanted, strict=True)],
            None if terms.bias is None else grad.new_empty(terms.bias.shape),
        )
        self._point_at(columns.KEPT, kept)
        self._point_at(columns.OF_WEIGHT, of.weights)
        self._point_at(columns.OF_BAGS, of.bags)
        for number in range(0 if of.bias is None else len(terms.roots)):
            self.array[number, columns.OF_BIAS] = address(of.bias, number)
        table = self.array.take(self.array[:, columns.WEIGHT].nonzero()[0], 0)
        length, values = unit_length(self.bags), grad.numpy()
        spare = self.bags // length
        units = np.empty((self.segments + spare, 5), np.int64)
        parts = grad.new_empty(spare, self.width * m).numpy()
        units = units[: plan_units(table, length, units, parts, m)]
        of_bias, room = np.empty((len(units), m), values.dtype), self._room(grad, 6, True)
        how = _is_paired(terms, grad), _is_sparse(values)
        term_gradients(len(room[1]), table, values, units, of_bias, *room, *how)
        add_parts(table, units, of_bias)
        return of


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
