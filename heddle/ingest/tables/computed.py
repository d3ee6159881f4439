"""The columns of `compute`.

An expression's inputs are read as any other cells are, so `1.234,50` is a number and `25/03/2024` a
date. Training settles the SQL type of each and stores it, so one new row gives what it would have
given among all the others.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement as with_repeats
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.dates import date_cells, dates
from heddle.ingest.cells.expressions import evaluate, parse, reason
from heddle.ingest.cells.numbers import is_number, numbers, parse_numbers
from heddle.ingest.cells.origin import fold
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.cells.zones import to_local
from heddle.ingest.spec.spec import FeatureSpec
from heddle.runtime.errors import HeddleError

_TYPES = {
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "DATE": pa.date32(),
    "TIMESTAMP": pa.timestamp("us"),
    "BOOLEAN": pa.bool_(),
    "TEXT": values.TEXT,
    "LIST": pa.list_(values.TEXT),
}
_WIDER = {"BIGINT": "DOUBLE", "DATE": "TIMESTAMP"}  # For newer rows with a fraction or an hour.
_SAMPLE = 1000
_MOST_TRIALS = 500


@dataclass
class Computer:
    """`compute` has each column's SQL under its folded name. `stored` has, or gets, each one's
    `sql` and the `types` of its inputs."""

    compute: Mapping[str, str]
    stored: dict[str, Any]
    features: Collection[FeatureSpec] = ()
    warnings: list[str] = field(default_factory=list)

    def add(self, table: Table, names: Iterable[str], kept: np.ndarray | None = None) -> Table:
        """With those of `names` that are computed. They are empty outside the `kept` rows."""
        for name in names:
            if (sql := self.compute.get(fold(name))) and name not in table.columns.column_names:
                table = self.add(table, parse(sql).columns, kept)
                if kept is None or kept.all():
                    cells = self._cells(table, name, sql)
                else:
                    cells = self._cells(table.take(np.flatnonzero(kept)), name, sql)
                    cells = cells.take(pa.array(kept.cumsum() - 1, mask=~kept))
                table = table.with_column(name, cells)
        return table

    def _cells(self, table: Table, name: str, sql: str) -> values.Cells:
        types = self._types(table, name, sql)
        inputs = {column: self._read(table, column, kind) for column, kind in types.items()}
        # Each row takes the types that suit it, so that no value depends on another row.
        misfits = {c: _misfits(inputs[c], kind) for c, kind in types.items() if kind in _WIDER}
        misfits = {column: rows for column, rows in misfits.items() if rows.any()}
        if not misfits:
            return _finite(_run(table, name, sql, inputs, types))
        patterns, group = np.unique(np.stack([*misfits.values()], 1), axis=0, return_inverse=True)
        parts = []
        for at, pattern in enumerate(patterns):
            rows = np.flatnonzero(group == at)
            wider = {c: _WIDER[types[c]] for c, wide in zip(misfits, pattern, strict=True) if wide}
            own = {column: cells.take(rows) for column, cells in inputs.items()}
            parts.append(values.whole(_run(table.take(rows), name, sql, own, types | wider)))
        widest = max((part.type for part in parts), key=_width)
        cells = pa.concat_arrays([part.cast(widest, safe=False) for part in parts])
        return _finite(cells.take(group.ravel().argsort(kind="stable").argsort()))

    def _types(self, table: Table, name: str, sql: str) -> dict[str, str]:
        expression, before = parse(sql), self.stored.get(fold(name))
        if before and parse(before["sql"]).tree == expression.tree:
            return {column: before["types"][fold(column)] for column in expression.columns}
        if before:
            self.warnings.append(
                f"{table.source.file}: '{name}' was `{before['sql']}` in training, and is now "
                f"`{sql}`. The model takes it to mean the same."
            )
        options = {
            column: ("TEXT",)
            if column in expression.as_text
            else self._narrowest_first(table, column)
            for column in expression.columns
        }
        types = _first_that_binds(table, name, sql, options)
        self.stored[fold(name)] = {"sql": sql, "types": {fold(c): t for c, t in types.items()}}
        return types

    def _feature(self, column: str) -> FeatureSpec | None:
        return next((f for f in self.features if fold(f.column) == fold(column)), None)

    def _narrowest_first(self, table: Table, column: str) -> tuple[str, ...]:
        """The options, with BIGINT before DOUBLE and DATE before TIMESTAMP if all cells fit."""
        options = self._options(table, column)
        for narrow in (narrow for narrow, wide in _WIDER.items() if wide in options):
            scratch, at = replace(table, readings={}), options.index(_WIDER[narrow])
            with suppress(HeddleError):  # A bad cell is refused once this type is chosen.
                if _misfits(self._read(scratch, column, options[at]), narrow).any():
                    continue
            options = (*options[:at], narrow, *options[at:])
        return options

    def _options(self, table: Table, column: str) -> tuple[str, ...]:
        """The type that most of its cells have, and the one to try if the expression refuses it."""
        kind, feature = table.columns[column].type, self._feature(column)
        is_date = pa.types.is_date(kind) or pa.types.is_timestamp(kind)
        if is_date or (feature and feature.type == "date"):
            return "TIMESTAMP", "TEXT"
        if values.is_list(kind):
            return ("LIST",)
        if is_number(kind):
            return ("BOOLEAN", "DOUBLE") if pa.types.is_boolean(kind) else ("DOUBLE", "TEXT")
        cells = values.text(table, column).drop_null()
        cells = values.without_missing_marks(cells[:: len(cells) // _SAMPLE + 1]).drop_null()
        if not len(cells):
            return "DOUBLE", "TEXT"
        if pc.all(pc.match_substring_regex(cells, "(?i)^(true|false)$")).as_py():
            return "BOOLEAN", "DOUBLE"
        sample = replace(table, columns=pa.table({column: cells}), readings={})
        if _most(lambda: parse_numbers(sample, column, cells)):
            is_code = pc.any(pc.match_substring_regex(cells, r"^0\d+$|^\d{16,}$")).as_py()
            return ("TEXT", "DOUBLE") if is_code else ("DOUBLE", "TEXT")
        is_date = _most(lambda: date_cells(sample, column).written)
        return ("TIMESTAMP", "TEXT") if is_date else ("TEXT",)

    def _read(self, table: Table, column: str, kind: str) -> values.Cells:
        """In that type, or in one that is wider."""
        cells, feature = table.columns[column], self._feature(column)
        lenient = bool(feature and feature.invalid == "missing")
        if kind == "TEXT":
            return values.text(table, column)
        if kind == "LIST":
            return values.as_lists(table, column, feature.separator if feature else None)
        if kind in ("DATE", "TIMESTAMP"):
            seconds, reading = dates(table, column, lenient)[0], table.reading(column)
            local = to_local(seconds, reading.get("time_zone") if "has_hours" in reading else None)
            micros = np.round(np.nan_to_num(local) * 1e6).astype(np.int64)
            return pa.array(micros, pa.timestamp("us"), mask=np.isnan(local))
        if pa.types.is_integer(cells.type):
            return cells
        try:
            return pa.array(numbers(table, column, lenient)[0], from_pandas=True)
        except HeddleError as error:
            hint = f"If it holds text, write `{column}::text` under `compute`."
            raise HeddleError(f"{error} {hint}") from error


def _most(read: Any) -> bool:
    try:
        return bool(np.isfinite(read()).mean() > 0.5)
    except HeddleError:  # They are of this kind, and their reader will ask how they are spelt.
        return True


def _misfits(cells: values.Cells, narrow: str) -> np.ndarray:
    """The rows that a BIGINT or a DATE cannot hold."""
    if pa.types.is_integer(cells.type):
        return np.zeros(len(cells), bool)
    if narrow == "DATE":
        return cells.cast(pa.int64()).fill_null(0).to_numpy() % (int(DAY) * 10**6) != 0
    return as_mask(pc.or_(pc.not_equal(pc.floor(cells), cells), pc.greater(pc.abs(cells), 2.0**53)))


def _width(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_timestamp(kind)


def _finite(cells: values.Cells) -> values.Cells:
    """A division by zero gives an empty cell."""
    is_float = pa.types.is_floating(cells.type)
    return pc.if_else(pc.is_finite(cells), cells, None) if is_float else cells


def _first_that_binds(
    table: Table, name: str, sql: str, options: dict[str, tuple[str, ...]]
) -> dict[str, str]:
    """Of each input's options, the earliest that DuckDB accepts together."""
    import duckdb

    open_ = [column for column, kinds in options.items() if len(kinds) > 1]
    trials = (
        Counter(moved) for size in range(2 * len(open_) + 1) for moved in with_repeats(open_, size)
    )
    errors = []
    for steps in islice(trials, _MOST_TRIALS):
        if any(steps[column] >= len(options[column]) for column in steps):
            continue
        types = {column: kinds[steps[column]] for column, kinds in options.items()}
        empty = {column: pa.nulls(1, _TYPES[kind]) for column, kind in types.items()}
        try:
            evaluate(sql, empty, 1)
            return types
        except duckdb.Error as error:
            errors.append(reason(error))
    held = "".join(f" '{column}' is read as {kinds[0]}." for column, kinds in options.items())
    raise table.column_error(name, f"`compute` cannot give `{sql}`: {errors[0]}{held}")


def _run(
    table: Table, name: str, sql: str, inputs: dict[str, values.Cells], types: dict[str, str]
) -> values.Cells:
    import duckdb

    typed = {c: cells.cast(_TYPES[types[c]], safe=False) for c, cells in inputs.items()}

    def of_rows(start: int, stop: int) -> values.Cells:
        return evaluate(sql, {c: cells[start:stop] for c, cells in typed.items()}, stop - start)

    try:
        return of_rows(start := 0, stop := len(table))
    except duckdb.Error as error:
        problem = reason(error)
    while stop - start > 1:  # Find the first row that fails.
        try:
            of_rows(start, middle := (start + stop) // 2)
            start = middle
        except duckdb.Error as error:
            stop, problem = middle, reason(error)
    problem = f"`compute` cannot give `{sql}`: {problem} Within try(), such a cell is empty."
    raise table.error(start, name, problem) if len(table) else table.column_error(name, problem)


def as_computed_in_training(
    table: Table, stored: dict[str, Any], readings: dict[str, dict[str, Any]]
) -> Table:
    """A table of examples or pairs, with each computed column that it lacks and has the inputs of.
    `stored` and `readings` are those of the entry that is asked about."""
    spelt = {fold(name): reading for name, reading in readings.items()}
    for name, column in stored.items():  # Each comes after those that it reads.
        header = {fold(name): name for name in table.columns.column_names}
        if name not in header and column["types"].keys() <= header.keys():
            inputs = parse(column["sql"]).columns
            cells = {c: table.columns[header[fold(c)]] for c in inputs}
            own = replace(
                table,
                columns=pa.table(cells) if cells else table.columns,
                readings={c: dict(spelt.get(fold(c), {})) for c in inputs},
            )
            found = Computer({name: column["sql"]}, stored).add(own, [name]).columns[name]
            table = table.with_column(name, found)
    return table
