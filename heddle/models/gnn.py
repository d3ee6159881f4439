"""A model: input encoders, a stack of layers, and for a timed model a readout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.batch import Batch, EdgeInputs, Fetched, OneHot
from heddle.data.blocks import Block
from heddle.data.known_labels import LabelledBlock
from heddle.models.edge_terms import EdgeEncoder, EdgeTerm
from heddle.models.label_term import LabelShape, LabelTerm
from heddle.models.layer import Layer
from heddle.models.messages import Source, root_rows
from heddle.models.readout import Readout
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
        self.label_term = labels and LabelTerm(layers[0], labels)

    def forward(self, batch: Batch, hidden: bool = False) -> Tensor:
        """A row for each seed, in order. A batch of fewer blocks stops after as many layers, and
        `hidden` stops before the readout's output."""
        sources = self.encode(batch.inputs, batch.seed_rows.device, batch.key)
        for number, block in enumerate(batch.blocks):
            out = self.apply_layer(number, sources, block, batch.edge_inputs[number], batch.key)
            sources = list(out.split(block.dst_counts))
        out = out.index_select(0, batch.seed_rows)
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
        layer, is_hidden = self.layers[number], number < self.hidden_layers
        edges = self.edges(edge_inputs) if self.edges else None
        if edges and layer.needs.each_edge:
            pairs = zip(block.bags, edges, strict=True)
            bags = (replace(b, edge_attr=rows if rows.shape[1] else None) for b, rows in pairs)
            block = replace(block, bags=tuple(bags))
        out = layer(sources, block)
        if self.foreign:
            _check_output(layer, out, block)
        if self.edge_terms:
            out = out + self.edge_terms[number](edges, edge_inputs, block)
        if self.label_term and not number:
            assert isinstance(block, LabelledBlock), "the first block was fetched without labels"
            out = out + self.label_term(block.labels)
        if is_hidden and self.residual and number:
            out = out + torch.cat(list(map(root_rows, sources, block.bags)))
        if is_hidden and self.norms:
            out = self.norms[number](out)
        p = self.dropout[not is_hidden] if self.training else 0.0
        return dropout(out, p, stream_key("hidden", key, number), relu=is_hidden)


def _check_output(layer: Layer, out: Any, block: Block) -> None:
    wanted = [sum(block.dst_counts), layer.shape.out_channels]
    if (found := list(out.shape) if isinstance(out, Tensor) else type(out).__name__) != wanted:
        raise HeddleError(
            f"model.layer: {type(layer).__name__} must return a row for each destination, "
            f"{wanted}, and returned {found}."
        )
