"""The grouped matrix product and its weight gradient.

Each output element is summed by one task in a fixed order, so the thread count changes no bit.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.ops.cpu.primitives import share
from heddle.ops.cpu.runtime import ParallelKernel, as_array, helper, in_float32, task_count
from heddle.ops.cpu.tile import TILE_ROWS, multiply_tile, tile_columns
from heddle.ops.cpu.transpose import transpose

# Rows taken at a time, so that they stay in cache while the column tiles pass over them.
ROW_BLOCK = 16 * TILE_ROWS


@helper
def multiply(a: Any, b: Any, c: Any, size: tuple[int, int, int], add: bool, ahead: int) -> None:
    """`multiply_tile` for any size. `ahead` is where the next call's `a` lies, from this one's."""
    rows, columns, depth = size
    width = tile_columns(c[0])
    for column in range(0, columns, width):
        for row in range(0, rows, TILE_ROWS):
            tile = min(TILE_ROWS, rows - row), min(width, columns - column), depth
            multiply_tile(a, b, c, (row, column), tile, add, ahead + row * depth)


@helper
def matrix(array: np.ndarray, offset: int, row_stride: int, column_stride: int) -> Any:
    return array, np.int64(offset), np.int64(row_stride), np.int64(column_stride), None, np.int64(0)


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
    first, last = share(len(out), task, tasks)
    for segment in range(len(ptr) - 1):
        start, stop = max(ptr[segment], first), min(ptr[segment + 1], last)
        if start >= stop:
            continue
        weight = matrix(weights, segment * k * m, m, 1)
        if len(scratch):  # The weights are stored transposed.
            transpose(scratch[task], weights[segment])
            weight = matrix(scratch, task * k * m, m, 1)
        for row in range(start, stop, ROW_BLOCK):
            count = min(ROW_BLOCK, stop - row)
            if len(bias):
                for i in range(row, row + count):
                    for j in range(m):
                        out[i, j] = bias[segment, j]
            left, result = matrix(x, row * k, k, 1), matrix(out, row * m, m, 1)
            multiply(left, weight, result, (count, m, k), len(bias) > 0, count * k)


@ParallelKernel
def _product(
    task: int,
    tasks: int,
    x: np.ndarray,
    ptr: np.ndarray,
    weights: np.ndarray,
    scratch: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    _product_rows(x, ptr, weights, scratch, bias, out, task, tasks)


@helper
def _outer_tiles(
    x: np.ndarray,
    y: np.ndarray,
    ptr: np.ndarray,
    out: np.ndarray,
    task: int,
    tasks: int,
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
        result = matrix(out, (segment * k + top) * m, m, 1)
        # An empty segment makes one pass of depth zero, which writes its zeros.
        for row in range(start, max(stop, start + 1), ROW_BLOCK):
            count = min(ROW_BLOCK, stop - row)
            left, right = matrix(x, row * k + top, 1, k), matrix(y, row * m, m, 1)
            multiply(left, right, result, (bottom - top, m, count), row > start, count * k)


@ParallelKernel
def _outer(
    task: int, tasks: int, x: np.ndarray, y: np.ndarray, ptr: np.ndarray, out: np.ndarray
) -> None:
    _outer_tiles(x, y, ptr, out, task, tasks)


@in_float32
def product(inputs: Tensor, ptr: Tensor, other: Tensor, bias: Tensor | None) -> Tensor:
    """`inputs[segment] @ other[b] + bias[b]` for each segment."""
    _, k, m = other.shape
    out = inputs.new_empty(inputs.shape[0], m)
    tasks = task_count(out.shape[0] * (k + m))
    transposed = not other.is_contiguous() and other.mT.is_contiguous()
    x = as_array(inputs)
    _product(
        tasks,
        x,
        as_array(ptr),
        as_array(other.mT if transposed else other),
        np.empty((tasks if transposed else 0, k, m), x.dtype),
        np.empty((0, m), x.dtype) if bias is None else as_array(bias),
        out.numpy(),
    )
    return out


@in_float32
def outer(left: Tensor, right: Tensor, ptr: Tensor) -> Tensor:
    """`left[segment].T @ right[segment]` for each segment."""
    out = torch.empty(ptr.shape[0] - 1, left.shape[1], right.shape[1], dtype=left.dtype)
    tasks = task_count(left.shape[0] * sum(out.shape[1:]) + out.numel())
    _outer(tasks, as_array(left), as_array(right), as_array(ptr), out.numpy())
    return out
