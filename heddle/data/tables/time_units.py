"""Numbers that stand for dates: what they count, and their seconds since 1970."""

import numpy as np

DAY = 86_400
# What exports write where they have no date. These have no say in a column's unit.
PLACEHOLDERS = (0, -1, 9999, 999_912, 99_991_231, 99_991_231_235_959)
_PER_SECOND = {"unix_s": 1, "unix_ms": 1e3, "unix_us": 1e6, "unix_ns": 1e9}
_DIGITS = {
    "years": 4, "yyyymm": 6, "yyyymmdd": 8,
    "yyyymmddhh": 10, "yyyymmddhhmm": 12, "yyyymmddhhmmss": 14,
}  # fmt: skip
# The numbers by which a unit is recognised. Unix time takes the rest.
_RANGES = {
    "years": (1000, 3000),
    "spreadsheet_days": (3000, 100_000),
    "yyyymm": (1800e2, 2200e2),
    "yyyymmdd": (1000e4, 3000e4),
    "yyyymmddhh": (1900e6, 2100e6),
    "yyyymmddhhmm": (1900e8, 2100e8),
    "yyyymmddhhmmss": (1000e10, 3000e10),
}
_YEAR_1, _YEAR_10000 = -62_135_596_800, 253_402_300_800
_SPREADSHEET_1970 = 25_569


def seconds(numbers: np.ndarray, unit: str) -> np.ndarray:
    """NaN for a number that is no date of the years 1 to 9999 in this unit."""
    with np.errstate(over="ignore"):
        if unit in _PER_SECOND:
            found = numbers / _PER_SECOND[unit]
        elif unit == "spreadsheet_days":
            found = np.where(numbers >= 1, (numbers - _SPREADSHEET_1970) * DAY, np.nan)
        else:
            found = _from_digits(numbers, _DIGITS[unit])
    found[(found < _YEAR_1) | (found >= _YEAR_10000)] = np.nan
    return found


def _from_digits(numbers: np.ndarray, width: int) -> np.ndarray:
    whole = (numbers >= 10 ** (width - 4)) & (numbers < 10**width) & (numbers == np.floor(numbers))
    distinct, position = np.unique(numbers[whole], return_inverse=True)
    stamp = distinct.astype(np.int64) * 10 ** (14 - width) + 101_000_000 % 10 ** (14 - width)
    month, day, hour, minute, second = (stamp // 10**place % 100 for place in (8, 6, 4, 2, 0))
    months = ((stamp // 10**10 - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    real = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    real &= (hour < 24) & (minute < 60) & (second < 60)
    found = np.full(len(numbers), np.nan)
    exact = days.astype(np.int64) * DAY + hour * 3600 + minute * 60 + second
    found[whole] = np.where(real, exact, np.nan)[position]
    return found


def infer_unit(numbers: np.ndarray) -> str | None:
    """The unit that at least half of the numbers fit. None for small numbers that fit none."""
    votes = numbers[np.isfinite(numbers) & ~np.isin(numbers, PLACEHOLDERS)]
    if len(votes) == 0:
        return "yyyymmdd" if 99_991_231 in numbers else None
    for unit, (low, high) in _RANGES.items():
        inside = votes[(votes >= low) & (votes < high)]
        if 2 * len(inside) < len(votes):
            continue
        share = np.isfinite(seconds(inside, unit)).sum() / len(votes)
        # Counters such as block numbers pass through 18000101, so old dates must all be real.
        if share >= (1 if unit == "yyyymmdd" and inside.max() < 1900e4 else 0.5):
            return unit
    typical = float(np.median(np.abs(votes)))
    return _unix_unit(typical) if typical >= 1e8 else None


def unit_by_extremes(numbers: np.ndarray) -> str:
    """The unit that the runs of checkpoint format 1 were trained with."""
    low, high = np.nanmin(numbers), np.nanmax(numbers)
    for unit in ("years", "spreadsheet_days", "yyyymmdd"):
        if _RANGES[unit][0] <= low and high < _RANGES[unit][1]:
            return unit
    return _unix_unit(max(-low, high))


def _unix_unit(size: float) -> str:
    return next((unit for unit, rate in _PER_SECOND.items() if size / rate < 1e11), "unix_ns")


def reaches_1970(numbers: np.ndarray, unit: str) -> bool:
    """Whether a column of Unix times has dates around 1970, so that small numbers belong in it."""
    if unit not in _PER_SECOND:
        return False
    size = np.abs(numbers) / _PER_SECOND[unit]
    return bool(((size >= 3e7) & (size < 5e8)).any() or not (size >= 3e7).any())


def strays(numbers: np.ndarray, unit: str) -> np.ndarray:
    """Numbers that an inferred unit could read, but that are far likelier to be in another."""
    if unit in _PER_SECOND:
        size = np.abs(numbers)
        return (size >= 1000) & (size < 3e7 * _PER_SECOND[unit])
    if unit == "spreadsheet_days":  # 2,958,465 is the last day of 9999.
        return (numbers < 3000) | ((numbers >= 100_000) & (numbers != 2_958_465))
    return numbers < 10 ** (_DIGITS[unit] - 1)
