"""Lengths of time in calendar months, and the arithmetic that all lengths share."""

from typing import Any, Self

import numpy as np

from heddle.ingest.cells.time_units import DAY
from heddle.ingest.cells.zones import to_local, to_utc


class Months(float):
    """As a number this is the months' mean length in seconds, which serves as a scale. Only
    `later` gives the exact time. The months are those of `zone`, or else of UTC."""

    count: int
    zone: str | None

    def __new__(cls, count: int, zone: str | None = None) -> Self:
        months = super().__new__(cls, count * 365.2425 / 12 * DAY)
        months.count, months.zone = count, zone
        return months

    def __getnewargs__(self) -> Any:
        return self.count, self.zone


class Reach(float):
    """From an example to the end of its window: a `gap`, and then a `horizon`."""

    gap: float
    horizon: float

    def __new__(cls, gap: float, horizon: float) -> Self:
        reach = super().__new__(cls, gap + horizon)
        reach.gap, reach.horizon = gap, horizon
        return reach

    def __getnewargs__(self) -> Any:
        return self.gap, self.horizon


def gap_and_horizon(reach: float) -> tuple[float, float]:
    return (reach.gap, reach.horizon) if isinstance(reach, Reach) else (0.0, reach)


def later(time: Any, length: float, steps: Any = 1) -> Any:
    """`time + steps * length`, for numbers or arrays.

    In months, the day and hour stay as they are, except that a month's last day gives a last day.
    """
    if isinstance(length, Reach):  # It is taken once, forwards or back.
        first, second = (length.gap, length.horizon)[::steps]
        return later(later(time, first, steps), second, steps)
    if not isinstance(length, Months):
        return time + steps * length
    time, steps = np.broadcast_arrays(np.asarray(time, np.float64), np.asarray(steps, np.int64))
    finite = np.isfinite(time).ravel()
    local = to_local(np.where(finite, time.ravel(), 0), length.zone)
    month = _month_of(local)
    target = month + steps.ravel() * length.count
    last_day, new_last_day = (_start_of(months + 1) - DAY for months in (month, target))
    day = local // DAY * DAY
    new_day = np.minimum(day - _start_of(month) + _start_of(target), new_last_day)
    moved = np.where(day == last_day, new_last_day, new_day) + (local - day)
    # A sum is rounded to its own precision, which must not carry it into the next month.
    moved = np.minimum(to_utc(moved, length.zone), _just_before(target + 1, length.zone))
    is_start = time.ravel() == _just_before(month + 1, length.zone)
    moved = np.where(is_start, _just_before(target + 1, length.zone), moved)
    return np.where(finite, moved, time.ravel()).reshape(time.shape)[()]


def month_start(time: float, zone: str | None) -> float:
    """When an example is asked about the month of `time`: an instant before that month, so that a
    row at its first midnight is in the window, and not in the past."""
    return float(_just_before(_month_of(to_local(np.array([time + 1e-3]), zone)), zone)[0])


def as_asked(times: np.ndarray, zone: str | None) -> np.ndarray:
    """The times, with each month's first midnight as `month_start` gives it."""
    months = _month_of(to_local(times, zone))
    return np.where(times == to_utc(_start_of(months), zone), _just_before(months, zone), times)


def are_monthly(times: np.ndarray, zone: str | None) -> bool:
    """Whether all fall on the same day of their months, as totals by month do."""
    local = to_local(times[np.isfinite(times)], zone)
    return bool(np.ptp((local - _start_of(_month_of(local))) // DAY) == 0)


def end_of_whole_months(last: float, zone: str | None, monthly: bool) -> float:
    """Of data that runs up to `last`. A month is whole with its last day, or its `monthly` rows."""
    return (
        later(month_start(last, zone), Months(1, zone))
        if monthly
        else month_start(last + DAY, zone)
    )


def _just_before(months: np.ndarray, zone: str | None) -> np.ndarray:
    start = to_utc(_start_of(months), zone)
    return np.minimum(np.nextafter(start, -np.inf), start - 2.0**-22)


def _month_of(local: np.ndarray) -> np.ndarray:
    return np.floor(local).astype(np.int64).astype("datetime64[s]").astype("datetime64[M]")


def _start_of(months: np.ndarray) -> np.ndarray:
    return months.astype("datetime64[s]").astype(np.float64)
