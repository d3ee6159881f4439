"""GraphSAGE: its layers on sampled blocks, and its settings.

Hamilton et al., "Inductive Representation Learning on Large Graphs", 2017. GraphSAGE ignores
relations. Weights belong to node types, so types may differ in width; with one type, each layer is
the paper's.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from heddle.data.batch import Needs
from heddle.data.blocks import Bags, Block
from heddle.models.base import AggregatorSettings
from heddle.models.layer import Layer, LayerShape
from heddle.models.messages import (
    Source,
    SumLayer,
    TypedLinear,
    bag_terms,
    bias_rows,
    linear,
    message_term,
    root_terms,
)
from heddle.models.weights import RelationWeights, glorot
from heddle.ops import segment_reduce
from heddle.ops.precision import torch_float32
from heddle.ops.sum_products import sum_products


class _SageLayer(Layer):
    """A root transform, and a weight for each type that is a source."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        self.backend, self.root = shape.backend, TypedLinear(shape)
        is_source = shape.segments(by_relation=False)
        self.weights = RelationWeights(shape.in_channels, shape.out_channels, is_source)


class MeanLayer(_SageLayer, SumLayer):
    """`h'_i = W_0 h_i + b + mean_{j in N(i)} W h_j`."""

    needs = Needs(by_relation=False, reduce="sum", gathers=True)


class MaxPoolLayer(_SageLayer):
    """`h'_i = W_0 h_i + b + W max_{j in N(i)} relu(P h_j + c)`, summed over source types."""

    needs = Needs(by_relation=False)

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        self.pool = nn.ModuleList(nn.Linear(width, width) for width in shape.in_channels)

    def forward(self, sources: list[Tensor], block: Block) -> Tensor:
        messages = []
        by_type = zip(sources, block.bags, self.pool, self.weights(), strict=True)
        for source, bags, pool, weight in by_type:
            pooled = linear(source, pool.weight.T, pool.bias, self.backend).relu()  # type: ignore[arg-type]
            rows = segment_reduce(pooled, bags.bag_ptr, bags.index, reduce="max")
            messages.append(message_term(rows, weight, bags, self.backend))
        return self.root(sources, block, messages)


class LstmLayer(_SageLayer):
    """`h'_i = W_0 h_i + b + W lstm(h_j for j in N(i))`, summed over source types."""

    needs = Needs(by_relation=False, ordered=True)

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        self.lstm = nn.ModuleList(
            nn.LSTM(width, width, batch_first=True) for width in shape.in_channels
        )

    def forward(self, sources: list[Tensor], block: Block) -> Tensor:
        by_type = zip(self.lstm, sources, block.bags, self.weights(), strict=True)
        messages = [
            message_term(_last_states(lstm, source, bags), weight, bags, self.backend)
            for lstm, source, bags, weight in by_type
        ]
        return self.root(sources, block, messages)


def _last_states(lstm: Any, source: Tensor, bags: Bags) -> Tensor:
    """Bags of one length run together, so the LSTM never reads a pad."""
    order = bags.by_length
    assert order is not None, "the sampler must be told `oldest_first`"
    if not order.buckets:
        return source[:0]
    rows = source.index_select(0, bags.index.index_select(0, order.entries))
    buckets = rows.to(lstm.weight_ih_l0.dtype).split([n * size for size, n in order.buckets])
    with torch_float32(rows.device):  # Rounding would build up along a bag.
        states = [
            lstm(bucket.unflatten(0, (count, length)))[0][:, -1]
            for bucket, (length, count) in zip(buckets, order.buckets, strict=True)
        ]
    return torch.cat(states).index_select(0, order.bags)


class GcnLayer(Layer):
    """`h'_i = b + mean_{j in N(i) and i itself} W h_j`."""

    needs = Needs(by_relation=False, reduce="sum", gathers=True)

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        self.is_source, self.backend = shape.segments(by_relation=False), shape.backend
        widths, out_channels = shape.in_channels, shape.out_channels
        self.weight = nn.ParameterList(glorot(width, out_channels) for width in widths)
        self.bias = nn.Parameter(torch.zeros(len(widths), out_channels))

    def forward(self, sources: list[Source], block: Block) -> Tensor:
        weights = [w.expand(n, -1, -1) for w, n in zip(self.weight, self.is_source, strict=True)]
        messages = bag_terms(sources, block, weights, "sum", self.backend)
        roots, width = root_terms(sources, block, self.weight), self.shape.out_channels
        total = sum_products(roots, messages, block, width, backend=self.backend)
        return total / (block.degree + 1)[:, None] + bias_rows(self.bias, block)


AGGREGATORS = {"mean": MeanLayer, "max": MaxPoolLayer, "gcn": GcnLayer, "lstm": LstmLayer}


@dataclass
class SageSettings(AggregatorSettings):
    aggregators: ClassVar[tuple[str, ...]] = tuple(AGGREGATORS)

    def make_layer(self, shape: LayerShape) -> Layer:
        return AGGREGATORS[self.aggr](shape)
