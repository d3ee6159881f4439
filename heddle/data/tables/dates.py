"""Cells as points in time: seconds since 1970. A time without a zone is taken as UTC."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.data.tables.engine import select
from heddle.data.tables.numbers import blank_invalid
from heddle.data.tables.table import Table, as_mask
from heddle.data.tables.values import codes, floats, shown, text, without_missing_marks

_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_ZONED = (" %H:%M:%S %z", " %H:%M:%S%z", " %H:%M%z")
_NAMED = ("%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y")
_DAY = 86_400


def dates(table: Table, column: str, invalid_is_missing: bool = False) -> tuple[np.ndarray, int]:
    """float64 seconds with NaN for a missing date, and how many invalid cells became missing."""
    cells = table.columns[column]
    if pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type):
        micros = cells.cast(pa.timestamp("us", getattr(cells.type, "tz", None)), safe=False)
        return floats(micros.cast(pa.int64())) / 1e6, 0
    cells = without_missing_marks(text(table, column))
    spellings = pc.unique(cells).drop_null()
    position = codes(cells, spellings)
    values = np.append(_parse(table, column, spellings, position), np.nan)[position]
    invalid = as_mask(cells.is_valid()) & ~np.isfinite(values)
    problem = "is not a date"
    fix = (
        'give the spelling beside `file`, such as `date_format: "%d.%m.%Y"`. '
        "A feature also takes `{type: date, invalid: missing}`."
    )
    return blank_invalid(
        table, column, values, invalid, None if invalid_is_missing else (problem, fix)
    )


def _parse(table: Table, column: str, spellings: pa.Array, position: np.ndarray) -> np.ndarray:
    import duckdb

    if table.source.date_format:
        try:
            values = _by_formats(spellings, [table.source.date_format])
        except duckdb.Error as error:
            raise table.column_error(column, f"`date_format` is not valid: {error}") from error
        return np.where(np.isnan(values), unambiguous_dates(spellings), values)
    values = unambiguous_dates(spellings)
    rest = np.flatnonzero(np.isnan(values))
    if len(rest) == 0:
        return values
    loose = _loosened(spellings.take(rest))
    day_first, month_first = (
        _by_formats(loose, _with_clocks([f"{order} %y", f"{order} %Y"]))
        for order in ("%d %m", "%m %d")
    )
    order = table.source.date_order
    if order is None:
        fits = np.isfinite(day_first).sum() - np.isfinite(month_first).sum()
        differs = np.isfinite(day_first) & np.isfinite(month_first) & (day_first != month_first)
        if fits == 0 and differs.any():
            spelling = rest[differs.argmax()]
            raise table.error(
                int((position == spelling).argmax()),
                column,
                f"in {shown(spellings[spelling])} either the day or the month could come first. "
                "Set `date_order: day_first` or `date_order: month_first` beside `file`.",
            )
        order = "day_first" if fits >= 0 else "month_first"
    values[rest] = day_first if order == "day_first" else month_first
    return values


def unambiguous_dates(spellings: pa.Array) -> np.ndarray:
    """ISO dates, dates with the month's name, and numbers; NaN for anything else."""
    parsed = select(
        r"CASE WHEN regexp_matches(cell, '^\d{4}[-/]') "
        r"THEN epoch(try_cast(cell AS TIMESTAMPTZ)) END, "
        r"CASE WHEN regexp_matches(cell, '^-?\d+(\.\d*)?$') THEN cell::DOUBLE END",
        spellings,
    )
    values, plain = floats(parsed[0]), floats(parsed[1])
    values = np.where(np.isnan(plain), values, calendar_numbers(plain))
    rest = np.flatnonzero(np.isnan(values) & np.isnan(plain))
    if len(rest):
        loose = _loosened(spellings.take(rest))
        year_first = pc.match_substring_regex(loose, r"^\d{4} ")
        values[rest] = np.where(
            as_mask(year_first),
            _by_formats(loose, [*_with_clocks(["%Y %m %d", "%Y %b %d"]), "%Y %m"]),
            _by_formats(loose, _with_clocks(list(_NAMED))),
        )
    return values


def calendar_numbers(values: np.ndarray) -> np.ndarray:
    """By the column's range: years, spreadsheet days, YYYYMMDD, or Unix time in s, ms, µs or ns."""
    present = values[np.isfinite(values)]
    if len(present) == 0:
        return values
    low, high = present.min(), present.max()
    if low >= 1000 and high < 3000:
        values = values * 10_000 + 101
    elif low >= 3000 and high < 100_000:
        return (values - 25_569) * _DAY
    elif low < 10_000_101 or high > 29_991_231:
        unit = next((u for u in (1, 1e3, 1e6) if np.abs(present).max() / u < 1e11), 1e9)
        return values / unit
    digits = pa.array(values, from_pandas=True).cast(pa.int64(), safe=False).cast(pa.string())
    return _by_formats(digits, ["%Y%m%d"])


def _loosened(spellings: pa.Array) -> pa.Array:
    """Without the weekday, and with one space for each of the marks between a date's parts."""
    for pattern, replacement in (
        (r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", ""),
        (r"(?i)(\d)(st|nd|rd|th)\b", r"\1"),
        (r"(?i)\bsept\b", "Sep"),
        (r"(?i) ?(utc|gmt|z)$", ""),
        (r"^(\w+)[-/. ]+(\w+)[-/., ]+(\d+)(?:[,T ]+(?:at )?|\.?$)", r"\1 \2 \3 "),
        (r"^(\w+)[-/.](\w+)$", r"\1 \2"),
        (r"(?i)[\s\x{202f}\x{a0}]*([ap])\.?m\.?$", r" \1M"),
    ):
        spellings = pc.replace_substring_regex(spellings, pattern, replacement)
    return pc.utf8_trim_whitespace(spellings)


def _with_clocks(days: list[str]) -> list[str]:
    return [day + clock for day in days for clock in (*_CLOCKS, *_ZONED)]


def _by_formats(spellings: pa.Array, formats: list[str]) -> np.ndarray:
    return floats(select("epoch(try_strptime(cell, $formats))", spellings, formats=formats)[0])
