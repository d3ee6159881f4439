"""Evidence that a column was written after the time at which it would be read.

Training stops on it (questions/audits.py), and `heddle-init` leaves such columns out. A column is
an array with a value for each row: floats for amounts and dates, with NaN for an empty cell, or
integers that number categories.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations, islice

import numpy as np

from heddle.ingest.cells.time_units import DAY

Arrays = Mapping[str, np.ndarray]

_SAMPLE, _MOST_LINKED_ROWS = 3000, 300_000
_FEWEST = 20  # Rows that must bear a finding out.
_OFTEN = 0.05
# The shares of its variation that a column may leave unexplained, and still settle another.
_OF_CLASSES, _OF_AMOUNTS = 0.1, 0.02
_MOST_PAIRED, _MOST_VALUES = 12, 8
_CENT = 0.0051
_LAST_DAYS = (7, 30, 90, 365)


def share_of_late_dates(
    dates: np.ndarray, since: np.ndarray, asked: np.ndarray | None = None
) -> float:
    """The share of the dates that lie after their row can first be read, or 0 if that is rare.

    `since` has those times, and `asked` the sorted times of the examples, if they are known. A date
    that has always passed by the next of those does no harm.
    """
    filled = np.isfinite(dates) & np.isfinite(since)
    dates, since = dates[filled], since[filled]
    late = seen = dates > _whole_days(since)
    if asked is not None:
        seen = late & (np.append(asked, np.inf)[asked.searchsorted(since)] < dates)
    return float(late.mean()) if seen.sum() >= 5 and late.mean() > _OFTEN else 0.0


def giveaways(columns: Arrays, label: np.ndarray) -> list[tuple[str, ...]]:
    """The columns that alone give the label away almost perfectly, and the pairs that do so by
    their difference, sum, product or ratio.

    The rows must be in the order of their times, and no two may be about the same node.
    """
    rows = _balanced_sample(label)
    target = _Target(label[rows])
    most = _OF_AMOUNTS if target.is_amount else _OF_CLASSES

    def settles(cells: np.ndarray) -> bool:
        return target.unexplained(_nearest(cells)) <= most

    found: list[tuple[str, ...]] = [(name,) for name in columns if settles(columns[name][rows])]
    rest = {n: c[rows] for n, c in columns.items() if _is_amount(c) and (n,) not in found}
    with np.errstate(all="ignore"):
        for (first, a), (second, b) in combinations(islice(rest.items(), _MOST_PAIRED), 2):
            if any(map(settles, (a - b, a + b, a * b, a / b))):
                found.append((first, second))
    return found


@dataclass(frozen=True)
class LinkedRows:
    """Timed rows that each belong to a row of another table, as orders do to customers."""

    owner: np.ndarray
    time: np.ndarray
    columns: Arrays = field(default_factory=dict)
    is_calendar: bool = True


def summaries(columns: Arrays, since: np.ndarray, linked: LinkedRows) -> dict[str, str]:
    """The columns that follow from a count, sum, mean or recency of linked rows that come after
    `since`, each with a phrase such as "the number of rows".

    An honest column can foretell such a statistic, as a shop's size does its sales. But it then
    fits about as well if half of the later rows are dropped, and a computed column does not.
    """
    random = np.random.default_rng(0)
    sample = random.permutation(len(since))[:_SAMPLE]
    sizes = np.bincount(linked.owner, minlength=len(since))[sample]
    sample = sample[: max(10 * _FEWEST, sizes.cumsum().searchsorted(_MOST_LINKED_ROWS))]
    place = np.full(len(since), -1)
    place[sample] = np.arange(len(sample))
    rows = np.flatnonzero((place >= 0)[linked.owner] & np.isfinite(linked.time))
    since = _whole_days(since) if linked.is_calendar else since
    later = linked.time[rows] > since[linked.owner[rows]]
    if later.sum() < _FEWEST:
        return {}
    cells = {name: column[rows] for name, column in linked.columns.items()}
    chosen = LinkedRows(place[linked.owner[rows]], linked.time[rows], cells, linked.is_calendar)
    kept, end = ~later | (random.random(len(rows)) < 0.5), np.nanmax(linked.time)
    targets = {name: _Target(column[sample]) for name, column in columns.items()}
    found: dict[str, str] = {}
    for phrase, (whole, halved) in _statistics(chosen, len(sample), kept, end):
        nearest = _nearest(whole)
        for name, target in targets.items():
            if name not in found and (
                target.equals(whole, halved) or target.follows(nearest, halved)
            ):
                found[name] = phrase
    return found


def _statistics(
    rows: LinkedRows, count: int, kept: np.ndarray, end: float
) -> Iterator[tuple[str, np.ndarray]]:
    """Each statistic's phrase, and its value for each owner over all rows and over the `kept`."""
    owner, time = rows.owner, rows.time

    def total(cells: np.ndarray, among: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(owner, c, count) for c in (cells, cells * among)])

    def halving(among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The time of each owner's first row, and the kept rows with those added. A value that all
        of an owner's rows share, such as its price, thus survives."""
        first = np.full(count, np.inf)
        np.minimum.at(first, owner[among], time[among])
        return first, kept | (time == first[owner])

    (first, with_first), last = halving(np.isfinite(time)), np.full((2, count), -np.inf)
    np.maximum.at(last[0], owner, time)
    np.maximum.at(last[1], owner[with_first], time[with_first])
    yield "the number of rows", total(np.ones(len(owner)), kept)
    yield "the time of the last row", last
    yield "the time from the first to the last row", last - first
    amounts = {f"'{name}'": cells for name, cells in rows.columns.items() if _is_amount(cells)}
    for (one, a), (other, b) in combinations(list(amounts.items())[:4], 2):
        amounts[f"{one} times {other}"] = a * b
    for name, cells in amounts.items():
        sums, sizes = total(np.nan_to_num(cells), with_first), total(~np.isnan(cells), with_first)
        yield f"the sum of {name}", sums
        yield f"the mean of {name}", sums / np.where(sizes, sizes, np.nan)
    for name, cells in rows.columns.items():
        if not _is_amount(cells):
            kinds, sizes = np.unique(cells, return_counts=True)
            for kind in kinds[np.argsort(-sizes)[:_MOST_VALUES]]:
                counts = total(cells == kind, with_first)
                yield f"the number of rows with one value of '{name}'", counts
    for days in _LAST_DAYS if rows.is_calendar else ():
        recent = time > end - days * DAY
        yield f"the number of rows in the last {days} days", total(recent, kept)
        with_first = halving(recent)[1]
        for name, cells in islice(amounts.items(), 4):
            sums = total(np.nan_to_num(cells) * recent, with_first)
            yield f"the sum of {name} in the last {days} days", sums


class _Target:
    """A column that others may explain. Amounts count by their ranks, so outliers have no say."""

    def __init__(self, cells: np.ndarray) -> None:
        self.cells = cells
        _, codes, sizes = np.unique(cells, return_inverse=True, return_counts=True)
        self.is_amount = _is_amount(cells) and len(sizes) > _MOST_VALUES
        self.values = (sizes.cumsum() - sizes / 2)[codes] if self.is_amount else codes
        self.by_chance = 0.0
        if len(cells) >= 3 * _FEWEST and len(cells) - sizes.max() >= _FEWEST:
            shares = sizes / len(cells)
            self.by_chance = float(2 * self.values.var() if self.is_amount else 1 - shares @ shares)

    def unexplained(self, nearest: np.ndarray) -> float:
        """How much each row differs from its `nearest`, as a share of how much any two rows do."""
        if not self.by_chance:
            return 1.0
        gaps = self.values - self.values[nearest]
        return float(np.mean(gaps**2 if self.is_amount else gaps != 0) / self.by_chance)

    def follows(self, nearest: np.ndarray, halved: np.ndarray) -> bool:
        """Whether it is a function of a statistic, as a segment is of recency."""
        if (left := self.unexplained(nearest)) > _OF_AMOUNTS:
            return False
        by_chance = 10 * left + 0.005 if self.is_amount else 5 * left + 0.1
        return self.unexplained(_nearest(halved)) > by_chance

    def equals(self, whole: np.ndarray, halved: np.ndarray) -> bool:
        """Whether it mostly equals a statistic where later rows matter, and not by chance."""
        matters = np.isfinite(whole) & ~np.isclose(whole, halved, 0, 2 * _CENT)
        if not _is_amount(self.cells) or matters.sum() < _FEWEST:
            return False
        cells, whole = self.cells[matters], whole[matters]
        equal, by_chance = (np.abs(c - whole) < _CENT for c in (cells, np.roll(cells, 1)))
        return equal.sum() - by_chance.sum() >= max(_FEWEST, (~by_chance).sum() / 2)


def _whole_days(time: np.ndarray) -> np.ndarray:
    """Times that are all dates, as the ends of their days: no hour of a day is later than it."""
    return time if (time[np.isfinite(time)] % DAY).any() else time + (DAY - 1)


def _is_amount(cells: np.ndarray) -> bool:
    return cells.dtype.kind == "f"


def _balanced_sample(label: np.ndarray) -> np.ndarray:
    """Some rows in their order. The commonest value is thinned out, so that rare ones count."""
    rows = np.random.default_rng(0).permutation(len(label))
    kinds, sizes = np.unique(label, return_counts=True)
    if len(rows):
        common = label[rows] == kinds[sizes.argmax()]
        rows = rows[~common | (common.cumsum() <= 2 * (~common).sum())]
    return np.sort(np.random.default_rng(0).permutation(rows)[:_SAMPLE])


def _nearest(cells: np.ndarray) -> np.ndarray:
    """For each row, one with the same or the next value. Rows are cut into ten stretches, and an
    odd one is matched with the even ones, so that what holds for only a day explains nothing."""
    cells = np.nan_to_num(cells.astype(np.float64), nan=-np.finfo(np.float64).max / 2)
    nearest, odd = np.arange(len(cells)), np.arange(len(cells)) * 10 // max(len(cells), 1) % 2 == 1
    draws = np.random.default_rng(0).random(len(cells))
    for side in (odd, ~odd) if odd.any() else ():
        others = np.flatnonzero(~side)[cells[~side].argsort(kind="stable")]
        ordered, wanted = cells[others], cells[side]
        above = ordered.searchsorted(wanted).clip(max=len(others) - 1)
        low, high = ordered[(above - 1).clip(min=0)], ordered[above]
        value = np.where(wanted / 2 - low / 2 < high / 2 - wanted / 2, low, high)
        start, stop = ordered.searchsorted(value), ordered.searchsorted(value, "right")
        nearest[side] = others[start + (draws[side] * (stop - start)).astype(np.int64)]
    return nearest
