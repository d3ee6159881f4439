"""The grouped matrix product and its weight gradient.

Each output element is summed by one task in a fixed order, so the thread count changes no bit.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from heddle.ops.cpu.primitives import share
from heddle.ops.cpu.runtime import Kernel, as_array, helper, task_count
from heddle.ops.cpu.tile import TILE_ROWS, multiply_tile, tile_columns

# Rows taken at a time, so that they stay in cache while the column tiles pass over them.
ROW_BLOCK = 16 * TILE_ROWS


@helper
def _multiply(a: Any, b: Any, c: Any, size: tuple[int, int, int], add: bool) -> None:
    """`multiply_tile` for any size."""
    rows, columns, depth = size
    width = tile_columns(c[0])
    for column in range(0, columns, width):
        for row in range(0, rows, TILE_ROWS):
            multiply_tile(
                (a[0], a[1] + row * a[2], a[2], a[3]),
                (b[0], b[1] + column, b[2], b[3]),
                (c[0], c[1] + row * c[2] + column, c[2], c[3]),
                (min(TILE_ROWS, rows - row), min(width, columns - column), depth),
                add,
            )


@helper
def _matrix(array: np.ndarray, offset: int, row_stride: int, column_stride: int) -> Any:
    return array, np.int64(offset), np.int64(row_stride), np.int64(column_stride)


@helper
def _product_rows(
    x: np.ndarray,
    ptr: np.ndarray,
    weights: np.ndarray,
    scratch: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    task: int,
    tasks: int,
) -> None:
    k, m = x.shape[1], out.shape[1]
    first, last = share(len(x), task, tasks)
    for segment in range(len(ptr) - 1):
        start, stop = max(ptr[segment], first), min(ptr[segment + 1], last)
        if start >= stop:
            continue
        weight = _matrix(weights, segment * k * m, m, 1)
        if len(scratch):  # The weights are stored transposed.
            for i in range(k):
                for j in range(m):
                    scratch[task, i, j] = weights[segment, j, i]
            weight = _matrix(scratch, task * k * m, m, 1)
        for row in range(start, stop, ROW_BLOCK):
            rows = min(ROW_BLOCK, stop - row)
            if len(bias):
                for i in range(row, row + rows):
                    for j in range(m):
                        out[i, j] = bias[segment, j]
            left, result = _matrix(x, row * k, k, 1), _matrix(out, row * m, m, 1)
            _multiply(left, weight, result, (rows, m, k), len(bias) > 0)


@Kernel
def _product(
    x: np.ndarray,
    ptr: np.ndarray,
    weights: np.ndarray,
    scratch: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    tasks: int,
) -> None:
    for task in prange(tasks):
        _product_rows(x, ptr, weights, scratch, bias, out, np.int64(task), tasks)


@helper
def _outer_tiles(
    x: np.ndarray, y: np.ndarray, ptr: np.ndarray, out: np.ndarray, task: int, tasks: int
) -> None:
    # The unit of work is one tile row of one segment's result, and costs the segment's length
    # plus a constant. So one long segment is shared among the tasks too.
    segments, k, m = out.shape
    units, fixed = (k + TILE_ROWS - 1) // TILE_ROWS, 4
    first, last = share((len(x) + fixed * segments) * units, task, tasks)
    for segment in range(segments):
        start, stop = ptr[segment], ptr[segment + 1]
        before, cost = (start + fixed * segment) * units, stop - start + fixed
        top = max(0, -((before - first) // cost)) * TILE_ROWS
        bottom = min(k, -((before - last) // cost) * TILE_ROWS)
        if top >= bottom:
            continue
        result = _matrix(out, (segment * k + top) * m, m, 1)
        # An empty segment makes one pass of depth zero, which writes its zeros.
        for row in range(start, max(stop, start + 1), ROW_BLOCK):
            size = (bottom - top, m, min(ROW_BLOCK, stop - row))
            left, right = _matrix(x, row * k + top, 1, k), _matrix(y, row * m, m, 1)
            _multiply(left, right, result, size, row > start)


@Kernel
def _outer(x: np.ndarray, y: np.ndarray, ptr: np.ndarray, out: np.ndarray, tasks: int) -> None:
    for task in prange(tasks):
        _outer_tiles(x, y, ptr, out, np.int64(task), tasks)


def product(inputs: Tensor, ptr: Tensor, other: Tensor, bias: Tensor | None) -> Tensor:
    """`inputs[segment] @ other[b] + bias[b]` for each segment."""
    _, k, m = other.shape
    out = inputs.new_empty(len(inputs), m)
    tasks = task_count(len(inputs) * (k + m))
    transposed = not other.is_contiguous() and other.mT.is_contiguous()
    _product(
        as_array(inputs),
        as_array(ptr),
        as_array(other.mT if transposed else other),
        inputs.new_empty(tasks if transposed else 0, k, m).numpy(),
        as_array(inputs.new_empty(0, m) if bias is None else bias),
        out.numpy(),
        tasks,
    )
    return out


def outer(left: Tensor, right: Tensor, ptr: Tensor) -> Tensor:
    """`left[segment].T @ right[segment]` for each segment."""
    out = torch.empty(len(ptr) - 1, left.shape[1], right.shape[1], dtype=left.dtype)
    tasks = task_count(left.numel() + right.numel() + out.numel())
    _outer(as_array(left), as_array(right), as_array(ptr), out.numpy(), tasks)
    return out
