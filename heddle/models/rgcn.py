"""R-GCN: its layers on sampled blocks, and its settings."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from heddle.data.batch import Needs, Reduced
from heddle.data.blocks import Block
from heddle.data.dataset import Dataset, Features
from heddle.models.base import MAX_WIDTH, AggregatorSettings, ModelShape
from heddle.models.inputs import OneHotEncoder
from heddle.models.layer import Layer, LayerShape
from heddle.models.messages import SumLayer, TypedLinear, bias_rows
from heddle.models.weights import RelationWeights
from heddle.ops.segments import segment_ids
from heddle.ops.sum_products import sum_products
from heddle.ops.term_types import Term
from heddle.runtime.errors import HeddleError
from heddle.runtime.options import setting


class RGCNLayer(SumLayer):
    """`h'_i = W_0 h_i + b + sum_r W_r aggr_{j in N_r(i)} h_j`, with `W_0` and `b` for each type.

    Schlichtkrull et al., "Modeling Relational Data with Graph Convolutional Networks", 2018.
    """

    def __init__(
        self,
        shape: LayerShape,
        aggr: str = "mean",
        num_bases: int | None = None,
        num_blocks: int | None = None,
    ) -> None:
        super().__init__(shape)
        self.aggr, self.needs = aggr, Needs(reduce=aggr, gathers=True)
        self.root = TypedLinear(shape)
        self.weights = RelationWeights(
            shape.in_channels, shape.out_channels, shape.segments(), num_bases, num_blocks
        )


class OneHotLayer(Layer):
    """The first R-GCN layer under one-hot input, where `W_r h_j` is a row of a table.

    The input encoder has read those rows. With bases it has read one for each basis, and this
    layer combines them.
    """

    def __init__(self, shape: LayerShape, aggr: str, num_bases: int | None) -> None:
        super().__init__(shape)
        self.needs = Needs(reduce=aggr, one_hot_rows="node" if num_bases else "pair")
        self.bias = nn.Parameter(torch.zeros(len(shape.in_channels), shape.out_channels))
        self.comp = nn.ParameterList(
            torch.randn(count, num_bases) / math.sqrt(num_bases)
            for count in shape.segments()
            if num_bases
        )

    def forward(self, sources: list[Reduced], block: Block) -> Tensor:
        messages = [source.bags for source in sources]
        for node_type, comp in enumerate(self.comp):
            rows = messages[node_type].unflatten(1, (comp.shape[1], -1))
            mix = comp.index_select(0, segment_ids(block.bags[node_type].ptr, len(rows)))
            messages[node_type] = (mix[:, :, None] * rows).sum(1)
        out = torch.cat([source.roots for source in sources]) + bias_rows(self.bias, block)
        terms = [
            Term(rows, None, ptr=b.ptr, dst=b.dst)
            for rows, b in zip(messages, block.bags, strict=True)
        ]
        return out + sum_products([], terms, block, out.shape[1])


@dataclass
class RgcnSettings(AggregatorSettings):
    aggregators: ClassVar[tuple[str, ...]] = ("mean", "sum", "max")
    num_bases: int | None = setting(
        None, "R-GCN: share weights through this many bases.", least=1, most=MAX_WIDTH
    )
    num_blocks: int | None = setting(
        None, "R-GCN: block-diagonal weights, in the layers whose widths it divides.", least=1
    )
    input: str = setting(
        "features",
        "one_hot is the R-GCN paper's first-layer table per relation, in place of all features.",
        choices=("features", "one_hot"),
    )

    def check(self) -> None:
        super().check()
        if self.num_bases and self.num_blocks:
            raise self.error("num_blocks", "choose this or model.num_bases, not both.")
        if self.num_blocks and self.hidden_channels % self.num_blocks:
            raise self.error("num_blocks", f"must divide the hidden width, {self.hidden_channels}.")
        if self.input == "one_hot" and (self.aggr == "max" or self.input_dropout):
            raise self.error("input", "this takes neither aggr=max nor input_dropout.")
        if self.input == "one_hot" and not self.id_embeddings:
            raise self.error("id_embeddings", "model.input=one_hot has no other input.")

    def model_inputs(self, dataset: Dataset) -> Dataset:
        """Under one-hot input, each node is only itself."""
        if self.input != "one_hot":
            return super().model_inputs(dataset)
        features = tuple(
            Features(embedding_rows=torch.arange(count, dtype=torch.int32), num_embeddings=count)
            for count in dataset.graph.node_counts
        )
        return replace(dataset, features=features)

    def make_encoders(self, shape: ModelShape) -> list[nn.Module]:
        if self.input != "one_hot":
            return super().make_encoders(shape)
        only_layer = self.num_layers == 1 and not shape.history
        width = shape.out_channels if only_layer else self.hidden_channels
        sources = [source for source, _ in shape.relations]
        return [
            OneHotEncoder(inputs.embeddings or 0, sources.count(number), width, self.num_bases)
            for number, inputs in enumerate(shape.inputs)
        ]

    def make_layers(self, shapes: list[LayerShape]) -> list[Layer]:
        first = (
            [OneHotLayer(shapes[0], self.aggr, self.num_bases)] if self.input == "one_hot" else []
        )
        shapes, blocks = shapes[len(first) :], self.num_blocks
        widths = [(sorted(set(shape.in_channels)), shape.out_channels) for shape in shapes]
        if blocks and not any(k % blocks == m % blocks == 0 for ks, m in widths for k in ks):
            sizes = ", ".join(f"{'/'.join(map(str, ks))} -> {m}" for ks, m in widths)
            raise HeddleError(
                f"model.num_blocks={blocks} divides the widths of no layer ({sizes or 'none'}). "
                "Choose a common divisor, or add a hidden layer with model.num_layers."
            )
        return [*first, *(RGCNLayer(shape, self.aggr, self.num_bases, blocks) for shape in shapes)]
