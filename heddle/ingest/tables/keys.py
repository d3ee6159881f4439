"""Columns that an entry makes of its table's own: ids of several columns, a split from masks, and
a row for each item of some lists."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.spec.fields import Masks, parts_of
from heddle.ingest.spec.spec import EdgeSpec, GraphSpec, PredictSpec, TimeFrom

_YES, _NO = ("true", "t", "yes", "y", "1", "1.0"), ("false", "f", "no", "n", "0", "0.0")


def key_name(node_type: str, to: str | None) -> str:
    """What a column's values find nodes by: the type's ids, or its unique column `to`."""
    return f"{node_type}[{to}]" if to else node_type


def time_key(spec: GraphSpec, edge: EdgeSpec) -> str | None:
    """Where an edge takes its time from a type that is neither of its ends: the column that joins
    them, which is named as that type's `id`."""
    ends = edge.src.type, edge.dst.type
    if isinstance(edge.time, TimeFrom) and edge.time.node_type not in ends:
        return spec.nodes[edge.time.node_type].id or None
    return None


def add_keys(
    spec: GraphSpec, predict: PredictSpec | None, tables: dict[str, Table], stored: dict[str, Any]
) -> None:
    """Give the entries' tables their ids of several columns, and make all the columns that are
    joined by such an id, or by `to`, read `1.0` alike. `stored` keeps that, and their names."""
    uses = defaultdict(list)
    for entry, column, node_type, to, separator in _keys(spec, predict):
        if to or len(parts_of(column)) > 1:
            uses[key_name(node_type, to)].append((entry, column, separator))
    for name, columns in uses.items():
        width = max(len(parts_of(column)) for _, column, _ in columns)
        state = stored.setdefault(name, {"parts": [{} for _ in range(width)], "columns": []})
        if len(state["parts"]) != width:
            problem = f"in training, {len(state['parts'])} columns made this key. Name as many."
            raise tables[columns[0][0]].column_error(columns[0][1], problem)
        columns = [use for use in columns if len(parts_of(use[1])) == width]
        for at, reading in enumerate(state["parts"]):
            named = [(entry, parts_of(column)[at], sep) for entry, column, sep in columns]
            views = [(_read_as(tables[e], part, reading), part, sep) for e, part, sep in named]
            reading["keeps_point"] = values.settle_ids(views)
        for entry, column, _ in columns:
            if width == 1:
                tables[entry].reading(column).update(state["parts"][0])
                continue
            tables[entry] = with_key(tables[entry], parts_of(column), state["parts"])
            if (parts := list(parts_of(column))) not in state["columns"]:
                state["columns"].append(parts)


def _keys(
    spec: GraphSpec, predict: PredictSpec | None
) -> Iterator[tuple[str, str, str, str | None, str | None]]:
    """The entry, column, node type, `to` and separator of each column that names nodes."""
    for name, node in spec.nodes.items():
        for to in [None, *node.unique_columns] if node.source else ():
            yield f"nodes.{name}", to or node.id, name, to, None
    for name, edge in spec.edges.items():
        for end in (edge.src, edge.dst):
            for column in end.columns:
                yield f"edges.{name}", column, end.type, end.to, end.separator
        if isinstance(edge.time, TimeFrom) and (key := time_key(spec, edge)):
            yield f"edges.{name}", key, edge.time.node_type, None, None
    if predict and predict.id and predict.node:
        yield "predict", predict.id, predict.node, predict.to, None


def with_key(table: Table, parts: Sequence[str], readings: Sequence[Mapping[str, Any]]) -> Table:
    """With a column such as `store|number` of ids such as `12|507`. An empty part empties one."""
    cells = []
    for part, reading in zip(parts, readings, strict=True):
        ids = values.ids(_read_as(table, part, reading), part)
        if values.may_hold(ids, "|") or values.may_hold(ids, "\\"):  # Else two ids could be one.
            ids = pc.replace_substring_regex(ids, r"([|\\])", r"\\\1")
        cells.append(ids)
    joined = pc.binary_join_element_wise(*cells, pa.scalar("|", values.TEXT))
    return table.with_column("|".join(parts), joined)


def ids_by_key(table: Table, id_column: str, to: str) -> tuple[pa.Array, pa.Array]:
    """The distinct values of a node table's column `to`, and the id of each."""
    keys, ids = (values.whole(values.ids(table, column)) for column in (to, id_column))
    rows = np.flatnonzero(as_mask(pc.and_(keys.is_valid(), ids.is_valid())))
    keys, ids = keys.take(rows), ids.take(rows)
    first = values.codes(keys, keys)
    if (shared := as_mask(pc.not_equal(ids, ids.take(first)))).any():
        at = int(shared.argmax())
        raise table.error(
            int(rows[at]),
            to,
            f"{values.shown(keys[at])} is repeated from {table.place(rows[first[at]])}, under "
            f"another id ({shared.sum():,} such rows). A key needs a unique column to point `to`. "
            "Correct the rows, or name more columns in `key` and `to`.",
        )
    is_first = first == np.arange(len(first))
    return keys.filter(is_first), ids.filter(is_first)


def with_split(table: Table, masks: Masks) -> Table:
    """With a column that names the split whose mask is true in each row."""
    chosen, words = np.full(len(table), -1), pa.array([*_YES, *_NO], values.TEXT)
    for at, column in enumerate(masks.parts):
        cells = pc.utf8_lower(values.text(table, column))
        word = values.codes(cells, words)
        problem = "a mask of the split must hold true or false, 1 or 0, or an empty cell."
        table.refuse(as_mask(cells.is_valid()) & (word < 0), column, problem)
        marked = (word >= 0) & (word < len(_YES))
        table.refuse(marked & (chosen >= 0), column, "this row is in two splits. Keep it in one.")
        chosen[marked] = at
    names = pa.array(masks.splits, values.TEXT).take(pa.array(chosen, mask=chosen < 0))
    return table.with_column(masks, names)


def exploded(table: Table, columns: Sequence[str], separator: str | None) -> Table:
    """A row for each item of the `columns`, whose lists go together item by item."""
    lists = {column: values.as_lists(table, column, separator) for column in columns}
    lengths = values.list_lengths(lists[columns[0]])
    for column, cells in lists.items():
        if (differ := (own := values.list_lengths(cells)) != lengths).any():
            row = int(differ.argmax())
            raise table.error(
                row,
                column,
                f"this list has {own[row]:,} items, but that of '{columns[0]}' has "
                f"{lengths[row]:,}. Under `explode` the lists of a row must be equally long.",
            )
    table = replace(table, columns=table.columns.drop_columns(list(lists)))
    rows = np.repeat(np.arange(len(lengths)), lengths)
    table = table.with_column(columns[0], pa.nulls(len(lengths))).take(rows)
    for column, cells in lists.items():
        table = table.with_column(column, pc.list_flatten(cells))
    return table


def _read_as(table: Table, column: str, reading: Mapping[str, Any]) -> Table:
    return replace(table, readings={column: dict(reading)})
