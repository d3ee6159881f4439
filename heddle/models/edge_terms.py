"""Edge features and ages in a layer.

A message is `W_r [h_j; e_ij]`, which is `W_r h_j + U_r e_ij`. The second term does not depend on
the layer's input, and commutes with a sum or mean, so any layer gets it as a term of its own.
"""

import torch
from torch import Tensor, nn

from heddle.data.batch import EdgeInputs
from heddle.data.blocks import Block
from heddle.data.edge_inputs import EdgeLayout
from heddle.models.inputs import InputEncoder
from heddle.models.layer import Layer
from heddle.models.messages import message_term
from heddle.models.weights import RelationWeights
from heddle.ops.segments import concatenate
from heddle.ops.sum_products import sum_products


class EdgeEncoder(nn.Module):
    """Lays the parts of each source type's edge inputs side by side. All layers share it."""

    def __init__(self, layout: EdgeLayout, token_width: int) -> None:
        super().__init__()
        by_type = [
            [InputEncoder(part, token_width, 0.0) for part in layout.parts(number).values()]
            for number in range(len(layout.tables))
        ]
        self.by_type = nn.ModuleList(map(nn.ModuleList, by_type))
        self.out_channels = tuple(sum(part.out_channels for part in parts) for parts in by_type)

    def forward(self, inputs: EdgeInputs) -> list[Tensor]:
        encoded = []
        for encoders, rows in zip(self.by_type, inputs, strict=True):
            pairs = zip(encoders, rows.parts, strict=True)  # type: ignore[call-overload]
            parts = [encoder(part, 0, rows.counts.device) for encoder, part in pairs]
            encoded.append(concatenate([rows.counts[:, :0], *parts], dim=1))
        return encoded


class EdgeTerm(nn.Module):
    """`sum_r U_r mean_{j in N_r(i)} e_ij`, or the sum where the layer sums each relation.

    For a layer that ignores relations, `U` belongs to the source type, and the mean is over all
    of a node's edges.
    """

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        shape, self.needs = layer.shape, layer.needs
        segments = shape.segments(layer.needs.by_relation)
        # A type whose edges carry nothing reads one column of zeros, and so is no special case.
        widths = tuple(max(1, width) for width in shape.edge_channels)
        self.weights = RelationWeights(widths, shape.out_channels, segments)
        self.backend = shape.backend

    def forward(self, sums: list[Tensor], inputs: EdgeInputs, block: Block) -> Tensor:
        terms, weights = [], self.weights()
        is_mean = self.needs.by_relation and self.needs.reduce != "sum"
        for total, rows, weight, bags in zip(sums, inputs, weights, block.bags, strict=True):
            total = total if total.shape[1] else torch.zeros_like(rows.counts)
            reduced = total / rows.counts if is_mean else total
            terms.append(message_term(reduced.to(weight.dtype), weight, bags, self.backend))
        out = sum_products([], terms, block, weights[0].shape[-1], backend=self.backend)
        return out if self.needs.by_relation else out / block.degree.clamp(min=1)[:, None]
