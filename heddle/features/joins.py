"""The joins that history can follow: finding them in the schema, and walking them.

A *path* lists the relations that lead from some events to the node whose history they are. The
votes on a user's posts are `(vote -> post, post -> user)`.
"""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch

from heddle.data.dataset import Dataset
from heddle.data.graph import Graph, InEdges, Relation
from heddle.data.merged_runs import spans
from heddle.data.overlay import Overlay
from heddle.features.durations import round_duration
from heddle.features.events import Windows
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.time_units import DAY
from heddle.ops.cpu.ranges import first_after, latest_entries
from heddle.ops.cpu.sampling import offsets
from heddle.runtime import pieces

Path = tuple[Relation, ...]

MAX_RELATIONS = 32  # Into one node type: those with the most edges.
MAX_BRANCHES = 10  # The same, for the steps of a join.
# A join may have this many times the edges of its largest relation, or else `SMALL_JOIN` events.
MAX_GROWTH, SMALL_JOIN = 2, 1 << 20
HORIZONS = (0.25, 1, 3, 12)  # The windows, where the examples have a horizon.
GAPS = (4, 16, 64, 256)  # And without one, in usual gaps between a node's events.


def edges_into(dataset: Dataset, relation: Relation, nodes: np.ndarray | None = None) -> InEdges:
    """Into some ids within the relation's destination type, or into all. Oldest first."""
    graph = dataset.graph
    if nodes is None:
        ids = graph.nodes_of(relation.dst)
    else:
        ids = torch.from_numpy(nodes + graph.start_of(relation.dst))
    return dataset.edges_into(graph.relations.index(relation), ids)


def distinct_nodes(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In ascending order, and the position of each among those."""
    distinct = nodes if len(nodes) == 1 else np.unique(nodes)
    return distinct, distinct.searchsorted(nodes)


def take(edges: InEdges, which: np.ndarray) -> InEdges:
    return InEdges(*(values[which] for values in edges))


def walk(dataset: Dataset, path: Path, nodes: np.ndarray | None = None) -> InEdges:
    """As `edges_into`, with an edge of `path[0]` for each way from it to a node. Its time is the
    latest along that way, since only then is all of it known."""
    edges = edges_into(dataset, path[-1], nodes)
    for relation in path[-2::-1]:
        middle, places = np.unique(edges.source, return_inverse=True)
        further = edges_into(dataset, relation, middle - dataset.graph.start_of(relation.dst))
        counts = np.bincount(further.row, minlength=len(middle))
        owner, entries = spans(offsets(counts)[places], counts[places])
        further = take(further, entries)
        time = np.maximum(further.time, edges.time[owner])
        edges = further._replace(row=edges.row[owner], time=time)
    # NumPy orders complex numbers as pairs, and its stable sort gains from the sorted stretches.
    return take(edges, _pairs(edges).argsort(kind="stable")) if path[1:] else edges


class AllEdges(NamedTuple):
    """As `InEdges` into all nodes of a type: those of node n are `ptr[n]` to `ptr[n + 1]`."""

    ptr: np.ndarray
    source: np.ndarray
    time: np.ndarray
    edge_id: np.ndarray


def walk_all(dataset: Dataset, path: Path) -> AllEdges:
    """As `walk`. Long lists are kept in files, unless they are a stretch of the graph itself."""
    graph, relation = dataset.graph, path[-1]
    if _is_long(dataset, path) and len(path) == 1:
        first, stop = _runs(graph, relation)
        span, ptr = slice(first[stop > first].min(), stop.max()), offsets(stop - first)
        parts = [t for t in (graph.source, graph.time, graph.edge_id) if t is not None]
        if span.stop - span.start == ptr[-1] and len(parts) == 3:
            return AllEdges(ptr, *(part.numpy()[span] for part in parts))

    def walked(some: np.ndarray) -> tuple[np.ndarray, ...]:
        edges = walk(dataset, path, some)
        return np.bincount(edges.row, minlength=len(some)), edges.source, edges.time, edges.edge_id

    nodes = np.arange(len(graph.nodes_of(relation.dst)))
    found = (walked(nodes[span]) for span in spans_to_walk(dataset, path, nodes))
    counts, source, time, edge_id = pieces.joined_columns(found)
    return AllEdges(offsets(counts), source, np.require(time, requirements=["C", "W"]), edge_id)


def spans_to_walk(dataset: Dataset, path: Path, nodes: np.ndarray) -> Iterator[slice]:
    """Parts of `nodes` that each have about one piece of events."""
    if not _is_long(dataset, path):
        return iter([slice(0, len(nodes))])
    graph = dataset.graph
    first, stop = _runs(graph, path[-1])
    counts = [graph.edge_counts[graph.relations.index(relation)] for relation in path]
    return pieces.spans_of((stop - first)[nodes] * (max(counts) / max(1, counts[-1])))


def _is_long(dataset: Dataset, path: Path) -> bool:
    """An overlay is asked about few nodes, and its graph has no runs to measure."""
    graph = dataset.graph
    if isinstance(dataset, Overlay):
        return False
    return any(pieces.is_long(graph.edge_counts[graph.relations.index(r)]) for r in path)


def _runs(graph: Graph, relation: Relation) -> tuple[np.ndarray, np.ndarray]:
    """Where the relation's edges into each node of its type start and stop."""
    number = graph.node_types.index(relation.dst)
    ptr = graph.run_ptr.numpy()[graph.type_starts[number] : graph.type_starts[number + 1] + 1]
    is_own = graph.run_relation.numpy()[ptr[0] : ptr[-1]] == graph.relations.index(relation)
    runs, bounds = ptr[0] + np.flatnonzero(is_own), np.zeros((2, len(ptr) - 1), np.int64)
    bounds[:, ptr.searchsorted(runs, "right") - 1] = graph.edge_ptr.numpy()[
        np.stack([runs, runs + 1])
    ]
    return bounds[0], bounds[1]


def _up_to(graph: Graph, first: np.ndarray, stop: np.ndarray, until: float) -> np.ndarray:
    """How many edges of each run are no later than `until`."""
    if graph.time is None:
        return stop - first
    return first_after(graph.time.numpy(), np.array(float(until)), first, stop) - first


def edges_up_to(graph: Graph, until: float) -> np.ndarray:
    """Of each relation. An edge without a time has always been there."""
    ptr = graph.edge_ptr.numpy()
    counts = _up_to(graph, ptr[:-1], ptr[1:], until)
    return np.bincount(graph.run_relation.numpy(), counts, len(graph.relations)).astype(np.int64)


def _pairs(edges: InEdges) -> np.ndarray:
    return np.stack([edges.row, edges.time], axis=1).view(np.complex128)[:, 0]


def is_edited(overlay: Overlay, relations: Sequence[Relation]) -> bool:
    """Whether any of the relations may have gained or lost an edge."""
    return len(overlay.runs.gone) > 0 or not overlay.grown.isdisjoint(relations)


class Lists(NamedTuple):
    """Times in ascending order for each group: those of group g are `ptr[g]` to `ptr[g + 1]`."""

    ptr: np.ndarray
    time: np.ndarray

    @staticmethod
    def of(groups: np.ndarray, time: np.ndarray) -> "Lists":
        return Lists(offsets(np.bincount(groups)), np.require(time, requirements=["C", "W"]))

    def latest(self, groups: np.ndarray, now: np.ndarray) -> np.ndarray:
        """The position of each group's last entry up to its `now`, or -1."""
        return latest_entries(self.ptr, self.time, groups, now)


class Parents:
    """For a node and a time, the source of its latest edge of one relation."""

    def __init__(self, dataset: Dataset, relation: Relation, nodes: np.ndarray | None = None):
        """With `nodes`, which ascend, it answers for only those."""
        self.nodes, self.start = nodes, dataset.graph.start_of(relation.src)
        if nodes is None:
            ptr, self.sources, time, _ = walk_all(dataset, (relation,))
            self.lists = Lists(ptr, time)
        else:
            edges = edges_into(dataset, relation, nodes)
            self.lists, self.sources = Lists.of(edges.row, edges.time), edges.source

    def __call__(self, nodes: np.ndarray, now: np.ndarray) -> np.ndarray:
        """Ids within their types. -1 has no parent, and stands for none."""
        groups = nodes if self.nodes is None else self.nodes.searchsorted(nodes)
        found = np.where(nodes < 0, -1, self.lists.latest(groups, now))
        rows = (found >= 0).nonzero()[0]
        found[rows] = self.sources[found[rows]] - self.start
        return found


def parents_of(
    dataset: Dataset, relation: Relation, nodes: np.ndarray, now: np.ndarray
) -> np.ndarray:
    """As `Parents`, for one question."""
    if not isinstance(dataset, Overlay):
        return Parents(dataset, relation, np.unique(nodes[nodes >= 0]))(nodes, now)
    graph, rows, out = dataset.graph, (nodes >= 0).nonzero()[0], np.full(len(nodes), -1)
    ids, number = nodes[rows] + graph.start_of(relation.dst), graph.relations.index(relation)
    runs = dataset.runs.runs_of(ids, now[rows], number)
    latest = dataset.runs.edges_at(runs, runs.length - 1)
    out[rows[latest.row]] = latest.source - graph.start_of(relation.src)
    return out


def is_late(relation: Relation) -> bool:
    """Whether it repeats another relation, to carry columns that are known later than their row."""
    return "@" in relation.name


def same_rows(a: Relation, b: Relation) -> bool:
    """Whether both are made of the same rows of a table, in either direction."""
    names = {relation.name.partition("@")[0] for relation in (a, b)}
    return len(names) == 1 and {a.src, a.dst} == {b.src, b.dst}


class Joins:
    """What providers are fitted on. No edge after `until` has a say.

    Args:
        unit: Of time, as `Provider.unit`.
        until: The time of the last training example.
        windows: In place of those that suit the data.
        follows: Whether history may go beyond a node's own edges.
    """

    def __init__(
        self,
        dataset: Dataset,
        unit: float,
        until: float = np.inf,
        windows: Windows | None = None,
        follows: bool = False,
    ) -> None:
        self.dataset, self.unit, self.until, self._given = dataset, unit, until, windows
        self.follows = follows
        self.is_calendar = Clock(dataset.readings.get("clock")).is_calendar
        self._degrees, self._gap = cache(self._count_degrees), cache(self._usual_gap)
        self._ways, graph = lru_cache(8)(self._count_ways), dataset.graph
        self._edges, self._untimed = (
            dict(zip(graph.relations, edges_up_to(graph, time).tolist(), strict=True))
            for time in (until, -np.inf)
        )

    def _count_degrees(self, relation: Relation) -> np.ndarray:
        return _up_to(self.dataset.graph, *_runs(self.dataset.graph, relation), self.until)

    def known_edges(self, relation: Relation) -> Iterator[InEdges]:
        """Those up to `until`, into some nodes at a time. A row is an id within its type."""
        nodes = np.arange(len(self.dataset.graph.nodes_of(relation.dst)))
        for span in spans_to_walk(self.dataset, (relation,), nodes):
            edges = edges_into(self.dataset, relation, nodes[span])
            yield take(edges._replace(row=edges.row + span.start), edges.time <= self.until)

    def _usual_gap(self, relation: Relation) -> float | None:
        """The median time between a node's edges."""

        def gaps(edges: InEdges) -> np.ndarray:
            row, time = edges.row, edges.time
            follows = (row[1:] == row[:-1]) & np.isfinite(time[:-1]) & (time[1:] > time[:-1])
            return time[1:][follows] - time[:-1][follows]

        found = pieces.joined(map(gaps, self.known_edges(relation)))
        return float(np.median(found)) if len(found) else None

    def edges(self, relation: Relation) -> int:
        """How many it has."""
        return self._edges[relation]

    def is_timed(self, relation: Relation) -> bool:
        return self._edges[relation] > self._untimed[relation]

    def is_key(self, relation: Relation) -> bool:
        """Whether no node has two of its edges, so that their sources are parents."""
        return bool(self._degrees(relation).max(initial=0) <= 1)

    @cached_property
    def _by_type(self) -> dict[str, list[Relation]]:
        graph = self.dataset.graph
        found: dict[str, list[Relation]] = {name: [] for name in graph.node_types}
        for relation in sorted(graph.relations, key=lambda r: (-self.edges(r), r)):
            found[relation.dst].append(relation)
        return found

    def into(self, node_type: str) -> list[Relation]:
        """The relations that a join may follow into a type, those with the most edges first."""
        if not self.follows:
            return []
        return list(filter(self.edges, self._by_type[node_type][:MAX_BRANCHES]))

    def timed(self, node_type: str) -> list[Relation]:
        return list(filter(self.is_timed, self.into(node_type)))

    def keys(self, node_type: str) -> list[Relation]:
        """Those that lead to a type from its parents."""
        return [r for r in self.into(node_type) if self.is_key(r) and not is_late(r)]

    def longer(self, path: Path) -> Iterator[Path]:
        """The paths of one more step that neither turn back nor grow too large."""
        for relation in () if is_late(path[0]) else self.into(path[0].src):
            turns_back = same_rows(relation, path[0]) and relation != path[0]
            is_loop = is_late(relation) and relation.src == relation.dst and self.is_key(relation)
            if not (turns_back or is_loop) and self._is_small(longer := (relation, *path)):
                yield longer

    def _is_small(self, path: Path) -> bool:
        """Its events are counted, and not listed."""
        events = self._ways(path[1:]) @ self._degrees(path[0])
        return bool(events <= max(MAX_GROWTH * max(map(self.edges, path)), SMALL_JOIN))

    def _count_ways(self, path: Path) -> np.ndarray:
        """For each node where the path begins, how many ways lead from it to the path's end."""
        graph = self.dataset.graph
        ways = np.zeros(len(graph.nodes_of(path[0].src)))
        for edges in self.known_edges(path[0]):
            weights = self._ways(path[1:])[edges.row] if path[1:] else None
            ways += np.bincount(edges.source - graph.start_of(path[0].src), weights, len(ways))
        return ways.astype(np.int64)

    def windows(self, path: Path) -> Windows:
        """Round lengths around the horizon, or else around the gaps between a node's events."""
        if self._given:
            return self._given
        examples = self.dataset.examples
        if examples and examples.horizon:
            lengths = [self._round(n * self.unit) for n in HORIZONS]
            if not self.is_calendar or self.unit % DAY == 0:
                lengths[HORIZONS.index(1)] = self.unit
        elif gap := next(filter(None, map(self._gap, path[::-1])), None):
            lengths = [self._round(n * gap) for n in GAPS]
        else:
            lengths = [self._round(n * self.unit) for n in HORIZONS]
        in_units = tuple(length / self.unit for length in sorted(set(lengths)))
        return Windows(in_units, (1, 3, 10, 30, 100), (3, 10), DAY * self.is_calendar)

    def _round(self, length: float) -> float:
        return round_duration(length, self.is_calendar)
