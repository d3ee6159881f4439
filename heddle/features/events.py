"""Exact statistics of lists of timed events, as of any time. docs/forecasts.md lists them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from heddle.data.graph import Relation
from heddle.features.provider import ColumnRecord
from heddle.ops.cpu import tallies
from heddle.ops.cpu.ranges import EventColumns, block_sums, first_after
from heddle.ops.cpu.sampling import offsets


@dataclass(frozen=True)
class Windows:
    """How far back the statistics look. A run stores these, so new defaults never change it."""

    lengths: tuple[float, ...] = (0.25, 1.0, 3.0, 12.0)  # Of counts and sums, in units of time.
    latest: tuple[int, ...] = (1, 3, 10, 30)  # Of means, in events.

    def __post_init__(self) -> None:
        for sizes in (self.lengths, self.latest):  # The kernels rely on it.
            if not all(a < b for a, b in pairwise((0, *sizes))):
                raise ValueError(f"windows must be above zero and ascend: {sizes}")

    def columns(
        self, sources: Sequence[str], path: tuple[Relation, ...] = ()
    ) -> list[ColumnRecord]:
        """What `Events` gives for events with these columns, in its order."""
        windows, ages = (None, *self.lengths), "time since the first and last"
        means = ["latest" if n == 1 else f"mean of the last {n}" for n in self.latest] + ["mean"]
        return [
            *(
                ColumnRecord(statistic, path, window, group="counts")
                for statistic in ("count", "distinct times")
                for window in windows
            ),
            *(
                ColumnRecord(f"time since the {end}", path, group=ages, is_duration=True)
                for end in ("first", "last")
            ),
            *(
                ColumnRecord("sum", path, window, (source,), "sums and means")
                for window in windows
                for source in sources
            ),
            *(
                ColumnRecord(mean, path, None, (source,), "sums and means", centred=True)
                for mean in means
                for source in sources
            ),
        ]


class Tally(NamedTuple):
    """What statistics are made from. The first window holds all events."""

    counts: np.ndarray  # [queries, windows]
    distinct: np.ndarray  # [queries, windows], of times
    ends: np.ndarray  # [queries, 2], the first and the last time; NaN without events
    sums: np.ndarray  # [queries, windows + latest, 2, columns]: of the values, and their number

    def plus(self, other: "Tally") -> "Tally":
        first, last = np.fmin(self.ends, other.ends)[:, 0], np.fmax(self.ends, other.ends)[:, 1]
        counts, distinct = self.counts + other.counts, self.distinct + other.distinct
        return Tally(counts, distinct, np.stack([first, last], axis=1), self.sums + other.sums)

    def statistics(self, now: np.ndarray, unit: float) -> np.ndarray:
        """float32 `[queries, statistics]`. What no event defines is NaN."""
        return tallies.statistics(*self, np.require(now, np.float64, ["C", "W"]), float(unit))


class Events:
    """Groups of events, each in order of time: those of group g are `ptr[g]` to `ptr[g + 1]`.

    A query costs a few binary searches and block sums, however many events its group has.
    `repeats` flags the events whose time is counted elsewhere.
    """

    def __init__(
        self,
        ptr: np.ndarray,
        time: np.ndarray,
        columns: EventColumns,
        unit: float,
        windows: Windows,
        repeats: np.ndarray | None = None,
    ) -> None:
        self.ptr, self.time, self.unit = ptr, time, unit
        self.ages, self.latest = np.array(windows.lengths) * unit, np.array([windows.latest], int)
        self._blocks = block_sums(columns)
        is_new = np.ones(len(time) + 1, bool)
        is_new[1:-1] = time[1:] != time[:-1]
        is_new[ptr] = True
        self._distinct = offsets(is_new[:-1] if repeats is None else is_new[:-1] & ~repeats)

    def have_begun(self, groups: np.ndarray, now: np.ndarray) -> np.ndarray:
        """Whether each group has an event up to its `now`."""
        first = self.ptr[groups]
        return (
            first_after(self.time, now, first, np.minimum(first + 1, self.ptr[groups + 1])) > first
        )

    def __call__(self, groups: np.ndarray, now: np.ndarray) -> np.ndarray:
        """As `Tally.statistics`, of the events up to and including `now`."""
        tally = self.tally(self.ptr[groups], self.ptr[groups + 1], now, self.latest)
        return tally.statistics(now, self.unit)

    def tally(
        self, first: np.ndarray, stop: np.ndarray, now: np.ndarray, latest: np.ndarray
    ) -> Tally:
        """Of the events from `first` to `stop`. `latest` says how many events each mean takes: a
        row for each query, or one for all."""
        events = self.time, self._distinct, self._blocks
        return Tally(*tallies.tally(*events, (first, stop), now, self.ages, latest))
