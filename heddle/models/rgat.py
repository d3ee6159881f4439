"""Relational graph attention."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from heddle.data.blocks import Block
from heddle.models.attention import HEADS, AttentionLayer, HeadSettings
from heddle.models.layer import Layer, LayerShape
from heddle.models.messages import TypedLinear
from heddle.models.weights import RelationWeights, glorot

SLOPE = 0.2


class RGATLayer(AttentionLayer):
    """For each head, with `z_i = W_0 h_i + b` for each type, and `m_ij = W_r [h_j; e_ij]`:

        h'_i = z_i + sum_j softmax_j(LeakyReLU(a_r . z_i + c_r . m_ij + d_r)) m_ij

    The softmax spans all of a node's in-edges. The heads lie side by side, and where they are not
    as wide as the output, a linear map follows.

    After Busbridge et al., "Relational Graph Attention Networks", 2019, and Velickovic et al.,
    "Graph Attention Networks", 2018.
    """

    def __init__(self, shape: LayerShape, heads: int, channels: int) -> None:
        super().__init__(shape, heads, channels)
        counts = shape.segments()
        widths = tuple(map(sum, zip(shape.in_channels, shape.edge_channels, strict=True)))
        self.root = TypedLinear(replace(shape, out_channels=self.channels))
        self.weights = RelationWeights(widths, self.channels, counts)
        # Relations start alike, so that a rare one has only to learn how it differs.
        with torch.no_grad():
            for weight, root in zip(self.weights.by_type, self.root.weight, strict=True):
                weight[:, : len(root)] = root
        self.of_destination, self.of_message = (
            nn.ParameterList(glorot(count, heads, self.head_channels) for count in counts)
            for _ in range(2)
        )
        self.of_relation = nn.ParameterList(torch.zeros(count, heads) for count in counts)
        is_output = self.channels == shape.out_channels
        self.out = nn.Identity() if is_output else nn.Linear(self.channels, shape.out_channels)

    def forward(self, sources: list[Tensor], block: Block) -> Tensor:
        roots = self.root(sources, block)
        return self.out(roots + self.attended(sources, block, roots, SLOPE))

    def projections(self, src_type: int) -> tuple[Tensor | None, ...]:
        value = self.weights.by_type[src_type].unflatten(2, (self.heads, -1))
        # A key is one number, which the destination shifts and does not scale.
        key = (value * self.of_message[src_type][:, None]).sum(3).permute(2, 0, 1)
        shifts = self.of_destination[src_type].transpose(0, 1), self.of_relation[src_type].T
        return key, value.permute(2, 0, 1, 3), None, *shifts


@dataclass
class RgatSettings(HeadSettings):
    def make_layer(self, shape: LayerShape) -> Layer:
        return RGATLayer(shape, self.heads or HEADS, self.hidden_channels)
