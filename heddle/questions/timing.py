"""The dates and durations under `predict`, on the graph's clock, and when a label is known."""

import re
from collections.abc import Callable

import numpy as np

from heddle.data.dataset import SplitRule
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.spec.spec import PredictSpec, TimeSplit
from heddle.ingest.tables.entries import Entries
from heddle.runtime.errors import HeddleError


def known_at(time: np.ndarray, horizon: float | None) -> np.ndarray:
    """When each label is known: as its window ends, or else just after its example's time."""
    return np.maximum(np.nextafter(time, np.inf), time + (horizon or 0))


def duration(entries: Entries, key: str) -> float | None:
    return _on_clock(entries, key, entries.clock.duration, getattr(entries.predict, key))


def label_horizon(entries: Entries, predict: PredictSpec) -> float | None:
    """How long after its example a label is known. None if that is at once, or has no time."""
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
    return duration(entries, "horizon")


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
