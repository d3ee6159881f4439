"""The output of an R-GCN or of GraphSAGE for a few seeds, in a few calls.

A few seeds reach a few dozen edges. The general path then spends all of its time on calls: hundreds
of them build blocks and bags that hold next to nothing. Here the rows are the seeds, and then the
source of each drawn edge, hop after hop, with no repeat removed. A layer is one kernel on those.
The general path is the reference for this one, which is kept for speed alone.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Dataset, Features
from heddle.data.drawing import Drawer
from heddle.data.edge_inputs import AGE_SCALES
from heddle.data.merged_runs import Draw, Drawn, spans
from heddle.data.overlay import Overlay, node_features
from heddle.data.placement import Placement
from heddle.data.stacked import rows_at
from heddle.engine.pipeline import Pipeline
from heddle.features.history import History
from heddle.models.graphsage import MeanLayer
from heddle.models.inputs import InputEncoder
from heddle.models.readout import MOST_DEVIATIONS, Readout
from heddle.models.rgcn import RGCNLayer
from heddle.ops.cpu import few_rows as kernels

# Past any of these, the general path is quicker.
MOST_SEEDS = 64
MOST_EDGES = 2048  # Of one hop,
MOST_PRODUCTS = 1 << 25  # and those edges times the size of a relation's weight.
MOST_WEIGHTS = 1 << 25  # Of one layer. They are copied.


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def _groups(kinds: np.ndarray) -> list[tuple[int, Any]]:
    """Each of the numbers that occur, with an index of where it does."""
    if len(found := set(kinds.tolist())) == 1:
        return [(found.pop(), slice(None))]
    return [(kind, (kinds == kind).nonzero()[0]) for kind in found]


class _Inputs:
    """As an `InputEncoder`, straight from a table's features."""

    def __init__(self, encoder: Any) -> None:
        self.tokens, self.embedding = (
            None if table is None else _array(table.weight)
            for table in (encoder.tokens, encoder.embedding)
        )

    def __call__(self, features: Features, ids: np.ndarray) -> np.ndarray:
        parts = [] if features.dense is None else [rows_at(features.dense, ids)]
        if (bags := features.tokens) and self.tokens is not None:
            first = rows_at(bags.ptr, ids)
            owner, entries = spans(first, rows_at(bags.ptr, ids + 1) - first)
            parts.append(np.zeros((len(ids), self.tokens.shape[1]), np.float32))
            tokens, weights = rows_at(bags.tokens, entries), rows_at(bags.weights, entries)
            kernels.add_tokens(self.tokens, tokens, weights, owner, parts[-1])
        if self.embedding is not None:
            rows = rows_at(features.embedding_rows, ids)
            parts.append(np.zeros((len(ids), self.embedding.shape[1]), np.float32))
            parts[-1][rows >= 0] = self.embedding[rows[rows >= 0]]
        return parts[0] if len(parts) == 1 else np.hstack(parts or [np.ones((len(ids), 1))])


class _EdgePart(NamedTuple):
    """One of `EdgeLayout.parts`, other than the edge's own age."""

    table: int | None  # Among the edge tables, or None for the source's.
    inputs: _Inputs | None  # None for the ages of the table's dates.
    columns: slice  # Of all the inputs of an edge.


def _edge_parts(pipeline: Pipeline, relation_number: int) -> list[_EdgePart]:
    """Those that are not zero for a relation."""
    dataset, layout, encoder = pipeline.dataset, pipeline.shape.edges, pipeline.model.edges
    assert layout is not None and encoder is not None
    relation = dataset.graph.relations[relation_number]
    source = dataset.graph.node_types.index(relation.src)
    both = {relation, relation.flipped()}
    tables = {t.name: at for at, t in enumerate(dataset.edge_tables) if both & set(t.relations)}
    found, stop, encoders = [], 0, list[Any](encoder.by_type[source])  # type: ignore[call-overload]
    for name, part in zip(layout.parts(source), encoders, strict=True):
        columns = slice(stop, stop := stop + part.out_channels)
        if name == ("source's dates",) and dataset.features[source].dates:
            found.append(_EdgePart(None, None, columns))
        elif len(name) == 2 and (table := tables.get(name[0])) is not None:
            if name[1] == "features":
                found.append(_EdgePart(table, _Inputs(part), columns))
            elif dataset.edge_tables[table].features.dates:
                found.append(_EdgePart(table, None, columns))
    return found


def _norm(norm: Any) -> tuple[np.ndarray, float]:
    """As `kernels.activate` takes it."""
    if norm is None:
        return np.empty((0, 0), np.float32), 0.0
    return _array(torch.stack([norm.weight, norm.bias])), norm.eps


class _Layer:
    """Its weights lie below each other in one matrix."""

    def __init__(self, pipeline: Pipeline, number: int) -> None:
        model: Any = pipeline.model
        sources = [source for source, _ in pipeline.shape.relations]
        layer, of_edges = model.layers[number], model.edge_terms and model.edge_terms[number]
        widths, self.width = layer.shape.in_channels, layer.shape.out_channels
        edge_widths = model.edges.out_channels if model.edges else (0,) * len(widths)
        weights, edge_weights = layer.weights(), of_edges and of_edges.weights()
        parts, of_type, of_relation, first = [], [], [], 0
        for at, (width, edge_width) in enumerate(zip(widths, edge_widths, strict=True)):
            segments, size = weights[at], width + edge_width
            if edge_width:
                segments = torch.cat([segments, edge_weights[at]], dim=1)
            parts += [layer.root.weight[at], layer.root.bias[at, None], segments.flatten(0, 1)]
            of_type.append((first, width))
            starts = first + width + 1 + size * np.arange(sources.count(at))
            of_relation += [
                (start if layer.needs.by_relation else starts[0], width, edge_width)
                for start in starts
            ]
            first += width + 1 + size * len(segments)
        reduce = kernels.MEAN_OF_ALL
        if layer.needs.by_relation:
            reduce = kernels.SUM if layer.aggr == "sum" else kernels.MEAN_OF_BAG
        places = np.array(of_type, np.int64), np.array(of_relation, np.int64).reshape(-1, 3)
        self.weights = _array(torch.cat(parts)), *places, reduce
        self.widest = max(widths) + max(edge_widths)
        self.most_edges = min(MOST_EDGES, MOST_PRODUCTS // (self.widest * self.width))
        is_hidden = number < model.hidden_layers
        self.residual = is_hidden and model.residual and number > 0
        self.norm = _norm(model.norms[number] if model.norms else None) if is_hidden else None

    def __call__(
        self, below: np.ndarray, types: np.ndarray, hop: Drawn, edge_inputs: np.ndarray
    ) -> np.ndarray:
        count, scratch = len(below) - len(hop.row), np.empty(self.widest, np.float32)
        out = below[:count].copy() if self.residual else np.zeros((count, self.width), np.float32)
        kernels.layer(below, types, hop.row, hop.relation, edge_inputs, *self.weights, scratch, out)
        if self.norm:
            kernels.activate(out, *self.norm)
        return out


class _Readout:
    def __init__(self, readout: Readout) -> None:
        def with_bias(linear: Any, *above: Tensor) -> np.ndarray:
            return _array(torch.cat([*above, linear.weight.T, linear.bias[None]]))

        self.rates, self.norms = readout.rates, list(map(_norm, readout.norms))
        self.numbers = [_array(scaler.numbers) for scaler in readout.scalers]
        self.first = [with_bias(readout.messages, weight) for weight in readout.weight]
        self.hidden, self.out = with_bias(readout.hidden), with_bias(readout.out)

    def __call__(
        self, rows: np.ndarray, node_type: int, past: np.ndarray, hidden: bool
    ) -> np.ndarray:
        rows = np.concatenate([self.rates[node_type](past), rows], axis=1)
        kernels.scale(rows, self.numbers[node_type], float(MOST_DEVIATIONS))
        for weight, norm in zip((self.first[node_type], self.hidden), self.norms, strict=True):
            kernels.activate(rows := _affine(rows, weight), *norm)
        return rows if hidden else _affine(rows, self.out)


def _affine(rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
    kernels.add_products(rows, weight, out := np.zeros((len(rows), weight.shape[1]), np.float32))
    return out


class FewSeeds:
    """A model whose weights no longer change. It runs on its own graph, or on an overlay of it."""

    def __init__(self, pipeline: Pipeline) -> None:
        model, layout = pipeline.model, pipeline.shape.edges
        self.drawer, self.inputs = Drawer(pipeline.dataset), list(map(_Inputs, model.encoders))
        self.width = max(model.layers[0].shape.in_channels)
        self.edge_width = max(model.edges.out_channels) if model.edges else 0
        self.edge_parts = cache(partial(_edge_parts, pipeline))
        self.scales = np.array(AGE_SCALES) * layout.unit if layout and layout.unit else None
        self.layers = [_Layer(pipeline, number) for number in range(len(model.layers))]
        self.readout = model.readout and _Readout(model.readout)

    @staticmethod
    def of(pipeline: Pipeline) -> "FewSeeds | None":
        """None for a model or a placement that only the general path serves."""

        def fits(layer: Any) -> bool:
            shape = layer.shape
            if type(layer) is not RGCNLayer:
                return type(layer) is MeanLayer
            return (
                layer.aggr != "max"
                and all(weight.dim() < 4 for weight in layer.weights.by_type)
                and np.dot(shape.segments(), shape.in_channels) * shape.out_channels <= MOST_WEIGHTS
            )

        model = pipeline.model
        is_served = (
            pipeline.placement == Placement()
            and model.label_term is None
            and all(type(encoder) is InputEncoder for encoder in model.encoders)
            and all(map(fits, model.layers))
        )
        return FewSeeds(pipeline) if is_served else None

    def __call__(
        self,
        pipeline: Pipeline,
        seeds: np.ndarray,
        time: np.ndarray | None,
        draws: Sequence[Draw],
        hidden: bool = False,
    ) -> Tensor | None:
        """As `Gnn.forward`, with a layer for each draw. None if the seeds reach too many edges."""
        dataset, layers = pipeline.dataset, self.layers[: len(draws)]
        drawer = self.drawer if dataset is self.drawer.dataset else Drawer(dataset)
        nodes, now, hops = seeds, time, list[Drawn]()
        for draw, layer in zip(draws, reversed(layers), strict=True):
            if (hop := drawer(nodes, now, draw, layer.most_edges)) is None:
                return None
            hops.append(hop)
            nodes = np.concatenate([nodes, hop.source])
            now = None if now is None else np.concatenate([now, now[hop.row]])
        starts = np.array(dataset.graph.type_starts)
        types = starts.searchsorted(nodes, "right") - 1
        ids, count = nodes - starts[types], len(seeds)
        out = self._node_inputs(dataset, types, ids)
        edge_inputs = self._edge_inputs(dataset, hops, types[count:], ids[count:], now)
        for layer, hop in zip(layers, reversed(hops), strict=True):
            out = layer(out, types, hop, edge_inputs[len(out) - len(hop.row) - count :])
        if self.readout and pipeline.history and time is not None:
            out = self._read_out(pipeline.history, out, types[:count], ids[:count], time, hidden)
        return torch.from_numpy(out)

    def _node_inputs(self, dataset: Dataset, types: np.ndarray, ids: np.ndarray) -> np.ndarray:
        out = np.empty((len(ids), self.width), np.float32)
        for node_type, rows in _groups(types):
            features, own = dataset.features[node_type], ids[rows]
            if features.has_degrees and isinstance(dataset, Overlay):
                nodes = own + dataset.graph.type_starts[node_type]
                features, own = node_features(dataset, node_type, nodes), np.arange(len(own))
            found = self.inputs[node_type](features, own)
            out[rows, : found.shape[1]] = found
        return out

    def _edge_inputs(
        self, dataset: Dataset, hops: list[Drawn], types: np.ndarray, ids: np.ndarray, now: Any
    ) -> np.ndarray:
        """Of the edges of all hops. `types` and `ids` are their sources', and `now` the rows'."""
        out = np.zeros((len(ids), self.edge_width), np.float32)
        if not out.size:
            return out
        if self.scales is not None:
            time, now = np.concatenate([hop.time for hop in hops]), now[-len(ids) :]
            kernels.encode_ages(time.reshape(-1, 1), now, self.scales, out)
        edge_ids = np.concatenate([hop.edge_id for hop in hops])
        for relation, rows in _groups(np.concatenate([hop.relation for hop in hops])):
            for number, inputs, columns in self.edge_parts(relation):
                if number is None:
                    features, own = dataset.features[types[rows][0]], ids[rows]
                else:
                    table = dataset.edge_tables[number]
                    features, own = table.features, edge_ids[rows] - table.start
                if inputs:
                    out[rows, columns] = inputs(features, own)
                elif features.dates:
                    dates = rows_at(features.dates.values, own)
                    ages = np.empty((len(own), columns.stop - columns.start), np.float32)
                    kernels.encode_ages(dates, now[rows], self.scales, ages)
                    out[rows, columns] = ages
        return out

    def _read_out(
        self,
        history: History,
        below: np.ndarray,
        types: np.ndarray,
        ids: np.ndarray,
        time: np.ndarray,
        hidden: bool,
    ) -> np.ndarray:
        assert self.readout
        width = (self.readout.hidden if hidden else self.readout.out).shape[1]
        out = np.empty((len(ids), width), np.float32)
        for node_type, rows in _groups(types):
            past = history.of_type(node_type, ids[rows], time[rows])
            out[rows] = self.readout(below[rows], node_type, past, hidden)
        return out
