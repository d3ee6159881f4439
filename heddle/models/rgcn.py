"""R-GCN layers on sampled blocks."""

import math

import torch
from torch import Tensor, nn

from heddle.data.batch import Reduced
from heddle.data.sampler import Block
from heddle.models.messages import (
    Messages,
    Source,
    TypedLinear,
    add_messages,
    aggregate_types,
    bias_rows,
)
from heddle.models.weights import RelationWeights
from heddle.ops.segments import segment_ids


class RGCNLayer(nn.Module):
    """`h'_i = W_0 h_i + b + sum_r W_r aggr_{j in N_r(i)} h_j`, with `W_0` and `b` for each type.

    Schlichtkrull et al., "Modeling Relational Data with Graph Convolutional Networks", 2018.
    """

    def __init__(
        self,
        in_channels: list[int],
        out_channels: int,
        relation_counts: tuple[int, ...],
        *,
        aggr: str = "mean",
        num_bases: int | None = None,
        num_blocks: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.aggr, self.backend = aggr, backend
        self.root = TypedLinear(in_channels, out_channels, backend)
        self.weights = RelationWeights(
            in_channels, out_channels, relation_counts, num_bases, num_blocks
        )

    def forward(self, sources: list[Source], block: Block) -> Tensor:
        messages, roots = aggregate_types(sources, block, self.weights(), self.aggr, self.backend)
        return add_messages(self.root.of_roots(roots, block), messages, block, self.backend)


class OneHotLayer(nn.Module):
    """The first R-GCN layer under one-hot input, where `W_r h_j` is a row of a table.

    The input encoder has read those rows. With bases it has read one for each basis, and this
    layer combines them.
    """

    def __init__(
        self, out_channels: int, relation_counts: tuple[int, ...], num_bases: int | None
    ) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(len(relation_counts), out_channels))
        self.comp = nn.ParameterList(
            torch.randn(count, num_bases) / math.sqrt(num_bases)
            for count in relation_counts
            if num_bases
        )

    def forward(self, sources: list[Reduced], block: Block) -> Tensor:
        messages = [source.bags for source in sources]
        for node_type, comp in enumerate(self.comp):
            rows = messages[node_type].unflatten(1, (comp.shape[1], -1))
            mix = comp.index_select(0, segment_ids(block.bags[node_type].ptr, len(rows)))
            messages[node_type] = (mix[:, :, None] * rows).sum(1)
        out = torch.cat([source.roots for source in sources]) + bias_rows(self.bias, block)
        return add_messages(out, [Messages(rows, None) for rows in messages], block, "auto")
