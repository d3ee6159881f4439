"""The graph: one CSC over global node ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from heddle.ops.cpu.sampling import offsets


@dataclass(frozen=True, order=True)
class Relation:
    """Edges that carry messages from `src` to `dst` nodes. A reverse keeps the user's name."""

    src: str
    name: str
    dst: str
    reverse: bool = False

    def flipped(self) -> "Relation":
        return Relation(self.dst, self.name, self.src, not self.reverse)

    def __str__(self) -> str:
        if self.reverse:
            return f"{self.flipped()} (reversed)"
        return f"{self.src} -{self.name}-> {self.dst}"


@dataclass(frozen=True)
class Edges:
    """The edges of one relation, as ids within their node types."""

    src: np.ndarray
    dst: np.ndarray

    def __len__(self) -> int:
        return len(self.src)

    def flipped(self) -> "Edges":
        return Edges(self.dst, self.src)


@dataclass(frozen=True)
class Graph:
    """Types and relations are numbered by their sorted names, and each type is a range of ids.

    A node owns *runs*, one for each relation that reaches it, in order. A run holds the sources
    of those in-edges, ascending. Relations sort by source type first, so those of one source type
    are neighbours.
    """

    node_types: tuple[str, ...]
    node_counts: tuple[int, ...]
    relations: tuple[Relation, ...]
    edge_counts: tuple[int, ...]
    run_ptr: Tensor  # int64 [nodes + 1]
    run_relation: Tensor  # int32 [runs]
    edge_ptr: Tensor  # int64 [runs + 1]
    source: Tensor  # int32 where ids fit, else int64 [edges]

    @cached_property
    def type_starts(self) -> tuple[int, ...]:
        """The first global id of each type, and then the number of nodes."""
        return tuple(offsets(np.array(self.node_counts)).tolist())

    @cached_property
    def relation_counts(self) -> tuple[int, ...]:
        """How many relations have each type as their source."""
        return tuple(sum(r.src == name for r in self.relations) for name in self.node_types)

    @property
    def num_nodes(self) -> int:
        return self.type_starts[-1]

    def start_of(self, node_type: str) -> int:
        return self.type_starts[self.node_types.index(node_type)]

    def in_degree(self, nodes: Tensor) -> Tensor:
        return self.edge_ptr[self.run_ptr[nodes + 1]] - self.edge_ptr[self.run_ptr[nodes]]

    def split_by_type(self, nodes: Tensor) -> list[Tensor]:
        """Ascending global ids as ids within each type."""
        starts = self.type_starts
        cuts = torch.searchsorted(nodes, nodes.new_tensor(starts)).tolist()
        return [nodes[a:b] - start for a, b, start in zip(cuts, cuts[1:], starts, strict=False)]


def build_graph(node_counts: Mapping[str, int], edges: Mapping[Relation, Edges]) -> Graph:
    """Build the CSC. The order of the mappings and of the edges does not affect it."""
    node_types, relations = tuple(sorted(node_counts)), tuple(sorted(edges))
    counts = [node_counts[name] for name in node_types]
    starts = dict(zip(node_types, offsets(np.array(counts)).tolist(), strict=False))
    num_nodes = sum(counts)
    dtype = np.int32 if num_nodes < 2**31 else np.int64
    runs = [_sorted_runs(edges[r], starts[r.src], starts[r.dst], dtype) for r in relations]

    run_ptr, next_edge = _node_offsets(runs, num_nodes)
    next_run = run_ptr[:-1].copy()
    run_relation = np.empty(run_ptr[-1], np.int32)
    edge_ptr = np.full(run_ptr[-1] + 1, next_edge[-1])
    source = np.empty(next_edge[-1], dtype)
    for number, (nodes, lengths, sources) in enumerate(runs):
        run_relation[next_run[nodes]] = number
        edge_ptr[next_run[nodes]] = next_edge[nodes]
        slots = np.repeat(next_edge[nodes] - offsets(lengths)[:-1], lengths)
        slots += np.arange(len(sources))
        source[slots] = sources
        next_run[nodes] += 1
        next_edge[nodes] += lengths
    return Graph(
        node_types,
        tuple(counts),
        relations,
        tuple(len(edges[r]) for r in relations),
        *map(torch.from_numpy, (run_ptr, run_relation, edge_ptr, source)),
    )


Runs = tuple[np.ndarray, np.ndarray, np.ndarray]  # Destinations, their lengths, and the sources.


def _sorted_runs(edges: Edges, src_start: int, dst_start: int, dtype: type) -> Runs:
    span = int(edges.src.max(initial=0)) + 1
    keys = edges.dst.astype(np.int64) * span
    keys += edges.src
    keys.sort()
    sources: np.ndarray = (keys % span).astype(dtype) + src_start
    keys //= span
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    return keys[firsts] + dst_start, np.diff(firsts, append=len(keys)), sources


def _node_offsets(runs: Sequence[Runs], num_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each node's runs start, and where its edges do."""
    run_counts, degrees = np.zeros((2, num_nodes), np.int64)
    for nodes, lengths, _ in runs:
        run_counts[nodes] += 1
        degrees[nodes] += lengths
    return offsets(run_counts), offsets(degrees)
