"""Exact counts, sums and means of a node's timed edges, and of its children's, as of any time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Self

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Columns, Dataset
from heddle.data.graph import Graph, InEdges, Relation
from heddle.data.merged_runs import spans
from heddle.data.overlay import Overlay
from heddle.data.stacked import rows_at
from heddle.features.events import Events, Windows
from heddle.features.joins import (
    MAX_RELATIONS,
    AllEdges,
    Joins,
    Path,
    distinct_nodes,
    edges_up_to,
    is_edited,
    is_late,
    spans_to_walk,
    walk,
    walk_all,
)
from heddle.features.provider import Chosen, ColumnRecord, Provider, Read
from heddle.ops.cpu.ranges import EventColumns, first_after
from heddle.ops.cpu.sampling import offsets
from heddle.runtime import pieces

MAX_COLUMNS = 192  # Summed for one node type, over all of its own relations.
MAX_JOINED_COLUMNS = 16  # Summed over one join.
MAX_JOINS = 24  # Of each length, for one node type.


@dataclass(frozen=True)
class EventStatistics(Provider):
    """Of one relation's edges into a node. It sums columns of the edges and of their sources.

    With `through`, they are the edges into the nodes that those relations lead from: the votes on a
    user's posts. That path is collapsed once into one list for each node.
    """

    kind = "event_statistics"

    relation: Relation
    of_edge: tuple[str, ...]
    of_source: tuple[str, ...]
    windows: Windows
    through: tuple[Relation, ...] = ()

    @classmethod
    def fit(cls, joins: Joins, node_type: str) -> list[Provider]:
        own = sorted(timed_relations(joins.dataset.graph, node_type, joins.until)[:MAX_RELATIONS])
        found = [cls.along(joins, (relation,), MAX_COLUMNS // len(own)) for relation in own]
        return [*found, *cls.joined(joins, node_type)]

    @classmethod
    def joined(cls, joins: Joins, node_type: str, steps: int = 3) -> list[Provider]:
        """Over the joins of two to `steps` steps. One that begins at a parent is its history."""
        paths: list[Path] = [(r,) for r in joins.into(node_type) if not joins.is_key(r)]
        found = []
        for _ in range(steps - 1):
            paths = list(islice((p for path in paths for p in joins.longer(path)), MAX_JOINS))
            found += [cls.along(joins, path) for path in paths if any(map(joins.is_timed, path))]
        # An event has only one parent, so a join to it adds nothing but that parent's columns.
        return [
            p.only([at for at, c in enumerate(p.columns) if c.sources]) if is_key else p
            for p in found
            if not (is_key := joins.is_key(p.relation)) or p.sources
        ]

    @classmethod
    def along(cls, joins: Joins, path: Path, most: int = MAX_JOINED_COLUMNS) -> Self:
        found = cls.of(joins.dataset, path[0], joins.unit, most)
        of_source = () if is_late(path[0]) else found.of_source  # The relation it repeats has them.
        return replace(found, of_source=of_source, windows=joins.windows(path), through=path[1:])

    @classmethod
    def of(cls, dataset: Dataset, relation: Relation, unit: float, most: int = MAX_COLUMNS) -> Self:
        of_edge = _names(_edge_columns(dataset, relation)[0])[:most]
        source = dataset.features[dataset.graph.node_types.index(relation.src)]
        of_source = _names(source.history_columns)[: most - len(of_edge)]
        return cls(unit, relation, of_edge, of_source, Windows())

    @property
    def path(self) -> Path:
        return self.relation, *self.through

    @property
    def relations(self) -> tuple[Relation, ...]:
        return tuple(dict.fromkeys(self.path))

    @property
    def sources(self) -> list[str]:
        return [*self.of_edge, *(f"{self.relation.src}.{name}" for name in self.of_source)]

    @property
    def columns(self) -> list[ColumnRecord]:
        return self.windows.columns(self.sources, self.path)

    def only(self, positions: Sequence[int]) -> Provider:
        columns = self.columns
        wanted = [columns[at] for at in positions]
        return Chosen.among(self.summing([s for c in wanted for s in c.sources]), wanted)

    def summing(self, sources: Sequence[str]) -> Self:
        """With only some of its `sources`."""
        of_edge = tuple(name for name in self.of_edge if name in sources)
        of_source = tuple(n for n in self.of_source if f"{self.relation.src}.{n}" in sources)
        return replace(self, of_edge=of_edge, of_source=of_source)

    def open(self, dataset: Dataset) -> Events:
        edges = walk_all(dataset, self.path)
        return Events(edges.ptr, edges.time, self.cells(dataset, edges), self.unit, self.windows)

    def read_once(self, dataset: Dataset, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        distinct, groups = distinct_nodes(nodes)

        def events_of(some: np.ndarray) -> Events:
            return self._events(dataset, walk(dataset, self.path, some), len(some))

        if len(parts := list(spans_to_walk(dataset, self.path, distinct))) == 1:
            return events_of(distinct)(groups, time)
        out = np.empty((len(nodes), len(self.columns)), np.float32)
        for span in parts:
            rows = (span.start <= groups) & (groups < span.stop)
            out[rows] = events_of(distinct[span])(groups[rows] - span.start, time[rows])
        return out

    def reopen(self, read: Events, overlay: Overlay) -> Read:
        if not is_edited(overlay, self.path):
            return read
        if self.through:
            return partial(self.read_once, overlay)
        return partial(self._with_new_rows, read, overlay)

    def _with_new_rows(
        self, old: Events, overlay: Overlay, nodes: np.ndarray, time: np.ndarray
    ) -> np.ndarray:
        """The sums of a node's new events are added to those of its old, which may be millions."""
        merged, graph = overlay.runs, overlay.graph
        ids = nodes + graph.start_of(self.relation.dst)
        if len(merged.gone) and np.isin(ids, merged.shortened).any():
            return self.read_once(overlay, nodes, time)
        runs = merged.runs_of(ids, time, graph.relations.index(self.relation))
        runs = runs.take(runs.last > runs.first)
        if not len(runs.row):
            return old(nodes, time)
        latest = np.zeros((len(ids), old.latest.size), np.int64)  # How many of those are new.
        latest[runs.row] = merged.new_among_latest(runs, old.latest)
        first, stop = old.span_of(nodes)
        owner, entries = spans(runs.first, runs.last - runs.first)
        new, rows = merged.new.take(entries), runs.row[owner]
        day = self.windows.day or 1.0
        limits = np.floor(new.time / day) * day + [[0], [day]]
        limits = np.minimum(np.nextafter(limits, -np.inf), time[rows])
        before, after = first_after(old.time, limits, first[rows], stop[rows])
        # An event without a time has a day of its own, which begins and ends at -inf.
        repeats = new.shares_time, (before < after) | new.shares_time
        edges = InEdges(rows, new.source, new.time, new.edge_id, new.weight)
        events = self._events(overlay, edges, len(ids), repeats)
        tally = old.tally(first, stop, time, old.latest - latest)
        tally = tally.plus(events.tally(events.ptr[:-1], events.ptr[1:], time, latest))
        return old.statistics(tally, time)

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

    def cells(self, dataset: Dataset, edges: InEdges | AllEdges) -> EventColumns:
        """The `sources` of some edges of its relation."""
        number = dataset.graph.node_types.index(self.relation.src)
        of_edge, start = _edge_columns(dataset, self.relation)
        of_source = dataset.features[number].history_columns
        sources = _from(edges.source, dataset.graph.type_starts[number] * bool(self.of_source))
        return EventColumns(
            *select_columns(of_edge, self.of_edge, _from(edges.edge_id, start), np.float32),
            *select_columns(of_source, self.of_source, sources, np.float32),
        )

    def _events(
        self,
        dataset: Dataset,
        edges: InEdges,
        groups: int,
        repeats: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Events:
        ptr = offsets(np.bincount(edges.row, minlength=groups))
        time = np.require(edges.time, requirements=["C", "W"])
        return Events(ptr, time, self.cells(dataset, edges), self.unit, self.windows, repeats)


def timed_relations(graph: Graph, node_type: str, until: float = np.inf) -> list[Relation]:
    """Those that reach the type by an edge with a time. The one with the most up to `until` comes
    first, so that no later edge moves a column."""
    if graph.time is None:
        return []
    untimed, early, ever = (edges_up_to(graph, time) for time in (-np.inf, until, np.inf))
    order = np.argsort(untimed - early, kind="stable").tolist()
    timed = (graph.relations[number] for number in order if ever[number] > untimed[number])
    return [relation for relation in timed if relation.dst == node_type]


def _from(ids: np.ndarray, start: int) -> np.ndarray:
    return pieces.rowwise(lambda part: part - start, ids) if start else ids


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
    if columns is None or not names:
        return np.full((1, len(names)), np.nan, dtype), pieces.spilled(np.zeros(len(rows), int))
    if isinstance(columns.values, Tensor) and len(rows) >= columns.values.shape[0] // 2:
        values = columns.values.numpy()
    else:
        values, rows = rows_at(columns.values, rows), np.arange(len(rows))
    if columns.names == tuple(names):
        return np.ascontiguousarray(values, dtype), rows
    out: np.ndarray = np.full((len(values), len(names)), np.nan, dtype)
    for at, name in enumerate(names):
        if name in columns.names:
            out[:, at] = values[:, columns.names.index(name)]
    return pieces.spilled(out), rows
