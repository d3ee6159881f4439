"""A seed's history: exact statistics of its timed edges, as of its time.

A mean over sampled neighbours cannot count, so a timed model gets these beside its messages. They
are computed on the host, where the seeds come from, whatever the placement.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from heddle.data.batch import SeedHistory
from heddle.data.dataset import Columns, Dataset
from heddle.data.events import Events, is_mean, statistic_names
from heddle.data.graph import Relation
from heddle.ops.cpu.ranges import EventColumns
from heddle.ops.segments import segment_ids

MAX_RELATIONS = 32  # For each node type: those with the most edges.
MAX_COLUMNS = 192  # Summed for one node type, over all of its relations.


@dataclass(frozen=True)
class Summed:
    """A relation, and the facts that its history sums: the edges' own, and their sources'."""

    relation: Relation
    of_edge: tuple[str, ...]
    of_source: tuple[str, ...]

    @staticmethod
    def of(dataset: Dataset, relation: Relation, most: int = MAX_COLUMNS) -> "Summed":
        of_edge = _names(_edge_facts(dataset, relation)[0])[:most]
        source = dataset.features[dataset.graph.node_types.index(relation.src)]
        return Summed(relation, of_edge, _names(source.facts)[: most - len(of_edge)])

    @property
    def columns(self) -> list[str]:
        return [*self.of_edge, *(f"{self.relation.src}.{name}" for name in self.of_source)]


@dataclass(frozen=True)
class HistoryLayout:
    """The columns of each node type's history. It is stored with the model."""

    unit: float
    relations: tuple[tuple[Summed, ...], ...]
    dates: tuple[tuple[str, ...], ...]  # The seed's own dates, as the time since each.

    @staticmethod
    def of(
        dataset: Dataset, seed_types: Sequence[str], unit: float, with_events: bool = True
    ) -> "HistoryLayout":
        graph = dataset.graph
        timed = _timed_relations(dataset) if with_events else []
        relations, dates = [], []
        for name, features in zip(graph.node_types, dataset.features, strict=True):
            own = sorted([r for r in timed if r.dst == name and name in seed_types][:MAX_RELATIONS])
            relations.append(tuple(Summed.of(dataset, r, MAX_COLUMNS // len(own)) for r in own))
            dates.append(_names(features.dates) if name in seed_types else ())
        return HistoryLayout(unit, tuple(relations), tuple(dates))

    def names(self, node_type: int) -> list[str]:
        return [
            *(
                f"{own.relation.name}: {name}"
                for own in self.relations[node_type]
                for name in statistic_names(own.columns)
            ),
            *(f"time since {name}" for name in self.dates[node_type]),
        ]

    def is_mean(self, node_type: int) -> np.ndarray:
        flags = [is_mean(len(own.columns)) for own in self.relations[node_type]]
        return np.concatenate([*flags, np.ones(len(self.dates[node_type]), bool)])


class History:
    def __init__(self, dataset: Dataset, layout: HistoryLayout) -> None:
        self.layout, self._starts = layout, np.array(dataset.graph.type_starts)
        self._events = [
            [node_events(dataset, summed, layout.unit) for summed in own]
            for own in layout.relations
        ]
        by_type = zip(dataset.features, layout.dates, dataset.graph.node_counts, strict=True)
        self._dates = [
            _select(own.dates, names, count, np.float64) for own, names, count in by_type
        ]

    def of_type(self, node_type: int, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        """float32 `[nodes, columns]`, for ids within one type."""
        since = (time[:, None] - self._dates[node_type][nodes]) / self.layout.unit
        parts = [events.statistics(nodes, time) for events in self._events[node_type]]
        return np.concatenate([*parts, since], axis=1, dtype=np.float32, casting="unsafe")

    def __call__(self, seeds: Tensor, time: Tensor) -> SeedHistory:
        nodes, now = seeds.numpy().astype(np.int64), time.numpy()
        types = np.searchsorted(self._starts, nodes, side="right") - 1
        groups = [np.flatnonzero(types == number) for number in range(len(self._events))]
        by_type = tuple(
            torch.from_numpy(self.of_type(number, nodes[rows] - self._starts[number], now[rows]))
            for number, rows in enumerate(groups)
        )
        return SeedHistory(by_type, torch.from_numpy(np.concatenate(groups).argsort()))


def node_events(dataset: Dataset, summed: Summed, unit: float) -> Events:
    """A group for each node that the relation reaches."""
    graph, relation = dataset.graph, summed.relation
    positions, ptr = graph.edges_of(graph.relations.index(relation), graph.nodes_of(relation.dst))
    return _events(dataset, summed, positions, ptr, unit)


def pair_events(dataset: Dataset, summed: Summed, unit: float) -> tuple[Events, Tensor]:
    """A group for each pair that the relation joins, and the pairs' keys, which ascend.

    A key is `destination * nodes + source`, in global ids.
    """
    graph, relation = dataset.graph, summed.relation
    nodes = graph.nodes_of(relation.dst)
    positions, ptr = graph.edges_of(graph.relations.index(relation), nodes)
    keys = nodes[segment_ids(ptr, len(positions))] * graph.num_nodes + graph.source[positions]
    keys, order = keys.sort(stable=True)
    keys, counts = keys.unique_consecutive(return_counts=True)
    ptr = torch.cat([ptr[:1], counts.cumsum(0)])
    return _events(dataset, summed, positions[order], ptr, unit), keys


def _events(
    dataset: Dataset, summed: Summed, positions: Tensor, ptr: Tensor, unit: float
) -> Events:
    graph, relation = dataset.graph, summed.relation
    number = graph.node_types.index(relation.src)
    facts, start = _edge_facts(dataset, relation)
    rows = np.zeros(len(positions), np.int64)
    if facts and graph.edge_id is not None:
        rows = graph.edge_id[positions].long().numpy() - start
    columns = EventColumns(
        _select(facts, summed.of_edge, 1, np.float32),
        rows,
        _select(
            dataset.features[number].facts, summed.of_source, graph.node_counts[number], np.float32
        ),
        graph.source[positions].long().numpy() - graph.type_starts[number],
    )
    time = np.full(len(positions), -np.inf) if graph.time is None else graph.time[positions].numpy()
    return Events(ptr.numpy(), time, columns, unit)


def _timed_relations(dataset: Dataset) -> list[Relation]:
    """Those with the most timed edges first."""
    graph = dataset.graph
    if graph.time is None:
        return []
    relation = graph.run_relation.repeat_interleave(graph.edge_ptr.diff())
    counts = relation[graph.time.isfinite()].bincount(minlength=len(graph.relations))
    order = counts.argsort(descending=True, stable=True).tolist()
    return [graph.relations[number] for number in order if counts[number]]


def _edge_facts(dataset: Dataset, relation: Relation) -> tuple[Columns | None, int]:
    """Those of the relation's table, and the table's first edge id."""
    for table in dataset.edge_tables:
        if {relation, relation.flipped()} & set(table.relations):
            return table.features.facts, table.start
    return None, 0


def _names(columns: Columns | None) -> tuple[str, ...]:
    return columns.names if columns else ()


def _select(columns: Columns | None, names: Sequence[str], count: int, dtype: type) -> np.ndarray:
    """The named columns. One that the data lacks is empty, and has `count` rows."""
    if columns and columns.names == tuple(names):
        return columns.values.contiguous().numpy().astype(dtype, copy=False)
    out: np.ndarray = np.full(
        (len(columns.values) if columns else count, len(names)), np.nan, dtype
    )
    for at, name in enumerate(names):
        if columns and name in columns.names:
            out[:, at] = columns.values[:, columns.names.index(name)].numpy()
    return out
