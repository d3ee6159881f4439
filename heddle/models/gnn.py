"""A model: input encoders, a stack of layers, and for a timed model a readout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from heddle.data.batch import Batch, EdgeInputs, Fetched, OneHot
from heddle.data.blocks import Block
from heddle.data.known_labels import LabelledBlock
from heddle.models.edge_terms import EdgeEncoder, EdgeTerm
from heddle.models.label_term import LabelShape, LabelTerm
from heddle.models.layer import Layer
from heddle.models.messages import Source, SumLayer, root_rows
from heddle.models.readout import Readout
from heddle.ops.activation import activate
from heddle.ops.dropout import dropout
from heddle.ops.keys import stream_key
from heddle.runtime.errors import HeddleError


class Gnn(nn.Module):
    """
    Args:
        encoders: One for each node type.
        dropout: After each hidden layer, and on the output.
        input_dropout: That of the encoders. It acts on each node's row, so the loader cannot reduce
            the rows ahead of the step.
        residual, norm, foreign: As in `LayerSettings`.
    """

    def __init__(
        self,
        encoders: Sequence[nn.Module],
        layers: Sequence[Layer],
        *,
        dropout: tuple[float, float],
        input_dropout: float = 0.0,
        residual: bool = False,
        norm: bool = False,
        edges: EdgeEncoder | None = None,
        labels: LabelShape | None = None,
        readout: Readout | None = None,
        foreign: bool = False,
    ) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)
        self.layers: Any = nn.ModuleList(layers)
        self.needs = layers[0].needs
        if input_dropout:
            self.needs = replace(self.needs, reduce=None, gathers=False)
        self.dropout, self.residual, self.foreign = dropout, residual, foreign
        self.edges, self.readout = edges, readout
        self.hidden_layers = len(layers) - (readout is None)
        self.norms = nn.ModuleList(
            nn.LayerNorm(layer.shape.out_channels) for layer in layers[: self.hidden_layers] if norm
        )
        self.edge_terms = nn.ModuleList(
            EdgeTerm(layer) for layer in layers if edges and not layer.needs.each_edge
        )
        # Indexing a `ModuleList` takes as long as a small kernel does.
        self._norms: list[Any] = list(self.norms)
        self._edge_terms: list[Any] = list(self.edge_terms)
        self.label_term = labels and LabelTerm(layers[0], labels)

    def forward(self, batch: Batch, hidden: bool = False) -> Tensor:
        """A row for each seed, in order. A batch of fewer blocks stops after as many layers, and
        `hidden` stops before the readout's output."""
        sources = self.encode(batch.inputs, batch.seed_rows.device, batch.key)
        for number, block in enumerate(batch.blocks):
            counts = block.dst_counts if number + 1 < len(batch.blocks) else ()
            edges = batch.edge_inputs[number]
            sources = list(self._layer(number, sources, block, edges, batch.key, counts))
        out = cast(Tensor, sources[0]).index_select(0, batch.seed_rows)
        if self.readout is None:
            return out
        out = self.readout(out, batch.history, batch.key, hidden)
        return dropout(out, self.dropout[1] * self.training, stream_key("output", batch.key))

    def encode(
        self, inputs: Sequence[Fetched | OneHot], device: torch.device, key: int = 0
    ) -> list[Source]:
        return [
            encoder(fetched, stream_key("input", key, node_type), device)
            for node_type, (encoder, fetched) in enumerate(zip(self.encoders, inputs, strict=True))
        ]

    def apply_layer(
        self,
        number: int,
        sources: list[Source],
        block: Block,
        edge_inputs: EdgeInputs | None = None,
        key: int = 0,
    ) -> Tensor:
        """One layer with its dropout. A hidden one also has its residual, norm and ReLU."""
        return self._layer(number, sources, block, edge_inputs, key, ())[0]

    def _layer(
        self,
        number: int,
        sources: list[Source],
        block: Block,
        edge_inputs: EdgeInputs | None,
        key: int,
        counts: Sequence[int],
    ) -> Sequence[Tensor]:
        """Its output in parts of `counts` rows, or else in one."""
        out, key = self._sum(number, sources, block, edge_inputs), stream_key("hidden", key, number)
        if self.label_term and not number:
            assert isinstance(block, LabelledBlock), "the first block was fetched without labels"
            out = out + self.label_term(block.labels)
        if number < self.hidden_layers:
            norm = self._norms[number] if self._norms else None
            return activate(out, norm, self.dropout[0] * self.training, key, counts)
        return (dropout(out, self.dropout[1] * self.training, key),)

    def _sum(
        self, number: int, sources: list[Source], block: Block, edge_inputs: EdgeInputs | None
    ) -> Tensor:
        """The layer's output, with the terms of the edges' inputs and the residual."""
        layer, terms = self.layers[number], []
        residual = self.residual and 0 < number < self.hidden_layers
        if (encoder := self.edges) and edge_inputs:
            edges = encoder.forward(edge_inputs, block.degree.device)
            if layer.needs.each_edge:
                pairs = zip(block.bags, edges, strict=True)
                bags = (replace(b, edge_attr=rows if rows.shape[1] else None) for b, rows in pairs)
                block = replace(block, bags=tuple(bags))
            else:
                terms = self._edge_terms[number].terms(edges, block)
        if isinstance(layer, SumLayer) and not self.foreign:
            return layer(sources, block, edges=terms, residual=residual)
        out = layer(sources, block)
        if self.foreign:
            _check_output(layer, out, block)
        if terms:
            out = out + self._edge_terms[number](terms, block)
        return out + torch.cat(list(map(root_rows, sources, block.bags))) if residual else out


def _check_output(layer: Layer, out: Any, block: Block) -> None:
    wanted = [sum(block.dst_counts), layer.shape.out_channels]
    if (found := list(out.shape) if isinstance(out, Tensor) else type(out).__name__) != wanted:
        raise HeddleError(
            f"model.layer: {type(layer).__name__} must return a row for each destination, "
            f"{wanted}, and returned {found}."
        )
