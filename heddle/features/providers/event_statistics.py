"""Exact counts, sums and means of a node's timed edges, as of any time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Columns, Dataset
from heddle.data.graph import Graph, InEdges, Relation
from heddle.data.merged_runs import spans
from heddle.data.overlay import Overlay
from heddle.features.events import Events, Windows
from heddle.features.provider import ColumnRecord, Provider, Read
from heddle.ops.cpu.ranges import EventColumns
from heddle.ops.cpu.sampling import offsets

MAX_RELATIONS = 32  # For each node type: those with the most edges.
MAX_COLUMNS = 192  # Summed for one node type, over all of its relations.


@dataclass(frozen=True)
class EventStatistics(Provider):
    """Of one relation's edges into a node. It sums columns of the edges and of their sources."""

    kind = "event_statistics"

    relation: Relation
    of_edge: tuple[str, ...]
    of_source: tuple[str, ...]
    windows: Windows

    @classmethod
    def fit(cls, dataset: Dataset, node_type: str, unit: float) -> list[Self]:
        relations = sorted(timed_relations(dataset.graph, node_type)[:MAX_RELATIONS])
        return [cls.of(dataset, r, unit, MAX_COLUMNS // len(relations)) for r in relations]

    @classmethod
    def of(cls, dataset: Dataset, relation: Relation, unit: float, most: int = MAX_COLUMNS) -> Self:
        of_edge = _names(_edge_columns(dataset, relation)[0])[:most]
        source = dataset.features[dataset.graph.node_types.index(relation.src)]
        of_source = _names(source.history_columns)[: most - len(of_edge)]
        return cls(unit, relation, of_edge, of_source, Windows())

    @property
    def columns(self) -> list[ColumnRecord]:
        sources = [*self.of_edge, *(f"{self.relation.src}.{name}" for name in self.of_source)]
        return self.windows.columns(sources, (self.relation,))

    def open(self, dataset: Dataset) -> Events:
        return self._of_nodes(dataset, dataset.graph.nodes_of(self.relation.dst))

    def reopen(self, read: Events, overlay: Overlay) -> Read:
        return partial(self._with_new_rows, read, overlay)

    def _with_new_rows(
        self, old: Events, overlay: Overlay, nodes: np.ndarray, time: np.ndarray
    ) -> np.ndarray:
        """The sums of a node's new events are added to those of its old, which may be millions."""
        merged, graph = overlay.runs, overlay.graph
        ids = nodes + graph.start_of(self.relation.dst)
        if np.isin(ids, merged.shortened).any():
            return self._of_nodes(overlay, torch.from_numpy(ids))(np.arange(len(ids)), time)
        runs = merged.runs_of(ids, time)
        runs = runs.take(runs.relation == graph.relations.index(self.relation))
        latest = np.zeros((len(ids), old.latest.size), np.int64)  # How many of those are new.
        for at, count in enumerate(self.windows.latest):
            latest[runs.row, at] = runs.last - merged.first_new_from(runs, runs.length - count)
        count = len(old.ptr) - 1
        first, stop = old.ptr[nodes.clip(max=count)], old.ptr[(nodes + 1).clip(max=count)]
        tally = old.tally(first, stop, time, old.latest - latest)
        owner, entries = spans(runs.first, runs.last - runs.first)
        if len(entries):
            new = merged.new.take(entries)
            edges = InEdges(runs.row[owner], new.source, new.time, new.edge_id, new.weight)
            events = self._events(overlay, edges, len(ids), new.shares_time)
            tally = tally.plus(events.tally(events.ptr[:-1], events.ptr[1:], time, latest))
        return tally.statistics(time, self.unit)

    def _of_nodes(self, dataset: Dataset, nodes: Tensor) -> Events:
        edges = dataset.edges_into(dataset.graph.relations.index(self.relation), nodes)
        return self._events(dataset, edges, len(nodes))

    def of_pairs(self, dataset: Dataset, nodes: Tensor) -> tuple[Events, Tensor]:
        """A group for each pair that the relation joins into `nodes`, and their ascending keys.

        A key is `destination * nodes + source`, in global ids.
        """
        graph = dataset.graph
        edges = dataset.edges_into(graph.relations.index(self.relation), nodes)
        keys = torch.from_numpy(nodes.numpy()[edges.row] * graph.num_nodes + edges.source)
        keys, order = keys.sort(stable=True)
        keys, pairs = keys.unique_consecutive(return_inverse=True)
        edges = InEdges(pairs.numpy(), *(values[order.numpy()] for values in edges[1:]))
        return self._events(dataset, edges, len(keys)), keys

    def _events(
        self, dataset: Dataset, edges: InEdges, groups: int, repeats: np.ndarray | None = None
    ) -> Events:
        number = dataset.graph.node_types.index(self.relation.src)
        of_edge, start = _edge_columns(dataset, self.relation)
        of_source = dataset.features[number].history_columns
        sources = edges.source - dataset.graph.type_starts[number]
        columns = EventColumns(
            *select_columns(of_edge, self.of_edge, edges.edge_id - start, np.float32),
            *select_columns(of_source, self.of_source, sources, np.float32),
        )
        ptr = offsets(np.bincount(edges.row, minlength=groups))
        time = np.require(edges.time, requirements=["C", "W"])
        return Events(ptr, time, columns, self.unit, self.windows, repeats)


def timed_relations(graph: Graph, node_type: str) -> list[Relation]:
    """Those that reach the type by an edge with a time. The one with the most comes first."""
    if graph.time is None:
        return []
    number = graph.node_types.index(node_type)
    first, stop = (graph.run_ptr[node] for node in graph.type_starts[number : number + 2])
    ptr = graph.edge_ptr[first : stop + 1]
    relation = graph.run_relation[first:stop].repeat_interleave(ptr.diff())
    counts = relation[graph.time[ptr[0] : ptr[-1]].isfinite()].bincount()
    order = counts.argsort(descending=True, stable=True).tolist()
    return [graph.relations[number] for number in order if counts[number]]


def _edge_columns(dataset: Dataset, relation: Relation) -> tuple[Columns | None, int]:
    """The history columns of the relation's table, and the table's first edge id."""
    for table in dataset.edge_tables:
        if {relation, relation.flipped()} & set(table.relations):
            return table.features.history_columns, table.start
    return None, 0


def _names(columns: Columns | None) -> tuple[str, ...]:
    return columns.names if columns else ()


def select_columns(
    columns: Columns | None, names: Sequence[str], rows: np.ndarray, dtype: type = np.float64
) -> tuple[np.ndarray, np.ndarray]:
    """A matrix of the named columns, and where it has `rows`. One that the data lacks is empty."""
    if columns is None:
        return np.full((1, len(names)), np.nan, dtype), np.zeros_like(rows)
    values = columns.values
    if len(rows) < len(values) // 2 or not isinstance(values, Tensor):
        values, rows = values.index_select(0, torch.from_numpy(rows)), np.arange(len(rows))
    if columns.names == tuple(names):
        return values.contiguous().numpy().astype(dtype, copy=False), rows
    out: np.ndarray = np.full((len(values), len(names)), np.nan, dtype)
    for at, name in enumerate(names):
        if name in columns.names:
            out[:, at] = values[:, columns.names.index(name)].numpy()
    return out, rows
