"""The statistics of a node's timed events: first their tallies, then what a model reads."""

import numpy as np

from heddle.ops.cpu.primitives import count_below, share
from heddle.ops.cpu.ranges import BlockSums, sum_suffixes
from heddle.ops.cpu.runtime import Kernel, ParallelKernel, helper, task_count


@Kernel
def count_firsts(ptr: np.ndarray, time: np.ndarray, day: float, repeats: np.ndarray) -> np.ndarray:
    """Marks each event that is the first of its group with its time or, with a `day`, of its day,
    unless it `repeats` one elsewhere. `repeats` may be empty.

    A word holds the marks of 32 events, and above them the number of all earlier marks.
    """
    words, count = np.zeros(len(time) // 32 + 1, np.int64), 0
    for group in range(len(ptr) - 1):
        last = np.nan
        for at in range(ptr[group], ptr[group + 1]):
            value = np.floor(time[at] / day) if day else time[at]
            if value != last and not (len(repeats) and repeats[at]):
                words[at >> 5] |= 1 << (at & 31)
                count += 1
            if at & 31 == 31:
                words[(at >> 5) + 1] = count << 32
            last = value
    return words


@helper
def _marks_before(words: np.ndarray, at: int) -> int:
    word = words[at >> 5]
    bits = word & ((1 << (at & 31)) - 1)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F
    return ((word >> 32) & 0xFFFFFFFF) + ((bits * 0x01010101) >> 24 & 0xFF)


@Kernel
def _find_ranges(
    time: np.ndarray,
    new_times: np.ndarray,
    new_days: np.ndarray,
    day: float,
    first: np.ndarray,
    stop: np.ndarray,
    now: np.ndarray,
    ages: np.ndarray,
    latest: np.ndarray,
) -> tuple[np.ndarray, ...]:
    count, windows = len(now), 1 + len(ages)
    lows, end = np.empty((count, windows + latest.shape[1]), np.int64), np.empty(count, np.int64)
    counts, distinct = np.empty((count, windows), np.int64), np.empty((count, windows), np.int64)
    days = np.empty((count, windows if day else 0), np.int64)
    firsts, last = np.empty((count, 1 + latest.shape[1])), np.empty(count)
    for i in range(count):
        low = lows[i, 0] = first[i]
        start = end[i] = count_below(time, now[i], low, stop[i], True)
        for at in range(len(ages)):
            start = lows[i, 1 + at] = count_below(time, now[i] - ages[at], low, start, True)
        for at in range(windows):
            counts[i, at] = end[i] - lows[i, at]
            distinct[i, at] = _marks_before(new_times, end[i]) - _marks_before(
                new_times, lows[i, at]
            )
        for at in range(days.shape[1]):
            start = lows[i, at]
            if at:  # Only the days that begin within the window.
                midnight = np.ceil((now[i] - ages[at - 1]) / day) * day
                start = count_below(time, midnight, low, end[i], False)
            days[i, at] = _marks_before(new_days, end[i]) - _marks_before(new_days, start)
        for at in range(latest.shape[1]):
            start = lows[i, windows + at] = max(low, end[i] - latest[min(i, len(latest) - 1), at])
            firsts[i, 1 + at] = time[start] if end[i] > start else np.nan
        firsts[i, 0] = time[low] if end[i] > low else np.nan
        last[i] = time[end[i] - 1] if end[i] > low else np.nan
    return counts, distinct, days, firsts, last, lows, end


@helper
def _sum_queries(
    blocks: BlockSums, lows: np.ndarray, end: np.ndarray, out: np.ndarray, span: tuple[int, int]
) -> None:
    for i in range(span[0], span[1]):
        sum_suffixes(blocks, lows[i], end[i], out[i])


@ParallelKernel
def _sum_ranges(
    task: int, tasks: int, blocks: BlockSums, lows: np.ndarray, end: np.ndarray, out: np.ndarray
) -> None:
    _sum_queries(blocks, lows, end, out, share(len(end), task, tasks))


def tally(
    time: np.ndarray,
    new_times: np.ndarray,
    new_days: np.ndarray,
    day: float,
    blocks: BlockSums,
    span: tuple[np.ndarray, np.ndarray],
    now: np.ndarray,
    ages: np.ndarray,
    latest: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """The fields of `features.events.Tally`, for the events of each `span` up to its `now`.

    `new_times` and `new_days` are from `count_firsts`.
    The windows' `ages` ascend. `latest` has a row for each query, or one for all.
    """
    now = np.require(now, np.float64, ["C", "W"])
    *found, lows, end = _find_ranges(time, new_times, new_days, day, *span, now, ages, latest)
    sums = np.zeros((*lows.shape, *blocks.sums.shape[1:]))
    if sums.size:
        _sum_ranges(task_count(sums.size * 4), blocks, lows, end, sums)
    return *found, sums


@helper
def _since(then: float, now: float, unit: float) -> float:
    since = (now - then) / unit
    return since if abs(since) < np.inf else np.nan


@Kernel
def statistics(
    counts: np.ndarray,
    distinct: np.ndarray,
    days: np.ndarray,
    firsts: np.ndarray,
    last: np.ndarray,
    sums: np.ndarray,
    now: np.ndarray,
    unit: float,
    ranks: np.ndarray,
) -> np.ndarray:
    """float32 `[queries, statistics]`, in the order of `features.events.Windows.columns`.

    `ranks` has a row for each n-th latest event: n, and the column of `firsts` with its time.
    """
    windows, ranges, width = counts.shape[1], sums.shape[1], sums.shape[3]
    first_sum = 2 * windows + 2
    first_day = first_sum + (ranges + 1) * width
    first_rank = first_day + days.shape[1]
    out = np.empty((len(now), first_rank + len(ranks)), np.float32)
    for i in range(len(now)):
        for at in range(windows):
            out[i, at], out[i, windows + at] = counts[i, at], distinct[i, at]
        out[i, 2 * windows] = _since(firsts[i, 0], now[i], unit)
        out[i, 2 * windows + 1] = _since(last[i], now[i], unit)
        for at in range(days.shape[1]):
            out[i, first_day + at] = days[i, at]
        for at in range(len(ranks)):
            then = firsts[i, ranks[at, 1]] if counts[i, 0] >= ranks[at, 0] else np.nan
            out[i, first_rank + at] = _since(then, now[i], unit)
        for at in range(ranges + 1):
            own = at % ranges  # The last mean is over all events, which are the first range.
            for column in range(width):
                total, count = sums[i, own, 0, column], sums[i, own, 1, column]
                out[i, first_sum + at * width + column] = total if at < windows else total / count
    return out
