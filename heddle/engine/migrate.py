"""Turns what an earlier release stored into today's form, as it is loaded.

No other code asks how old a run is. Where an earlier release behaved otherwise, the migration
writes the ordinary keys that ask for that behaviour. The files on disk stay as they are.

| format | written by | it added |
|---|---|---|
| 1 | c01e6f3 | |
| 2 | 50f2915 | a digest, the readings of columns, and nodes in the order of their ids |
| 3 | 50f2915 | sharded tables beside the checkpoint |
| 4 | today | |
"""

import json
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import pyarrow as pa

from heddle.data.dataset import RawGraph
from heddle.dataset.readers.base import Fingerprint, Reader
from heddle.dataset.readers.tables import TablesReader
from heddle.dataset.readers.triples import NODE_TYPE
from heddle.features.drift.compare import MIN_ROWS
from heddle.ingest.cells.dates import date_cells
from heddle.ingest.cells.table import Table
from heddle.ingest.cells.time_units import unit_by_extremes
from heddle.ingest.cells.values import is_list
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.spec.spec import GraphSpec, TimeFrom
from heddle.ingest.tables.entries import Entries
from heddle.ingest.tables.joined import Joined
from heddle.questions.nodes import node_target
from heddle.questions.splits import random_split, strata_of

FORMAT = 4
Stored = dict[str, Any]
_REFIT = "refit_as_format_3"  # A reading of a run or a search that stored no encoders.
_NO_TOTALS = {"totals": False}  # Sums and counts had the loss of any other amount.
_ALL_EXAMPLES = {"all_examples": True}  # A forecast keeps them all, however many they are.
_AS_WRITTEN = {"known": None}  # Every cell is known at its row's time, and no label is history.
_LOOSE_SPLIT = {"loose_split": True}  # Timed nodes are split at random, and a split may mix times.
# The readings under which a column's cells mean what they did up to format 3.
_OLD_CELLS = {
    "reads_zone_letters": False,
    "tries_year_first": False,
    "reads_accounting": False,
    "reads_day_numbers": False,
    "literal_ids": True,
}

# Each setting that the first release lacked, with the value under which a run that does not store
# it behaves as it did. These values never change, even if the setting's default does.
ADDED_SETTINGS: dict[str, Any] = {
    "model.residual": False,
    "model.norm": False,
    "model.label_input": False,
    "model.id_embeddings": True,
    "model.history": False,
    "model.history_width": None,
    "model.ages": False,
    "model.frontier": 2048,
    "model.heads": None,
    "model.layer": None,
    "model.layer_options": {},
    "model.trees": False,
    "model.pair_features": False,
    "task.num_candidates": None,
    "task.max_queries": 16_000,
    "task.threshold.flag_rate": None,
    "task.threshold.precision": None,
    "task.threshold.recall": None,
    "task.threshold.cost": None,
    "sampler.epoch_size": None,
    "data.order": "auto",
    "data.ignore": [],
    "data.labels.literal_classes": False,
    "data.frozen_history": True,
    "devices.tables": "auto",
    "trainer.budget_minutes": None,
    "trainer.decay_steps": None,
    "trainer.average": 0.0,
    "trainer.optimizer": "adam",
    "trainer.warmup_steps": 0,
    "trainer.grad_clip": None,
    "trainer.accumulate": 1,
    "trainer.refit": "none",
    "trainer.backtest": 0,
    "report.by": [],
    "init_from": None,
    "accept": [],
}


def settings(stored: Stored) -> Stored:
    """The settings of a checkpoint, config.yaml or search.json, with those added since."""
    complete = deepcopy(stored)
    for key, value in ADDED_SETTINGS.items():
        *groups, name = key.split(".")
        group = reduce(lambda outer, inner: outer.setdefault(inner, {}), groups, complete)
        group.setdefault(name, deepcopy(value))
    return complete


def settings_as_before(stored: Stored) -> Stored:
    """The added settings in which a run behaves as if its release had lacked them."""
    complete = settings(stored)
    return {
        key: value
        for key, value in ADDED_SETTINGS.items()
        if reduce(getitem, key.split("."), complete) == value
    }


def search(stored: Stored) -> Stored:
    """The contents of search.json, which had no `readings` in format 3."""
    return {
        "readings": {_REFIT: True} | _NO_TOTALS | _AS_WRITTEN | _LOOSE_SPLIT | _ALL_EXAMPLES
    } | stored


def needs_digest(version: int) -> bool:
    """Format 1 has only the checksums of its archive."""
    return version > 1


def upgraded(stored: Stored) -> Stored:
    """The contents of a checkpoint file, which holds a model or the state to resume from."""
    version = stored["format_version"]
    if version == FORMAT:
        return stored
    if "optimizer" in stored:
        steps = {1: _state_from_format_1, 3: _state_from_format_3}
    elif "embedding_ids" in stored:
        steps = {1: _model_from_format_1, 3: _model_from_format_3}
    else:
        return stored
    meta = json.loads(stored["meta"])
    for last_format, step in steps.items():
        if version <= last_format:
            step(stored, meta)
    return stored | {"format_version": FORMAT, "meta": json.dumps(meta)}


# Each step changes the file's contents, and the JSON in its `meta`, in place.


def _model_from_format_1(stored: Stored, meta: Stored) -> None:
    _add_missing(stored, step=None, split_time=None, split_labels=None, known_labels={})
    _add_missing(meta, readings={}, edges=None, history=None)
    if "node_type" in (target := meta["target"]):
        _add_missing(target, listed=False, timed=False)
    elif "columns" in target:
        _add_missing(target, timed=target["columns"][3] is not None)


def _model_from_format_3(stored: Stored, meta: Stored) -> None:
    """Format 2 has the same contents."""
    meta["readings"].pop("legacy", None)
    _keep_old_cells(meta["readings"])
    meta["readings"] |= _node_order(meta) | _NO_TOTALS | _AS_WRITTEN | _LOOSE_SPLIT | _ALL_EXAMPLES
    if "facts" in meta["readings"]:
        meta["readings"]["history_columns"] = meta["readings"].pop("facts")
    _add_providers(meta)
    _add_activity(meta["readings"])


def _add_activity(readings: Stored) -> None:
    """Only the profiles for drift say how many rows a table had, and how large its numbers were."""
    for key, table in readings.get("profiles", {}).items():
        if (last := table["until"]) is not None:
            found = {"rows": table["rows"], "cuts": [last], "counts": [table["rows"]], "last": last}
            readings.setdefault("activity", {})[key] = found
        for parts in table["columns"].values():
            if "bounds" in (values := parts.get("values", {})) and "mean" not in values:
                parts |= _sizes(values)


def _sizes(values: Stored) -> Stored:
    """The quartiles lie between those of the bins' lower ends and those of their upper ends."""
    bounds, counts = np.abs(values["bounds"]), np.array(values["counts"][1:-1])
    ends = np.c_[bounds[np.r_[0, : len(bounds)].repeat(2)[1:-1]], bounds.repeat(2)]
    ends, counts = np.sort(ends[ends.any(1)]), counts[ends.any(1)]
    if counts.sum() < MIN_ROWS:
        return {}
    low, high = np.quantile(ends, [0.25, 0.5, 0.75], 0, weights=counts, method="inverted_cdf").T
    return {"sizes": {"low": low.tolist(), "high": high.tolist()}}


def _keep_old_cells(readings: Stored) -> None:
    for reading in (
        *(column for entry in readings.get("columns", {}).values() for column in entry.values()),
        *(column["reading"] for column in readings.get("clock", {}).get("columns", [])),
    ):
        reading.update(_OLD_CELLS)
    for reading in readings.get("ids", {}).values() if "columns" in readings else ():
        reading["literal_ids"] = True


def _add_providers(meta: Stored) -> None:
    """History was a list of relations and dates, and its windows were constants."""
    windows = {"lengths": [0.25, 1.0, 3.0, 12.0], "latest": [1, 3, 10, 30]}
    events = {"kind": "event_statistics", "windows": windows}
    if history := meta["history"]:
        unit, providers = history["unit"], []
        by_type = zip(meta["types"], history["relations"], history["dates"], strict=True)
        for name, summed, dates in by_type:
            providers.append([events | {"unit": unit} | relation for relation in summed])
            if dates:
                providers[-1].append(
                    {"kind": "own_dates", "unit": unit, "node_type": name, "dates": dates}
                )
        meta["history"] = {"unit": unit, "providers": providers}
    if "horizon" in (head := meta["head"]):  # Of a link forecast, which reads each pair's history.
        (relation,) = meta["target"]["relations"]
        reverse = [*relation[2::-1], True]
        relation = reverse if reverse in meta["relations"] else relation
        head["provider"] = events | {
            "unit": head.pop("horizon"),
            "relation": dict(zip(("src", "name", "dst", "reverse"), relation, strict=True)),
            "of_edge": head.pop("columns"),
            "of_source": [],
        }


def _state_from_format_1(stored: Stored, meta: Stored) -> None:
    _add_missing(stored["optimizer"], averages=[])
    _add_missing(meta, ranks=1, loss_sums=[])


def _state_from_format_3(stored: Stored, meta: Stored) -> None:
    """Format 2 has the same contents."""
    # Its encoders may have been fitted on other rows than today's are, so it keeps its model's.
    # These readings serve until it has one.
    meta["readings"] = (
        _node_order(meta) | _NO_TOTALS | _AS_WRITTEN | _LOOSE_SPLIT | _ALL_EXAMPLES | {_REFIT: True}
    )
    meta["providers"] = None


def _node_order(meta: Stored) -> Stored:
    """A run that began in format 1 kept its order in the later formats that it wrote."""
    return {} if meta.pop("by_id", False) else {"node_order": "file"}


def _add_missing(stored: Stored, **values: Any) -> None:
    for key, value in values.items():
        stored.setdefault(key, value)


# What an earlier release did not store is worked out from the data again, as that release did it.


def reader(data: Reader, readings: Stored | None) -> Reader:
    """The reader that gives `data` to the run that stored these `readings`."""
    if readings and _REFIT in readings:
        return _Format3Reader(data)
    return _Format1Reader(data) if readings and readings.get("node_order") == "file" else data


class _OldReader(Reader):
    def __init__(self, data: Reader) -> None:
        self.data = data

    def inputs(self) -> Fingerprint | None:
        return self.data.inputs()


class _Format3Reader(_OldReader):
    """Fits the encoders and spells the ids as formats 1 to 3 did, for a run without a model."""

    def read(self, options: ReadOptions) -> RawGraph:
        readings = {key: value for key, value in (options.readings or {}).items() if key != _REFIT}
        options = replace(options, readings=readings)
        if isinstance(self.data, TablesReader):
            options = _options_of_format_3(self.data.spec, options)
        return reader(self.data, readings).read(options)


def _options_of_format_3(spec: GraphSpec, options: ReadOptions) -> ReadOptions:
    """DECIMAL ids keep their places, and only some runs leave late nodes out of their scalers."""
    entries = Entries(spec, options)
    for table in entries.tables.values():
        for column in table.columns.schema:
            table.reading(column.name).update(_OLD_CELLS)
            kind = column.type.value_type if is_list(column.type) else column.type
            if pa.types.is_decimal(kind) and kind.scale > 1:
                table.reading(column.name).setdefault("keeps_point", True)
    readings = deepcopy(entries.readings)
    cuts_nodes = (
        readings["recipe"]
        or options.history
        or any(isinstance(entry.time, TimeFrom) for entry in spec.entries.values())
        or (options.relative_dates and Joined(entries).entries.clock.is_calendar)
    )
    return replace(options, readings=readings, fits_late_nodes=not cuts_nodes)


class _Format1Reader(_OldReader):
    """Format 1 stored neither its readings nor, for every run, its split."""

    def read(self, options: ReadOptions) -> RawGraph:
        if isinstance(self.data, TablesReader):
            options = _options_of_format_1(self.data.spec, options)
        else:
            of_pyg = {"attributes": [], "edge_targets": False, "relation_order": "name"}
            of_triples = {"ids": {NODE_TYPE: {"keeps_point": True}}}
            options = replace(
                options, readings={**(options.readings or {}), **of_pyg, **of_triples}
            )
        raw = self.data.read(options)
        return replace(raw, readings=raw.readings | {"node_order": "file", "keeps_degrees": True})


def _options_of_format_1(spec: GraphSpec, options: ReadOptions) -> ReadOptions:
    """Ids keep `.0`, numbers get a unit by their extremes, and nodes are split by position."""
    entries = Entries(spec, replace(options, readings={**(options.readings or {}), "clock": {}}))
    entries.readings["ids"] = {
        name: {"keeps_point": True, "literal_ids": True} for name in spec.nodes
    }
    for key, table in entries.tables.items():
        for column in entries.columns[key]:
            table.reading(column).update(_OLD_CELLS, keeps_point=True)
    times = []
    for key, entry in spec.entries.items():
        if entry.time_column:
            times.append(_time_reading(entries.tables[key], entry.time_column))
        for feature in entry.features:
            if feature.type == "date":
                _infer_unit(entries.tables[key], feature.column)
    if any(reading.get("time_unit") != "steps" for reading in times):
        for reading in times:  # Plain numbers were put in one order with dates, as seconds.
            if reading.get("time_unit") == "steps":
                reading["time_unit"] = "unix_s"
    options = replace(options, readings=deepcopy(entries.readings))
    if (predict := entries.predict) and predict.node:
        target = node_target(Joined(entries), predict, predict.node)
        if target.split_at_random:
            strata = np.where(target.split.numpy() > 0, strata_of(target.labels), -1)
            return replace(options, node_split=random_split(strata, options.split_seed))
    return options


def _infer_unit(table: Table, column: str) -> None:
    numbers, reading = date_cells(table, column).numbers, table.reading(column)
    if np.isfinite(numbers).any() and not reading.get("unit"):
        reading["unit"] = unit_by_extremes(numbers)


def _time_reading(table: Table, column: str) -> Stored:
    """The column's reading, with a `time_unit`, by which the clock takes it without question."""
    cells, reading = date_cells(table, column, numbers_first=True), table.reading(column)
    if np.isfinite(cells.numbers).any():
        unit, largest = unit_by_extremes(cells.numbers), np.nanmax(np.abs(cells.numbers))
        is_small = largest < 1e7 or (largest < 1e8 and unit != "yyyymmdd")
        are_steps = reading.get("steps", is_small and not np.isfinite(cells.written).any())
        reading.setdefault("time_unit", "steps" if are_steps else reading.get("unit") or unit)
    elif cells.period:
        reading.setdefault("time_unit", "yyyymm" if cells.period == "month" else "years")
    return reading
