"""GraphSAGE layers on sampled blocks.

Hamilton et al., "Inductive Representation Learning on Large Graphs", 2017. GraphSAGE ignores
relations. Weights belong to node types, so types may differ in width; with one type, each layer is
the paper's.
"""

import torch
from torch import Tensor, nn

from heddle.data.sampler import Bags, Block
from heddle.models.messages import (
    Source,
    TypedLinear,
    add_into_destinations,
    bag_messages,
    linear,
    root_rows,
)
from heddle.models.weights import RelationWeights, glorot
from heddle.ops import padded_indices, segment_matmul
from heddle.ops.segments import concatenate


class _SageLayer(nn.Module):
    """A root transform, and a weight for each type that is a source."""

    def __init__(
        self, in_channels: list[int], out_channels: int, is_source: tuple[int, ...], backend: str
    ) -> None:
        super().__init__()
        self.backend = backend
        self.root = TypedLinear(in_channels, out_channels, backend)
        self.weights = RelationWeights(in_channels, out_channels, is_source)


class MeanLayer(_SageLayer):
    """`h'_i = W_0 h_i + b + mean_{j in N(i)} W h_j`."""

    def forward(self, sources: list[Source], block: Block) -> Tensor:
        messages = [
            bag_messages(source, bags, self.weights(node_type), "sum", self.backend)
            for node_type, (source, bags) in enumerate(zip(sources, block.bags, strict=True))
        ]
        total = add_into_destinations(messages, block)
        share = block.degree.clamp(min=1).to(total.dtype).reciprocal()
        return torch.addcmul(self.root(sources, block), total, share[:, None])


class MaxPoolLayer(_SageLayer):
    """`h'_i = W_0 h_i + b + W max_{j in N(i)} relu(P h_j + c)`, summed over source types."""

    def __init__(
        self, in_channels: list[int], out_channels: int, is_source: tuple[int, ...], backend: str
    ) -> None:
        super().__init__(in_channels, out_channels, is_source, backend)
        self.pool = nn.ModuleList(nn.Linear(width, width) for width in in_channels)

    def forward(self, sources: list[Tensor], block: Block) -> Tensor:
        messages = []
        for node_type, (source, bags) in enumerate(zip(sources, block.bags, strict=True)):
            pool = self.pool[node_type]
            pooled = linear(source, pool.weight.T, pool.bias, self.backend).relu()  # type: ignore[arg-type]
            messages.append(
                bag_messages(pooled, bags, self.weights(node_type), "max", self.backend)
            )
        return add_into_destinations(messages, block) + self.root(sources, block)


class LstmLayer(_SageLayer):
    """`h'_i = W_0 h_i + b + W lstm(h_j for j in N(i))`, summed over source types."""

    def __init__(
        self, in_channels: list[int], out_channels: int, is_source: tuple[int, ...], backend: str
    ) -> None:
        super().__init__(in_channels, out_channels, is_source, backend)
        self.lstm = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for width in in_channels)

    def forward(self, sources: list[Tensor], block: Block) -> Tensor:
        messages = []
        for node_type, (source, bags) in enumerate(zip(sources, block.bags, strict=True)):
            last = _last_states(self.lstm[node_type], source, bags)
            weight = self.weights(node_type)
            messages.append(segment_matmul(last, bags.ptr, weight, backend=self.backend))
        return add_into_destinations(messages, block) + self.root(sources, block)


def _last_states(lstm: nn.Module, source: Tensor, bags: Bags) -> Tensor:
    """Bags of one length run together, so the LSTM never reads a pad."""
    if len(bags.index) == 0:
        return source[:0]
    lengths, order = bags.bag_ptr.diff().sort(stable=True)
    entries = padded_indices(bags.bag_ptr).index_select(0, order)
    rows = source.index_select(0, bags.index.index_select(0, entries[entries >= 0]))
    distinct, counts = lengths.unique_consecutive(return_counts=True)
    buckets = zip(rows.split((distinct * counts).tolist()), counts.tolist(), strict=True)
    states = [lstm(bucket.unflatten(0, (count, -1)))[0][:, -1] for bucket, count in buckets]
    return torch.cat(states).index_select(0, order.argsort())


class GcnLayer(nn.Module):
    """`h'_i = b + mean_{j in N(i) and i itself} W h_j`."""

    def __init__(
        self, in_channels: list[int], out_channels: int, is_source: tuple[int, ...], backend: str
    ) -> None:
        super().__init__()
        self.is_source, self.backend = is_source, backend
        self.weight = nn.ParameterList(glorot(width, out_channels) for width in in_channels)
        self.bias = nn.Parameter(torch.zeros(len(in_channels), out_channels))

    def forward(self, sources: list[Source], block: Block) -> Tensor:
        messages, own, biases = [], [], []
        for node_type, (source, bags) in enumerate(zip(sources, block.bags, strict=True)):
            weight = self.weight[node_type]
            segments = weight.expand(self.is_source[node_type], -1, -1)
            messages.append(bag_messages(source, bags, segments, "sum", self.backend))
            own.append(linear(root_rows(source, bags), weight, None, self.backend))
            biases.append(self.bias[node_type].expand(len(bags.roots), -1))
        total = add_into_destinations(messages, block) + concatenate(own)
        return total / (block.degree + 1)[:, None] + concatenate(biases)


AGGREGATORS = {"mean": MeanLayer, "max": MaxPoolLayer, "gcn": GcnLayer, "lstm": LstmLayer}
