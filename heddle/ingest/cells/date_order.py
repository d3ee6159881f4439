"""Which part of a date such as 24/08/27 is the day, which the month, and which the year."""

from collections.abc import Mapping

import numpy as np

from heddle.ingest.cells.time_units import DAY

PATTERNS = {
    "day_first": ("%d %m %y", "%d %m %Y"),
    "month_first": ("%m %d %y", "%m %d %Y"),
    "year_first": ("%y %m %d",),
}


def possible_orders(read: Mapping[str, np.ndarray]) -> list[str]:
    """The orders that a column leaves open. `read` has its seconds in each order, or NaN."""
    most = max(np.isfinite(times).sum() for times in read.values())
    orders = [order for order, times in read.items() if np.isfinite(times).sum() == most]
    if "year_first" not in orders or len(orders) == 1:
        return orders
    days = {order: np.unique(read[order][np.isfinite(read[order])] // DAY) for order in orders}
    by_year = days.pop("year_first")
    if len(by_year) < 3:  # Too few to tell, and the year far more often comes last.
        return list(days)
    if all(_is_likelier(by_year, other) for other in days.values()):
        return ["year_first"]
    return list(days) if any(_is_likelier(other, by_year) for other in days.values()) else orders


def _is_likelier(days: np.ndarray, other: np.ndarray) -> bool:
    """Whether the dates `days` are plainly the better of two readings.

    Swapping days and years scatters dates into clumps that lie far apart, or leaves the ends of
    all months empty.
    """
    if len(days) >= 100 and _last_day_of_month(days) >= 30 and _last_day_of_month(other) <= 28:
        return True
    gaps, others = np.diff(days), np.diff(other)
    if not (len(gaps) and len(others)):
        return False
    # The mean length of the gap in which a random moment lies.
    wait, other_wait = ((lengths**2).sum() / lengths.sum() for lengths in (gaps, others))
    return bool(3 * wait < other_wait and np.median(gaps) <= np.median(others))


def _last_day_of_month(days: np.ndarray) -> int:
    dates = days.astype(np.int64).astype("datetime64[D]")
    return int((dates - dates.astype("datetime64[M]")).astype(np.int64).max()) + 1
