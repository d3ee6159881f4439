"""Searches and sums over ranges of a long list of events, in time that grows with its logarithm.

Level 0 is the events, and a block of level n + 1 sums `BLOCK` of level n. A range is the few whole
blocks inside it. Nothing is subtracted, so a large value outside a range costs it no precision.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from heddle.ops.cpu.primitives import count_below
from heddle.ops.cpu.runtime import Kernel, helper

BLOCK = 16


class EventColumns(NamedTuple):
    """An event's columns are a row of `first` and then a row of `second`. NaN is an empty cell."""

    first: Any  # float32 [rows, columns]
    first_row: Any  # int64 [events]
    second: Any
    second_row: Any


class BlockSums(NamedTuple):
    """The fields of `EventColumns` come first, since a parallel loop takes no nested tuple."""

    first: Any
    first_row: Any
    second: Any
    second_row: Any
    sums: Any  # float64 [blocks, 2, columns]: of the values, and how many there are
    starts: Any  # int64, the first block of each level from 1 up


@helper
def _add_rows(
    values: np.ndarray, rows: np.ndarray, low: int, high: int, out: np.ndarray, offset: int
) -> None:
    for at in range(low, high if values.shape[1] else low):
        row = np.uint64(rows[at])
        for column in range(np.uint64(values.shape[1])):
            value, place = values[row, column], column + np.uint64(offset)
            out[0, place] += value if value == value else 0
            out[1, place] += value == value


@helper
def _add_blocks(blocks: BlockSums, level: int, low: int, high: int, out: np.ndarray) -> None:
    if level == 0:
        _add_rows(blocks.first, blocks.first_row, low, high, out, np.int64(0))
        _add_rows(blocks.second, blocks.second_row, low, high, out, blocks.first.shape[1])
        return
    for at in range(blocks.starts[level - 1] + low, blocks.starts[level - 1] + high):
        _add(blocks.sums[at], out)


@helper
def _add(sums: np.ndarray, out: np.ndarray) -> None:
    for part in range(2):
        for column in range(out.shape[1]):
            out[part, column] += sums[part, column]


@helper
def _add_range(blocks: BlockSums, low: int, high: int, out: np.ndarray) -> None:
    level = np.int64(0)
    while low < high:
        first, last = -(-low // BLOCK), high // BLOCK  # The whole blocks of the next level.
        if first >= last:
            _add_blocks(blocks, level, low, high, out)
            return
        _add_blocks(blocks, level, low, first * BLOCK, out)
        _add_blocks(blocks, level, last * BLOCK, high, out)
        low, high, level = first, last, level + 1


@helper
def sum_suffixes(blocks: BlockSums, lows: np.ndarray, high: int, out: np.ndarray) -> None:
    """Into zeros `[lows, 2, columns]`: the sum of the values from each low to `high`, and how many
    there are. Each range adds to the one within it, so no event is read twice."""
    inner, done = -1, 0  # A bit for each range.
    for _ in range(len(lows)):
        own = -1
        for at in range(len(lows)):
            if not done >> at & 1 and (own < 0 or lows[at] > lows[own]):
                own = at
        if inner >= 0:
            _add(out[inner], out[own])
        _add_range(blocks, lows[own], high, out[own])
        inner, high, done = own, lows[own], done | 1 << own


@Kernel
def _fill_levels(blocks: BlockSums) -> None:
    for level in range(len(blocks.starts) - 1):
        for block in range(blocks.starts[level + 1] - blocks.starts[level]):
            out = blocks.sums[blocks.starts[level] + block]
            _add_blocks(blocks, level, block * BLOCK, (block + 1) * BLOCK, out)


@Kernel
def _search(
    times: np.ndarray, limit: np.ndarray, low: np.ndarray, high: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(limit)):
        out[i] = count_below(times, limit[i], low[i], high[i], True)


@Kernel
def _latest(
    ptr: np.ndarray, times: np.ndarray, groups: np.ndarray, now: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(groups)):
        out[i] = -1
        if 0 <= groups[i] < len(ptr) - 1:
            first = ptr[groups[i]]
            end = count_below(times, now[i], first, ptr[groups[i] + 1], True)
            out[i] = end - 1 if end > first else -1


def latest_entries(
    ptr: np.ndarray, times: np.ndarray, groups: np.ndarray, now: np.ndarray
) -> np.ndarray:
    """In each group's ascending `times`, the position of the last one up to its `now`. It is -1
    where there is none, and for a group that `ptr` lacks."""
    out = np.empty(len(groups), np.int64)
    _latest(ptr, times, np.array(groups, np.int64), np.array(now, np.float64), out)
    return out


def block_sums(columns: EventColumns) -> BlockSums:
    sizes = [len(columns.first_row) // BLOCK]
    while sizes[-1]:
        sizes.append(sizes[-1] // BLOCK)
    width = columns.first.shape[1] + columns.second.shape[1]
    blocks = BlockSums(
        *columns, np.zeros((sum(sizes), 2, width)), np.array([0, *accumulate(sizes)])
    )
    if sizes[0]:
        _fill_levels(blocks)
    return blocks


def _broadcast(*arrays: np.ndarray) -> list[np.ndarray]:
    """Contiguous copies, in a fraction of the time that `np.broadcast_arrays` takes on a few."""
    shape = np.broadcast(*arrays).shape
    copies = [np.empty(shape, array.dtype) for array in arrays]
    for copy, array in zip(copies, arrays, strict=True):
        copy[...] = array
    return copies


def first_after(
    times: np.ndarray, limit: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """In each ascending `times[low:high]`, the position of the first one above its `limit`."""
    arrays = _broadcast(limit, low, high)
    out = np.empty(arrays[0].shape, np.int64)
    _search(times, *(array.ravel() for array in arrays), out.reshape(-1))
    return out
