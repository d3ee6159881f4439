"""What a sample is made of. docs/concepts.md works through a small one."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from heddle.ops import deduplicate
from heddle.ops.dedup import Deduplicated
from heddle.ops.segments import segment_ids, select_segments


@dataclass(frozen=True)
class ByLength:
    """Bags in order of length, made by the loader because the step reads no size back."""

    entries: Tensor  # Positions in `index`, bag after bag.
    bags: Tensor  # Each bag's place in that order.
    buckets: tuple[tuple[int, int], ...]  # Each length, with its number of bags.

    @staticmethod
    def of(bag_ptr: Tensor) -> "ByLength":
        lengths, order = bag_ptr.diff().sort(stable=True)
        entries = select_segments(bag_ptr, order)[0]
        sizes = torch.stack(lengths.unique_consecutive(return_counts=True), dim=1).tolist()
        return ByLength(entries, order.argsort(), tuple(map(tuple, sizes)))


@dataclass(frozen=True)
class SampledEdges:
    """Which edges some bags hold, in the order of `Bags.index`. These stay beside the graph."""

    ids: Tensor  # [edges], as in `Graph.edge_id`
    sources: Tensor  # [edges], ids within their type
    time: Tensor | None  # float64 [edges]
    now: Tensor | None  # float64 [bags], the time of the seed for which each bag was drawn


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
    host_edge_ptr: Tensor | None = None  # int64 [segments + 1], each segment's part of `index`
    edges: SampledEdges | None = None  # In a sample, for a model that reads edge features or ages.
    # `[edges, channels]`: their features and ages, for a layer whose `Needs` say `each_edge`.
    edge_attr: Tensor | None = None
    # In inference: for each segment, all rows of the input times its weight, or None. Or no entry.
    products: tuple[Tensor | None, ...] = ()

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

    def edge_index(self, source_type: int) -> list[Tensor]:
        """For each segment of a source type, its edges as PyG has them: int64 `[2, edges]`.

        The first row indexes that type's input, and the second the block's destinations.
        """
        bags = self.bags[source_type]
        assert bags.host_edge_ptr is not None
        dst = bags.dst.index_select(0, segment_ids(bags.bag_ptr, len(bags.index)))
        edges = torch.stack([bags.index.long(), dst.long()])
        return list(edges.split(bags.host_edge_ptr.diff().tolist(), dim=1))


@dataclass(frozen=True)
class Sample:
    """The blocks of a batch, input layer first.

    The first block's sources are ids within their node types. A later block's sources are rows of
    the output of the block before it.
    """

    blocks: tuple[Block, ...]
    seed_rows: Tensor  # int32 [seeds], each seed's row in the last block's output
    type_starts: tuple[int, ...]
    seeds: Tensor  # As they were given.
    seed_time: Tensor | None

    @property
    def num_edges(self) -> int:
        return sum(len(bags.index) for block in self.blocks for bags in block.bags)

    @cached_property
    def nodes(self) -> Deduplicated:
        """All nodes, by global id. Fixed features never need this, so it is made on demand."""
        by_type = zip(self.blocks[0].bags, self.type_starts, strict=False)
        ids = [part.long() + start for bags, start in by_type for part in (bags.roots, bags.index)]
        return deduplicate(torch.cat(ids))
