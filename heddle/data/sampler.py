"""Neighbour sampling: from seed nodes to one block of bags for each layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from heddle.data.graph import Graph
from heddle.errors import HeddleError
from heddle.ops import deduplicate
from heddle.ops.checks import check_index, require, require_integers
from heddle.ops.cpu.draws import Csc
from heddle.ops.cpu.restricted import STRATEGIES, Rules, locate
from heddle.ops.cpu.sampling import draw_edges, group_into_bags
from heddle.ops.dedup import Deduplicated
from heddle.ops.keys import stream_key
from heddle.ops.segments import segment_ids


@dataclass(frozen=True)
class Bags:
    """A block's bags whose sources have one node type.

    A bag is the sources that reach one destination through one segment: a relation, or all
    relations of the source type for a model that ignores relations.
    """

    index: Tensor  # [edges], the sources, as rows of the type's input
    bag_ptr: Tensor  # int64 [bags + 1], each bag's part of `index`
    ptr: Tensor  # int64 [segments + 1], each segment's bags; always on the host
    roots: Tensor  # [destinations of this type], their own rows in the type's input

    def deduplicated(self) -> tuple["Bags", Tensor]:
        """The same bags over only the rows that they use, and those rows."""
        rows, local = deduplicate(torch.cat([self.roots, self.index]))
        roots, index = local.split([len(self.roots), len(self.index)])
        return replace(self, index=index, roots=roots), rows


@dataclass(frozen=True)
class Block:
    """One layer's edges. Destinations are ordered by type; bags by source type, then segment."""

    bags: tuple[Bags, ...]  # One for each node type.
    dst_ptr: Tensor  # int64 [destinations + 1], each destination's part of `dst_bags`
    dst_bags: Tensor  # int32 [bags]
    degree: Tensor  # int64 [destinations], the edges that reach each

    @property
    def dst_counts(self) -> list[int]:
        return [len(bags.roots) for bags in self.bags]


@dataclass(frozen=True)
class Sample:
    """The blocks of a batch, input layer first.

    The first block's sources are ids within their node types. A later block's sources are rows of
    the output of the block before it.
    """

    blocks: tuple[Block, ...]
    seed_rows: Tensor  # int32 [seeds], each seed's row in the last block's output
    type_starts: tuple[int, ...]

    @property
    def num_edges(self) -> int:
        return sum(len(bags.index) for block in self.blocks for bags in block.bags)

    @cached_property
    def nodes(self) -> Deduplicated:
        """All nodes, by global id. Fixed features never need this, so it is made on demand."""
        by_type = zip(self.blocks[0].bags, self.type_starts, strict=False)
        ids = [part.long() + start for bags, start in by_type for part in (bags.roots, bags.index)]
        return deduplicate(torch.cat(ids))


class NeighborSampler:
    """Draws in-edges without replacement, as a function of (seed, step, hop, node) alone.

    Args:
        fanouts: One for each layer, from the seeds outward; -1 takes every neighbour.
        scope: `total` shares a fanout among all relations; `relation` gives it to each.
        strategy: `uniform`, the most `recent` edges, or `weighted` by the edges' weights.
        by_relation: Whether each relation is a segment, or each source type is.
        oldest_first: Whether a bag of several relations is put in order of time.
    """

    def __init__(
        self,
        graph: Graph,
        fanouts: Sequence[int],
        *,
        scope: str = "total",
        strategy: str = "uniform",
        by_relation: bool = True,
        oldest_first: bool = False,
        seed: int = 0,
    ) -> None:
        require(scope in ("total", "relation"), f"scope must be total or relation, not {scope!r}")
        require(len(fanouts) > 0 and min(fanouts) >= -1, "fanouts must be numbers from -1 up")
        self.graph, self.fanouts, self.scope, self.seed = graph, tuple(fanouts), scope, seed
        for name, values, key in (
            ("recent", graph.time, "time"),
            ("weighted", graph.weight_sums, "weight"),
        ):
            if strategy == name and values is None:
                raise HeddleError(
                    f"sampler.strategy={name} needs edges with a `{key}` column in graph.yaml."
                )
        self.strategy, self.oldest_first = strategy, oldest_first
        counts = graph.relation_counts
        segments = counts if by_relation else [min(count, 1) for count in counts]
        self._type_segments = [0, *accumulate(segments)]
        if by_relation:
            self._segment_of = np.arange(len(graph.relations))
        else:
            self._segment_of = np.repeat(self._type_segments[:-1], counts)
        arrays = graph.run_ptr, graph.run_relation, graph.edge_ptr, graph.source
        self._csc = Csc(*(array.numpy() for array in arrays))

    def sample(
        self,
        seeds: Tensor,
        step: int,
        seed_time: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> Sample:
        """Sample around `seeds`, which are global ids in any order and may repeat.

        Args:
            seed_time: float64 `[seeds]`. At every hop, a seed sees only edges up to and including
                its time. A row of a block is then a (node, time) pair.
            exclude: `[3, edges]` as in `Graph.edge_list`. No copy of these is drawn at any hop.
        """
        require_integers("seeds", seeds)
        check_index("seeds", seeds, self.graph.num_nodes)
        excluded = None if exclude is None else self._positions(exclude)
        # A row is `node * period + slot`, where the slot numbers its time among the batch's.
        rows, period, times = seeds.to(self.graph.source.dtype), 1, None
        if seed_time is not None and self.graph.time is not None and len(seeds):
            require(seed_time.shape == seeds.shape, "seed_time must have one value for each seed")
            require(not seed_time.isnan().any(), "seed_time must not hold NaN")
            times, slots = seed_time.double().unique(return_inverse=True)
            rows, period = seeds.long() * len(times) + slots, len(times)
        rows, seed_rows = deduplicate(rows)
        blocks: list[Block] = []
        for hop, fanout in enumerate(self.fanouts):
            if blocks:
                blocks[0], rows = self._expand(blocks[0], rows, period)
            nodes, row_time = (
                (rows, None) if times is None else (rows // period, times[rows % period])
            )
            key = stream_key("sample", self.seed, step, hop)
            blocks.insert(0, self.hop(nodes, fanout, key, row_time, excluded))
        return Sample(tuple(blocks), seed_rows, self.graph.type_starts)

    def _positions(self, edges: Tensor) -> Tensor:
        require(edges.dim() == 2 and len(edges) == 3, "exclude must have the shape [3, edges]")
        check_index("exclude", edges[2], self.graph.num_nodes)
        found = locate(self._csc, edges.long().contiguous().numpy(), self.graph.time is None)
        return deduplicate(torch.from_numpy(found)).unique_nids

    def _rules(self, row_time: Tensor | None, excluded: Tensor | None) -> Rules | None:
        if self.strategy == "uniform" and row_time is None and excluded is None:
            return None
        edge_time, row_times, weight_sums = (
            np.empty(0) if values is None else values.numpy()
            for values in (self.graph.time, row_time, self.graph.weight_sums)
        )
        positions = np.empty(0, np.int64) if excluded is None else excluded.numpy()
        return Rules(STRATEGIES.index(self.strategy), edge_time, row_times, positions, weight_sums)

    def hop(
        self,
        nodes: Tensor,
        fanout: int,
        key: int = 0,
        row_time: Tensor | None = None,
        excluded: Tensor | None = None,
    ) -> Block:
        """The block that reaches ascending global `nodes`, with sources as ids within types."""
        ids, rules = nodes.long().numpy(), self._rules(row_time, excluded)
        edges = draw_edges(self._csc, ids, fanout, self.scope == "relation", key, rules)
        order = (
            self.graph.time.numpy() if self.oldest_first and self.graph.time is not None else None
        )
        drawn = group_into_bags(
            self._csc, ids, *edges, self._segment_of, self._type_segments[-1], order
        )
        bags = []
        roots = self.graph.split_by_type(nodes.to(self.graph.source.dtype))
        for number, (first, last) in enumerate(pairwise(self._type_segments)):
            ptr = drawn.segment_ptr[first : last + 1]
            bag_ptr = drawn.bag_ptr[ptr[0] : ptr[-1] + 1]
            index = drawn.source[bag_ptr[0] : bag_ptr[-1]]
            index -= self.graph.type_starts[number]
            parts = map(torch.from_numpy, (index, bag_ptr - bag_ptr[0], ptr - ptr[0]))
            bags.append(Bags(*parts, roots=roots[number]))  # type: ignore[misc]
        per_node = drawn.dst_ptr, drawn.dst_bags, drawn.degree
        return Block(tuple(bags), *map(torch.from_numpy, per_node))

    def _expand(self, block: Block, rows: Tensor, period: int) -> tuple[Block, Tensor]:
        """Make a block's sources local. They are the next hop's rows."""
        timed = block.bags if period == 1 else _with_slots(block, rows % period, period)
        bags, ids = zip(*(bags.deduplicated() for bags in timed), strict=True)
        starts = (start * period for start in self.graph.type_starts)
        sources = [own.to(rows.dtype) + start for own, start in zip(ids, starts, strict=False)]
        return replace(block, bags=bags), torch.cat(sources)


def _with_slots(block: Block, slots: Tensor, period: int) -> list[Bags]:
    """A source takes the time of the row that it reaches."""
    bag_slots = slots.new_empty(len(block.dst_bags))
    bag_slots[block.dst_bags] = slots[segment_ids(block.dst_ptr, len(block.dst_bags))]
    by_type = bag_slots.split([len(bags.bag_ptr) - 1 for bags in block.bags])
    return [
        replace(
            bags,
            index=bags.index.long() * period + own[segment_ids(bags.bag_ptr, len(bags.index))],
            roots=bags.roots.long() * period + root_slots,
        )
        for bags, own, root_slots in zip(
            block.bags, by_type, slots.split(block.dst_counts), strict=True
        )
    ]
