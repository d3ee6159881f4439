"""Times that name a whole day, month or year, and when that period ends."""

import numpy as np

from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.cells.zones import to_local, to_utc

PERIODS = ("day", "month", "year")
_UNITS = {"day": "datetime64[D]", "month": "datetime64[M]", "year": "datetime64[Y]"}


def period_of(time: np.ndarray, clock: Clock) -> str | None:
    """What a column's rows are dated by, or None if they have times of day.

    A column may mix dates with times. Its midnights are taken as days if they are more than twice
    as common as any other time of day, which those of hourly readings are not.
    """
    if not (clock.is_calendar and len(time := time[np.isfinite(time)])):
        return None
    written = {column["period"] for column in clock.state["columns"]}
    for period in ("year", "month"):
        if period in written and starts_period(time, period).all():
            return period
    if not (time % DAY).any():
        return "day"
    counts = np.bincount(np.ceil(to_local(time, clock.zone) % DAY).astype(np.int64), minlength=2)
    return "day" if counts[0] > 2 * counts[1:].max() else None


def starts_period(time: np.ndarray, period: str) -> np.ndarray:
    return _shifted(time, period, 0) == time


def period_ends(time: np.ndarray, period: str, zone: str | None) -> np.ndarray:
    """For each time that starts a period, that period's last second in `zone`. The others stay.

    A date alone is held as its midnight in UTC, but one among local times as the local midnight.
    """
    local = np.where(starts_period(time, period), time, to_local(time, zone))
    ends = to_utc(_shifted(local, period, 1) - 1, zone)
    return np.where(starts_period(local, period), ends, time)


def _shifted(time: np.ndarray, period: str, steps: int) -> np.ndarray:
    seconds = np.where(np.isfinite(time), time, 0).astype(np.int64).astype("datetime64[s]")
    return (seconds.astype(_UNITS[period]) + steps).astype("datetime64[s]").astype(np.float64)
