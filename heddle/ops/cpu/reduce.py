"""Reducing rows into bags, and the gradients of that.

Each output row is summed by one task in entry order, so the thread count changes no bit. An
empty `weights` array stands for weights of one.
"""

import numpy as np
import torch
from torch import Tensor

from heddle.ops.cpu.dedup import radix_unique
from heddle.ops.cpu.primitives import prefetch_row, share, share_segments
from heddle.ops.cpu.runtime import ParallelKernel, as_array, helper, in_float32, task_count
from heddle.ops.cpu.vectors import scale_row, widen

# How many entries ahead a row is asked for.
AHEAD = 16
HALF_BITS = {torch.float16: torch.uint16, torch.bfloat16: torch.int16}  # As `widen` reads them.


@helper
def _sum_bags(
    x: np.ndarray,
    ptr: np.ndarray,
    index: np.ndarray,
    weights: np.ndarray,
    mean: bool,
    out: np.ndarray,
    bags: tuple[int, int],
) -> None:
    width = x.shape[1]
    for bag in range(bags[0], bags[1]):
        start, stop = ptr[bag], ptr[bag + 1]
        scale = out.dtype.type(1 / (stop - start) if mean and stop > start else 1)
        if start == stop:
            for column in range(width):
                out[bag, column] = 0
        for entry in range(start, stop):
            prefetch_row(x, index[min(entry + AHEAD, len(index) - 1)])
            weight = scale * weights[entry] if len(weights) else scale
            scale_row(out, bag, x, index[entry], weight, entry > start)


@ParallelKernel
def _sum(
    task: int,
    tasks: int,
    x: np.ndarray,
    ptr: np.ndarray,
    index: np.ndarray,
    weights: np.ndarray,
    mean: bool,
    out: np.ndarray,
) -> None:
    _sum_bags(x, ptr, index, weights, mean, out, share_segments(ptr, task, tasks))


@helper
def _spread_rows(
    grad: np.ndarray,
    ptr: np.ndarray,
    index: np.ndarray,
    weights: np.ndarray,
    mean: bool,
    written: np.ndarray,
    out: np.ndarray,
    rows: tuple[int, int],
) -> None:
    # Every task reads all entries and keeps those of its own rows: no sort and no atomics.
    first, last = rows
    width = out.shape[1]
    for bag in range(len(ptr) - 1):
        start, stop = ptr[bag], ptr[bag + 1]
        scale = out.dtype.type(1 / (stop - start) if mean and stop > start else 1)
        for entry in range(start, stop):
            coming = index[min(entry + AHEAD, len(index) - 1)]
            if first <= coming < last:
                prefetch_row(out, coming)
            row = index[entry]
            if not first <= row < last:
                continue
            weight = scale * weights[entry] if len(weights) else scale
            scale_row(out, row, grad, bag, weight, written[row])
            written[row] = True
    for row in range(first, last):
        if not written[row]:
            for column in range(width):
                out[row, column] = 0


@ParallelKernel
def _spread(
    task: int,
    tasks: int,
    grad: np.ndarray,
    ptr: np.ndarray,
    index: np.ndarray,
    weights: np.ndarray,
    mean: bool,
    written: np.ndarray,
    out: np.ndarray,
) -> None:
    _spread_rows(grad, ptr, index, weights, mean, written, out, share(len(out), task, tasks))


@helper
def _max_bags(
    x: np.ndarray, ptr: np.ndarray, index: np.ndarray, out: np.ndarray, bags: tuple[int, int]
) -> None:
    width = x.shape[1]
    for bag in range(bags[0], bags[1]):
        for column in range(width):
            out[bag, column] = -np.inf if ptr[bag + 1] > ptr[bag] else 0
        for entry in range(ptr[bag], ptr[bag + 1]):
            prefetch_row(x, index[min(entry + AHEAD, len(index) - 1)])
            row = index[entry]
            for column in range(width):
                value, best = widen(x[row, column]), out[bag, column]
                out[bag, column] = value if (value > best) | (value != value) else best


@ParallelKernel
def _max(
    task: int, tasks: int, x: np.ndarray, ptr: np.ndarray, index: np.ndarray, out: np.ndarray
) -> None:
    _max_bags(x, ptr, index, out, share_segments(ptr, task, tasks))


@helper
def _count_ties(
    x: np.ndarray,
    ptr: np.ndarray,
    index: np.ndarray,
    best: np.ndarray,
    ties: np.ndarray,
    bags: tuple[int, int],
) -> None:
    for bag in range(bags[0], bags[1]):
        for entry in range(ptr[bag], ptr[bag + 1]):
            row = index[entry]
            for column in range(x.shape[1]):
                ties[bag, column] += x.dtype.type(x[row, column] == best[bag, column])


@helper
def _spread_to_maxima(
    grad: np.ndarray,
    x: np.ndarray,
    ptr: np.ndarray,
    index: np.ndarray,
    best: np.ndarray,
    ties: np.ndarray,
    out: np.ndarray,
    rows: tuple[int, int],
) -> None:
    for bag in range(len(ptr) - 1):
        for entry in range(ptr[bag], ptr[bag + 1]):
            row = index[entry]
            if rows[0] <= row < rows[1]:
                for column in range(x.shape[1]):
                    part = grad[bag, column] / ties[bag, column]
                    won = x[row, column] == best[bag, column]
                    out[row, column] += part if won else x.dtype.type(0)


@ParallelKernel
def _ties(
    task: int,
    tasks: int,
    x: np.ndarray,
    ptr: np.ndarray,
    index: np.ndarray,
    best: np.ndarray,
    ties: np.ndarray,
) -> None:
    _count_ties(x, ptr, index, best, ties, share_segments(ptr, task, tasks))


@ParallelKernel
def _spread_max(
    task: int,
    tasks: int,
    grad: np.ndarray,
    x: np.ndarray,
    ptr: np.ndarray,
    index: np.ndarray,
    best: np.ndarray,
    ties: np.ndarray,
    out: np.ndarray,
) -> None:
    _spread_to_maxima(grad, x, ptr, index, best, ties, out, share(len(out), task, tasks))


def as_entries(index: Tensor, rows: int) -> np.ndarray:
    """int32 wherever the rows allow it, which spares compiling a second signature."""
    return as_array(index.to(torch.int32 if rows <= 2**31 - 1 else torch.int64))


def _weights(weights: Tensor | None, like: Tensor) -> np.ndarray:
    return as_array(like.new_empty(0) if weights is None else weights.to(like.dtype))


def reduce_bags(
    inputs: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, reduce: str
) -> Tensor:
    wide = torch.float32 if inputs.dtype in HALF_BITS else inputs.dtype
    out = inputs.new_empty(ptr.shape[0] - 1, inputs.shape[1], dtype=wide)
    return reduce_into(out, inputs, ptr, index, weights, reduce).to(inputs.dtype)


def reduce_into(
    out: Tensor, inputs: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, reduce: str
) -> Tensor:
    """`inputs` of a half type are read as they are, into a float32 `out`."""
    x = as_array(inputs.view(HALF_BITS[inputs.dtype]) if inputs.dtype in HALF_BITS else inputs)
    tasks = task_count(index.shape[0] * x.shape[1])
    bags = x, as_array(ptr), as_entries(index, len(x))
    if reduce == "max":
        _max(tasks, *bags, out.numpy())
    else:
        _sum(tasks, *bags, _weights(weights, out), reduce == "mean", out.numpy())
    return out


def _used_rows(like: Tensor, index: Tensor, rows: int) -> tuple[Tensor, Tensor] | None:
    """The rows that `index` names and each entry's place among them, if they are of a half type
    and few. A gradient is then summed in float32 for those alone."""
    if like.dtype not in HALF_BITS or not 0 < 2 * len(index) < rows:
        return None
    return radix_unique(index.long(), rows)


def _among_zeros(values: Tensor, used: Tensor, rows: int) -> Tensor:
    return values.new_zeros(rows, values.shape[1]).index_copy_(0, used, values)


def spread(
    grad: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, mean: bool, rows: int
) -> Tensor:
    """The input gradient of a sum or mean: each bag's row, added to the rows in the bag."""
    if few := _used_rows(grad, index, rows):
        used, places = few
        return _among_zeros(_sum_gradient(grad, ptr, places, weights, mean, len(used)), used, rows)
    return _sum_gradient(grad, ptr, index, weights, mean, rows)


@in_float32
def _sum_gradient(
    grad: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, mean: bool, rows: int
) -> Tensor:
    out = grad.new_empty(rows, grad.shape[1])
    _spread(
        task_count((len(index) + rows) * grad.shape[1]),
        as_array(grad),
        as_array(ptr),
        as_entries(index, rows),
        _weights(weights, grad),
        mean,
        np.zeros(rows, np.bool_),
        out.numpy(),
    )
    return out


def spread_max(grad: Tensor, inputs: Tensor, ptr: Tensor, index: Tensor, best: Tensor) -> Tensor:
    """The input gradient of a maximum, shared evenly among the entries that reach it."""
    if few := _used_rows(grad, index, len(inputs)):
        used, places = few
        of_used = _max_gradient(grad, inputs.index_select(0, used), ptr, places, best)
        return _among_zeros(of_used, used, len(inputs))
    return _max_gradient(grad, inputs, ptr, index, best)


@in_float32
def _max_gradient(grad: Tensor, inputs: Tensor, ptr: Tensor, index: Tensor, best: Tensor) -> Tensor:
    out = inputs.new_zeros(inputs.shape)
    tasks, ties = task_count(len(index) * grad.shape[1]), best.new_zeros(best.shape).numpy()
    bags = as_array(inputs), as_array(ptr), as_entries(index, len(inputs)), as_array(best), ties
    _ties(tasks, *bags)
    _spread_max(tasks, as_array(grad), *bags, out.numpy())
    return out
