"""Exact statistics of lists of timed events, as of any time. docs/forecasts.md lists them."""

from collections.abc import Sequence

import numpy as np

from heddle.ops.cpu.ranges import EventColumns, block_sums, first_after, range_sums
from heddle.ops.cpu.sampling import offsets

WINDOWS = np.array([0.25, 1, 3, 12])  # In units of time.
LATEST = np.array([1, 3, 10, 30])


def statistic_names(columns: Sequence[str]) -> list[str]:
    """In the order of `Events.statistics`."""
    windows = [f"in the last {size:g} horizon{'s' * int(size != 1)}" for size in WINDOWS]
    latest = ["latest", *(f"mean of the last {count}" for count in LATEST[1:]), "mean"]
    return [
        *(f"{what}{when}" for what in ("count", "distinct times") for when in _suffixes(windows)),
        "time since the first",
        "time since the last",
        *(f"{column}, sum{when}" for when in _suffixes(windows) for column in columns),
        *(f"{column}, {which}" for which in latest for column in columns),
    ]


def _suffixes(windows: list[str]) -> list[str]:
    return ["", *(f" {window}" for window in windows)]


def is_mean(columns: int) -> np.ndarray:
    """Which statistics are means. The others are amounts, for which zero is special."""
    amounts = (2 + columns) * (1 + len(WINDOWS)) + 2
    return np.arange(amounts + columns * (1 + len(LATEST))) >= amounts


class Events:
    """Groups of events, each in order of time: those of group g are `ptr[g]` to `ptr[g + 1]`.

    A query costs a few binary searches and block sums, however many events its group has.
    """

    def __init__(self, ptr: np.ndarray, time: np.ndarray, columns: EventColumns, unit: float):
        self.ptr, self.time, self.unit = ptr, time, unit
        self._blocks = block_sums(columns)
        is_new = np.ones(len(time) + 1, bool)
        is_new[1:-1] = time[1:] != time[:-1]
        is_new[ptr] = True
        self._distinct = offsets(is_new[:-1])

    def have_begun(self, groups: np.ndarray, now: np.ndarray) -> np.ndarray:
        """Whether each group has an event up to its `now`."""
        first = self.ptr[groups]
        return (
            first_after(self.time, now, first, np.minimum(first + 1, self.ptr[groups + 1])) > first
        )

    def statistics(self, groups: np.ndarray, now: np.ndarray) -> np.ndarray:
        """float32 `[queries, statistics]`, of the events up to and including `now`.

        What no event defines is NaN.
        """
        first, now = self.ptr[groups][:, None], now[:, None]
        end = first_after(self.time, now, first, self.ptr[groups + 1][:, None])
        starts = np.hstack([first, first_after(self.time, now - WINDOWS * self.unit, first, end)])
        sums = range_sums(self._blocks, np.hstack([starts, np.maximum(end - LATEST, first)]), end)
        ends = np.hstack([first, end - 1]).clip(0, len(self.time) - 1)
        with np.errstate(invalid="ignore", over="ignore"):
            since = (now - self.time[ends] if len(self.time) else ends) / self.unit
            whole, latest = sums[:, :1], sums[:, starts.shape[1] :]
            parts = [
                end - starts,
                self._distinct[end] - self._distinct[starts],
                np.where((end > first) & np.isfinite(since), since, np.nan),
                *sums[:, : starts.shape[1], 0].swapaxes(0, 1),
                *(of[:, 0] / of[:, 1] for of in (*latest.swapaxes(0, 1), whole[:, 0])),
            ]
            return np.concatenate(parts, axis=1, dtype=np.float32, casting="unsafe")
