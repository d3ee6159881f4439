"""A neighbour's history, as of each event: how strong a team's opponents were when it met them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from heddle.data.dataset import Dataset
from heddle.data.graph import Relation
from heddle.data.overlay import Overlay
from heddle.features.events import Events, Windows
from heddle.features.joins import (
    Joins,
    Lists,
    Path,
    distinct_nodes,
    is_edited,
    is_late,
    same_rows,
    walk,
    walk_all,
)
from heddle.features.provider import Chosen, ColumnRecord, Derived, Provider, Read
from heddle.features.providers.event_statistics import EventStatistics
from heddle.features.providers.running_effects import RATES, RunningEffects
from heddle.ops.cpu.ranges import EventColumns
from heddle.runtime import pieces

MAX_SUMMARY = 8  # The columns that are read of a neighbour, from each of its providers.
MAX_CELLS = 1 << 27  # Events times those columns.
_EVENTS_AT_ONCE = 1 << 16  # Reading a neighbour takes some hundred bytes for each.
WINDOWS = Windows((), (1, 3, 10, 30))


@dataclass(frozen=True)
class NeighbourHistory(Derived):
    """Each event along `path` gets the columns of another provider, for the node at its far end
    and from just before its time. These are their means over a node's latest events."""

    kind = "neighbour_history"

    path: tuple[Relation, ...]
    windows: Windows

    @classmethod
    def fit(cls, joins: Joins, node_type: str) -> list[Self]:
        paths: list[Path] = []
        for relation in joins.timed(node_type):
            if not (is_late(relation) or joins.is_key(relation)):
                keys = joins.keys(relation.src)
                if any(same_rows(key, relation) for key in keys):  # Each event is a node.
                    paths += [(key, relation) for key in keys if not same_rows(key, relation)]
                else:
                    paths.append((relation,))
        return [
            cls(joins.unit, summary, path, WINDOWS)
            for path in paths
            if joins.edges(path[-1]) * MAX_SUMMARY <= MAX_CELLS
            for summary in _summaries(joins, path[0])
        ]

    @cached_property
    def _means(self) -> dict[int, ColumnRecord]:
        """By their positions among the statistics of `Events`."""
        inner = self.of.columns
        statistics = self.windows.columns([str(at) for at in range(len(inner))], self.path)
        return {
            at: replace(column, sources=(), of=inner[int(column.sources[0])])
            for at, column in enumerate(statistics)
            if column.centred
        }

    @property
    def columns(self) -> list[ColumnRecord]:
        return list(self._means.values())

    @property
    def relations(self) -> tuple[Relation, ...]:
        return tuple(dict.fromkeys(self.of.relations + self.path))

    @property
    def is_local(self) -> bool:
        return self.of.is_local

    def only(self, positions: Sequence[int]) -> Provider:
        wanted = [self.columns[at] for at in positions]
        used = {column.of for column in wanted}
        inner = self.of.only([at for at, column in enumerate(self.of.columns) if column in used])
        return Chosen.among(replace(self, of=inner), wanted)

    def open(self, dataset: Dataset) -> Read:
        of_neighbour = self.of.open(dataset)
        return _Means(self._events(dataset, of_neighbour), list(self._means), of_neighbour)

    def read_once(self, dataset: Dataset, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        return self._of_nodes(dataset, partial(self.of.read_once, dataset), nodes, time)

    def reopen(self, read: "_Means", overlay: Overlay) -> Read:
        if not is_edited(overlay, self.relations):
            return read
        return partial(self._of_nodes, overlay, self.of.reopen(read.of_neighbour, overlay))

    def _of_nodes(
        self, dataset: Dataset, of_neighbour: Read, nodes: np.ndarray, time: np.ndarray
    ) -> np.ndarray:
        distinct, groups = distinct_nodes(nodes)
        return self._events(dataset, of_neighbour, distinct)(groups, time)[:, list(self._means)]

    def _events(
        self, dataset: Dataset, of_neighbour: Read, nodes: np.ndarray | None = None
    ) -> Events:
        if nodes is None:
            ptr, sources, time, _ = walk_all(dataset, self.path)
        else:
            edges = walk(dataset, self.path, nodes)
            sources, (ptr, time) = edges.source, Lists.of(edges.row, edges.time)
        start = np.int64(dataset.graph.start_of(self.path[0].src))

        def read(span: slice) -> np.ndarray:
            found = of_neighbour(sources[span] - start, np.nextafter(time[span], -np.inf))
            found = found.astype(np.float32, "C")
            found[~np.isfinite(time[span])] = np.nan
            return found

        values = pieces.joined(map(read, pieces.spans(len(time), _EVENTS_AT_ONCE)))
        rows = pieces.spilled(np.arange(len(values)))
        columns = EventColumns(values, rows, values[:, :0].copy(), rows)
        return Events(ptr, time, columns, self.unit, self.windows)


@dataclass(frozen=True)
class _Means:
    events: Events
    positions: list[int]
    of_neighbour: Read

    def __call__(self, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        return self.events(nodes, time).take(self.positions, axis=1)


def _summaries(joins: Joins, relation: Relation) -> list[Provider]:
    """A few columns on how the relation's sources have done in its events."""
    found = []
    for back in (r for r in joins.timed(relation.src) if same_rows(r, relation)):
        whole = EventStatistics.along(joins, (back,), MAX_SUMMARY - 1)
        wanted = {("count", whole.windows.lengths[:2][-1]), ("mean of the last 30", None)}
        columns = enumerate(whole.columns)
        found.append(whole.only([at for at, c in columns if (c.statistic, c.window) in wanted]))
    for effects in RunningEffects.fit(joins, relation.src):
        if same_rows(effects.events.relation, relation):
            quick = [at for at, (_, rate, _) in enumerate(effects.kinds) if rate == RATES[-1]]
            found.append(effects.only(quick[:MAX_SUMMARY]))
    return found
