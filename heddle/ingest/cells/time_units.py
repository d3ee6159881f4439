"""Numbers that stand for dates: what they count, and their seconds since 1970."""

import numpy as np
import pyarrow as pa

from heddle.ingest.cells.engine import select
from heddle.ingest.cells.values import floats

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
    whole = (numbers >= 10 ** (width - 1)) & (numbers < 10**width) & (numbers == np.floor(numbers))
    digits = pa.array(numbers[whole].astype(np.int64)).dictionary_encode()
    parsed = by_formats(digits.dictionary.cast(pa.string()), ["%Y%m%d%H%M%S"[: width - 2]])
    found = np.full(len(numbers), np.nan)
    found[whole] = parsed[digits.indices.to_numpy()]
    return found


def by_formats(spellings: pa.Array, formats: list[str]) -> np.ndarray:
    """Seconds by the first `strptime` pattern that fits, or NaN."""
    return floats(select("epoch(try_strptime(cell, $formats))", spellings, formats=formats)[0])


def infer_unit(numbers: np.ndarray) -> str | None:
    """The unit that at least half of the numbers fit. None for small numbers that fit none."""
    votes = numbers[np.isfinite(numbers) & ~np.isin(numbers, PLACEHOLDERS)]
    if len(votes) == 0:
        return "yyyymmdd" if 99_991_231 in numbers else None
    least, most = votes.min(), votes.max()
    for unit, (low, high) in _RANGES.items():
        if most < low or least >= high:
            continue
        inside = votes[(votes >= low) & (votes < high)]
        if 2 * len(inside) < len(votes):
            continue
        share = np.isfinite(seconds(inside, unit)).sum() / len(votes)
        # Counters such as block numbers pass through 18000101, so old dates must all be real.
        if share >= (1 if unit == "yyyymmdd" and inside.max() < 1900e4 else 0.5):
            return unit
    alike = least >= 1e8 and _unix_unit(least) == _unix_unit(most)
    typical = least if alike else float(np.median(np.abs(votes).clip(max=1e300)))
    return _unix_unit(typical) if typical >= 1e8 else None


def unit_by_extremes(numbers: np.ndarray) -> str:
    """The unit whose range holds all the numbers."""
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
    return np.zeros(len(numbers), bool)


def end_with_years(numbers: np.ndarray) -> bool:
    """Whether these are dates such as 25032024, whose order as numbers means nothing."""
    if not ((numbers > 1e6) & (numbers < 32e6)).all():
        return False
    first, second, year = numbers // 10**6, numbers // 10**4 % 100, numbers % 10**4
    fit = (second >= 1) & (second <= 31) & (np.minimum(first, second) <= 12)
    return bool((fit & (year >= 1900) & (year <= 2100)).all() and np.ptp(numbers // 10**4) > 0)
