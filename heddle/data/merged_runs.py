"""A graph's runs of edges as they would be with some edges added and some removed.

Nothing is copied or moved. A run is a stretch of the old edges and a stretch of the new ones, and
each new edge knows its place in the merged order. So the n-th edge of a run is one search away.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from heddle.data.graph import Graph, InEdges
from heddle.ops.cpu.merged import Edits, GraphArrays, find_edges, find_runs
from heddle.ops.cpu.ranges import first_after
from heddle.ops.cpu.sampling import draw_positions, locate, offsets
from heddle.ops.sampling_types import RECENT, WEIGHTED, Csc, Rules


class Draw(NamedTuple):
    """How one hop of inference chooses among a node's edges."""

    fanout: int  # -1 takes all.
    each: bool  # Whether each relation has a fanout of its own.
    strategy: int  # A position in `STRATEGIES`.
    key: int


class Drawn(NamedTuple):
    """The edges that some rows drew, by row and then by relation. The rest is as in `InEdges`."""

    row: np.ndarray
    relation: np.ndarray
    source: np.ndarray
    edge_id: np.ndarray
    time: np.ndarray


class NewEdges(NamedTuple):
    """In the order that the merged graph has them, and by its ids."""

    dst: np.ndarray
    relation: np.ndarray
    source: np.ndarray
    time: np.ndarray
    weight: np.ndarray
    edge_id: np.ndarray
    start: np.ndarray  # Where its run starts among the old edges.
    position: np.ndarray  # Of the old edge that it goes before.
    shares_time: np.ndarray  # bool, whether an old edge of its run has the same time

    @staticmethod
    def none() -> "NewEdges":
        ids, amounts = np.empty(0, np.int64), np.empty(0)
        return NewEdges(ids, ids, ids, amounts, amounts, ids, ids, ids, np.empty(0, bool))

    def take(self, rows: np.ndarray) -> "NewEdges":
        return NewEdges(*[part[rows] for part in self])


class Runs:
    """The runs of some rows, by row and then by relation. None is empty.

    `start` counts among the old edges that stay. The new edges are those from `first` up to `last`.
    """

    def __init__(self, table: np.ndarray) -> None:
        self.table = table
        self.row, self.relation, self.start, self.first, self.last, self.length = table.T

    def take(self, rows: np.ndarray) -> "Runs":
        return Runs(self.table[rows])


@dataclass(frozen=True)
class GrownRanges:
    """Ranges of numbers, each of which has grown at its end: node types, or edge tables."""

    old_starts: np.ndarray  # Both end with the total.
    starts: np.ndarray

    @cached_property
    def _shifts(self) -> np.ndarray:
        return (self.starts - self.old_starts)[:-1]

    def from_old(self, ids: np.ndarray) -> np.ndarray:
        """-1 stays."""
        if not self._shifts.any():
            return ids
        ranges = self.old_starts[:-1].searchsorted(ids, "right") - 1
        return np.where(ids < 0, -1, ids + self._shifts[ranges])

    def to_old(self, ids: np.ndarray) -> np.ndarray:
        """-1 for a new one."""
        if self.starts[-1] == self.old_starts[-1]:
            return ids
        ranges = self.starts.searchsorted(ids, "right") - 1
        old = ids - self._shifts[ranges]
        return np.where(old < self.old_starts[ranges + 1], old, -1)


def spans(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All of `range(start, start + length)` end to end, after the number of the range of each."""
    owner = np.arange(len(starts)).repeat(lengths)
    return owner, (starts - offsets(lengths)[:-1])[owner] + np.arange(len(owner))


def arrays_of(graph: Graph) -> GraphArrays:
    """Of a graph on the host."""
    time, sums = (np.empty(0) if t is None else t.numpy() for t in (graph.time, graph.weight_sums))
    edge_id = np.empty(0, np.int32) if graph.edge_id is None else graph.edge_id.numpy()
    return GraphArrays._make([*(part.numpy() for part in graph.csc), time, edge_id, sums])


@dataclass(frozen=True)
class MergedRuns:
    old: Graph  # On the host.
    nodes: GrownRanges
    edge_ids: GrownRanges
    new: NewEdges
    gone: np.ndarray  # Ascending positions of the old edges that are removed.

    def without(self, edges: np.ndarray) -> "MergedRuns":
        """Without any copy of `[3, edges]`."""
        old, new = self.old, self.new
        known = np.stack([self.nodes.to_old(edges[0]), edges[1], self.nodes.to_old(edges[2])])
        gone = locate(old.csc, torch.from_numpy(known[:, (known >= 0).all(0)]), old.time is None)
        unwanted = set(map(tuple, edges.T.tolist())) if len(new.dst) else set()
        kept = [
            edge not in unwanted for edge in zip(new.source, new.relation, new.dst, strict=True)
        ]
        return replace(self, new=new.take(np.flatnonzero(kept)), gone=np.union1d(self.gone, gone))

    @cached_property
    def shortened(self) -> np.ndarray:
        """The nodes that have lost an old edge."""
        if not len(self.gone):
            return self.gone
        runs = self.old.edge_ptr.numpy().searchsorted(self.gone, "right") - 1
        return self.nodes.from_old(self.old.run_ptr.numpy().searchsorted(runs, "right") - 1)

    @cached_property
    def _arrays(self) -> tuple[GraphArrays, Edits]:
        new, gone = self.new, self.gone
        runs = new.dst * len(self.old.relations) + new.relation
        places = new.position - new.start + np.arange(len(runs)) - runs.searchsorted(runs)
        if len(gone):
            places -= gone.searchsorted(new.position) - gone.searchsorted(new.start)
        return arrays_of(self.old), Edits(
            np.array([self.nodes.old_starts, self.nodes.starts], np.int64),
            np.array([self.edge_ids.old_starts, self.edge_ids.starts], np.int64),
            gone,
            gone - np.arange(len(gone)),
            np.array([new.dst, new.relation, new.source, new.edge_id], np.int64),
            places,
            np.array([new.time, new.weight], np.float64),
        )

    def new_among_latest(self, runs: Runs, counts: np.ndarray) -> np.ndarray:
        """`[runs, counts]`: how many of so many last edges of each run are new."""
        first, last, length = runs.first[:, None], runs.last[:, None], runs.length[:, None]
        places = self._arrays[1].places.astype(np.float64)
        return last - first_after(places, length - counts - 0.5, first, last)

    def runs_of(self, nodes: np.ndarray, now: np.ndarray | None = None, only: int = -1) -> Runs:
        """With `now`, each row has only the edges up to and including its time. `only` is the
        number of the one relation that is wanted."""
        asked = np.array(nodes, np.int64), np.array(() if now is None else now, np.float64), only
        table = np.empty((len(nodes) * (4 if only < 0 else 1), 6), np.int64)
        if (count := find_runs(*self._arrays, *asked, table)) > len(table):
            find_runs(*self._arrays, *asked, table := np.empty((count, 6), np.int64))
        return Runs(table[:count])

    def edges_at(self, runs: Runs, places: np.ndarray) -> InEdges:
        """One edge of each of `runs`, by its place in it."""
        keys, amounts = np.empty((2, len(places)), np.int64), np.empty((2, len(places)))
        find_edges(*self._arrays, runs.table, places, keys, amounts)
        return InEdges(runs.row.copy(), keys[0], amounts[0], keys[1], amounts[1])

    def all_edges(self, runs: Runs) -> InEdges:
        owner, places = spans(np.zeros(len(runs.length), np.int64), runs.length)
        return self.edges_at(runs.take(owner), places)

    def draw(
        self, nodes: np.ndarray, keys: np.ndarray, now: np.ndarray | None, draw: Draw, most: float
    ) -> Drawn | None:
        """What a graph built with the edits would give these nodes, unless that is over `most`.

        The kernel draws from runs that have only lengths, and just the drawn edges are looked up.
        `keys` are the nodes' `Graph.node_key`.
        """
        runs = self.runs_of(nodes, now)
        ptr = offsets(runs.length)
        if draw.fanout < 0:
            if ptr[-1] > most:
                return None
            picked = np.arange(ptr[-1])
        else:
            rows = np.arange(len(nodes) + 1)
            # The kernel reads no source, and takes only their number from this.
            sources = np.empty(ptr[-1], np.int32)
            lengths = Csc(runs.row.searchsorted(rows), runs.relation.astype(np.int32), ptr, sources)
            fanout, time, sums = min(draw.fanout, int(ptr[-1])), np.empty(0), np.empty(0)
            if draw.strategy == RECENT:  # The kernel reads back one edge further than it takes.
                tails = np.minimum(runs.length, fanout + 1)
                owner, places = spans(runs.length - tails, tails)
                time = np.empty(ptr[-1])
                time[ptr[owner] + places] = self.edges_at(runs.take(owner), places).time
            elif draw.strategy == WEIGHTED:
                sums = np.append(0, self.all_edges(runs).weight.cumsum())
            rules = Rules(draw.strategy, time, np.empty(0), np.empty(0, np.int64), sums, keys)
            _, picked = draw_positions(lengths, rows[:-1], fanout, draw.each, draw.key, rules)
            if len(picked) > most:
                return None
        owner = ptr.searchsorted(picked, "right") - 1
        edges = self.edges_at(runs.take(owner), picked - ptr[owner])
        return Drawn(edges.row, runs.relation[owner], edges.source, edges.edge_id, edges.time)
