"""The dates and durations under `predict`, on the graph's clock, and when a label is known."""

from collections.abc import Callable

import numpy as np

from heddle.data.dataset import SplitRule
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.spec.spec import TimeSplit
from heddle.ingest.tables.entries import Entries
from heddle.runtime.errors import HeddleError


def known_at(time: np.ndarray, horizon: float | None) -> np.ndarray:
    """When each label is known: as its window ends, or else just after its example's time."""
    return np.maximum(np.nextafter(time, np.inf), time + (horizon or 0))


def duration(entries: Entries, key: str) -> float | None:
    return _on_clock(entries, key, entries.clock.duration, getattr(entries.predict, key))


def split_rule(entries: Entries) -> SplitRule:
    """The rule of a split by time; else the default one."""
    if not isinstance(split := entries.predict and entries.predict.split, TimeSplit):
        return SplitRule()
    valid = _on_clock(entries, "split.valid", entries.clock.moment, split.valid)
    test = _on_clock(entries, "split.test", entries.clock.moment, split.test)
    if valid is not None and test is not None and valid >= test:
        raise entries.error("predict.split", "`valid` must be earlier than `test`.")
    return SplitRule("time", bool(split.per), valid, test)


def last_window(entries: Entries, last: float, horizon: float) -> float:
    """When the data's last whole window begins. A window of whole days begins at midnight."""
    in_days = entries.clock.is_calendar and horizon % DAY == 0
    return float((last - horizon) // DAY * DAY if in_days else last - horizon)


def show(entries: Entries, time: float) -> str:
    shown = entries.clock.show(np.array([time])).cast("string")[0].as_py() or "the start"
    return shown.removesuffix(".000000").removesuffix(" 00:00:00")


def _on_clock(
    entries: Entries, key: str, read: Callable[[str], float], text: str | None
) -> float | None:
    try:
        return None if text is None else read(text)
    except HeddleError as error:
        raise entries.error(f"predict.{key}", str(error)) from error
