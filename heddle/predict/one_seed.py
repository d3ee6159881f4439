"""An R-GCN's output for one seed at one time, in a few NumPy calls.

One seed reaches a few dozen edges. The general path then spends all of its time on calls: hundreds
of them build blocks and bags that hold next to nothing. Here each drawn edge is a row, and a small
matrix adds the rows into their destinations. The general path is the reference for this one.
This is kept for speed alone: through the general path, one prediction takes about 4 times as long.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Features
from heddle.data.edge_inputs import AGE_SCALES
from heddle.data.graph import Relation
from heddle.data.merged_runs import spans
from heddle.data.placement import Placement
from heddle.engine.pipeline import Pipeline
from heddle.models.inputs import InputEncoder
from heddle.models.readout import MOST_DEVIATIONS, Readout
from heddle.models.rgcn import RGCNLayer
from heddle.ops.cpu import few_rows as kernels
from heddle.ops.cpu.runtime import on_one_thread
from heddle.ops.cpu.sampling import draw_positions
from heddle.ops.keys import stream_key
from heddle.ops.sampling_types import STRATEGIES, Csc, Rules

MOST_EDGES = 512  # Of one hop. Past this, reducing bags before their products is quicker.


class Hop(NamedTuple):
    """Its rows are its destinations, and then the source of each of its edges."""

    nodes: np.ndarray  # [rows], global ids
    kinds: np.ndarray  # [rows], an edge's relation, or a destination's type after all relations
    shares: np.ndarray  # [destinations, rows], how much of each row a destination gets
    positions: np.ndarray  # [edges]


def _array(tensor: Tensor | None) -> np.ndarray:
    return np.empty(0) if tensor is None else tensor.detach().numpy()


class _Inputs:
    """As an `InputEncoder` on fetched rows."""

    def __init__(self, features: Features, encoder: Any) -> None:
        self.dense, self.rows = _array(features.dense), _array(features.embedding_rows)
        bags, self.has_dense = features.tokens, features.dense is not None
        self.bags = bags and tuple(map(_array, (bags.ptr, bags.tokens, bags.weights)))
        self.tokens, self.embedding = (
            None if table is None else _array(table.weight)
            for table in (encoder.tokens, encoder.embedding)
        )

    def __call__(self, ids: np.ndarray, now: float = 0.0) -> np.ndarray:
        parts = [self.dense[ids]] if self.has_dense else []
        if self.bags and self.tokens is not None:
            ptr, tokens, weights = self.bags
            owner, entries = spans(ptr[ids], ptr[ids + 1] - ptr[ids])
            shares = (np.arange(len(ids))[:, None] == owner) * weights[entries]
            parts.append(shares @ self.tokens[tokens[entries]])
        if self.embedding is not None:
            rows = self.rows[ids]
            parts.append(np.zeros((len(ids), self.embedding.shape[1])))
            parts[-1][rows >= 0] = self.embedding[rows[rows >= 0]]
        return np.concatenate(parts or [np.ones((len(ids), 1))], axis=1, dtype=np.float32)


class _Ages:
    """As `EdgeFetcher` encodes them, of `[rows]` or `[rows, columns]` times."""

    def __init__(self, times: Tensor | None, unit: float) -> None:
        self.times, self.scales = _array(times), np.array(AGE_SCALES) * unit

    def __call__(self, ids: np.ndarray, now: float) -> np.ndarray:
        times = self.times[ids].ravel()
        out = np.empty((len(times), len(self.scales)), np.float32)
        kernels.encode_ages(times, now, self.scales, out)
        return out.reshape(len(ids), -1)


class _Part(NamedTuple):
    """One of `EdgeLayout.parts`. It reads the rows that `by` names, less `start`."""

    read: _Inputs | _Ages
    by: str  # position, source or edge_id
    start: int
    columns: slice  # Of all the inputs of an edge.


def _edge_parts(pipeline: Pipeline, relation: Relation) -> list[_Part]:
    """Those that are not zero for this relation."""
    dataset, layout, encoder = pipeline.dataset, pipeline.shape.edges, pipeline.model.edges
    if layout is None or encoder is None:
        return []
    number, unit = dataset.graph.node_types.index(relation.src), layout.unit or 0
    encoders: Any = encoder.by_type[number]
    found: list[tuple[Any, str, int]] = []
    if unit:
        found.append((_Ages(pipeline.sampler.graph.time, unit), "position", 0))
    if unit and layout.source_dates[number]:
        dates = dataset.features[number].dates
        found.append((dates and _Ages(dates.values, unit), "source", 0))
    both = {relation, relation.flipped()}
    table = next((t for t in dataset.edge_tables if both & set(t.relations)), None)
    for wanted in layout.tables[number]:
        features = table.features if table and table.name == wanted.name else None
        start = table.start if table else 0
        if (wanted.inputs.dense, wanted.inputs.vocabulary) != (None, None):
            found.append((features and _Inputs(features, encoders[len(found)]), "edge_id", start))
        if wanted.dates:
            dates = features.dates if features else None
            found.append((dates and _Ages(dates.values, unit), "edge_id", start))
    ends = np.cumsum([0, *(part.out_channels for part in encoders)]).tolist()
    return [_Part(*part, slice(*ends[at : at + 2])) for at, part in enumerate(found) if part[0]]


def _activation(norm: Any) -> Callable[[np.ndarray], Any]:
    """A ReLU in place, after the norm if there is one."""
    if norm is None:
        return lambda rows: np.maximum(rows, 0, out=rows)
    weight, bias = _array(norm.weight), _array(norm.bias)
    return lambda rows: kernels.normalise(rows, weight, bias, norm.eps)


class _Readout:
    def __init__(self, readout: Readout) -> None:
        self.numbers = [_array(scaler.numbers) for scaler in readout.scalers]  # type: ignore[arg-type]
        self.rates = readout.rates
        self.of_history = list(map(_array, readout.weight))
        linears = readout.messages, readout.hidden, readout.out
        self.linears = [(_array(linear.weight).T, _array(linear.bias)) for linear in linears]
        self.activations = list(map(_activation, readout.norms))

    def __call__(
        self, row: np.ndarray, node_type: int, past: np.ndarray, hidden: bool
    ) -> np.ndarray:
        past = self.rates[node_type](past)
        kernels.scale(past[0], self.numbers[node_type], float(MOST_DEVIATIONS))
        (messages, first), (middle, second), (out, last) = self.linears
        self.activations[0](row := past @ self.of_history[node_type] + row @ messages + first)
        self.activations[1](row := row @ middle + second)
        return row if hidden else row @ out + last


class OneSeed:
    """It shares the model's weights, and the graph's arrays."""

    def __init__(self, pipeline: Pipeline) -> None:
        model, sampler, graph = pipeline.model, pipeline.sampler, pipeline.sampler.graph
        self.sampler, self.history, self.residual = sampler, pipeline.history, model.residual
        self.csc, self.starts = Csc(*map(_array, graph.csc)), np.array(graph.type_starts)
        self.time, self.edge_id = _array(graph.time), _array(graph.edge_id)
        self.weight_sums, self.node_key = _array(graph.weight_sums), _array(graph.node_key)
        self.keys = [stream_key("sample", sampler.seed, -1, n) for n in range(len(model.layers))]
        self.types = [
            *(source for source, _ in pipeline.shape.relations),
            *range(len(graph.node_types)),
        ]
        self.inputs = list(map(_Inputs, pipeline.dataset.features, model.encoders))
        self.edge_parts = [_edge_parts(pipeline, relation) for relation in graph.relations]
        self.is_mean = model.layers[0].aggr == "mean"
        self.weights = [_weights(model, number) for number in range(len(model.layers))]
        self.activations = list(map(_activation, model.norms or [None] * model.hidden_layers))
        self.readout = model.readout and _Readout(model.readout)

    @staticmethod
    def of(pipeline: Pipeline) -> "OneSeed | None":
        """None for a model or a placement that only the general path serves."""
        model = pipeline.model
        fits = (
            pipeline.placement == Placement()
            and min(pipeline.sampler.fanouts) >= 0
            and model.label_term is None
            and all(type(encoder) is InputEncoder for encoder in model.encoders)
            and all(type(layer) is RGCNLayer and layer.aggr != "max" for layer in model.layers)
            and all(weight.dim() < 4 for layer in model.layers for weight in layer.weights.by_type)
        )
        return OneSeed(pipeline) if fits else None

    @on_one_thread()
    def __call__(self, node: int, now: float, depth: int, hidden: bool) -> Tensor | None:
        """As `Gnn.forward` on the last `depth` hops. None if the seed reaches too many edges."""
        hops: list[Hop] = []
        nodes = np.array([node])
        for fanout, key in zip(self.sampler.fanouts[-depth:], self.keys, strict=False):
            if (hop := self._hop(nodes, now, fanout, key)) is None:
                return None
            hops.append(hop)
            nodes = hop.nodes
        out = np.empty(0)
        for number, hop in enumerate(reversed(hops)):
            out = self._layer(number, hop, out, now)
        if self.readout and self.history:
            number = self.types[hops[0].kinds[0]]
            past = self.history.of_type(number, nodes[:1] - self.starts[number], np.array([now]))
            out = self.readout(out, number, past, hidden)
        return torch.from_numpy(out)

    def _hop(self, nodes: np.ndarray, now: float, fanout: int, key: int) -> Hop | None:
        sampler, csc, count = self.sampler, self.csc, len(nodes)
        keys = self.node_key[nodes] if len(self.node_key) else nodes[:0]
        strategy, each = STRATEGIES.index(sampler.strategy), sampler.scope == "relation"
        rules = Rules(strategy, self.time, np.full(count, now), nodes[:0], self.weight_sums, keys)
        ptr, positions = draw_positions(csc, nodes, min(fanout, len(csc.source)), each, key, rules)
        if len(positions) > MOST_EDGES:
            return None
        rows = np.concatenate([nodes, positions])
        hop = Hop(rows, np.empty_like(rows), np.zeros((count, len(rows)), np.float32), positions)
        kernels.hop_rows(
            csc, ptr, positions, len(self.edge_parts), self.starts, self.is_mean, *hop[:3]
        )
        return hop

    def _layer(self, number: int, hop: Hop, below: np.ndarray, now: float) -> np.ndarray:
        weights, count = self.weights[number], len(hop.shares)
        messages = np.empty((len(hop.nodes), weights[0][0].shape[1]), np.float32)
        for kind in set(hop.kinds.tolist()):
            rows, (weight, second) = (hop.kinds == kind).nonzero()[0], weights[kind]
            ids = hop.nodes[rows] - self.starts[self.types[kind]]
            message = (below[rows] if number else self.inputs[self.types[kind]](ids)) @ weight
            if kind >= len(self.edge_parts):
                message += second
            elif second is not None:
                positions = hop.positions[rows - count]
                for read, by, start, columns in self.edge_parts[kind]:
                    at = ids if by == "source" else positions
                    at = self.edge_id[at] - start if by == "edge_id" else at
                    message += read(at, now) @ second[columns]
            messages[rows] = message
        out = hop.shares @ messages
        if number < len(self.activations):
            if self.residual and number:
                out += below[:count]
            self.activations[number](out)
        return out


def _weights(model: Any, number: int) -> list[tuple[np.ndarray, Any]]:
    """For each kind of row: its weight, and its bias or the weight of its edge's inputs."""

    def by_relation(weights: Any) -> list[np.ndarray]:
        return [_array(weight) for by_type in weights() for weight in by_type]

    layer = model.layers[number]
    of_edges = by_relation(model.edge_terms[number].weights) if model.edge_terms else []
    roots = zip(map(_array, layer.root.weight), _array(layer.root.bias), strict=True)
    return [*zip_longest(by_relation(layer.weights), of_edges), *roots]
