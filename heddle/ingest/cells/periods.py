"""Times that name a whole day, month or year, and when that period ends."""

import numpy as np

from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.cells.zones import to_local, to_utc
from heddle.runtime import pieces

PERIODS = ("day", "month", "year")
_UNITS = {"day": "datetime64[D]", "month": "datetime64[M]", "year": "datetime64[Y]"}


def period_of(time: np.ndarray, clock: Clock) -> str | None:
    """What a column's rows are dated by, or None if they have times of day.

    A column may mix dates with times. Its midnights are taken as days if they are more than twice
    as common as any other time of day, which those of hourly readings are not.
    """
    if not (clock.is_calendar and len(time := pieces.take(time, np.isfinite(time)))):
        return None
    written = {column["period"] for column in clock.state["columns"]}
    for period in ("year", "month"):
        if period in written and starts_period(time, period).all():
            return period
    parts = [time[span] for span in pieces.spans(len(time))]
    if not any((part % DAY).any() for part in parts):
        return "day"
    seconds = (np.ceil(to_local(part, clock.zone) % DAY).astype(np.int64) for part in parts)
    counts = np.sum([np.bincount(part, minlength=DAY + 1) for part in seconds], axis=0)
    return "day" if counts[0] > 2 * counts[1:].max() else None


def starts_period(time: np.ndarray, period: str) -> np.ndarray:
    return pieces.rowwise(lambda part: _shifted(part, period, 0) == part, time)


def period_ends(time: np.ndarray, period: str, zone: str | None) -> np.ndarray:
    """For each time that starts a period, that period's last second in `zone`. The others stay.

    A date alone is held as its midnight in UTC, but one among local times as the local midnight.
    """

    def ends_of(part: np.ndarray) -> np.ndarray:
        local = np.where(starts_period(part, period), part, to_local(part, zone))
        ends = to_utc(_shifted(local, period, 1) - 1, zone)
        return np.where(starts_period(local, period), ends, part)

    return pieces.rowwise(ends_of, time)


def _shifted(time: np.ndarray, period: str, steps: int) -> np.ndarray:
    seconds = np.where(np.isfinite(time), time, 0).astype(np.int64).astype("datetime64[s]")
    return (seconds.astype(_UNITS[period]) + steps).astype("datetime64[s]").astype(np.float64)
