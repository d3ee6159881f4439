"""Cells as points in time: seconds since 1970. A time without a zone is taken as UTC.

Arrow and DuckDB parse, from lists of patterns. dateutil would need no lists, but it is many times
slower, and swaps day and month in any cell that does not fit the column's order.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import time_units
from heddle.ingest.cells.engine import select
from heddle.ingest.cells.numbers import NUMBER, blank_invalid, is_number, plain_floats
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.cells.time_units import by_formats
from heddle.ingest.cells.values import Cells, codes, floats, shown, text, without_missing_marks

_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_ZONED = (" %H:%M:%S %z", " %H:%M:%S%z", " %H:%M%z")
_NAMED = ("%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y")
_MONTH = r"^(\d{4}[-/. ]\d\d?|\pL+[-/. ]\d{4})$"


@dataclass(frozen=True)
class DateCells:
    """A column's cells, with NaN where a cell is not of that kind."""

    written: np.ndarray  # The seconds of cells that spell out a date.
    numbers: np.ndarray  # Bare numbers, which need a unit.
    filled: np.ndarray  # bool
    period: str | None = None  # `month` or `year`, where no written date names a day.


def dates(table: Table, column: str, invalid_is_missing: bool = False) -> tuple[np.ndarray, int]:
    """float64 seconds with NaN for a missing date, and how many invalid cells became missing."""
    trained = "unit" in table.reading(column)
    cells = date_cells(table, column)
    declared = _declared_unit(table, column, cells.numbers)
    values, unit = on_calendar(table, column, cells, declared)
    invalid = cells.filled & ~np.isfinite(values)
    # A placeholder in one newer row should not stop the predictions for all the others.
    excused = invalid & np.isin(cells.numbers, time_units.PLACEHOLDERS if trained else ())
    problem, key = misfit(table, column, cells, invalid & ~excused, unit)
    fix = f"{key} A feature also takes `{{type: date, invalid: missing}}`."
    values, count = blank_invalid(
        table, column, values, invalid & ~excused, None if invalid_is_missing else (problem, fix)
    )
    return values, count + int(excused.sum())


def _declared_unit(table: Table, column: str, numbers: np.ndarray) -> str | None:
    """`time_unit` covers a whole file, but not a feature that plainly has another unit."""
    unit = table.reading(column).get("time_unit")
    if unit in (None, "steps"):
        return None
    inferred = table.reading(column).get("unit") or time_units.infer_unit(numbers)
    fits = np.abs(time_units.seconds(numbers, unit)) >= time_units.DAY
    return unit if inferred is None or 2 * fits.sum() >= np.isfinite(numbers).sum() else None


def on_calendar(
    table: Table, column: str, cells: DateCells, declared: str | None
) -> tuple[np.ndarray, str | None]:
    """Each cell's seconds, with NaN where it is no date, and the unit of the bare numbers."""
    reading, numbers = table.reading(column), cells.numbers
    trained = "unit" in reading
    unit = reading.setdefault("unit", None)
    if not np.isfinite(numbers).any():
        return cells.written, None
    if not (declared or unit):
        unit = time_units.infer_unit(numbers)
        if not unit and (trained or np.isfinite(cells.written).any()):
            return cells.written, None
        # Numbers that fit no unit are miswritten dates, or counts that keep their order as seconds.
        unit = unit or time_units.unit_by_extremes(numbers)
        reading["strict"] = not time_units.reaches_1970(numbers, unit)
    unit = reading["unit"] = declared or unit
    values = time_units.seconds(numbers, unit)
    if not declared and reading.get("strict"):
        values[time_units.strays(numbers, unit)] = np.nan
    return np.where(np.isnan(numbers), cells.written, values), unit


def misfit(
    table: Table, column: str, cells: DateCells, invalid: np.ndarray, unit: str | None
) -> tuple[str, str]:
    """What is wrong with the first invalid cell, and the key that could settle it."""
    if invalid.any() and np.isfinite(cells.numbers[invalid.argmax()]):
        problem = f"is not a date in the column's unit, {unit}" if unit else "is not a date"
        return problem, "say what the numbers count with `time_unit` beside `file`."
    order = table.reading(column).get("date_order")
    return (
        f"is not a date in the column's order, {order}" if order else "is not a date",
        'give the spelling beside `file`, such as `date_format: "%d.%m.%Y"`.',
    )


def date_cells(table: Table, column: str, numbers_first: bool = False) -> DateCells:
    """With `numbers_first`, `date_format` does not apply to a column of bare numbers."""
    cells, nothing = table.columns[column], np.full(len(table), np.nan)
    if pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type):
        return DateCells(_timestamps(cells), nothing, as_mask(cells.is_valid()))
    pattern = table.reading(column).get("date_format")
    if numbers_first or not pattern:
        with suppress(pa.ArrowInvalid):
            cells = cells if is_number(cells.type) else text(table, column)
            numbers = plain_floats(cells)
            return DateCells(
                nothing, np.where(np.isinf(numbers), np.nan, numbers), ~np.isnan(numbers)
            )
    cells = without_missing_marks(text(table, column))
    spellings = pc.unique(cells).drop_null()
    position = codes(cells, spellings)
    if table.reading(column).get("decimal", "," if table.decimal_comma_likely else ".") == ",":
        spellings = pc.replace_substring_regex(spellings, r"^(\d+),(\d+)$", r"\1.\2")
    numbers = floats(pc.if_else(pc.match_substring_regex(spellings, NUMBER), spellings, None))
    written = _written(table, column, spellings, np.isnan(numbers), position)
    numbers[np.isfinite(written) | np.isinf(numbers)] = np.nan
    dated = np.isfinite(written)
    period = _period(spellings.filter(dated), pattern) if dated.any() else None
    written, numbers = (np.append(part, np.nan)[position] for part in (written, numbers))
    return DateCells(written, numbers, position >= 0, period)


def _period(spellings: pa.Array, pattern: str | None) -> str | None:
    if pattern and not re.search("%-?[djcxUVW]", pattern):
        return "month" if re.search("%-?[mbB]", pattern) else "year"
    return "month" if pc.all(pc.match_substring_regex(spellings, _MONTH)).as_py() else None


def _written(
    table: Table, column: str, spellings: pa.Array, is_text: np.ndarray, position: np.ndarray
) -> np.ndarray:
    import duckdb

    reading, values = table.reading(column), np.full(len(spellings), np.nan)
    if pattern := reading.get("date_format"):
        if pattern in ("%d%m%Y", "%m%d%Y"):  # Spreadsheets drop a first zero.
            spellings = pc.replace_substring_regex(spellings, r"^(\d{7})$", r"0\1")
        try:
            values = by_formats(spellings, [pattern])
        except duckdb.Error as error:
            raise table.column_error(column, f"`date_format` is not valid: {error}") from error
    if len(rest := np.flatnonzero(np.isnan(values) & is_text)):
        values[rest] = _iso(spellings.take(rest))
    if len(rest := np.flatnonzero(np.isnan(values) & is_text)) == 0:
        return values
    loose = _loosened(spellings.take(rest))
    values[rest] = _unambiguous(loose)
    left = np.isnan(values[rest])
    if left.any() and not pattern:
        rest = rest[left]
        values[rest], unsure = _by_order(reading, loose.filter(left))
        if unsure.any():
            row = int(np.isin(position, rest[unsure]).argmax())
            raise table.error(
                row,
                column,
                f"in {shown(spellings[position[row]])} either the day or the month could come "
                "first. Set `date_order: day_first` or `date_order: month_first` beside `file`.",
            )
    return values


def _iso(spellings: pa.Array) -> np.ndarray:
    """Arrow is faster, and DuckDB also takes zones, slashes, and cells that are no date."""
    values = np.full(len(spellings), np.nan)
    if (which := as_mask(pc.match_substring_regex(spellings, r"^\d{4}[-/]"))).any():
        spellings = spellings.filter(which)
        try:
            _timestamps(spellings[:100])  # Arrow is slow to give up on a long column.
            values[which] = _timestamps(spellings)
        except pa.ArrowInvalid:
            values[which] = floats(select("epoch(try_cast(cell AS TIMESTAMPTZ))", spellings)[0])
    return values


def _timestamps(cells: Cells) -> np.ndarray:
    micros = cells.cast(pa.timestamp("us", getattr(cells.type, "tz", None)), safe=False)
    return floats(micros.cast(pa.int64())) / 1e6


def _unambiguous(loose: pa.Array) -> np.ndarray:
    """Dates that start with the year, or name their month."""
    values = np.full(len(loose), np.nan)
    for mark, formats in (
        (r"^\d{4} ", [*_with_clocks(["%Y %m %d", "%Y %b %d"]), "%Y %m"]),
        (r"^(\d\d?\s+)?\pL", _with_clocks(list(_NAMED))),
    ):
        if (which := as_mask(pc.match_substring_regex(loose, mark))).any():
            values[which] = by_formats(loose.filter(which), formats)
    return values


def _by_order(reading: dict[str, Any], loose: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Dates such as 25/03/2024, and those of them whose order of day and month is unknown."""

    def parsed(order: str) -> np.ndarray:
        start = "%d %m" if order == "day_first" else "%m %d"
        return by_formats(loose, _with_clocks([f"{start} %y", f"{start} %Y"]))

    if "date_order" in reading:
        return parsed(reading["date_order"]), np.zeros(len(loose), bool)
    day_first, month_first = parsed("day_first"), parsed("month_first")
    lead = np.isfinite(day_first).sum() - np.isfinite(month_first).sum()
    if lead:
        reading["date_order"] = "day_first" if lead > 0 else "month_first"
    unsure = (np.abs(day_first - month_first) > 0) & (lead == 0)
    return day_first if lead >= 0 else month_first, unsure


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


def seconds_of_day(table: Table, column: str) -> np.ndarray:
    """From cells such as `14:30`, `14:30:05` or `2:30 PM`, with NaN for an empty one."""
    cells = without_missing_marks(text(table, column))
    stamps = pc.binary_join_element_wise(
        pa.scalar("1970-01-01", cells.type), cells, pa.scalar(" ", cells.type)
    )
    # On a day of their own they are read as any time is, with a zone if they have one.
    alone = replace(table, columns=pa.table({column: stamps}), readings={})
    alone = replace(alone, source=replace(table.source, date_format=None, time_unit=None))
    seconds = dates(alone, column, invalid_is_missing=True)[0]
    invalid = as_mask(cells.is_valid()) & (
        np.isnan(seconds) | ~as_mask(pc.match_substring(cells, ":"))
    )
    if invalid.any():
        row = int(invalid.argmax())
        raise table.error(row, column, f"{shown(cells[row])} is not a time of day, such as 14:30.")
    return seconds
