"""The graph: one CSC over global node ids."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heddle.ops import segments
from heddle.ops.cpu.sampling import offsets
from heddle.ops.path_types import Adjacency
from heddle.ops.sampling_types import Csc
from heddle.runtime import pieces

LATE = "@"  # In `shipped@delivered`: the columns of `shipped` that are known at `delivered`.


@dataclass(frozen=True, order=True)
class Relation:
    """Edges that carry messages from `src` to `dst` nodes. A reverse keeps the user's name."""

    src: str
    name: str
    dst: str
    reverse: bool = False

    def flipped(self) -> "Relation":
        return Relation(self.dst, self.name, self.src, not self.reverse)

    def late(self, known: str) -> "Relation":
        """The relation that carries this one's columns with that `known`."""
        return replace(self, name=f"{self.name}{LATE}{known}")

    def __str__(self) -> str:
        if self.reverse:
            return f"{self.flipped()} (reversed)"
        return f"{self.src} -{self.name}-> {self.dst}"


@dataclass(frozen=True)
class Edges:
    """The edges of one relation, as ids within their node types, with any values they have."""

    src: np.ndarray
    dst: np.ndarray
    time: np.ndarray | None = None  # float64
    weight: np.ndarray | None = None  # float64, above zero
    split: np.ndarray | None = None  # int8, where the data gives the edges' split
    label: np.ndarray | None = None  # As in `Labels.values`.
    row: np.ndarray | None = None  # Each edge's row in its `RawEdgeTable`.
    # float64 [edges, 2]: from when its destination and its source see it, if not from `time`.
    known: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.src)

    def flipped(self) -> "Edges":
        known = None if self.known is None else self.known[:, ::-1]
        return replace(self, src=self.dst, dst=self.src, known=known)

    def as_known(self) -> "Edges":
        """As the graph holds them: each with the time from which its destination sees it."""
        return self if self.known is None else replace(self, time=self.known[:, 0], known=None)

    def take(self, rows: np.ndarray) -> "Edges":
        parts = {k: pieces.take(v, rows) for k, v in vars(self).items() if v is not None}
        return replace(self, **parts)


class InEdges(NamedTuple):
    """The edges into some rows, by row. Those without a time, id or weight have -inf, -1 or 1."""

    row: np.ndarray
    source: np.ndarray  # Global ids.
    time: np.ndarray
    edge_id: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True)
class Graph:
    """Types and relations are numbered by their sorted names, and each type is a range of ids.

    A node owns *runs*, one for each relation that reaches it, in order. A run holds the sources
    of those in-edges, by time and then by id. Relations sort by source type first, so those of one
    source type are neighbours.
    """

    node_types: tuple[str, ...]
    node_counts: tuple[int, ...]
    relations: tuple[Relation, ...]
    edge_counts: tuple[int, ...]
    run_ptr: Tensor  # int64 [nodes + 1]
    run_relation: Tensor  # int32 [runs]
    edge_ptr: Tensor  # int64 [runs + 1]
    source: Tensor  # int32 where ids fit, else int64 [edges]
    time: Tensor | None  # float64 [edges], -inf for an edge without one
    weight_sums: Tensor | None  # float64 [edges + 1], prefix sums; an edge without a weight has 1
    # Each edge's table row, numbered through all edge tables, or -1. A reverse shares it. [edges]
    edge_id: Tensor | None = None
    node_key: Tensor | None = None  # int64 [nodes], a hash of each node's type and id

    @cached_property
    def type_starts(self) -> tuple[int, ...]:
        """The first global id of each type, and then the number of nodes."""
        return tuple(offsets(np.array(self.node_counts)).tolist())

    @cached_property
    def relation_counts(self) -> tuple[int, ...]:
        """How many relations have each type as their source."""
        return tuple(sum(r.src == name for r in self.relations) for name in self.node_types)

    @property
    def csc(self) -> Csc:
        return Csc(self.run_ptr, self.run_relation, self.edge_ptr, self.source)

    @property
    def device(self) -> torch.device:
        return self.source.device

    @property
    def num_nodes(self) -> int:
        return self.type_starts[-1]

    def start_of(self, node_type: str) -> int:
        return self.type_starts[self.node_types.index(node_type)]

    def type_of(self, node: int) -> int:
        return bisect_right(self.type_starts, node) - 1

    def in_degree(self, nodes: Tensor) -> Tensor:
        return self.edge_ptr[self.run_ptr[nodes + 1]] - self.edge_ptr[self.run_ptr[nodes]]

    def edge_list(self) -> Tensor:
        """`[3, edges]`: the source, relation and destination of each edge, in the CSC's order."""
        runs = torch.repeat_interleave(self.edge_ptr.diff())
        dst = torch.repeat_interleave(self.run_ptr.diff())[runs]
        return torch.stack([self.source.long(), self.run_relation[runs].long(), dst])

    @cached_property
    def adjacency(self) -> tuple[Adjacency, Adjacency]:
        """Each node's incoming and outgoing edges, as the kernels of `model=paths` walk them."""
        ptr, source = self.edge_ptr[self.run_ptr], self.source.int()
        relation = self.run_relation.repeat_interleave(self.edge_ptr.diff())
        time = torch.empty(0, dtype=torch.float64) if self.time is None else self.time
        nothing, order = torch.tensor([len(source)]), source.argsort(stable=True)
        outgoing = Adjacency(
            segments.offsets(source.bincount(minlength=self.num_nodes)),
            segments.segment_ids(ptr, len(source)).int()[order],
            relation[order],
            time[order] if len(time) else time,
            nothing,
        )
        return Adjacency(ptr, source, relation, time, nothing), outgoing

    def only(self, relations: Tensor) -> "Graph":
        """The same nodes and numbering, with only the edges of the flagged relations."""
        runs = relations[self.run_relation]
        edges = np.repeat(runs.numpy(), self.edge_ptr.diff().numpy())
        return self._with_edges(edges, self.edge_ptr.diff() * runs)

    def keeping(self, edges: Tensor) -> "Graph":
        """The same nodes and numbering, with only the flagged edges."""
        return self._with_edges(edges.numpy(), segments.offsets(edges)[self.edge_ptr].diff())

    def _with_edges(self, edges: np.ndarray, lengths: Tensor) -> "Graph":
        """`lengths` says how many of each run's `edges` are flagged."""

        def kept(values: Tensor) -> Tensor:
            return torch.from_numpy(pieces.take(values.numpy(), edges))

        runs, sums = lengths > 0, self.weight_sums
        counts = lengths.new_zeros(len(self.relations)).index_add_(0, self.run_relation, lengths)
        return replace(
            self,
            edge_counts=tuple(counts.tolist()),
            run_ptr=segments.offsets(runs)[self.run_ptr],
            run_relation=self.run_relation[runs],
            edge_ptr=segments.offsets(lengths[runs]),
            source=kept(self.source),
            time=None if self.time is None else kept(self.time),
            weight_sums=None
            if sums is None
            else torch.cat([sums[:1], kept(sums.diff()).cumsum(0)]),
            edge_id=None if self.edge_id is None else kept(self.edge_id),
        )

    def edges_of(self, relation: int, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The positions of a relation's edges into `nodes`, and each node's part of them."""
        runs, ptr = segments.select_segments(self.run_ptr, nodes)
        wanted = self.run_relation[runs] == relation
        positions, ends = segments.select_segments(self.edge_ptr, runs[wanted])
        return positions, ends[segments.offsets(wanted)[ptr]]

    def edges_at(self, rows: np.ndarray, positions: np.ndarray) -> InEdges:
        """For a graph on the host."""

        def of(values: Tensor | None, default: float) -> np.ndarray:
            if values is None:
                return np.broadcast_to(default, positions.shape)
            return values.numpy()[positions].astype(type(default), copy=False)

        sums, weight = self.weight_sums, of(None, 1.0)
        if sums is not None:
            weight = sums.numpy()[positions + 1] - sums.numpy()[positions]
        return InEdges(
            rows, of(self.source, 0), of(self.time, -np.inf), of(self.edge_id, -1), weight
        )

    def nodes_of(self, node_type: str) -> Tensor:
        number = self.node_types.index(node_type)
        return torch.arange(*self.type_starts[number : number + 2])

    @cached_property
    def reverses(self) -> Tensor:
        """The number of each relation's reverse. A symmetric relation is its own."""
        numbers = {relation: number for number, relation in enumerate(self.relations)}
        return torch.tensor([numbers.get(r.flipped(), at) for r, at in numbers.items()])

    def with_reverses(self, edges: Tensor) -> Tensor:
        """`[3, edges]`, followed by the same edges the other way."""
        return torch.cat([edges, torch.stack([edges[2], self.reverses[edges[1]], edges[0]])], dim=1)

    def number_edges(
        self, relations: Sequence[Relation], relation: np.ndarray, src: np.ndarray, dst: np.ndarray
    ) -> Tensor:
        """As `edge_list` numbers them, from positions in `relations` and ids within types."""
        numbers = {known: number for number, known in enumerate(self.relations)}
        firsts = [(self.start_of(r.src), numbers[r], self.start_of(r.dst)) for r in relations]
        edges = np.array(firsts, np.int64).T[:, relation].copy()
        edges[::2] += np.stack([src, dst])
        return torch.from_numpy(edges)

    def split_by_type(self, nodes: Tensor) -> list[Tensor]:
        """Ascending global ids as ids within each type."""
        starts = self.type_starts
        if nodes.is_cpu:  # On so few ids, each of torch's operations costs several of NumPy's.
            parts = np.split(nodes.numpy(), nodes.numpy().searchsorted(starts))[1:-1]
            return [torch.from_numpy(ids - at) for ids, at in zip(parts, starts, strict=False)]
        cuts = torch.searchsorted(nodes, nodes.new_tensor(starts)).tolist()
        return [nodes[a:b] - start for a, b, start in zip(cuts, cuts[1:], starts, strict=False)]


def build_graph(node_counts: Mapping[str, int], edges: Mapping[Relation, Edges]) -> Graph:
    """Build the CSC. Only between copies of one edge does the order of the edges affect it."""
    node_types, relations = tuple(sorted(node_counts)), tuple(sorted(edges))
    counts = [node_counts[name] for name in node_types]
    starts = dict(zip(node_types, offsets(np.array(counts)).tolist(), strict=False))
    num_nodes = sum(counts)
    dtype = np.int32 if num_nodes < 2**31 else np.int64
    run_ptr, next_edge = _node_offsets(edges, starts, num_nodes)
    next_run = run_ptr[:-1].copy()
    run_relation = np.empty(run_ptr[-1], np.int32)
    edge_ptr = np.full(run_ptr[-1] + 1, next_edge[-1])
    source = np.empty(next_edge[-1], dtype)
    time = weight = edge_id = None
    if any(pairs.time is not None for pairs in edges.values()):
        time = np.full(len(source), -np.inf)
    if any(pairs.weight is not None for pairs in edges.values()):
        weight = np.ones(len(source))
    if rows := [pairs.row for pairs in edges.values() if pairs.row is not None]:
        fits = max(int(row.max(initial=0)) for row in rows) < 2**31
        edge_id = np.full(len(source), -1, np.int32 if fits else np.int64)
    for number, (nodes, lengths, ordered) in (
        (number, _runs(part, starts[r.src], starts[r.dst], dtype))
        for number, r in enumerate(relations)
        for part in _in_order(edges[r])
    ):
        run_relation[next_run[nodes]] = number
        edge_ptr[next_run[nodes]] = next_edge[nodes]
        slots = np.repeat(next_edge[nodes] - offsets(lengths)[:-1], lengths)
        slots += np.arange(len(slots))
        for target, values in (
            (source, ordered.src),
            (time, ordered.time),
            (weight, ordered.weight),
            (edge_id, ordered.row),
        ):
            if target is not None and values is not None:
                target[slots] = values
        next_run[nodes] += 1
        next_edge[nodes] += lengths
    return Graph(
        node_types,
        tuple(counts),
        relations,
        tuple(len(edges[r]) for r in relations),
        torch.from_numpy(run_ptr),
        torch.from_numpy(run_relation),
        torch.from_numpy(edge_ptr),
        torch.from_numpy(source),
        None if time is None else torch.from_numpy(time),
        None if weight is None else torch.from_numpy(np.append(0, weight.cumsum())),
        None if edge_id is None else torch.from_numpy(edge_id),
    )


class _RelationRuns(NamedTuple):
    """One relation's edges into some nodes, in the CSC's order."""

    nodes: np.ndarray  # The destinations, by global id.
    lengths: np.ndarray
    edges: Edges  # With global sources, and without destinations.


def _in_order(edges: Edges) -> Iterator[Edges]:
    """By destination, time and source. All edges into one node are in the same piece."""
    if edges.time is None and edges.weight is None and edges.row is None:
        span = int(edges.src.max(initial=0)) + 1  # A plain sort is several times faster.
        pairs = edges.dst.astype(np.int64) * span
        pairs += edges.src
        pairs.sort()
        yield Edges(pairs % span, np.floor_divide(pairs, span, out=pairs))
        return
    keys = [k for k in (edges.weight, edges.src, edges.time, edges.dst) if k is not None]
    yield from map(replace(edges, split=None, label=None).take, pieces.sorted_pieces(keys))


def _runs(edges: Edges, src_start: int, dst_start: int, dtype: type) -> _RelationRuns:
    dst = edges.dst.astype(np.int64, copy=False)
    firsts = np.flatnonzero(np.diff(dst, prepend=-1))
    ordered = replace(edges, src=edges.src.astype(dtype) + src_start, dst=np.empty(0))
    return _RelationRuns(dst[firsts] + dst_start, np.diff(firsts, append=len(dst)), ordered)


def _node_offsets(
    edges: Mapping[Relation, Edges], starts: Mapping[str, int], num_nodes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Where each node's runs start, and where its edges do."""
    run_counts, degrees = np.zeros((2, num_nodes), np.int64)
    for relation, pairs in edges.items():
        nodes, lengths = np.unique(pairs.dst, return_counts=True)
        nodes = nodes.astype(np.int64) + starts[relation.dst]
        run_counts[nodes] += 1
        degrees[nodes] += lengths
    return offsets(run_counts), offsets(degrees)
