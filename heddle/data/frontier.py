"""The frontier of `model=paths`: the nodes that have a state, for each query and layer."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from heddle.data.batch import Fetched
from heddle.data.graph import Graph
from heddle.ops import deduplicate
from heddle.ops.cpu import frontier as kernels
from heddle.ops.path_types import Adjacency, QueryRows, SeenEdges
from heddle.ops.segments import offsets, segment_ids

ANY_RELATION = -1


@dataclass(frozen=True)
class Reach:
    """The nodes within some hops of each query's anchor."""

    edges: SeenEdges
    rows: QueryRows
    hops: Tensor  # int8 [rows]

    def within(self, hops: int) -> QueryRows:
        return kept_rows(self.rows, self.hops.numpy() <= hops)


@dataclass(frozen=True)
class Level:
    """The rows that one layer computes."""

    rows: QueryRows
    profile: Tensor  # int32 [rows], each one's place in `Profiles`
    carried: Tensor  # int64 [2, n]: a node's row in the level before, and its row in this one


@dataclass(frozen=True)
class Profiles:
    """For each distinct node and time in a step, how many edges of each relation reach it."""

    ptr: Tensor
    relations: Tensor
    log_counts: Tensor


@dataclass(frozen=True)
class Frontier:
    """`levels` run from the anchors to the targets that are scored."""

    relation: Tensor  # int64 [queries], that of an edge from the anchor to its answer
    reverse: Tensor  # And that of the edge back.
    edges: SeenEdges
    levels: tuple[Level, ...]
    profiles: Profiles
    nodes: Tensor  # Of the profiles, ascending.
    answered: Tensor  # float32 [targets], log(1 + the target's edges of its query's relation)
    num_edges: int  # That end at the levels' rows.


@dataclass(frozen=True)
class PathBatch:
    frontier: Frontier  # On the compute device.
    inputs: tuple[Fetched | None, ...]  # Of the profiles' nodes, for each type that has features.
    counts: tuple[int, ...]  # Profiles of each type.
    key: int
    sample: Frontier  # On the host.


def rows_of(query: Tensor, nodes: Tensor, queries: int) -> QueryRows:
    """From pairs that ascend by query, and then by node."""
    return QueryRows(offsets(query.bincount(minlength=queries)), nodes.int())


def kept_rows(rows: QueryRows, kept: np.ndarray) -> QueryRows:
    places = np.flatnonzero(kept)
    ptr, nodes = np.searchsorted(places, rows.ptr.numpy()), rows.nodes.numpy()[places]
    return QueryRows(torch.from_numpy(ptr), torch.from_numpy(nodes))


@dataclass(frozen=True)
class PathLimits:
    layers: int
    cap: int  # The most nodes that one hop adds.


class PathGraph:
    """A graph on the host, as the kernels walk it."""

    def __init__(self, graph: Graph, limits: PathLimits) -> None:
        self.graph, self.layers, self.cap = graph, limits.layers, limits.cap
        self.sides = graph.adjacency

    def hiding(self, edges: Tensor) -> "PathGraph":
        """No query sees a copy of `[3, edges]`. Their relations may be `ANY_RELATION`."""
        other = copy.copy(self)
        other.sides = _hiding(self.sides[0], edges), _hiding(self.sides[1], edges.flip(0))
        return other

    def seen(self, queries: int, until: Tensor | None, exclude: Tensor | None = None) -> SeenEdges:
        sides = self.sides if exclude is None else self.hiding(exclude).sides
        always = torch.full((queries,), torch.inf, dtype=torch.float64)
        return SeenEdges(*sides, always if until is None else until)

    def reach(self, edges: SeenEdges, anchors: Tensor, to_the_end: bool = False) -> Reach:
        """As far as the last layer's sources. `to_the_end` adds all that those have an edge to."""
        caps = [self.cap] * (self.layers - 1) + [self.graph.num_nodes] * to_the_end
        return Reach(edges, *kernels.reach(edges, anchors, caps))

    def nowhere(self, edges: SeenEdges) -> Reach:
        """No query has so much as an anchor."""
        none = torch.empty(0, dtype=torch.int32)
        ptr = torch.zeros(len(edges.until) + 1, dtype=torch.int64)
        return Reach(edges, QueryRows(ptr, none), none.to(torch.int8))

    def frontier(
        self, relation: Tensor, reach: Reach, targets: QueryRows, prune: bool = True
    ) -> Frontier:
        """With `prune`, a level leaves out the nodes that cannot change a target's score."""
        rows, carried = [targets], list[Tensor]()
        for hops in reversed(range(self.layers)):
            sources, prunes = reach.within(hops), prune and hops > 0
            same, used = kernels.match_rows(reach.edges, sources, rows[0], prunes)
            after = np.flatnonzero(same >= 0)
            before = same[after]
            if prunes:
                used[before] = True
                sources, before = kept_rows(sources, used), used.cumsum()[before] - 1
            rows.insert(0, sources)
            carried.insert(0, torch.from_numpy(np.stack([before, after])))
        nodes, profiles, places = self._profiles(reach.edges, rows)
        levels = map(Level, rows, places, [carried[0][:, :0], *carried])
        asked = relation[segment_ids(targets.ptr, len(targets))]
        ptr = reach.edges.incoming.ptr
        degrees = ptr[nodes + 1] - ptr[nodes]
        return Frontier(
            relation,
            self.graph.reverses[relation],
            reach.edges,
            tuple(levels),
            profiles,
            nodes,
            _log_count(profiles, places[-1], asked, len(self.graph.relations)),
            sum(int(degrees.index_select(0, level).sum()) for level in places[1:]),
        )

    def to_pairs(
        self, edges: Tensor, until: Tensor | None, exclude: Tensor | None = None
    ) -> Frontier:
        """One query for each of `[3, edges]`, from its source to its destination alone."""
        (src, relation, dst), count = edges.contiguous(), edges.shape[1]
        reach = self.reach(self.seen(count, until, exclude), src)
        return self.frontier(relation, reach, rows_of(torch.arange(count), dst, count))

    def _profiles(
        self, edges: SeenEdges, levels: list[QueryRows]
    ) -> tuple[Tensor, Profiles, tuple[Tensor, ...]]:
        times, moment = edges.until.unique(return_inverse=True)
        keys = torch.cat([rows.nodes for rows in levels]).long()
        if len(times) > 1:
            moments = [moment.repeat_interleave(rows.ptr.diff()) for rows in levels]
            keys = keys * len(times) + torch.cat(moments)
        keys, places = deduplicate(keys)
        nodes, until, graph = keys // len(times), times[keys % len(times)], self.graph
        ptr, relations, counts = kernels.count_runs(
            edges.incoming, graph.run_ptr, graph.edge_ptr, nodes, until
        )
        return (
            nodes,
            Profiles(ptr, relations, counts.log1p_()),
            places.split(list(map(len, levels))),
        )


def _hiding(side: Adjacency, triples: Tensor) -> Adjacency:
    positions = np.union1d(kernels.find_edges(side, triples), side.hidden.numpy())
    return replace(side, hidden=torch.from_numpy(positions))


def _log_count(profiles: Profiles, places: Tensor, relation: Tensor, relations: int) -> Tensor:
    keys = segment_ids(profiles.ptr, len(profiles.relations)) * relations + profiles.relations
    if not len(keys):
        return torch.zeros(len(places))
    wanted = places.long() * relations + relation
    at = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return profiles.log_counts[at] * (keys[at] == wanted)
