"""A user's file of pairs to score."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import RawGraph
from heddle.data.graph import Graph, Relation
from heddle.data.tables import values
from heddle.data.tables.clock import Clock
from heddle.data.tables.origin import Source, fold
from heddle.data.tables.sources import read_table
from heddle.data.tables.table import Table, find_columns
from heddle.errors import suggest

_PLAIN_NAMES = ("src", "dst", "relation", "time")


@dataclass(frozen=True)
class Pairs:
    relations: tuple[Relation, ...]
    relation: np.ndarray  # Positions in `relations`.
    src: np.ndarray  # Ids within their types.
    dst: np.ndarray
    time: Tensor | None

    def edges(self, graph: Graph) -> Tensor:
        return graph.number_edges(self.relations, self.relation, self.src, self.dst)

    def removed_from(self, raw: RawGraph) -> RawGraph:
        """The graph without these pairs, under any of the relations, as in training."""
        edges, asked = dict(raw.edges), self.src.astype(np.int64) << 32 | self.dst
        for relation in edges.keys() & set(self.relations):
            own = edges[relation]
            found = np.isin(own.src.astype(np.int64) << 32 | own.dst, asked)
            if relation in raw.symmetric:
                found |= np.isin(own.dst.astype(np.int64) << 32 | own.src, asked)
            edges[relation] = own.take(~found)
        return replace(raw, edges=edges)


def read_pairs(
    file: Any,
    raw: RawGraph,
    relations: tuple[Relation, ...],
    columns: list[str | None],
    by_relation: bool,
) -> Pairs:
    """`file` is a path or a frame. Its columns are named as in training, or src, dst, relation and
    time. The relation is read only where there is a choice and the model takes one."""
    in_memory = not isinstance(file, str | Path)
    source = (
        Source(Path(), "pairs", frame=pa.table(file)) if in_memory else Source(Path(), str(file))
    )
    table = read_table(source, None, [])
    header = table.columns.column_names
    src, dst, relation, time = (
        own if own and fold(own) in map(fold, header) else plain
        for own, plain in zip(columns, _PLAIN_NAMES, strict=True)
    )

    def named(column: str) -> str:
        return header[find_columns(source.file, header, [column])[0]]

    numbers = np.zeros(len(table), np.int64)
    if by_relation and len(relations) > 1:
        numbers = _relation_numbers(table, named(relation), relations)
    return Pairs(
        relations,
        numbers,
        _nodes(table, named(src), raw, np.array([r.src for r in relations])[numbers]),
        _nodes(table, named(dst), raw, np.array([r.dst for r in relations])[numbers]),
        torch.from_numpy(Clock().read(table, named(time)))
        if fold(time) in map(fold, header)
        else None,
    )


def _relation_numbers(table: Table, column: str, relations: tuple[Relation, ...]) -> np.ndarray:
    """By the relation's name, or by the value in its table's relation column."""
    cells, names = values.text(table, column), [relation.name for relation in relations]
    spellings = pa.array(names + [name.partition(":")[2] for name in names], values.TEXT)
    numbers = values.codes(cells, spellings)
    if (numbers < 0).any():
        row = int(numbers.argmin())
        hint = suggest(cells[row].as_py(), names)
        raise table.error(
            row, column, f"the model has no relation {values.shown(cells[row])}. {hint}"
        )
    return numbers % len(names)


def _nodes(table: Table, column: str, raw: RawGraph, types: np.ndarray) -> np.ndarray:
    cells, nodes = values.ids(table, column), np.full(len(table), -1)
    for name in set(np.unique(types).tolist()) & raw.nodes.keys():
        known = raw.nodes[name].ids
        known = (
            pa.array(np.arange(raw.nodes[name].count)).cast(values.TEXT) if known is None else known
        )
        nodes[types == name] = values.codes(cells.filter(types == name), known)
    if (nodes < 0).any():
        row = int(nodes.argmin())
        raise table.error(
            row,
            column,
            f"the graph has no {types[row]} {values.shown(cells[row])} ({(nodes < 0).sum():,} such "
            "rows). Remove the row, or give a newer graph that has this id with data.path.",
        )
    return nodes
