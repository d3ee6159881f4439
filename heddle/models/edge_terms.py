"""Edge features and ages in a layer.

A message is `W_r [h_j; e_ij]`, which is `W_r h_j + U_r e_ij`. The second term does not depend on
the layer's input, and commutes with a sum or mean, so any layer gets it as a term of its own.
"""

from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.batch import EdgeInputs, EdgeRows
from heddle.data.blocks import Block
from heddle.data.edge_inputs import EdgeLayout
from heddle.models.inputs import InputEncoder
from heddle.models.layer import Layer
from heddle.models.messages import message_term
from heddle.models.weights import RelationWeights
from heddle.ops.segments import concatenate
from heddle.ops.sum_products import sum_products
from heddle.ops.term_types import Term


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

    def forward(self, inputs: EdgeInputs, device: torch.device) -> list[Tensor]:
        return [
            parts[0]
            if len(parts) == 1 and isinstance(parts[0], Tensor)
            else self._of(n, parts, device)
            for n, parts in enumerate(inputs)
        ]

    def _of(self, source_type: int, parts: EdgeRows, device: torch.device) -> Tensor:
        encoders: Any = self.by_type[source_type]
        tables = (encoder.tokens for encoder in encoders if encoder.tokens is not None)
        rows = [part if isinstance(part, Tensor) else next(tables)(part, device) for part in parts]
        return concatenate(rows, dim=1)


class EdgeTerm(nn.Module):
    """`sum_r U_r mean_{j in N_r(i)} e_ij`, or the sum where the layer sums each relation.

    For a layer that ignores relations, `U` belongs to the source type, and the mean is over all
    of a node's edges.
    """

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        shape, self.needs = layer.shape, layer.needs
        segments = shape.segments(layer.needs.by_relation)
        # A type whose edges carry nothing gets one column of zeros, and so is no special case.
        widths = tuple(max(1, width) for width in shape.edge_channels)
        self.weights = RelationWeights(widths, shape.out_channels, segments)
        self.backend, self.out_channels = shape.backend, shape.out_channels

    def terms(self, reduced: list[Tensor], block: Block) -> list[Term]:
        """One for each source type, from the loader's sum or mean of each bag."""
        terms = []
        for rows, weight, bags in zip(reduced, self.weights.forward(), block.bags, strict=True):
            rows = rows if rows.dtype == weight.dtype else rows.to(weight.dtype)
            terms.append(message_term(rows, weight, bags, self.backend))
        return terms

    def forward(self, terms: list[Term], block: Block) -> Tensor:
        """For a layer that does not add them itself."""
        out = sum_products([], terms, block, self.out_channels, backend=self.backend)
        return out if self.needs.by_relation else out / block.degree.clamp(min=1)[:, None]
