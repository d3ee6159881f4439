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

_NONE = np.empty(0, bool)


@dataclass(frozen=True)
class Windows:
    """How far back the statistics look. A run stores these, so new defaults never change it."""

    lengths: tuple[float, ...] = (0.25, 1.0, 3.0, 12.0)  # Of counts and sums, in units of time.
    latest: tuple[int, ...] = (1, 3, 10, 30)  # Of means, in events.
    ranks: tuple[int, ...] = ()  # Those of `latest` whose oldest event gives its age.
    day: float = 0.0  # The length of a day on the clock, for counting active days. 0 counts none.

    def __post_init__(self) -> None:
        for sizes in (self.lengths, self.latest):  # The kernels rely on it.
            if not all(a < b for a, b in pairwise((0, *sizes))):
                raise ValueError(f"windows must be above zero and ascend: {sizes}")
        if not set(self.ranks) <= set(self.latest):
            raise ValueError(f"the ranks {self.ranks} must be among {self.latest}")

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
            *(
                ColumnRecord("active days", path, window, group="counts")
                for window in (windows if self.day else ())
            ),
            *(
                ColumnRecord(
                    f"time since the {_nth(n)} latest", path, group="gaps", is_duration=True
                )
                for n in self.ranks
            ),
        ]


def _nth(n: int) -> str:
    return f"{n}{'th' if n // 10 % 10 == 1 else {1: 'st', 2: 'nd', 3: 'rd'}.get(n % 10, 'th')}"


class Tally(NamedTuple):
    """What statistics are made from. The first window holds all events."""

    counts: np.ndarray  # [queries, windows]
    distinct: np.ndarray  # [queries, windows], of times
    days: np.ndarray  # [queries, windows or none], with an event
    firsts: np.ndarray  # [queries, 1 + latest], the first time of all events and of the latest
    last: np.ndarray  # [queries], the last time. Times are NaN without events.
    sums: np.ndarray  # [queries, windows + latest, 2, columns]: of the values, and their number

    def plus(self, other: "Tally") -> "Tally":
        merges = np.add, np.add, np.add, np.fmin, np.fmax, np.add
        return Tally(*(merge(a, b) for merge, a, b in zip(merges, self, other, strict=True)))


class Events:
    """Groups of events, each in order of time: those of group g are `ptr[g]` to `ptr[g + 1]`.

    A query costs a few binary searches and block sums, however many events its group has.
    `repeats` flags the events whose time is counted elsewhere, and then those whose day is.
    """

    def __init__(
        self,
        ptr: np.ndarray,
        time: np.ndarray,
        columns: EventColumns,
        unit: float,
        windows: Windows,
        repeats: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.ptr, self.time, self.unit = ptr, time, unit
        self.ages, self.latest = np.array(windows.lengths) * unit, np.array([windows.latest], int)
        self._blocks = block_sums(columns)
        self._day, ranks = float(windows.day), windows.ranks
        self._ranks = np.array([(n, 1 + windows.latest.index(n)) for n in ranks], int).reshape(
            -1, 2
        )
        of_time, of_day = repeats or (_NONE, _NONE)
        self._distinct = self._days = tallies.count_firsts(ptr, time, 0.0, of_time)
        if self._day:
            self._days = tallies.count_firsts(ptr, time, self._day, of_day)

    def span_of(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A group past the last is that of a new node, and is empty."""
        return self.ptr.take(groups, mode="clip"), self.ptr.take(groups + 1, mode="clip")

    def have_begun(self, groups: np.ndarray, now: np.ndarray) -> np.ndarray:
        """Whether each group has an event up to its `now`."""
        first = self.ptr[groups]
        return (
            first_after(self.time, now, first, np.minimum(first + 1, self.ptr[groups + 1])) > first
        )

    def __call__(self, groups: np.ndarray, now: np.ndarray) -> np.ndarray:
        """As `statistics`, of the events up to and including `now`."""
        return self.statistics(self.tally(*self.span_of(groups), now, self.latest), now)

    def statistics(self, tally: Tally, now: np.ndarray) -> np.ndarray:
        """float32 `[queries, statistics]`. What no event defines is NaN."""
        now = np.require(now, np.float64, ["C", "W"])
        return tallies.statistics(*tally, now, float(self.unit), self._ranks)

    def tally(
        self, first: np.ndarray, stop: np.ndarray, now: np.ndarray, latest: np.ndarray
    ) -> Tally:
        """Of the events from `first` to `stop`. `latest` says how many events each mean takes: a
        row for each query, or one for all."""
        events = self.time, self._distinct, self._days, self._day, self._blocks
        return Tally(*tallies.tally(*events, (first, stop), now, self.ages, latest))
