"""A model: input encoders and a stack of layers."""

from collections.abc import Sequence

from torch import Tensor, nn

from heddle.data.batch import Batch, BatchFormat, Input
from heddle.data.sampler import Block
from heddle.models.messages import Source
from heddle.ops.dropout import dropout
from heddle.ops.keys import stream_key


class Gnn(nn.Module):
    """Each layer maps one source for each node type, and a block, to a row for each destination.

    Args:
        encoders: One for each node type.
        batch_format: The form of batch that the encoders and layers read.
        dropout: After each hidden layer, and after the last one.
        uses_edges: False for a model that reads only each node's own input.
        sequential: Whether it reads neighbours in order, and so depends on their number.
    """

    def __init__(
        self,
        encoders: Sequence[nn.Module],
        layers: Sequence[nn.Module],
        batch_format: BatchFormat,
        *,
        dropout: tuple[float, float],
        uses_edges: bool = True,
        sequential: bool = False,
    ) -> None:
        super().__init__()
        self.encoders, self.layers = nn.ModuleList(encoders), nn.ModuleList(layers)
        self.batch_format, self.dropout = batch_format, dropout
        self.uses_edges, self.sequential = uses_edges, sequential

    def forward(self, batch: Batch) -> Tensor:
        """A row for each seed, in order. A batch of fewer blocks stops after as many layers."""
        sources = self.encode(batch.inputs, batch.key)
        for number, block in enumerate(batch.blocks):
            out = self.apply_layer(number, sources, block, batch.key)
            sources = list(out.split(block.dst_counts))
        return out.index_select(0, batch.seed_rows)

    def encode(self, inputs: Sequence[Input], key: int = 0) -> list[Source]:
        device = next(self.layers.parameters()).device
        return [
            encoder(fetched, stream_key("input", key, node_type), device)
            for node_type, (encoder, fetched) in enumerate(zip(self.encoders, inputs, strict=True))
        ]

    def apply_layer(self, number: int, sources: list[Source], block: Block, key: int = 0) -> Tensor:
        """One layer with its dropout, and a ReLU unless it is the last."""
        last = number == len(self.layers) - 1
        out, p = self.layers[number](sources, block), self.dropout[last] if self.training else 0.0
        return dropout(out, p, stream_key("hidden", key, number), relu=not last)
