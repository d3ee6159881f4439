"""Round lengths of time, and how to spell them."""

import numpy as np

from heddle.ingest.cells.time_units import DAY

_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": DAY, "year": 365 * DAY}
_ROUND_COUNTS = {
    "second": (1, 2, 5, 10, 30),
    "minute": (1, 2, 5, 10, 15, 30),
    "hour": (1, 2, 3, 6, 12),
    "day": (1, 2, 3, 7, 14, 21, 30, 60, 90, 180, 270),
    "year": (1, 2, 3, 5, 10, 20, 50, 100),
}
_ROUND = np.array([n * _UNITS[unit] for unit, counts in _ROUND_COUNTS.items() for n in counts])


def round_duration(length: float, is_calendar: bool) -> float:
    """The nearest by ratio, such as 6 hours or 90 days. Plain numbers become 1, 2, 5, 10, 20..."""
    choices = _ROUND
    if not is_calendar or length < 1:
        choices = np.array([1, 2, 5, 10]) * 10.0 ** np.floor(np.log10(length))
    return float(choices[np.abs(np.log(choices / length)).argmin()])


def duration_text(length: float, is_calendar: bool) -> str:
    """Such as `90 days` or `1.5 hours`. Only whole years are spelt as years."""
    if not (is_calendar and np.isfinite(length)):
        return f"{length:g}"
    units = [unit for unit, size in _UNITS.items() if size <= max(1, round(abs(length), 3))]
    if units[-1] == "year" and round(length) % _UNITS["year"]:
        units.pop()
    count = f"{round(length / _UNITS[units[-1]], 2):g}"
    return f"{count} {units[-1]}{'s' * (count != '1')}"
