"""From settings and a graph's shape to a model."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from heddle.data.batch import BatchFormat
from heddle.data.dataset import Dataset, Features, InputShape
from heddle.errors import HeddleError
from heddle.models.gnn import Gnn
from heddle.models.graphsage import AGGREGATORS
from heddle.models.inputs import InputEncoder, OneHotEncoder
from heddle.models.messages import TypedLinear
from heddle.models.rgcn import OneHotLayer, RGCNLayer
from heddle.settings import ModelSettings


@dataclass(frozen=True)
class ModelShape:
    """All that a model takes from its data. The tuples follow the node types."""

    inputs: tuple[InputShape, ...]
    relation_counts: tuple[int, ...]
    out_channels: int

    @staticmethod
    def of(dataset: Dataset, out_channels: int) -> "ModelShape":
        inputs = tuple(map(InputShape.of, dataset.features))
        return ModelShape(inputs, dataset.graph.relation_counts, out_channels)


def with_model_inputs(dataset: Dataset, settings: ModelSettings) -> Dataset:
    """The data set as the model sees it: under one-hot input, each node is only itself."""
    if settings.input != "one_hot":
        return dataset
    features = tuple(
        Features(embedding_rows=torch.arange(count, dtype=torch.int32), num_embeddings=count)
        for count in dataset.graph.node_counts
    )
    return replace(dataset, features=features)


def build_model(settings: ModelSettings, shape: ModelShape, backend: str = "auto") -> Gnn:
    return MODELS[settings.kind](settings, shape, backend)


def _stack(
    settings: ModelSettings, shape: ModelShape
) -> tuple[list[InputEncoder], list[tuple[list[int], int]]]:
    """The input encoders, and each layer's input widths and output width."""
    width = settings.embedding_channels or settings.hidden_channels
    encoders = [InputEncoder(inputs, width, settings.input_dropout) for inputs in shape.inputs]
    return encoders, _widths(settings, shape, [encoder.out_channels for encoder in encoders])


def _widths(
    settings: ModelSettings, shape: ModelShape, first: list[int]
) -> list[tuple[list[int], int]]:
    hidden = [settings.hidden_channels] * (settings.num_layers - 1)
    inputs = [first, *([width] * len(first) for width in hidden)]
    return list(zip(inputs, [*hidden, shape.out_channels], strict=True))


def _reduce_ahead(settings: ModelSettings, reduce: str | None) -> str | None:
    # Input dropout acts on each node's row, so the rows cannot be reduced before the step.
    return None if settings.input_dropout else reduce


def _rgcn_layers(
    settings: ModelSettings, shape: ModelShape, widths: list[tuple[list[int], int]], backend: str
) -> list[nn.Module]:
    blocks = settings.num_blocks
    if blocks and not any(k % blocks == m % blocks == 0 for ks, m in widths for k in ks):
        sizes = ", ".join(f"{'/'.join(map(str, sorted(set(ks))))} -> {m}" for ks, m in widths)
        raise HeddleError(
            f"model.num_blocks={blocks} divides the widths of no layer ({sizes or 'none'}). "
            "Choose a common divisor, or add a hidden layer with model.num_layers."
        )
    return [
        RGCNLayer(
            *width,
            shape.relation_counts,
            aggr=settings.aggr,
            num_bases=settings.num_bases,
            num_blocks=blocks,
            backend=backend,
        )
        for width in widths
    ]


def _rgcn(settings: ModelSettings, shape: ModelShape, backend: str) -> Gnn:
    if settings.input == "one_hot":
        return _one_hot_rgcn(settings, shape, backend)
    encoders, widths = _stack(settings, shape)
    form = BatchFormat(by_relation=True, reduce=_reduce_ahead(settings, settings.aggr))
    layers = _rgcn_layers(settings, shape, widths, backend)
    return Gnn(encoders, layers, form, dropout=settings.dropouts)


def _one_hot_rgcn(settings: ModelSettings, shape: ModelShape, backend: str) -> Gnn:
    (_, width), *widths = _widths(settings, shape, [0] * len(shape.inputs))
    bases = settings.num_bases
    encoders = [
        OneHotEncoder(inputs.embeddings or 0, relations, width, bases)
        for inputs, relations in zip(shape.inputs, shape.relation_counts, strict=True)
    ]
    first = OneHotLayer(width, shape.relation_counts, bases)
    layers = [first, *_rgcn_layers(settings, shape, widths, backend)]
    form = BatchFormat(True, settings.aggr, one_hot_rows="node" if bases else "pair")
    return Gnn(encoders, layers, form, dropout=settings.dropouts)


def _graphsage(settings: ModelSettings, shape: ModelShape, backend: str) -> Gnn:
    encoders, widths = _stack(settings, shape)
    is_source = tuple(min(count, 1) for count in shape.relation_counts)
    layers = [AGGREGATORS[settings.aggr](*width, is_source, backend) for width in widths]
    reduce = "sum" if settings.aggr in ("mean", "gcn") else None
    form = BatchFormat(by_relation=False, reduce=_reduce_ahead(settings, reduce))
    return Gnn(
        encoders, layers, form, dropout=settings.dropouts, sequential=settings.aggr == "lstm"
    )


def _mlp(settings: ModelSettings, shape: ModelShape, backend: str) -> Gnn:
    encoders, widths = _stack(settings, shape)
    layers = [TypedLinear(*width, backend) for width in widths]
    form = BatchFormat(by_relation=False, reduce=None)
    return Gnn(encoders, layers, form, dropout=settings.dropouts, uses_edges=False)


MODELS = {"rgcn": _rgcn, "graphsage": _graphsage, "mlp": _mlp}
