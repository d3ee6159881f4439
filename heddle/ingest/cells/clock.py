"""Time columns, all on one scale: seconds since 1970, or plain numbers such as steps."""

import re
import statistics
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from heddle.ingest.cells import time_units
from heddle.ingest.cells.dates import DateCells, date_cells, misfit, on_calendar
from heddle.ingest.cells.months import Months
from heddle.ingest.cells.origin import TIME_UNITS, Source, fold
from heddle.ingest.cells.table import Table
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.cells.values import FEW_CELLS, TEXT, shown
from heddle.runtime.errors import HeddleError

_SECONDS = {
    "s|secs?|seconds?": 1, "mins?|minutes?": 60, "h|hrs?|hours?": 3600,
    "d|days?": DAY, "w|wks?|weeks?": 7 * DAY,
}  # fmt: skip
_MONTHS = {"mos?|months?": 1, "q|quarters?": 3, "y|yrs?|years?": 12}
_DURATION = rf"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)[\s-]*({'|'.join(_SECONDS | _MONTHS)})?"
_SPREADSHEET_YEARS = (32_874, 54_789)  # The day numbers of 1990 to 2049.
_PERIODS = {"years": "year", "yyyymm": "month"}
# Small numbers stay plain numbers. Nine in ten within one of these ranges suggest a calendar unit.
_SMALL_UNITS = {"years": (1500, 2200), "spreadsheet_days": (1e4, 8e4), "yyyymm": (18e4, 22e4)}


@dataclass(frozen=True)
class _Column:
    """What the clock remembers of a time column."""

    name: str
    file: str
    reading: dict[str, Any]
    unit: str | None  # `steps` for plain numbers, and None for written dates.
    looks_like: str | None  # The calendar unit that plain numbers could be in.
    period: str | None  # `year` or `month`, where the times are no finer.
    median: float

    def __str__(self) -> str:
        return f"'{self.name}' of {self.file}"

    @property
    def declared(self) -> bool:
        return "time_unit" in self.reading or (self.unit is None and "date_format" in self.reading)

    @property
    def holds(self) -> str:
        if self.unit == "steps":
            hint = self.looks_like and not self.declared
            return "plain numbers" + (f" that look like {self.looks_like}" if hint else "")
        if self.unit:
            return f"dates as {self.unit}"
        spelling = self.reading.get("date_format") or self.reading.get("date_order")
        about = ", ".join(filter(None, [spelling, self.reading.get("time_zone")]))
        return f"{self.period or 'date'}s" + (f" ({about})" if about else "")


class Clock:
    """Reads time columns, and refuses those that cannot be put in one order.

    `state` is kept up to date, as JSON values. A state that is given already filled is a trained
    model's: it stays as it is, and a column without readings of its own takes those of the state.
    `warnings` collects doubts about the order of times that are no reason to refuse them.
    `horizon` is the question's. If it has a unit, such as days, then the times must be dates.
    Without one, a `time_zone` or a name such as `order_date` says that they are.
    """

    def __init__(self, state: dict[str, Any] | None = None, horizon: str | None = None) -> None:
        self.state = {} if state is None else state
        self._needs_dates = horizon.strip()[-1:].isalpha() if horizon else None
        self.warnings: list[str] = []
        self._columns = [_Column(**column) for column in self.state.get("columns", [])]
        self._trained = bool(self._columns)

    @property
    def is_calendar(self) -> bool:
        """Whether times are seconds since 1970. False until a column has been read."""
        return bool(self._columns) and all(column.unit != "steps" for column in self._columns)

    @property
    def zone(self) -> str | None:
        """The `time_zone` of the first column that has one. Users' own times are taken in it."""
        readings = (column.reading for column in self._columns)
        return next((reading["time_zone"] for reading in readings if "has_hours" in reading), None)

    def read(self, table: Table, column: str) -> np.ndarray:
        """float64 times, one for each row."""
        if self._trained and not table.readings.get(column):
            table.readings[column] = self._inherited(column)
        time, found = _read(table, column, self._needs_dates)
        if found is None:
            return time
        for other in self._columns:
            if conflict := _conflict(other, found, self._trained):
                raise table.column_error(column, conflict)
            if (doubt := _doubt(other, found)) and doubt not in self.warnings:
                self.warnings.append(doubt)
        if not self._trained and found not in self._columns:
            self._columns.append(found)
            self.state["columns"] = [asdict(known) for known in self._columns]
        return time

    def _inherited(self, name: str) -> dict[str, Any]:
        """What the time columns of this name, or else all of them, agree on."""
        kin = [column for column in self._columns if fold(column.name) == fold(name)]
        readings = [column.reading for column in kin or self._columns]
        return {"unit": None} | {
            key: value
            for reading in readings
            for key, value in reading.items()
            if value is not None and all(other.get(key) in (None, value) for other in readings)
        }

    def moment(self, text: str) -> float:
        """One time, spelt as ISO or as the time columns are."""
        if self._columns and not self.is_calendar:
            with suppress(HeddleError):
                return _one_time(text, {"time_unit": "steps"})
            raise HeddleError(f"{_quoted(text)} is not a number. {self._plain_times()}")
        found, zone = [], {"time_zone": self.zone, "has_hours": True}
        for reading in (*(column.reading for column in self._columns), {}):
            with suppress(HeddleError):
                calendar = {"steps": False, "unit": None} if self._columns else {}
                found.append(_one_time(text, calendar | reading | zone))
        if not found or (len(set(found)) > 1 and not re.fullmatch(r"[\d.eE+-]+", text.strip())):
            raise HeddleError(
                f"{_quoted(text)} is not a date, or could be more than one. "
                "Write it as 2024-03-25, or 2024-03-25 14:30."
            )
        # A bare number may fit several units. The one that is meant lands near the data.
        return min(found, key=lambda time: sum(abs(time - c.median) for c in self._columns))

    def duration(self, text: str) -> float:
        """A length of time on the clock's scale, such as `30d`, or `Months` for `3mo`."""
        match = re.fullmatch(_DURATION, text.strip().lower())
        plain = bool(self._columns) and not self.is_calendar
        if plain and (match is None or match[2]):
            raise HeddleError(f"{_quoted(text)} is not a number above zero. {self._plain_times()}")
        if match is None or (self.is_calendar and not match[2]):
            raise HeddleError(
                f"{_quoted(text)} is not a duration. Write a number above zero with s, min, h, d, "
                "w, mo or y, such as 12h, 30d, 2w or 3mo."
            )
        units = _SECONDS | _MONTHS
        unit = next(names for names in units if re.fullmatch(names, match[2] or "s"))
        length = float(match[1]) * units[unit]
        if not 0 < length < np.inf:
            raise HeddleError(f"{_quoted(text)} is not a duration. It must be above zero.")
        if unit in _MONTHS and (length % 1 or length > 12_000):
            raise HeddleError(
                f"{_quoted(text)} is not a whole number of months, up to 1,000 years. "
                "Write it in days, such as 45d."
            )
        return Months(int(length)) if unit in _MONTHS else length

    def _plain_times(self) -> str:
        column = next(column for column in self._columns if column.unit == "steps")
        return (
            f"The times are plain numbers, as in {column}. Give one too, or make them dates with "
            f"`time_unit: {column.looks_like or 'unix_s'}`, or another unit, beside `file`."
        )

    def show(self, times: np.ndarray) -> pa.Array:
        """Timestamps in UTC, or plain numbers. An infinite time is null.

        Where a time without a zone would be read as a local one, they are marked as UTC.
        """
        times, form = np.asarray(times, np.float64), (self.is_calendar, bool(self.zone))
        return (
            _few_shown(times.tobytes(), *form) if len(times) <= FEW_CELLS else _shown(times, *form)
        )

    def describe(self) -> list[str]:
        """How each time column is read, for the log."""
        lines = (f"The time {column} is read as {column.holds}." for column in self._columns)
        return list(dict.fromkeys(lines))


def _shown(times: np.ndarray, is_calendar: bool, in_utc: bool) -> pa.Array:
    absent = ~np.isfinite(times)
    if not is_calendar:
        return pa.array(times, mask=absent)
    fraction, whole = np.modf(np.where(absent, 0, times))
    micros = whole.astype(np.int64) * 10**6 + np.round(fraction * 1e6).astype(np.int64)
    kind = pa.timestamp("us", "UTC" if in_utc else None)
    return pa.array(micros, kind, mask=absent if absent.any() else None)


@lru_cache
def _few_shown(times: bytes, is_calendar: bool, in_utc: bool) -> pa.Array:
    """Most questions to a server are about the same time, the data's last."""
    return _shown(np.frombuffer(times), is_calendar, in_utc)


def _read(
    table: Table, column: str, needs_dates: bool | None = False
) -> tuple[np.ndarray, _Column | None]:
    reading = table.reading(column)
    cells = date_cells(table, column, "time_unit" in reading)
    if len(table) == 0:
        return cells.written, None
    if declared := reading.get("time_unit"):
        reading["steps"] = declared == "steps"
    elif "steps" not in reading:
        if needs_dates is None:
            needs_dates = "time_zone" in reading or "date" in re.split("[^a-z]", fold(column))
        reading["steps"] = _are_steps(cells) and not (
            needs_dates and _are_day_numbers(cells, reading)
        )
        if reading["steps"] and time_units.end_with_years(cells.numbers):
            raise table.column_error(
                column,
                f"{shown(table.columns[column][0])} looks like a date that ends with its year. Set "
                '`date_format: "%d%m%Y"` or `"%m%d%Y"` beside `file`, or `time_unit: steps`.',
            )
    unit: str | None = "steps"
    time = cells.numbers
    if not reading["steps"]:
        time, unit = on_calendar(table, column, cells, declared)
    if (invalid := ~np.isfinite(time)).any():
        raise _no_time(table, column, cells, invalid, unit)
    looks_like = _looks_like(time) if reading["steps"] else None
    period = _PERIODS.get(unit or "") or cells.period
    median = float(np.median(time) if len(time) > FEW_CELLS else statistics.median(time.tolist()))
    return time, _Column(column, table.source.file, dict(reading), unit, looks_like, period, median)


def _are_steps(cells: DateCells) -> bool:
    if np.isfinite(cells.written).any() or not np.isfinite(cells.numbers).any():
        return False
    return time_units.infer_unit(cells.numbers) in (None, *_SMALL_UNITS)


def _are_day_numbers(cells: DateCells, reading: dict[str, Any]) -> bool:
    if not reading.get("reads_day_numbers", True):
        return False
    low, high = _SPREADSHEET_YEARS
    return bool(low <= np.nanmin(cells.numbers) and np.nanmax(cells.numbers) < high)


def _looks_like(numbers: np.ndarray) -> str | None:
    if (unit := time_units.infer_unit(np.floor(numbers))) not in _SMALL_UNITS:
        return unit
    low, high = _SMALL_UNITS[unit]
    known = numbers[~np.isin(numbers, time_units.PLACEHOLDERS)]
    return unit if ((known >= low) & (known < high)).sum() >= 0.9 * len(known) else None


def _no_time(
    table: Table, column: str, cells: DateCells, invalid: np.ndarray, unit: str | None
) -> HeddleError:
    row = int(invalid.argmax())
    if not cells.filled[row]:
        return table.error(row, column, "this row has no valid time. Give it one, or remove it.")
    problem, fix = misfit(table, column, cells, invalid, unit)
    if unit == "steps":
        problem = "is not a plain number, as the times of this column are"
        fix = "train with a `time_unit` beside `file` that makes them dates."
    cell = shown(table.columns[column][row])
    return table.error(
        row, column, f"{cell} {problem} ({invalid.sum():,} such cells). Correct it, or {fix}"
    )


def _conflict(a: _Column, b: _Column, trained: bool) -> str | None:
    """Why the two columns cannot be put in one order, if they cannot."""
    both = f"{a} holds {a.holds}, but {b} holds {b.holds}"
    if _scales_differ(a, b):
        return (
            f"{both}, so they cannot be put in one order. Give all times in one form, or say what "
            f"the numbers count with `time_unit` beside each `file`: {', '.join(TIME_UNITS)}."
        )
    if (coarse := _coarser(a, b)) and not (coarse.declared or trained):
        return (
            f"{both}, so their order within a {coarse.period} is unknown. Give {coarse} finer "
            f"times, or set `time_unit: {coarse.unit or 'yyyymm'}` beside its `file` to take its "
            f"rows as known when their {coarse.period} ends."
        )
    return None


def _scales_differ(a: _Column, b: _Column) -> bool:
    units, looks = {a.unit, b.unit}, {a.looks_like, b.looks_like}
    declared = a.declared or b.declared
    if units == {"steps"}:
        differ = len(looks) == 2 and (None not in looks or not looks <= {None, *_SMALL_UNITS})
        return differ and _ratio(a, b) > 3 and not declared
    if units == {"steps", "unix_s"}:  # One counter may lie on both sides of 100,000,000.
        return declared or _ratio(a, b) > 10
    return "steps" in units


def _doubt(a: _Column, b: _Column) -> str | None:
    if a.unit == b.unit == "steps":
        apart = _ratio(a, b) > 100 and 0 not in (a.median, b.median)
    else:
        apart = abs(a.median - b.median) > 40 * 365 * DAY and a.unit != b.unit
    if apart and any(column.unit and not column.declared for column in (a, b)):
        return (
            f"The times in {a} ({a.holds}) and in {b} ({b.holds}) lie far apart, so they may "
            "count different things. Say what they count with `time_unit` beside each `file`."
        )
    return None


def _coarser(a: _Column, b: _Column) -> _Column | None:
    if a.period == b.period:
        return None
    return a if a.period == "year" or b.period is None else b


def _ratio(a: _Column, b: _Column) -> float:
    small, large = sorted((abs(a.median), abs(b.median)))
    return large / small if small else np.inf


def _one_time(text: str, reading: dict[str, Any]) -> float:
    cell = pa.table({"time": pa.array([text], TEXT)})
    table = Table(Source(Path(), ""), cell, ("",), np.zeros(1, int), np.ones(1, int), False)
    return float(_read(replace(table, readings={"time": reading}), "time")[0][0])


def _quoted(text: str) -> str:
    return shown(pa.scalar(text))
