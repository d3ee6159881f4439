"""Each entry's own table: its columns, the rows that its `where` keeps, and its readings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.dates import seconds_of_day
from heddle.ingest.cells.origin import Source, fold, same_table
from heddle.ingest.cells.table import Table, find_columns
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.cells.zones import to_local
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.sources import read_tables
from heddle.ingest.spec.computed import Compute, stored_columns, with_inputs
from heddle.ingest.spec.fields import Masks, parts_of
from heddle.ingest.spec.known import as_known, describe_known
from heddle.ingest.spec.spec import (
    EdgeSpec,
    EntrySpec,
    ForecastSpec,
    GraphSpec,
    NodeSpec,
    known_column,
)
from heddle.ingest.tables.computed import Computer
from heddle.ingest.tables.keys import add_keys, exploded, time_key, with_split
from heddle.ingest.tables.where import matching
from heddle.runtime.errors import HeddleError, suggest


class Entries:
    """The tables of one pass over a spec, by keys such as `nodes.movie`, `edges.cast` and
    `predict`, with all that the pass finds out. Each source is read once.

    `readings` holds what is inferred. With a trained model it starts as what that model stored.
    `given` holds the tables of all sources, where they are in memory already. `also` names more
    columns to read, each with the key of its entry.
    """

    def __init__(
        self,
        spec: GraphSpec,
        options: ReadOptions,
        given: Mapping[Source, Table] | None = None,
        also: Mapping[str, str] | None = None,
    ) -> None:
        self.options, self._also = options, also or {}
        self.predict = spec.predict if options.with_labels else None
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.readings: dict[str, Any] = deepcopy(options.readings or {})
        self.readings.setdefault("recipe", spec.predict and spec.predict.recipe)
        if "known" not in self.readings:
            self.readings["known"] = describe_known(spec, options.task)
            for key, hidden in self.readings["known"]["hidden"].items():
                self.notes.append(f"{key}: no example could know {', '.join(hidden)}. Left out.")
        self.spec = spec = as_known(spec, self.readings)
        self.clock = Clock(
            self.readings.setdefault("clock", {}), spec.predict.horizon if spec.predict else None
        )
        self.sources = {key: e.source for key, e in spec.entries.items() if e.source}
        if self.predict and self.predict.source:
            self.sources["predict"] = self.predict.source
        self.columns = {key: self._columns(key, source) for key, source in self.sources.items()}
        if not self.trained:
            self._add_unused_computed()
        # For each column of a forecast: the step of its path, and the entry there that has it.
        self.forecast_entries: dict[str, tuple[int, str]] = {}
        read = self._read() if given is None else given
        self.tables = {key: self._table(key, read[source]) for key, source in self.sources.items()}
        add_keys(spec, self.predict, self.tables, self.readings.setdefault("keys", {}))

    @property
    def trained(self) -> bool:
        return self.options.encoders is not None and not self.options.trains

    def error(self, key: str, message: str) -> HeddleError:
        return HeddleError(f"{self.spec.origin}: {key}: {message}")

    def kept_rows(self, key: str, table: Table) -> np.ndarray:
        """Which rows of an entry's table its `where` keeps."""
        kept = matching(table, self.spec.entries[key].where, self.warnings)
        if len(table) and not kept.any() and not self.trained:
            raise self.error(f"{key}.where", f"no row of {table.source.file} meets this.")
        self.notes.append(f"{key}: `where` left out {(~kept).sum():,} of {len(table):,} rows.")
        return kept

    def times(self, entry: EntrySpec, table: Table) -> np.ndarray:
        """Of an entry whose `time` is a column."""
        column, zone = str(entry.time_column), table.source.time_zone
        if zone and entry.time_of_day:  # The hours count from the zone's own midnight.
            table.reading(column)["has_hours"] = True
        time = self.clock.read(table, column)
        if not entry.time_of_day:
            return time
        if len(time) and (not self.clock.is_calendar or (to_local(time, zone) % DAY).any()):
            problem = f"`time_of_day` needs '{entry.time_column}' to hold dates without a time."
            raise table.column_error(entry.time_of_day, problem)
        seconds = seconds_of_day(table, entry.time_of_day, time)
        if empty := int(np.isnan(seconds).sum()):
            where = f"{table.source.file}, '{entry.time_of_day}'"
            self.notes.append(f"{where}: {empty:,} rows have no time of day, and get midnight.")
        return time + np.nan_to_num(seconds)

    def _columns(self, key: str, source: Source) -> list[str]:
        columns: list[str | None] = [name for name, entry in self._also.items() if entry == key]
        if (entry := self.spec.entries.get(key)) is not None:
            columns += _named_columns(self.spec, entry)
        if (predict := self.predict) and key in predict.entries:
            columns += [predict.id, predict.time, predict.column, predict.split_column(source)]
            columns += [known_column(predict.known)]
        if predict and key == predict.weighted_entry:
            columns += [predict.weight]
        return list(dict.fromkeys(_parts(columns)))

    def _compute(self, key: str) -> Compute:
        entry = self.spec.entries.get(key) or self.spec.predict
        return entry.compute if entry else {}

    def _add_unused_computed(self) -> None:
        """Training computes even a column that nothing names, so that its mistakes show."""
        named = [(key, name) for key, names in self.columns.items() for name in names]
        used = {part for key, name in named for part in with_inputs(name, self._compute(key))}
        for key, entry in self.spec.entries.items():
            if "compute" in entry.model_fields_set:
                self.columns[key] += [name for name in entry.compute if name not in used]

    def _stored(self, key: str) -> list[str]:
        return stored_columns(self.columns[key], self._compute(key))

    def _read(self) -> dict[Source, Table]:
        forecast = self.predict and self.predict.forecast
        choices = self._forecast_choices(forecast) if forecast else {}
        open_ended: set[Source] = set()
        for column, places in choices.items():
            if len(places) > 1:  # Only the headers can tell which table has it.
                open_ended.update(self.sources[key] for _, key in places)
            else:
                self.columns[places[0][1]].append(column)
        wanted: dict[Source, list[str]] = defaultdict(list)
        for key, source in self.sources.items():
            wanted[with_stored_delimiter(source, key, self.readings)] += self._stored(key)
        tables = read_tables(
            {s: None if s in open_ended else wanted[s] for s in wanted}, self.notes
        )
        delimiters = self.readings.setdefault("delimiters", {})
        for key, source in () if self.trained else self.sources.items():
            delimiters[key] = tables[source].source.usual_delimiter
        headers = self.readings.setdefault("headers", {})  # New rows may name only these columns.
        for key, source in self.sources.items():
            headers[key] = sorted({*headers.get(key, ()), *map(fold, tables[source].header)})
        for column, places in choices.items():
            names = {key: tables[self.sources[key]].columns.column_names for _, key in places}
            names = {key: [*names[key], *self._compute(key)] for key in names}
            holders = [place for place in places if fold(column) in map(fold, names[place[1]])]
            if not holders:
                hint = suggest(column, [name for key in names for name in names[key]])
                problem = f"neither {' nor '.join(names)} has a column '{column}'. {hint}"
                raise self.error("predict.forecast", problem)
            self.forecast_entries[column] = holders[0]
            self.columns[holders[0][1]].append(column)
        return tables

    def _forecast_choices(self, forecast: ForecastSpec) -> dict[str, list[tuple[int, str]]]:
        """For each column that the forecast names, the steps and entries that could have it. The
        end of the path comes first, and none comes after one that is known to have it."""
        assert self.predict is not None
        places: list[tuple[int, str]] = []
        for at, (name, _, end) in enumerate(self.spec.steps(forecast, str(self.predict.node))):
            edges, nodes = f"edges.{name}", f"nodes.{end}"
            apart = nodes in self.sources and not same_table(
                self.sources[nodes], self.sources[edges]
            )
            places = [(at, edges), *[(at, nodes)] * apart, *places]
        known = [{*map(fold, self.columns[key]), *self._compute(key)} for _, key in places]
        return {
            column: places[: [*(fold(column) in names for names in known), True].index(True) + 1]
            for column in filter(None, [forecast.column, *forecast.where])
        }

    def _table(self, key: str, table: Table) -> Table:
        readings = self.readings.setdefault("columns", {}).setdefault(key, {})
        stored = {fold(name): reading for name, reading in readings.items()}
        for name in (*self.columns[key], *self._stored(key)):
            if fold(name) in stored:
                readings.setdefault(name, stored[fold(name)])
        table = with_columns(table, {name: name for name in self._stored(key)})
        table = replace(table, readings=readings)
        if isinstance(edge := self.spec.entries.get(key), EdgeSpec) and edge.explode:
            table, lists = self._computed(key, table, edge.explode), set(map(fold, edge.explode))
            names = [name for name in table.columns.column_names if fold(name) in lists]
            table = exploded(table, names, edge.separator)
        table = self._computed(key, table, self.columns[key], only_kept=True)
        if self.predict and key in self.predict.entries and isinstance(self.predict.split, Masks):
            table = with_split(table, self.predict.split)
        return table

    def _computed(
        self, key: str, table: Table, names: Sequence[str], only_kept: bool = False
    ) -> Table:
        """With those of the columns that `compute` makes. With `only_kept`, a row that `where`
        leaves out by its own cells need not be readable, but for its id."""
        if not (compute := self._compute(key)):
            return table
        entry, kept = self.spec.entries.get(key), None
        stored = self.readings.setdefault("compute", {}).setdefault(key, {})
        computer = Computer(compute, stored, entry.features if entry else (), self.warnings)
        if isinstance(entry, NodeSpec):
            table = computer.add(table, _parts([entry.id, *entry.unique_columns]))
        if entry and only_kept:
            plain = {name: rule for name, rule in entry.where.items() if fold(name) not in compute}
            kept = matching(table, plain, [])
        return computer.add(table, names, kept)


def entry_columns(spec: GraphSpec, entry: NodeSpec | EdgeSpec) -> list[str]:
    """The columns of its table that an entry reads."""
    return stored_columns(_named_columns(spec, entry), entry.compute)


def _named_columns(spec: GraphSpec, entry: NodeSpec | EdgeSpec) -> list[str]:
    """Those that its keys name, some of which it may compute."""
    columns: list[str | None]
    if isinstance(entry, NodeSpec):
        columns = [entry.id, *entry.unique_columns]
    else:
        columns = [*entry.src.columns, *entry.dst.columns, entry.relation, entry.weight]
        columns += [time_key(spec, entry), *entry.explode]
    columns += [*(f.column for f in entry.features if not f.file), entry.time_column]
    columns += [known_column(feature.known) for feature in entry.features]
    return _parts(
        [*columns, *entry.where, *entry.asked_for, *(entry.unique or ()), entry.time_of_day]
    )


def _parts(columns: list[str | None]) -> list[str]:
    return [part for column in columns if column for part in parts_of(column)]


def with_stored_delimiter(source: Source, key: str, readings: dict[str, Any]) -> Source:
    """The source of the entry at `key`, to be split as it was in training."""
    return replace(source, usual_delimiter=readings.get("delimiters", {}).get(key))


def with_columns(table: Table, names: dict[str, str]) -> Table:
    """Under each key of `names`, the column that its value names."""
    header = table.columns.column_names

    def find(name: str) -> int:
        return header.index(name) if name in header else find_columns(place, header, [name])[0]

    place = table.files[0] if table.files else table.source.file
    columns = pa.table({new: table.columns[find(old)] for new, old in names.items()})
    return replace(table, columns=columns)
