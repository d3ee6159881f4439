"""The statistics of a node's timed events: first their tallies, then what a model reads."""

import numpy as np
from numba import prange

from heddle.ops.cpu.primitives import count_below, share
from heddle.ops.cpu.ranges import BlockSums, sum_suffixes
from heddle.ops.cpu.runtime import Kernel, helper, task_count


@Kernel
def _find_ranges(
    time: np.ndarray,
    distinct_before: np.ndarray,
    first: np.ndarray,
    stop: np.ndarray,
    now: np.ndarray,
    ages: np.ndarray,
    latest: np.ndarray,
) -> tuple[np.ndarray, ...]:
    count, windows = len(now), 1 + len(ages)
    lows, end = np.empty((count, windows + latest.shape[1]), np.int64), np.empty(count, np.int64)
    counts, distinct = np.empty((count, windows), np.int64), np.empty((count, windows), np.int64)
    ends = np.empty((count, 2))
    for i in range(count):
        low = lows[i, 0] = first[i]
        start = end[i] = count_below(time, now[i], low, stop[i], True)
        for at in range(len(ages)):
            start = lows[i, 1 + at] = count_below(time, now[i] - ages[at], low, start, True)
        for at in range(windows):
            counts[i, at] = end[i] - lows[i, at]
            distinct[i, at] = distinct_before[end[i]] - distinct_before[lows[i, at]]
        for at in range(latest.shape[1]):
            lows[i, windows + at] = max(low, end[i] - latest[min(i, len(latest) - 1), at])
        ends[i, 0] = time[low] if end[i] > low else np.nan
        ends[i, 1] = time[end[i] - 1] if end[i] > low else np.nan
    return counts, distinct, ends, lows, end


@helper
def _sum_queries(
    blocks: BlockSums, lows: np.ndarray, end: np.ndarray, out: np.ndarray, span: tuple[int, int]
) -> None:
    for i in range(span[0], span[1]):
        sum_suffixes(blocks, lows[i], end[i], out[i])


@Kernel
def _sum_ranges(
    blocks: BlockSums, lows: np.ndarray, end: np.ndarray, out: np.ndarray, tasks: int
) -> None:
    for task in prange(tasks):
        _sum_queries(blocks, lows, end, out, share(len(end), task, tasks))


def tally(
    time: np.ndarray,
    distinct_before: np.ndarray,
    blocks: BlockSums,
    span: tuple[np.ndarray, np.ndarray],
    now: np.ndarray,
    ages: np.ndarray,
    latest: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """The fields of `features.events.Tally`, for the events of each `span` up to its `now`.

    The windows' `ages` ascend. `latest` has a row for each query, or one for all.
    """
    now = np.require(now, np.float64, ["C", "W"])
    *found, lows, end = _find_ranges(time, distinct_before, *span, now, ages, latest)
    sums = np.zeros((*lows.shape, *blocks.sums.shape[1:]))
    if sums.size:
        _sum_ranges(blocks, lows, end, sums, task_count(sums.size * 4))
    return *found, sums


@Kernel
def statistics(
    counts: np.ndarray,
    distinct: np.ndarray,
    ends: np.ndarray,
    sums: np.ndarray,
    now: np.ndarray,
    unit: float,
) -> np.ndarray:
    """float32 `[queries, statistics]`, in the order of `features.events.Windows.columns`."""
    windows, ranges, width = counts.shape[1], sums.shape[1], sums.shape[3]
    first_sum = 2 * windows + 2
    out = np.empty((len(now), first_sum + (ranges + 1) * width), np.float32)
    for i in range(len(now)):
        for at in range(windows):
            out[i, at], out[i, windows + at] = counts[i, at], distinct[i, at]
        for at in range(2):
            since = (now[i] - ends[i, at]) / unit
            out[i, 2 * windows + at] = since if abs(since) < np.inf else np.nan
        for at in range(ranges + 1):
            own = at % ranges  # The last mean is over all events, which are the first range.
            for column in range(width):
                total, count = sums[i, own, 0, column], sums[i, own, 1, column]
                out[i, first_sum + at * width + column] = total if at < windows else total / count
    return out
