"""Reducing rows into bags, and the gradients of that.

Each output row is summed by one task in entry order, so the thread count changes no bit. An
empty `weights` array stands for weights of one.
"""

import numpy as np
import torch
from torch import Tensor

from heddle.ops.cpu.primitives import prefetch_row, share, share_segments
from heddle.ops.cpu.runtime import ParallelKernel, as_array, helper, in_float32, task_count
from heddle.ops.cpu.vectors import scale_row, widen

# How many entries ahead a row is asked for.
AHEAD = 16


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
    return as_array(like.new_empty(0) if weights is None else weights)


@in_float32
def reduce_bags(
    inputs: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, reduce: str
) -> Tensor:
    out = inputs.new_empty(ptr.shape[0] - 1, inputs.shape[1])
    return reduce_into(out, inputs, ptr, index, weights, reduce)


def reduce_into(
    out: Tensor, inputs: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, reduce: str
) -> Tensor:
    """Finite float16 `inputs` are read as they are, into a float32 `out`."""
    x = as_array(inputs)
    tasks = task_count(index.shape[0] * x.shape[1])
    bags = x.view(np.uint16) if x.itemsize == 2 else x, as_array(ptr), as_entries(index, len(x))
    if reduce == "max":
        _max(tasks, *bags, out.numpy())
    else:
        _sum(tasks, *bags, _weights(weights, out), reduce == "mean", out.numpy())
    return out


@in_float32
def spread(
    grad: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, mean: bool, rows: int
) -> Tensor:
    """The input gradient of a sum or mean: each bag's row, added to the rows in the bag."""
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


@in_float32
def spread_max(grad: Tensor, inputs: Tensor, ptr: Tensor, index: Tensor, best: Tensor) -> Tensor:
    """The input gradient of a maximum, shared evenly among the entries that reach it."""
    out = inputs.new_zeros(inputs.shape)
    tasks, ties = task_count(len(index) * grad.shape[1]), best.new_zeros(best.shape).numpy()
    bags = as_array(inputs), as_array(ptr), as_entries(index, len(inputs)), as_array(best), ties
    _ties(tasks, *bags)
    _spread_max(tasks, as_array(grad), *bags, out.numpy())
    return out
