"""What a layer is."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from heddle.data.batch import Needs
from heddle.data.blocks import Block


@dataclass(frozen=True)
class LayerShape:
    """The sizes of one layer. Node types and relations are numbered by their sorted names.

    Args:
        in_channels: The width of each node type's input.
        out_channels: The width of the output, which all types share.
        relations: The source type and destination type of each relation, reverses included. Those
            of one source type are neighbours, in the order of that type's segments.
        edge_channels: For each source type, the width of `Bags.edge_attr`; 0 where it has none.
        backend: To pass to `heddle.ops.segment_matmul`.
    """

    in_channels: tuple[int, ...]
    out_channels: int
    relations: tuple[tuple[int, int], ...]
    edge_channels: tuple[int, ...]
    backend: str = "auto"

    def segments(self, by_relation: bool = True) -> tuple[int, ...]:
        """How many segments each source type has."""
        sources = [source for source, _ in self.relations]
        counts = [sources.count(number) for number in range(len(self.in_channels))]
        return tuple(counts if by_relation else [min(count, 1) for count in counts])


class RelationEdges(NamedTuple):
    """One relation's edges in a block, as a bipartite layer of PyG takes them."""

    src_type: int
    dst_type: int
    edge_index: Tensor  # int64 [2, edges]: rows of `sources[src_type]`, and roots of `dst_type`
    edge_attr: Tensor | None  # [edges, channels], as in `Bags`


class Layer(nn.Module):
    """One hop of message passing. The model adds the activation, dropout, norm and residual."""

    needs = Needs()

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, sources: list[Any], block: Block) -> Tensor:
        """`[destinations, out_channels]`, with the destinations of each type in turn.

        `sources` has a `[rows, in_channels]` tensor for each node type. If the layer's `needs` name
        a `reduce`, any of them may be `Reduced` bags instead.
        """
        raise NotImplementedError

    def relation_edges(self, block: Block) -> list[RelationEdges]:
        """The block's edges, for each of `shape.relations`."""
        if self.needs.reduce or not self.needs.by_relation:
            raise ValueError("relation_edges goes with Needs(by_relation=True, reduce=None).")
        firsts = [0, *accumulate(block.dst_counts)]
        found: list[RelationEdges] = []
        for src_type, bags in enumerate(block.bags):
            start = 0
            for src, dst in block.edge_index(src_type):
                dst_type, stop = self.shape.relations[len(found)][1], start + len(src)
                edge_index = torch.stack([src, dst - firsts[dst_type]])
                edge_attr = None if bags.edge_attr is None else bags.edge_attr[start:stop]
                found.append(RelationEdges(src_type, dst_type, edge_index, edge_attr))
                start = stop
        return found
