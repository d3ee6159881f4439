"""Neighbour sampling: from seed nodes to one block of bags for each layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from heddle.data.graph import Graph
from heddle.errors import HeddleError
from heddle.ops import deduplicate, padded_indices
from heddle.ops import sampling as plain
from heddle.ops.checks import check_index, require, require_integers
from heddle.ops.cpu import sampling as kernels
from heddle.ops.dedup import Deduplicated
from heddle.ops.keys import stream_key
from heddle.ops.sampling_types import STRATEGIES, Csc, Rules
from heddle.ops.segments import segment_ids


@dataclass(frozen=True)
class ByLength:
    """Bags in order of length, made by the loader because the step reads no size back."""

    entries: Tensor  # Positions in `index`, bag after bag.
    bags: Tensor  # Each bag's place in that order.
    buckets: tuple[tuple[int, int], ...]  # Each length, with its number of bags.

    @staticmethod
    def of(bag_ptr: Tensor) -> "ByLength":
        lengths, order = bag_ptr.diff().sort(stable=True)
        entries = padded_indices(bag_ptr).index_select(0, order)
        sizes = torch.stack(lengths.unique_consecutive(return_counts=True), dim=1).tolist()
        return ByLength(entries[entries >= 0], order.argsort(), tuple(map(tuple, sizes)))


@dataclass(frozen=True)
class Bags:
    """A block's bags whose sources have one node type.

    A bag is the sources that reach one destination through one segment: a relation, or all
    relations of the source type for a model that ignores relations.
    """

    index: Tensor  # [edges], the sources, as rows of the type's input
    bag_ptr: Tensor  # int64 [bags + 1], each bag's part of `index`
    ptr: Tensor  # int64 [segments + 1], each segment's bags
    host_ptr: Tensor  # The same, for the backends that loop over segments.
    dst: Tensor  # int32 [bags], each bag's destination; ascending within a segment
    roots: Tensor  # [destinations of this type], their own rows in the type's input
    by_length: ByLength | None = None  # For a model that reads neighbours in order.

    def with_roots(self) -> tuple[Tensor, Tensor]:
        """`bag_ptr` and `index`, continued with a bag of one row for each root."""
        edges, roots = self.index.shape[0], self.roots.shape[0]
        ends = torch.arange(edges + 1, edges + 1 + roots, device=self.index.device)
        return torch.cat([self.bag_ptr, ends]), torch.cat([self.index, self.roots])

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

    It works on the graph's device, where its samples stay.

    Args:
        fanouts: One for each layer, from the seeds outward; -1 takes every neighbour.
        scope: `total` shares a fanout among all relations; `relation` gives it to each.
        strategy: `uniform`, the most `recent` edges, or `weighted` by the edges' weights.
        by_relation: Whether each relation is a segment, or each source type is.
        oldest_first: For a model that reads each bag in order: puts that in order of time, and
            fills in `Bags.by_length`.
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
        segment_of = torch.arange(len(graph.relations))
        if not by_relation:
            firsts = torch.tensor(self._type_segments[:-1], dtype=torch.int64)
            segment_of = firsts.repeat_interleave(torch.tensor(counts, dtype=torch.int64))
        self._segment_of = segment_of.to(graph.device)
        self._csc = Csc(graph.run_ptr, graph.run_relation, graph.edge_ptr, graph.source)
        self._code: Any = kernels if graph.source.is_cpu else plain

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
        seeds = seeds.to(self.graph.device)
        rows, period, times = seeds.to(self.graph.source.dtype), 1, None
        if seed_time is not None and self.graph.time is not None and len(seeds):
            require(seed_time.shape == seeds.shape, "seed_time must have one value for each seed")
            require(not seed_time.isnan().any(), "seed_time must not hold NaN")
            times, slots = seed_time.to(seeds.device, torch.float64).unique(return_inverse=True)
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
        edges = edges.to(self.graph.device, torch.int64)
        found = self._code.locate(self._csc, edges, self.graph.time is None)
        return deduplicate(found).unique_nids

    def _rules(self, row_time: Tensor | None, excluded: Tensor | None) -> Rules | None:
        if self.strategy == "uniform" and row_time is None and excluded is None:
            return None
        none = self._segment_of[:0]
        edge_time, row_times, weight_sums = (
            none.double() if values is None else values
            for values in (self.graph.time, row_time, self.graph.weight_sums)
        )
        positions = none if excluded is None else excluded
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
        graph, ids, rules = self.graph, nodes.long(), self._rules(row_time, excluded)
        fanout = len(graph.source) if fanout < 0 else min(fanout, len(graph.source))
        edges = self._code.draw_edges(self._csc, ids, fanout, self.scope == "relation", key, rules)
        order = graph.time if self.oldest_first else None
        drawn = self._code.group_into_bags(
            self._csc, ids, edges, self._segment_of, self._type_segments[-1], order
        )
        bag_at, edge_at = torch.stack([drawn.segment_ptr, drawn.bag_ptr[drawn.segment_ptr]]).cpu()
        roots, bags = graph.split_by_type(nodes.to(graph.source.dtype)), []
        for number, (first, last) in enumerate(pairwise(self._type_segments)):
            low, high, start, stop = (int(at[i]) for at in (bag_at, edge_at) for i in (first, last))
            bag_ptr = drawn.bag_ptr[low : high + 1] - start
            bags.append(
                Bags(
                    index=drawn.source[start:stop].sub_(graph.type_starts[number]),
                    bag_ptr=bag_ptr,
                    ptr=drawn.segment_ptr[first : last + 1] - low,
                    host_ptr=bag_at[first : last + 1] - low,
                    dst=drawn.bag_dst[low:high],
                    roots=roots[number],
                    by_length=ByLength.of(bag_ptr) if self.oldest_first else None,
                )
            )
        return Block(tuple(bags), drawn.dst_ptr, drawn.dst_bags, drawn.degree)

    def _expand(self, block: Block, rows: Tensor, period: int) -> tuple[Block, Tensor]:
        """Make a block's sources local. They are the next hop's rows."""
        timed = block.bags if period == 1 else _with_slots(block, rows % period, period)
        bags, ids = zip(*(bags.deduplicated() for bags in timed), strict=True)
        starts = (start * period for start in self.graph.type_starts)
        sources = [own.to(rows.dtype) + start for own, start in zip(ids, starts, strict=False)]
        return replace(block, bags=bags), torch.cat(sources)


def _with_slots(block: Block, slots: Tensor, period: int) -> list[Bags]:
    """A source takes the time of the row that it reaches."""
    return [
        replace(
            bags,
            index=bags.index.long() * period
            + slots[bags.dst][segment_ids(bags.bag_ptr, len(bags.index))],
            roots=bags.roots.long() * period + root_slots,
        )
        for bags, root_slots in zip(block.bags, slots.split(block.dst_counts), strict=True)
    ]
