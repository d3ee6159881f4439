"""Labels made from events: for each node, at each of some times, what happens next."""

from dataclasses import dataclass

import numpy as np

from heddle.runtime.errors import HeddleError
from heddle.runtime.host import memory_limit

MAX_TIMES = 100_000
_BYTES_PER_EXAMPLE = 128  # While they are made and split.
_REDUCERS = {"sum": np.add, "mean": np.add, "min": np.fmin, "max": np.fmax}


@dataclass(frozen=True)
class Events:
    nodes: np.ndarray
    time: np.ndarray
    values: np.ndarray  # NaN for an empty cell.


def forecast_times(
    first: float, last: float, anchor: float, horizon: float, every: float
) -> np.ndarray:
    """Steps of `every`, both ways from `anchor`, whose whole windows lie within the data."""
    low, high = np.floor((first - anchor) / every), np.ceil((last - horizon - anchor) / every)
    if not high - low <= MAX_TIMES:
        raise HeddleError(
            f"predict.every: this gives {high - low:,.0f} times, more than the limit of "
            f"{MAX_TIMES:,}. Take longer steps."
        )
    times = np.unique(anchor + np.arange(low, max(low, high + 1)) * every)
    return times[(times >= first) & (times + horizon <= last)]


def make_examples(
    events: Events, times: np.ndarray, horizon: float, active_within: float, aggregate: str
) -> Events:
    """Each node at each time t at which it has an event in (t - active_within, t], with the count,
    sum, mean, min or max of its events in (t, t + horizon]. NaN where that has no value."""
    order = np.lexsort((events.values, events.time, events.nodes))
    time, cells = events.time[order], events.values[order]
    # A node and one of `times` are one number, which sorts by node and then by time.
    base = events.nodes[order].astype(np.int64) * (len(times) + 1)
    past_from = base + np.searchsorted(times, time)  # The first t that is no earlier.
    stale_from = base + len(times)
    if np.isfinite(active_within):
        stale_from = base + np.searchsorted(times - active_within, time)
    examples = _union(past_from, stale_from)
    start = np.searchsorted(past_from, examples, side="right")
    end = np.searchsorted(base + np.searchsorted(times + horizon, time), examples, side="right")
    nodes, steps = np.divmod(examples, len(times) + 1)
    return Events(nodes, times[steps], _aggregate(cells, start, end, aggregate))


def _union(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The whole numbers of some ranges, whose starts and ends both ascend."""
    starts = np.maximum(starts, np.r_[0, ends[:-1]][: len(ends)])
    lengths = (ends - starts).clip(min=0)
    if (count := int(lengths.sum())) * _BYTES_PER_EXAMPLE > memory_limit():
        raise HeddleError(
            f"predict.forecast: its {count:,} examples do not fit in memory. "
            "Make fewer with a longer `every`, or with `active_within`."
        )
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(count)


def _aggregate(cells: np.ndarray, start: np.ndarray, end: np.ndarray, how: str) -> np.ndarray:
    if how not in _REDUCERS:
        return (end - start).astype(np.float64)
    filled = np.r_[0, np.isfinite(cells).cumsum()]
    counts = filled[end] - filled[start]
    cells = np.append(np.nan_to_num(cells) if how in ("sum", "mean") else cells, 0)
    # Each window is reduced alone: differences of running sums would lose small amounts.
    found = _REDUCERS[how].reduceat(cells, np.stack([start, end], axis=1).ravel())[::2]
    found = np.where(counts > 0, found, 0 if how == "sum" else np.nan)
    return found / counts.clip(min=1) if how == "mean" else found
