"""What users ask a trained model about: ids, times, examples and pairs.

All are read as training read its tables, by the `readings` that it stored.
"""

import datetime
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import Features
from heddle.data.graph import Relation
from heddle.features.encoders import FeatureColumn, encode
from heddle.ingest.cells import values
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.months import as_asked, end_of_whole_months
from heddle.ingest.cells.origin import Source, fold
from heddle.ingest.cells.table import Table
from heddle.ingest.files.frames import cell_text
from heddle.ingest.sources import read_table
from heddle.ingest.spec.spec import FeatureSpec
from heddle.ingest.tables.computed import as_computed_in_training
from heddle.ingest.tables.data_warnings import looks_like_dates
from heddle.ingest.tables.entries import with_columns
from heddle.ingest.tables.keys import key_name, with_key
from heddle.runtime.errors import HeddleError, suggest

# As `Dataset.find`.
Find = Callable[..., np.ndarray]
Readings = dict[str, Any]
_ENDS = "src", "dst", "relation", "time"  # The columns of a table of pairs.
_PLAIN_ID = re.compile(r"[\w:/@-]{1,200}", re.ASCII)  # Every reading leaves such an id as it is.


@dataclass(frozen=True)
class RawPairs:
    relations: tuple[Relation, ...]
    relation: np.ndarray  # Positions in `relations`.
    src: np.ndarray  # Ids within their types.
    dst: np.ndarray
    time: Tensor | None
    pair_features: Features | None = None  # Where the model takes any.


class UnknownIds(HeddleError):
    """The graph lacks some ids of a question. It holds what `unknown=skip` and `cold` need."""

    key: str  # Of the question, such as `ids` or `pairs`.
    ids: dict[str, list[str]]  # By type.
    rest: Any  # The key's ids, or its table, without them.

    @staticmethod
    def of(problem: str, key: str, ids: dict[str, list[str]], rest: Any) -> "UnknownIds":
        error = UnknownIds(problem)
        error.key, error.ids, error.rest = key, ids, rest
        return error


class Listed(NamedTuple):
    """What `candidates` or `exclude` holds."""

    ids: Any  # As `read_ids` takes them.
    pairs: Table | None


class RefusedTimes(NamedTuple):
    """The data cannot serve the times from `start` until before `stop`."""

    start: float
    stop: float
    problem: str
    table: str = ""  # The one whose new rows could mend it, in one of two ways:
    lacking: int = 0  # so many more up to `start`,
    pause: float = 0.0  # or enough that it never pauses for longer than this.


def refuse_times(times: np.ndarray, readings: Readings) -> np.ndarray:
    """Returns the times, unless the reading `refused_times` covers one."""
    moments = times.item() if times.size == 1 else times
    for start, stop, problem, *_ in readings.get("refused_times", ()):
        if np.count_nonzero((start <= moments) & (moments < stop)):
            raise HeddleError(problem)
    return times


def read_moment(value: Any, readings: Readings) -> float:
    """One time, from text, a number, a date or a datetime."""
    text = value.isoformat() if isinstance(value, datetime.date) else str(value)
    refuse_times(np.array(moment := _clock(readings).moment(text)), readings)
    return float(_as_asked(np.array([moment]), readings)[0])


def latest_moment(last_time: float, readings: Readings) -> float:
    """When a model is asked by default: as the data ends, or else its last whole month."""
    months = readings.get("months")
    return float(end_of_whole_months(last_time, **months)) if months else last_time


def _as_asked(times: np.ndarray, readings: Readings) -> np.ndarray:
    return as_asked(times, months["zone"]) if (months := readings.get("months")) else times


def show_times(times: np.ndarray, readings: Readings) -> pa.Array:
    return _clock(readings).show(times)


def read_ids(
    ids: Any, node_type: str = "", readings: Readings | None = None, key: str = "ids"
) -> pa.Array:
    """Ids as text, read as a table's are. A model's readings tell whether `1.0` is the id `1`."""
    if isinstance(ids, Table):
        return values.whole(_ids(ids, ids.columns.column_names[0], node_type, readings or {}))
    if _are_integers(ids):
        return pa.array(ids).cast(values.TEXT)
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        ids = ids.to_pylist()
    elif hasattr(ids, "tolist"):
        ids = ids.tolist()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        ids = [ids]
    texts = []
    for value in ids:
        if value is None or isinstance(value, list | tuple | dict) or not str(value).strip():
            raise HeddleError(f"{key}: expected text or whole numbers, but found {value!r:.40}.")
        texts.append(cell_text(value))
    if all(map(_PLAIN_ID.fullmatch, texts)):
        return pa.array(texts, values.TEXT)
    table = _open(pa.table({"id": pa.array(texts, values.TEXT)}), key, {})
    return _ids(table, "id", node_type, readings or {})


def _are_integers(ids: Any) -> bool:
    return type(ids) is np.ndarray and ids.ndim == 1 and ids.dtype in (np.int32, np.int64)


def read_list(given: Any, key: str, columns: Sequence[str | None], readings: Readings) -> Listed:
    """From a file or frame, of ids or of pairs; or from a list, which may hold both.

    `columns` are as `read_pairs` takes them.
    """
    if isinstance(given, Listed):
        return given
    if isinstance(given, str | os.PathLike) or hasattr(given, "columns"):
        table = _open(given, key, readings)
        src, dst = (_first_named(table, [columns[at], end]) for at, end in enumerate(_ENDS[:2]))
        if src and dst and not (key == "candidates" and _first_named(table, ["id"])):
            return Listed([], table)
        return Listed(_column(table, _first_named(table, ["id", dst]) or "id"), None)
    is_column = isinstance(given, pa.Array | pa.ChunkedArray) or _are_integers(given)
    if is_column or not isinstance(given, Iterable):
        return Listed(given, None)
    if isinstance(given, Mapping):
        raise HeddleError(f"{key}: expected a list, a file or a data frame.")
    ids, pairs = list[Any](), list[Any]()
    for item in given.tolist() if hasattr(given, "tolist") else given:
        if isinstance(item, list | tuple) and len(item) in (2, 3):
            item = dict(zip(("dst", "src", "relation"), (item[-1], *item[:-1]), strict=False))
        (pairs if isinstance(item, Mapping) else ids).append(item)
    if not pairs:
        return Listed(ids, None)
    if any(pair.keys() != pairs[0].keys() for pair in pairs):
        raise HeddleError(f"{key}: give every pair the same columns.")
    cells = {str(name): read_ids([pair[name] for pair in pairs], key=key) for name in pairs[0]}
    return Listed(ids, _open(pa.table(cells), key, readings))


def read_examples(
    file: Any, node_type: str, find: Find, readings: Readings
) -> tuple[np.ndarray, np.ndarray | None]:
    """The nodes of a file or frame, and their times if it has any. Its columns are named as in
    training, or id and time."""
    question, table = readings.get("question", {}), _open(file, "examples", readings)
    ids = _first_named(table, [*question.get("ids", []), "id"]) or "id"
    trained = question.get("times", [])
    time = _first_named(table, [*trained, "time"])
    if time is None and readings.get("recipe"):
        for name in table.columns.column_names:
            if fold(name) != fold(ids) and looks_like_dates(table, name):
                raise table.column_error(name, "if these are the examples' times, name it `time`.")
    nodes = _nodes("examples", table, ids, find, np.full(len(table), node_type), readings)
    return nodes, _times(table, time, trained[0] if trained else None, readings) if time else None


def read_pairs(
    file: Any,
    relations: tuple[Relation, ...],
    columns: Sequence[str | None],
    by_relation: bool,
    find: Find,
    readings: Readings,
) -> RawPairs:
    """`file` is a path or a frame. Its columns are named as in training, or src, dst, relation and
    time. The relation is read only where there is a choice and the model takes one."""
    table = _open(file, "pairs", readings)
    src, dst, relation, time = _pair_columns(table, columns)
    numbers = np.zeros(len(table), np.int64)
    if by_relation and len(relations) > 1:
        numbers = _relation_numbers(table, relation, relations)
    times = _times(table, time, columns[3], readings) if _first_named(table, [time]) else None
    return RawPairs(
        relations,
        numbers,
        _nodes("pairs", table, src, find, np.array([r.src for r in relations])[numbers], readings),
        _nodes("pairs", table, dst, find, np.array([r.dst for r in relations])[numbers], readings),
        None if times is None else torch.from_numpy(times),
        _pair_features(table, times, readings),
    )


def read_ends(
    table: Table,
    relations: tuple[Relation, ...],
    columns: Sequence[str | None],
    find: Find,
    readings: Readings,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The relations, sources and destinations of the pairs of `exclude`, as in `RawPairs`. The
    relation is -1 for all of them, which only relations between the same two types allow."""
    src, dst, relation, _ = _pair_columns(table, columns)
    numbers, types = np.full(len(table), -1), np.array([(r.src, r.dst) for r in relations])
    if len(relations) > 1 and (_first_named(table, [relation]) or (types != types[0]).any()):
        numbers = _relation_numbers(table, relation, relations)
    return (
        numbers,
        _nodes("exclude", table, src, find, types[numbers, 0], readings),
        _nodes("exclude", table, dst, find, types[numbers, 1], readings),
    )


def _pair_columns(table: Table, trained: Sequence[str | None]) -> list[str]:
    return [_first_named(table, [name]) or end for name, end in zip(trained, _ENDS, strict=True)]


def _clock(readings: Readings) -> Clock:
    return Clock(dict(readings.get("clock", {})))


def _open(file: Any, name: str, readings: Readings) -> Table:
    if isinstance(file, Table):
        return file
    question = readings.get("question", {})
    missing = tuple(question.get("missing", ()))
    source = Source(Path(), name, frame=file, missing=missing)
    if isinstance(file, str | os.PathLike):
        source = replace(source, file=str(file), frame=None)
    table = read_table(source, None, [])
    if computed := readings.get("compute", {}).get(question.get("entry")):
        keys = [part for key in (*question["ids"], *question["times"]) for part in key.split("|")]
        if name == "pairs" or computed.keys() & set(map(fold, keys)):
            table = as_computed_in_training(table, computed, readings["columns"][question["entry"]])
    header = {fold(name): name for name in table.columns.column_names}
    for key in readings.get("keys", {}).values():  # Ids of several columns, named as in training.
        for parts in key["columns"]:
            if all(fold(part) in header for part in parts) and fold("|".join(parts)) not in header:
                table = with_key(table, [header[fold(part)] for part in parts], key["parts"])
                header[fold("|".join(parts))] = ""
    return table


def _first_named(table: Table, names: Sequence[str | None]) -> str | None:
    header = set(map(fold, table.columns.column_names))
    return next((name for name in names if name and fold(name) in header), None)


def _column(table: Table, column: str, reading: dict[str, Any] | None = None) -> Table:
    """That column alone, to be read as `reading` says."""
    return replace(with_columns(table, {column: column}), readings={column: dict(reading or {})})


def _as_trained(table: Table, column: str, trained: str | None, readings: Readings) -> Table:
    """One column, with the reading that the column named `trained` had."""
    stored = readings.get("columns", {}).get(readings.get("question", {}).get("entry"), {})
    return _column(table, column, stored.get(trained))


def _times(table: Table, column: str, trained: str | None, readings: Readings) -> np.ndarray:
    times = _clock(readings).read(_as_trained(table, column, trained, readings), column)
    return _as_asked(refuse_times(times, readings), readings)


def _pair_features(table: Table, times: np.ndarray | None, readings: Readings) -> Features | None:
    question, columns = readings.get("question", {}), []
    if not question.get("own"):
        return None
    for state in readings["edge_encoders"][question["edge"]]:
        if (stored := question["own"].get(name := state["column"])) is not None:
            # Vectors that training had in a file of their own come in a column here.
            spec = FeatureSpec.model_construct(**stored | {"column": name, "file": None})
            cells = _as_trained(table, name, name, readings)
            if state.get("from_event") and times is None:
                problem = "this date counts from its event's time. Add that as the column `time`."
                raise table.column_error(name, problem)
            unfitted = np.zeros(len(table), bool)
            columns.append(FeatureColumn(cells, spec, unfitted, dict(state), asked=times))
    return Features(*encode(columns, len(table)))


def _relation_numbers(table: Table, column: str, relations: tuple[Relation, ...]) -> np.ndarray:
    """By the relation's name, or by the value in its table's relation column."""
    cells = values.text(_column(table, column), column)
    names = [relation.name for relation in relations]
    spellings = pa.array(names + [name.partition(":")[2] for name in names], values.TEXT)
    numbers = values.codes(cells, spellings)
    if (numbers < 0).any():
        row = int(numbers.argmin())
        hint = suggest(cells[row].as_py(), names)
        raise table.error(
            row, column, f"the model has no relation {values.shown(cells[row])}. {hint}"
        )
    return numbers % len(names)


def _ids(table: Table, column: str, node_type: str, readings: Readings) -> pa.Array:
    cells = _column(table, column, readings.get("ids", {}).get(node_type))
    return values.required_ids(cells, column)


def _nodes(
    asked: str, table: Table, column: str, find: Find, types: np.ndarray, readings: Readings
) -> np.ndarray:
    """`asked` is the question's key."""
    nodes, unknown = np.full(len(table), -1), {}
    for name in np.unique(types).tolist():
        rows = np.flatnonzero(types == name)
        key = key_name(name, to := readings.get("question", {}).get("to", {}).get(column))
        if to and key in readings["keys"]:  # Under its name in training, the column holds keys.
            cells = _column(table.take(rows), column, readings["keys"][key]["parts"][0])
            nodes[rows] = find(name, values.required_ids(cells, column), key)
        else:
            nodes[rows] = find(name, ids := _ids(table.take(rows), column, name, readings))
            if (lacking := nodes[rows] < 0).any():
                unknown[name] = ids.filter(lacking).to_pylist()
    if (nodes < 0).any():
        row = int(nodes.argmin())
        cell = values.shown(_column(table, column).columns[column][row])
        error = table.error(
            row,
            column,
            f"the graph has no {types[row]} {cell} ({(nodes < 0).sum():,} such "
            "rows). Remove the row, or give a newer graph that has this id with data.path.",
        )
        raise UnknownIds.of(str(error), asked, unknown, table.take(np.flatnonzero(nodes >= 0)))
    return nodes
