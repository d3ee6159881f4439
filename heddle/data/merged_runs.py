"""A graph's runs of edges as they would be with some edges added and some removed.

Nothing is copied or moved. A run is a stretch of the old edges and a stretch of the new ones, and
each new edge knows its place in the merged order. So the n-th edge of a run is one search away.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch

from heddle.data.graph import Graph, InEdges
from heddle.ops.cpu.ranges import first_after
from heddle.ops.cpu.sampling import draw_positions, locate, offsets
from heddle.ops.sampling_types import RECENT, WEIGHTED, Csc, Rules


class Draw(NamedTuple):
    """How one hop of inference chooses among a node's edges."""

    fanout: int  # -1 takes all.
    each: bool  # Whether each relation has a fanout of its own.
    strategy: int  # A position in `STRATEGIES`.
    key: int


class _Rows:
    def take(self, rows: np.ndarray) -> Self:
        return replace(self, **{f.name: getattr(self, f.name)[rows] for f in fields(self)})  # type: ignore[type-var, arg-type]


@dataclass(frozen=True)
class NewEdges(_Rows):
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


@dataclass(frozen=True)
class Runs(_Rows):
    """The runs of some rows, by row and then by relation. None is empty."""

    row: np.ndarray
    relation: np.ndarray
    start: np.ndarray  # Among the old edges that stay.
    first: np.ndarray  # Its new edges are those from `first` up to `last`.
    last: np.ndarray
    length: np.ndarray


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
        ranges = self.starts.searchsorted(ids, "right") - 1
        old = ids - self._shifts[ranges]
        return np.where(old < self.old_starts[ranges + 1], old, -1)


def spans(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All of `range(start, start + length)` end to end, after the number of the range of each."""
    owner = np.repeat(np.arange(len(starts)), lengths)
    return owner, (starts - offsets(lengths)[:-1])[owner] + np.arange(len(owner))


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
        runs = self.old.edge_ptr.numpy().searchsorted(self.gone, "right") - 1
        return self.nodes.from_old(self.old.run_ptr.numpy().searchsorted(runs, "right") - 1)

    def _staying(self, positions: np.ndarray) -> np.ndarray:
        """How many old edges stay before each position."""
        return positions - self.gone.searchsorted(positions)

    @cached_property
    def _new_runs(self) -> np.ndarray:
        """The `ptr` of the new edges' runs."""
        keys = self.new.dst * len(self.old.relations) + self.new.relation
        return np.append(np.flatnonzero(np.diff(keys, prepend=-1)), len(keys))

    @cached_property
    def _places(self) -> np.ndarray:
        """Of each new edge, within its merged run."""
        ptr, new = self._new_runs, self.new
        earlier = np.arange(ptr[-1]) - np.repeat(ptr[:-1], np.diff(ptr))
        return (self._staying(new.position) - self._staying(new.start) + earlier).astype(float)

    def first_new_from(self, runs: Runs, places: np.ndarray) -> np.ndarray:
        """For each run, its first new edge at this place or later; `last` if it has none."""
        return first_after(self._places, places - 0.5, runs.first, runs.last)

    def runs_of(self, nodes: np.ndarray, now: np.ndarray | None = None) -> Runs:
        """With `now`, each row has only the edges up to and including its time."""
        old, new, ptr, count = self.old, self.new, self._new_runs, len(self.old.relations)
        known, run_ptr = self.nodes.to_old(nodes), old.run_ptr.numpy()
        rows, runs = spans(run_ptr[known], (run_ptr[known + 1] - run_ptr[known]) * (known >= 0))
        low, high = (new.dst[ptr[:-1]].searchsorted(nodes, side) for side in ("left", "right"))
        new_rows, new_runs = spans(low, high - low)
        old_keys = rows * count + old.run_relation.numpy()[runs]
        new_keys = new_rows * count + new.relation[ptr[new_runs]]
        keys = np.union1d(old_keys, new_keys) if len(new_keys) else old_keys
        row, relation = np.divmod(keys, max(1, count))
        start, stop, first, last = np.zeros((4, len(keys)), np.int64)
        at, new_at = keys.searchsorted(old_keys), keys.searchsorted(new_keys)
        start[at], stop[at] = old.edge_ptr.numpy()[runs], old.edge_ptr.numpy()[runs + 1]
        first[new_at], last[new_at] = ptr[new_runs], ptr[new_runs + 1]
        if now is not None and old.time is not None:
            stop = first_after(old.time.numpy(), now[row], start, stop)
            last = first_after(new.time, now[row], first, last)
        start = self._staying(start)
        length = self._staying(stop) - start + last - first
        return Runs(row, relation, start, first, last, length).take(length > 0)

    def edges_at(self, runs: Runs, places: np.ndarray) -> InEdges:
        """One edge of each of `runs`, by its place in it."""
        old, at = self.old, self.first_new_from(runs, places)
        is_new = (at < runs.last) & (np.append(self._places, -1)[at] == places)
        positions = (runs.start + places - (at - runs.first))[~is_new]
        positions += (self.gone - np.arange(len(self.gone))).searchsorted(positions, "right")
        is_old, new_rows, entries = ~is_new, np.flatnonzero(is_new), at[is_new]

        def both(of_old: np.ndarray, of_new: np.ndarray) -> np.ndarray:
            if not len(entries):
                return of_old
            out = np.empty(len(places), of_new.dtype)
            out[is_old], out[new_rows] = of_old, of_new[entries]
            return out

        found = old.edges_at(runs.row, positions)
        return InEdges(
            runs.row,
            both(self.nodes.from_old(found.source), self.new.source),
            both(found.time, self.new.time),
            both(self.edge_ids.from_old(found.edge_id), self.new.edge_id),
            both(found.weight, self.new.weight),
        )

    def all_edges(self, runs: Runs) -> InEdges:
        owner, places = spans(np.zeros_like(runs.length), runs.length)
        return self.edges_at(runs.take(owner), places)

    def draw(
        self, nodes: np.ndarray, keys: np.ndarray, now: np.ndarray | None, draw: Draw
    ) -> tuple[InEdges, np.ndarray]:
        """The edges that a graph built with the edits would give these nodes, and their relations.

        The kernel draws from runs that have only lengths, and just the drawn edges are looked up.
        `keys` are the nodes' `Graph.node_key`.
        """
        runs = self.runs_of(nodes, now)
        ptr = offsets(runs.length)
        if draw.fanout < 0:
            picked = np.arange(ptr[-1])
        else:
            run_ptr = offsets(np.bincount(runs.row, minlength=len(nodes)))
            # The kernel reads no source, and takes only their number from this.
            lengths = Csc(run_ptr, runs.relation.astype(np.int32), ptr, np.empty(ptr[-1], np.int32))
            fanout, time, sums = min(draw.fanout, int(ptr[-1])), np.empty(0), np.empty(0)
            if draw.strategy == RECENT:  # The kernel reads back one edge further than it takes.
                tails = runs.length.clip(max=fanout + 1)
                owner, places = spans(runs.length - tails, tails)
                time = np.empty(ptr[-1])
                time[ptr[owner] + places] = self.edges_at(runs.take(owner), places).time
            elif draw.strategy == WEIGHTED:
                sums = np.append(0, self.all_edges(runs).weight.cumsum())
            rules = Rules(draw.strategy, time, np.empty(0), np.empty(0, np.int64), sums, keys)
            _, picked = draw_positions(
                lengths, np.arange(len(nodes)), fanout, draw.each, draw.key, rules
            )
        owner = ptr.searchsorted(picked, "right") - 1
        return self.edges_at(runs.take(owner), picked - ptr[owner]), runs.relation[owner]
