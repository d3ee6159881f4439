"""Neighbour sampling: from seed nodes to one block of bags for each layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from heddle.data.graph import Graph
from heddle.ops import deduplicate
from heddle.ops.checks import check_index, require, require_integers
from heddle.ops.cpu.sampling import Csc, sample_bags
from heddle.ops.dedup import Deduplicated
from heddle.ops.keys import stream_key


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
        by_relation: Whether each relation is a segment, or each source type is.
    """

    def __init__(
        self,
        graph: Graph,
        fanouts: Sequence[int],
        *,
        scope: str = "total",
        by_relation: bool = True,
        seed: int = 0,
    ) -> None:
        require(scope in ("total", "relation"), f"scope must be total or relation, not {scope!r}")
        require(len(fanouts) > 0 and min(fanouts) >= -1, "fanouts must be numbers from -1 up")
        self.graph, self.fanouts, self.scope, self.seed = graph, tuple(fanouts), scope, seed
        counts = graph.relation_counts
        segments = counts if by_relation else [min(count, 1) for count in counts]
        self._type_segments = [0, *accumulate(segments)]
        if by_relation:
            self._segment_of = np.arange(len(graph.relations))
        else:
            self._segment_of = np.repeat(self._type_segments[:-1], counts)
        arrays = graph.run_ptr, graph.run_relation, graph.edge_ptr, graph.source
        self._csc = Csc(*(array.numpy() for array in arrays))

    def sample(self, seeds: Tensor, step: int) -> Sample:
        """Sample around `seeds`, which are global ids in any order and may repeat."""
        require_integers("seeds", seeds)
        check_index("seeds", seeds, self.graph.num_nodes)
        nodes, seed_rows = deduplicate(seeds.to(self.graph.source.dtype))
        blocks: list[Block] = []
        for hop, fanout in enumerate(self.fanouts):
            if blocks:
                blocks[0], nodes = self._expand(blocks[0])
            blocks.insert(0, self.hop(nodes, fanout, stream_key("sample", self.seed, step, hop)))
        return Sample(tuple(blocks), seed_rows, self.graph.type_starts)

    def hop(self, nodes: Tensor, fanout: int, key: int = 0) -> Block:
        """The block that reaches ascending global `nodes`, with sources as ids within types."""
        drawn = sample_bags(
            self._csc,
            nodes.long().numpy(),
            fanout,
            self.scope == "relation",
            key,
            self._segment_of,
            self._type_segments[-1],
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

    def _expand(self, block: Block) -> tuple[Block, Tensor]:
        """Make a block's sources local. They are the next hop's destinations."""
        bags, rows = zip(*(bags.deduplicated() for bags in block.bags), strict=True)
        nodes = [ids + start for ids, start in zip(rows, self.graph.type_starts, strict=False)]
        return replace(block, bags=bags), torch.cat(nodes)
