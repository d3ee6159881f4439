"""Cells as points in time: seconds since 1970. A time without a zone is in `time_zone`, or UTC.

Arrow and DuckDB parse, from lists of patterns. dateutil would need no lists, but it is many times
slower, and swaps day and month in any cell that does not fit the column's order.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import time_units, zones
from heddle.ingest.cells.date_order import PATTERNS, possible_orders
from heddle.ingest.cells.engine import select
from heddle.ingest.cells.numbers import NUMBER, blank_invalid, is_number, plain_floats
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.cells.time_units import by_formats
from heddle.ingest.cells.values import (
    Cells,
    codes,
    few_spelt,
    floats,
    shown,
    text,
    without_missing_marks,
)
from heddle.runtime import pieces

_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_ZONED = (" %H:%M:%S %z", " %H:%M:%S%z", " %H:%M%z")
_NAMED = ("%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y")
_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?", re.ASCII)
_ISO_IN_UTC = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|\+00:00)", re.ASCII)
_SETTLING_ROWS = 200_000
_MONTH = r"^(\d{4}[-/. ]\d\d?|\pL+[-/. ]\d{4})$"


@dataclass(frozen=True)
class DateCells:
    """A column's cells, with NaN where a cell is not of that kind."""

    written: np.ndarray  # The seconds of cells that spell out a date.
    numbers: np.ndarray  # Bare numbers, which need a unit.
    filled: np.ndarray  # bool
    period: str | None = None  # `month` or `year`, where no written date names a day.
    zoned: np.ndarray | bool = False  # Which written dates gave their own zone.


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
    """Each cell's seconds, with NaN where it is no date, and the unit of the bare numbers.

    A column of dates without hours names days, which `time_zone` does not move.
    """
    values, unit = _as_written(table, column, cells, declared)
    reading = table.reading(column)
    if zone := reading.get("time_zone"):
        zoned = np.where(np.isnan(cells.numbers), cells.zoned, str(unit).startswith("unix"))
        if reading.get("has_hours") or ((values % time_units.DAY > 0) | zoned).any():
            reading["has_hours"] = True
            values = np.where(zoned, values, zones.to_utc(values, zone))
    return values, unit


def _as_written(
    table: Table, column: str, cells: DateCells, declared: str | None
) -> tuple[np.ndarray, str | None]:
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
    if invalid.any() and (mark := _unknown_zone(table, column, int(invalid.argmax()))):
        return (
            f"is not a date, because '{mark}' is no time zone that Heddle knows",
            "name the zone beside `file`, such as `time_zone: Europe/London`.",
        )
    order = table.reading(column).get("date_order")
    return (
        f"is not a date in the column's order, {order}" if order else "is not a date",
        'give the spelling beside `file`, such as `date_format: "%d.%m.%Y"`.',
    )


def _unknown_zone(table: Table, column: str, row: int) -> str | None:
    mark = zones.split_zones(pa.array([str(table.columns[column][row]).strip()]))[1][0].as_py()
    is_known = not mark or zones.meaning(mark, table.reading(column).get("time_zone")) is not None
    return None if is_known else mark


def date_cells(table: Table, column: str, numbers_first: bool = False) -> DateCells:
    """With `numbers_first`, `date_format` does not apply to a column of bare numbers."""
    cells, nothing = table.columns[column], pieces.spilled(np.full(len(table), np.nan))
    if pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type):
        has_zone = bool(getattr(cells.type, "tz", None))
        written = pieces.rowwise(_timestamps, cells)
        return DateCells(written, nothing, as_mask(cells.is_valid()), zoned=has_zone)
    pattern = table.reading(column).get("date_format")
    for spelling, zone in () if pattern else ((_ISO, None), (_ISO_IN_UTC, "UTC")):
        if cells.null_count < len(cells) and few_spelt(cells, spelling):
            with suppress(pa.ArrowInvalid):  # Such as 30 February.
                written = _timestamps(cells.cast(pa.timestamp("us", zone)) if zone else cells)
                return DateCells(written, nothing, ~np.isnan(written), zoned=bool(zone))
    if numbers_first or not pattern:
        with suppress(pa.ArrowInvalid):
            parts = map(table.part, pieces.spans(len(table)))
            numbers = pieces.joined(
                plain_floats(part.columns[column] if is_number(cells.type) else text(part, column))
                for part in parts
            )
            filled = ~np.isnan(numbers)
            numbers[np.isinf(numbers)] = np.nan
            return DateCells(nothing, numbers, filled)
    if not pieces.is_long(len(table)):
        return _spelt_dates(table, column)
    # Rows from all over the column settle its spelling, as a piece of a few days could not.
    _spelt_dates(table.take(np.arange(0, len(table), 1 + len(table) // _SETTLING_ROWS)), column)
    periods = set()

    def read(span: slice) -> tuple[np.ndarray, ...]:
        found = _spelt_dates(table.part(span), column)
        periods.update([found.period] * bool(np.isfinite(found.written).any()))
        return found.written, found.numbers, found.filled, np.asarray(found.zoned)

    written, numbers, filled, zoned = pieces.joined_columns(map(read, pieces.spans(len(table))))
    return DateCells(written, numbers, filled, periods.pop() if len(periods) == 1 else None, zoned)


def _spelt_dates(table: Table, column: str) -> DateCells:
    """Each distinct spelling is parsed once."""
    pattern = table.reading(column).get("date_format")
    cells = without_missing_marks(text(table, column))
    spellings = pc.unique(cells).drop_null()
    position = codes(cells, spellings)
    if table.reading(column).get("decimal", "," if table.decimal_comma_likely else ".") == ",":
        spellings = pc.replace_substring_regex(spellings, r"^(\d+),(\d+)$", r"\1.\2")
    numbers = floats(pc.if_else(pc.match_substring_regex(spellings, NUMBER), spellings, None))
    written, zoned = _with_zones(table, column, spellings, np.isnan(numbers), position)
    numbers[np.isfinite(written) | np.isinf(numbers)] = np.nan
    dated = np.isfinite(written)
    period = _period(spellings.filter(dated), pattern) if dated.any() else None
    written, numbers = (np.append(part, np.nan)[position] for part in (written, numbers))
    return DateCells(written, numbers, position >= 0, period, np.append(zoned, False)[position])


def _period(spellings: pa.Array, pattern: str | None) -> str | None:
    if pattern and not re.search("%-?[djcxUVW]", pattern):
        return "month" if re.search("%-?[mbB]", pattern) else "year"
    parts = spellings[:1], spellings  # One day spares the search of a long column.
    is_month = all(pc.all(pc.match_substring_regex(part, _MONTH)).as_py() for part in parts)
    return "month" if is_month else None


def _with_zones(
    table: Table, column: str, spellings: pa.Array, is_text: np.ndarray, position: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each spelling's seconds and, where that matters, whether it gives its own zone."""
    reading = table.reading(column)
    declared, pattern = reading.get("time_zone"), reading.get("date_format")
    # Letters that the pattern spells out are no zone's, unless they are UTC's.
    is_literal = re.search(r"(?<!%)[A-Za-z]{3,5}$", pattern or "") is not None
    if is_literal or not (
        declared or (reading.get("reads_zone_letters", True) and zones.has_letters(spellings))
    ):
        zoned = np.full(len(spellings), str(pattern).endswith(("UTC", "GMT")))
        return _written(table, column, spellings, is_text, position, pattern), zoned
    bare, marks = zones.split_zones(spellings)
    pattern = pattern and re.sub(r" ?(%[zZ]|Z$)", "", pattern)
    values = _written(table, column, bare, is_text, position, pattern)
    names = pc.unique(marks).drop_null()
    which, ahead = codes(marks, names), np.zeros(len(names) + 1)
    for at, mark in enumerate(names.to_pylist()):
        if isinstance(meant := zones.meaning(mark, declared), str):
            values[which == at] = zones.to_utc(values[which == at], meant)
        elif meant is None and (users := zones.SHARED.get(mark.strip("()").upper())):
            raise table.error(
                int(np.isin(position, np.flatnonzero(which == at)).argmax()),
                column,
                f"'{mark}' names several time zones{f', but not {declared}' if declared else ''}. "
                f"Set {' or '.join(f'`time_zone: {user}`' for user in users)} beside `file`.",
            )
        else:
            ahead[at] = np.nan if meant is None else meant
    return values - ahead[which], which >= 0


def _written(
    table: Table,
    column: str,
    spellings: pa.Array,
    is_text: np.ndarray,
    position: np.ndarray,
    pattern: str | None,
) -> np.ndarray:
    import duckdb

    reading, values = table.reading(column), np.full(len(spellings), np.nan)
    if pattern:
        if pattern in ("%d%m%Y", "%m%d%Y"):  # Spreadsheets drop a first zero.
            spellings = pc.replace_substring_regex(spellings, r"^(\d{7})$", r"0\1")
        if pattern in ("%y%m%d", "%d%m%y", "%m%d%y"):
            short = pc.match_substring_regex(spellings, r"^\d{3,5}$")
            spellings = pc.if_else(short, pc.utf8_lpad(spellings, 6, "0"), spellings)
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
    if not pattern and reading.get("tries_year_first", True):
        values[rest] = _year_before_month_name(reading, loose, values[rest])
    left = np.isnan(values[rest])
    if left.any() and not pattern:
        rest = rest[left]
        values[rest], unsure, orders = _by_order(reading, loose.filter(left))
        if unsure.any():
            row = int(np.isin(position, rest[unsure]).argmax())
            parts = " or the ".join(order.removesuffix("_first") for order in orders)
            raise table.error(
                row,
                column,
                f"in {shown(spellings[position[row]])} either the {parts} could come first. "
                f"Set {' or '.join(f'`date_order: {order}`' for order in orders)} beside `file`.",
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
        (r"^(\d\d?\s+)?\pL", _with_clocks(_NAMED)),
    ):
        if (which := as_mask(pc.match_substring_regex(loose, mark))).any():
            values[which] = by_formats(loose.filter(which), formats)
    return values


def _year_before_month_name(
    reading: dict[str, Any], loose: pa.Array, day_first: np.ndarray
) -> np.ndarray:
    """24-Aug-27 nearly always starts with the day, so only plain evidence says otherwise."""
    which = as_mask(pc.match_substring_regex(loose, r"^\d\d \pL+ \d\d?( |$)"))
    if not which.any():
        return day_first
    values = day_first.copy()
    values[which] = by_formats(loose.filter(which), _with_clocks(["%y %b %d", "%y %B %d"]))
    orders = possible_orders({"day_first": day_first[which], "year_first": values[which]})
    inferred = reading.setdefault("year_before_name", orders == ["year_first"])
    is_first = reading["date_order"] == "year_first" if "date_order" in reading else inferred
    return values if is_first else day_first


def _by_order(reading: dict[str, Any], loose: pa.Array) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Dates such as 25/03/2024, those of them that could be two dates, and the possible orders."""
    orders = [reading["date_order"]] if "date_order" in reading else list(PATTERNS)
    if len(orders) > 1 and not (reading.get("tries_year_first", True) and _has_short_years(loose)):
        orders.remove("year_first")
    read = {order: by_formats(loose, _with_clocks(PATTERNS[order])) for order in orders}
    orders = possible_orders(read)
    if len(orders) == 1:
        reading["date_order"] = orders[0]
    first = read[orders[0]]
    return first, np.any([np.abs(first - read[order]) > 0 for order in orders], axis=0), orders


def _has_short_years(loose: pa.Array) -> bool:
    """Whether most dates have two digits at both ends, or one for the day."""
    return 2 * as_mask(pc.match_substring_regex(loose, r"^\d\d \d\d? \d\d?\b")).sum() > len(loose)


def _loosened(spellings: pa.Array) -> pa.Array:
    """Without the weekday, and with one space for each of the marks between a date's parts."""
    for pattern, replacement in (
        (r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", ""),
        (r"(?i)(\d)(st|nd|rd|th)\b", r"\1"),
        (r"(?i)\bsept\b", "Sep"),
        (
            r"^(\d+)[\x{5e74}\x{b144}] ?(\d+)[\x{6708}\x{c6d4}] ?(\d+)[\x{65e5}\x{c77c}] ?",
            r"\1 \2 \3 ",
        ),
        (r"(?i) ?(utc|gmt|z)$", ""),
        (r"^(\pL+) +(\d+) (\d+:[\d:]+)(?: UTC)? (\d{4})$", r"\1 \2 \4 \3"),
        (r"^(\w+)[-/. ]+(\w+)[-/., ]+(\d+)(?:[,T ]+(?:at )?|\.?$)", r"\1 \2 \3 "),
        (r"^(\w+)[-/.](\w+)$", r"\1 \2"),
        (r"(?i)[\s\x{202f}\x{a0}]*([ap])\.?m\.?$", r" \1M"),
    ):
        spellings = pc.replace_substring_regex(spellings, pattern, replacement)
    return pc.utf8_trim_whitespace(spellings)


def _with_clocks(days: Iterable[str]) -> list[str]:
    return [day + clock for day in days for clock in (*_CLOCKS, *_ZONED)]


def seconds_of_day(table: Table, column: str, midnights: np.ndarray | None = None) -> np.ndarray:
    """From cells such as `14:30`, `14:30:05` or `2:30 PM`, with NaN for an empty one.

    With a `time_zone` the answer depends on the day, so give each row's midnight.
    """
    cells, zone = without_missing_marks(text(table, column)), table.source.time_zone
    start, days = np.zeros(1), pa.scalar("1970-01-01", cells.type)
    if zone and midnights is not None:
        start, local = midnights, zones.to_local(midnights, zone) // time_units.DAY
        days = pa.array(local.astype(np.int32), pa.date32()).cast(cells.type)
    stamps = pc.binary_join_element_wise(days, cells, pa.scalar(" ", cells.type))
    # On a day they are read as any time is, with a zone if they have one.
    reading = table.readings.get(column, {}) | {"has_hours": True}
    alone = replace(table, columns=pa.table({column: stamps}), readings={column: reading})
    alone = replace(alone, source=replace(table.source, date_format=None, time_unit=None))
    reading.pop("date_format", None)
    seconds = dates(alone, column, invalid_is_missing=True)[0] - start
    invalid = as_mask(cells.is_valid()) & (
        np.isnan(seconds) | ~as_mask(pc.match_substring(cells, ":"))
    )
    if invalid.any():
        row = int(invalid.argmax())
        raise table.error(row, column, f"{shown(cells[row])} is not a time of day, such as 14:30.")
    return seconds
