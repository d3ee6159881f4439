"""The dates and durations under `predict`, on the graph's clock, and when a label is known."""

import re
from collections.abc import Callable

import numpy as np

from heddle.data.dataset import SplitRule
from heddle.ingest.cells.dates import date_cells
from heddle.ingest.cells.months import (
    Months,
    Reach,
    are_monthly,
    end_of_whole_months,
    gap_and_horizon,
    later,
    month_start,
)
from heddle.ingest.cells.origin import fold
from heddle.ingest.cells.table import Table
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.spec.computed import with_inputs
from heddle.ingest.spec.spec import AFTER, PredictSpec, TimeSplit, known_column
from heddle.ingest.tables.entries import Entries
from heddle.runtime.errors import HeddleError


def known_at(time: np.ndarray, horizon: float | None) -> np.ndarray:
    """When each label is known: as its window ends, or else just after its example's time."""
    return np.maximum(np.nextafter(time, np.inf), later(time, horizon or 0))


def known_times(entries: Entries, table: Table, column: str) -> np.ndarray:
    """The times in a column that a `known` names. An empty cell gives infinity, for never."""
    filled, times = np.flatnonzero(date_cells(table, column).filled), np.full(len(table), np.inf)
    times[filled] = entries.clock.read(table.take(filled), column)
    return times


def duration(entries: Entries, key: str) -> float | None:
    length = _on_clock(entries, key, entries.clock.duration, getattr(entries.predict, key))
    if not isinstance(length, Months):
        return length
    # The months are those of the rows that are asked about. Dates without hours have no zone.
    columns = entries.readings["columns"].get(entries.readings["question"]["entry"], {})
    times = [reading for reading in columns.values() if "steps" in reading]
    zones = (reading["time_zone"] for reading in times if "has_hours" in reading)
    return Months(length.count, next(zones, None if times else entries.clock.zone))


def step(entries: Entries, horizon: float) -> float:
    """The time from one example of a forecast to the next."""
    horizon = gap_and_horizon(horizon)[1]
    every = duration(entries, "every") or horizon
    if isinstance(horizon, Months) and not isinstance(every, Months):
        problem = "with a `horizon` in months, examples are asked as a month begins."
        raise entries.error("predict.every", f"{problem} Give this in months too, such as 1mo.")
    return every


def end_of_data(entries: Entries, times: np.ndarray, horizon: float) -> float:
    """Up to when rows with these times fill a forecast's windows."""
    last, horizon = float(times.max(initial=-np.inf)), gap_and_horizon(horizon)[1]
    if not (isinstance(horizon, Months) and np.isfinite(last)):
        return last
    months = {"zone": horizon.zone, "monthly": are_monthly(times, horizon.zone)}
    return end_of_whole_months(last, **entries.readings.setdefault("months", months))


def label_horizon(entries: Entries, predict: PredictSpec) -> float | None:
    """How long after its example a label is known. None if that is at once, or has no time.

    With a `gap` it is a `Reach`, so whatever keeps labels from later splits allows for both.
    """
    if predict.time and re.fullmatch(r"(0+\.?0*|\.0+)\s*[a-z]*", predict.horizon or ""):
        return None
    if predict.time and not (predict.horizon or predict.known or keeps_its_split(entries)):
        example = "30d" if entries.clock.is_calendar else "30"
        raise entries.error(
            "predict.horizon",
            "labels with a `time` need this key, or else training and test rows could share an "
            f"outcome. Add `horizon: {example}`, or however long after its time a label is known. "
            "If it is known at once, add `horizon: 0`.",
        )
    horizon, gap = duration(entries, "horizon"), duration(entries, "gap")
    return Reach(gap, horizon) if gap and horizon else horizon


def until_settled(entries: Entries, horizon: float) -> float:
    """From an example to when its label is known. A forecast's waits beyond the `horizon` for the
    columns that it is made from, if their `known` is a delay."""
    delays = [0.0]
    for column, (_, key) in entries.forecast_entries.items():
        entry = entries.spec.entries[key]
        inputs = with_inputs(column, entry.compute)
        late = (f for f in entry.features if f.is_late and fold(f.column) in inputs)
        for known in (str(feature.known) for feature in late):
            if known != AFTER and not known_column(known) and re.search("[1-9]", known):
                try:
                    delays.append(entries.clock.duration(known))
                except HeddleError as error:
                    raise entries.error(key, f"known: {error}") from error
    return Reach(horizon, max(delays)) if max(delays) else horizon


def keeps_its_split(entries: Entries) -> bool:
    """Whether a dishonest split is let pass: a trained model learns nothing from it, and a run with
    the reading `loose_split` must get the split that it began with."""
    return entries.trained or "loose_split" in entries.readings


def split_rule(entries: Entries) -> SplitRule:
    """The rule of a split by time; else the default one."""
    if not isinstance(split := entries.predict and entries.predict.split, TimeSplit):
        return SplitRule()
    valid = _on_clock(entries, "split.valid", entries.clock.moment, split.valid)
    test = _on_clock(entries, "split.test", entries.clock.moment, split.test)
    if months := entries.readings.get("months"):  # A split begins with the month of its date.
        valid, test = (time and month_start(time, months["zone"]) for time in (valid, test))
    if valid is not None and test is not None and valid >= test:
        raise entries.error("predict.split", "`valid` must be earlier than `test`.")
    return SplitRule("time", bool(split.per), valid, test)


def last_window(entries: Entries, last: float, horizon: float) -> float:
    """When the data's last whole window is asked. For one of whole days, that is a midnight."""
    asked, (gap, length) = float(later(last, horizon, -1)), gap_and_horizon(horizon)
    if isinstance(length, Months):
        return month_start(asked, length.zone) if gap else asked
    in_days = entries.clock.is_calendar and length % DAY == 0
    return asked // DAY * DAY if in_days else asked


def show(entries: Entries, time: float) -> str:
    shown = entries.clock.show(np.array([time])).cast("string")[0].as_py() or "the start"
    return shown.replace(".000000", "").removesuffix(" 00:00:00")


def _on_clock(
    entries: Entries, key: str, read: Callable[[str], float], text: str | None
) -> float | None:
    try:
        return None if text is None else read(text)
    except HeddleError as error:
        raise entries.error(f"predict.{key}", str(error)) from error
