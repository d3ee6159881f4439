"""The windows of a forecast, and the events that fall in them. Nodes and links share this."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from heddle.ingest.cells.months import later
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError
from heddle.runtime.host import memory_limit

MAX_TIMES = 100_000
_BYTES_PER_EXAMPLE = 80  # While they are made and split.
_REDUCERS = {"sum": np.add, "mean": np.add, "min": np.fmin, "max": np.fmax}
_OF_VALUES = ("count_distinct", "first", "last")


def forecast_times(
    first: float, last: float, anchor: float, horizon: float, every: float
) -> np.ndarray:
    """Steps of `every`, both ways from `anchor`, whose windows lie between `first` and `last`."""
    low, high = np.floor((first - anchor) / every), np.ceil((last - horizon - anchor) / every)
    if not high - low <= MAX_TIMES:
        raise HeddleError(
            f"predict.every: this gives {high - low:,.0f} times, more than the limit of "
            f"{MAX_TIMES:,}. Take longer steps."
        )
    times = np.unique(later(anchor, every, np.arange(low, max(low, high + 1))))
    return times[(times >= first) & (later(times, horizon) <= last)]


@dataclass(frozen=True)
class SortedEvents:
    """Timed events of some subjects, which are nodes or pairs, sorted by subject and then by time.

    Window w is (starts[w], ends[w]], where both arrays ascend.
    """

    subjects: np.ndarray
    time: np.ndarray
    values: np.ndarray  # NaN for an empty cell.

    @staticmethod
    def of(
        subjects: np.ndarray, time: np.ndarray, values: np.ndarray | None = None
    ) -> "SortedEvents":
        values = np.zeros(len(time)) if values is None else values
        order = pieces.lexsort((values, time, subjects))
        return SortedEvents(subjects[order].astype(np.int64), time[order], values[order])

    @staticmethod
    def in_pieces(
        subjects: np.ndarray, time: np.ndarray, values: np.ndarray
    ) -> Iterator["SortedEvents"]:
        """As `of`, for some of the subjects at a time."""
        keys = (time, subjects) if np.isnan(values).all() else (values, time, subjects)
        for order in pieces.sorted_pieces(keys):
            yield SortedEvents(subjects[order].astype(np.int64), time[order], values[order])

    def active(self, starts: np.ndarray | None, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each (subject, window) in which the subject has an event. None means no start."""
        stride = len(ends) + 1
        after_last = self.subjects * stride + len(ends) if starts is None else self._places(starts)
        return np.divmod(_union(self._places(ends), after_last), stride)

    def aggregate(
        self,
        how: str,
        subjects: np.ndarray,
        windows: np.ndarray,
        starts: np.ndarray,
        ends: np.ndarray,
    ) -> np.ndarray:
        """A forecast's aggregate of the values of each (subject, window), or its number of events.

        Empty cells are skipped. A mean, min, max, first or last of no values is NaN. Of events at
        one time, the least value is the first.
        """
        if how in _OF_VALUES and np.isnan(self.values).any():
            kept = ~np.isnan(self.values)
            filled_only = SortedEvents(self.subjects[kept], self.time[kept], self.values[kept])
            return filled_only.aggregate(how, subjects, windows, starts, ends)
        wanted = subjects * (len(ends) + 1) + windows
        low, high = (self._places(at).searchsorted(wanted, side="right") for at in (starts, ends))
        if how == "count_distinct":
            return self._distinct(wanted, starts, ends)
        if how in ("first", "last"):
            at = np.where(high > low, low if how == "first" else high - 1, -1)
            return np.append(self.values, np.nan)[at]
        if how not in _REDUCERS:
            return (high - low).astype(np.float64)
        filled = np.r_[0, np.isfinite(self.values).cumsum()]
        counts = filled[high] - filled[low]
        cells = np.append(np.nan_to_num(self.values) if how in ("sum", "mean") else self.values, 0)
        # Each window is reduced alone: differences of running sums would lose small amounts.
        found = _REDUCERS[how].reduceat(cells, np.stack([low, high], axis=1).ravel())[::2]
        found = np.where(counts > 0, found, 0 if how == "sum" else np.nan)
        return found / counts.clip(min=1) if how == "mean" else found

    def _distinct(self, wanted: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """An event counts in the windows that hold it, but no earlier event of its value."""
        order = np.lexsort((self.values, self.subjects))
        subjects, values, stop = (
            self.subjects[order],
            self.values[order],
            self._places(starts)[order],
        )
        repeats = np.r_[False, (subjects[1:] == subjects[:-1]) & (values[1:] == values[:-1])]
        start = np.maximum(self._places(ends)[order], np.roll(stop, 1) * repeats[: len(stop)])
        start, stop = np.sort(start[start < stop]), np.sort(stop[start < stop])
        counts = start.searchsorted(wanted, side="right") - stop.searchsorted(wanted, side="right")
        return counts.astype(np.float64)

    def _places(self, bounds: np.ndarray) -> np.ndarray:
        """Each event's subject and the first bound that is no earlier, as one ascending number."""
        return self.subjects * (len(bounds) + 1) + np.searchsorted(bounds, self.time)


def refuse_too_many(examples: int) -> None:
    if examples * _BYTES_PER_EXAMPLE > memory_limit():
        raise HeddleError(
            f"predict: the forecast's {examples:,} or more examples do not fit in memory. "
            "Make fewer with a longer `every` or, for nodes, with `active_within`."
        )


def _union(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The whole numbers of some ranges, whose starts and ends both ascend."""
    starts = np.maximum(starts, np.r_[0, ends[:-1]][: len(ends)])
    lengths = (ends - starts).clip(min=0)
    refuse_too_many(count := int(lengths.sum()))
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(count)
