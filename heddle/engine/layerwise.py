"""Inference: one layer at a time, over only the nodes that the targets need."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from heddle.data.batch import Reduced, fetch_inputs
from heddle.data.blocks import Block
from heddle.data.feature_tables import PlacedFeatures
from heddle.data.known_labels import FOLDS
from heddle.data.mapped import RowWriter
from heddle.data.merged_runs import Draw
from heddle.data.placement import HOST
from heddle.data.sampler import NeighborSampler
from heddle.dataset.assemble import without_edges
from heddle.engine.footprint import most_drawn, seeds_at_once
from heddle.engine.memory import CHUNK_BYTES, inference_fanouts, output_budget
from heddle.engine.pipeline import Pipeline
from heddle.engine.projection import Projections
from heddle.models.messages import Source
from heddle.ops import deduplicate
from heddle.ops.keys import stream_key
from heddle.ops.sampling_types import STRATEGIES
from heddle.runtime.host import memory_limit
from heddle.tasks.base import table_spans

CHUNK_EDGES = 1 << 21
# A chunk of timed seeds joins up to so many batches, if together they draw only so many edges.
MOST_BATCHES, SEED_CHUNK_EDGES = 8, 1 << 16
ROW_COST = 8  # A destination's own rows take about as much memory as this many edges.
FEW_NODES = 0.02  # Up to this share of the graph, a question uses the remembered rows.
OUTPUTS_HELD = 2  # A layer's and the one it reads, or embeddings and a copy to rank against.


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    if was_training := model.training:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        if was_training:
            model.train()


class Inference:
    """Takes every neighbour, unless the choice of neighbours is part of the model.

    That is so for the LSTM aggregator, for the recent and weighted strategies, and for timed nodes,
    which cannot share layers. They keep the training fanouts, with one fixed draw for each node and
    hop, so that a node's result does not depend on which other nodes are asked for.

    It computes in float32, whatever training does. Ranks take turns at its chunks, and all get the
    whole result.

    With `remember`, the weights must not change. Each layer's rows that a question about a few
    nodes needed are then kept for the next one, so a hub's edges are read only once.
    """

    def __init__(
        self, pipeline: Pipeline, chunk_edges: int = CHUNK_EDGES, remember: bool = False
    ) -> None:
        self.pipeline, self.ranks, self.model = pipeline, pipeline.ranks, pipeline.model
        self.sampler = copy.copy(pipeline.sampler)
        self.sampler.fixed, self.graph = True, self.sampler.graph
        self.chunk_edges, self.fanouts = chunk_edges, inference_fanouts(self.sampler, self.model)
        width = sum(layer.shape.out_channels for layer in self.model.layers)
        width *= FOLDS + 1 if pipeline.known else 1  # Each fold of labels has rows of its own.
        self.remember = remember and 4 * self.graph.num_nodes * width < memory_limit() // 4

    def without(self, edges: Tensor) -> "Inference":
        return Inference(self.pipeline.on(without_edges(self.pipeline.dataset, edges)))

    def without_fold(self, fold: int) -> "Inference":
        return Inference(self.pipeline.without_fold(fold))

    def __call__(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Tensor:
        """`[len(nodes), width]` on the host. A model of one layer has only its output to give."""
        with evaluating(self.model):
            return self._rows_of(nodes, hidden, time)(slice(None))

    def on_device(self, nodes: Tensor, time: Tensor | None = None) -> Tensor:
        """The model's output, left on the device that computed it if it fits there."""
        with evaluating(self.model):
            return self._rows_of(nodes, False, time, self.pipeline.placement.compute)(slice(None))

    def in_spans(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        with evaluating(self.model):
            rows_of = self._rows_of(nodes, hidden, time)
        width = self.pipeline.shape.out_channels
        if hidden and self.model.hidden_layers:
            width = self.pipeline.settings.model.hidden_channels
        for span in table_spans(len(nodes), width):
            with evaluating(self.model):  # Not across the yield, where the caller's code runs.
                rows = rows_of(span)
            yield span, rows

    def _depth(self, hidden: bool) -> int:
        return max(1, self.model.hidden_layers) if hidden else len(self.fanouts)

    def _rows_of(
        self, nodes: Tensor, hidden: bool, time: Tensor | None, device: torch.device = HOST
    ) -> Callable[[slice], Tensor]:
        """Do the work that all of the nodes share, and return what finishes it for some."""
        depth = self._depth(hidden)
        seen_at = self.pipeline.seed_time(nodes, time)
        if seen_at is not None and self.graph.time is not None:
            return lambda span: self._seed_by_seed(
                nodes[span], seen_at[span], depth, hidden, device
            )
        nodes, there = nodes.long(), self.graph.device
        targets = deduplicate(nodes).unique_nids
        last_layer = self._last_layer(targets.to(there), depth, device)

        def rows_of(span: slice) -> Tensor:
            distinct, rows = deduplicate(nodes[span])
            out = last_layer(distinct.to(there))
            if torch.equal(distinct, nodes[span]):
                return out
            return out.index_select(0, rows.to(out.device))

        return rows_of

    def _seed_by_seed(
        self, nodes: Tensor, time: Tensor, depth: int, hidden: bool, device: torch.device
    ) -> Tensor:
        size = self.pipeline.settings.sampler.batch_size
        if not self.pipeline.known:  # With labels as input, a chunk's seeds hide each other's.
            most = seeds_at_once(self._sampler_of(depth), self.pipeline.costs, size)
            if len(nodes) > 3 * most:
                # That bound is far too high for most graphs, so some of the seeds are tried.
                some = torch.arange(size) * (len(nodes) // size)
                edges = self._sampler_of(depth).sample(nodes[some], -1, time[some]).num_edges
                most = max(most, size * min(MOST_BATCHES, SEED_CHUNK_EDGES // max(1, edges)))
            size = max(size, min(most, len(nodes) // self.ranks.size + 1))
        chunks = list(zip(nodes.split(size), time.split(size), strict=True))
        parts = self.ranks.map(lambda chunk: self._timed_rows(*chunk, depth, hidden), chunks)
        return collect(self.pipeline, parts, len(nodes), device)

    def _timed_rows(self, nodes: Tensor, time: Tensor, depth: int, hidden: bool) -> Tensor:
        sample = self._sampler_of(depth).sample(nodes, -1, time)
        return self.model(self.pipeline.fetch(sample, -1), hidden)

    def _sampler_of(self, depth: int) -> NeighborSampler:
        sampler = copy.copy(self.sampler)
        sampler.fanouts = sampler.fanouts[-depth:]
        return sampler

    def draws(self, depth: int, timed: bool) -> list[Draw]:
        """How the first `depth` layers choose their edges, from the seeds outward."""
        sampler = self.sampler
        if timed:
            fanouts = enumerate(sampler.fanouts[-depth:])
            hops = [(fanout, stream_key("sample", sampler.seed, -1, at)) for at, fanout in fanouts]
        else:
            hops = [self._hop(layer) for layer in reversed(range(depth))]
        each, strategy = sampler.scope == "relation", STRATEGIES.index(sampler.strategy)
        return [Draw(fanout, each, strategy, key) for fanout, key in hops]

    def _last_layer(
        self, nodes: Tensor, depth: int, device: torch.device
    ) -> Callable[[Tensor], Tensor]:
        if self.remember and 0 < len(nodes) <= max(1, FEW_NODES * self.graph.num_nodes):
            return partial(self.rows_after, layer=depth - 1)
        return self._layer_by_layer(nodes, depth, device)

    def _layer_by_layer(
        self, nodes: Tensor, depth: int, device: torch.device
    ) -> Callable[[Tensor], Tensor]:
        """Compute the lower layers, and return the last one as a function of some of the nodes."""
        needed = [nodes]
        for layer in range(depth - 1, 0, -1):
            needed.insert(0, self._with_sources(needed[0], layer))
        features, positions, compute = self.pipeline.features, None, self.pipeline.placement.compute
        for layer, lower in enumerate(needed[:-1]):
            out = self._layer(layer, lower, features, positions, compute)(lower)
            by_type = self.graph.split_by_type(lower)
            features = tuple(map(PlacedFeatures.of_rows, out.split([len(ids) for ids in by_type])))
            positions = list(map(_positions, by_type, self.graph.node_counts))
        return self._layer(depth - 1, nodes, features, positions, device)

    @cached_property
    def _remembered(self) -> list[tuple[Tensor, Tensor]]:
        """For each layer, a row for every node, and which rows have been computed."""
        count, there = self.graph.num_nodes, self.pipeline.placement.features
        return [
            (
                torch.empty(count, layer.shape.out_channels, device=there),
                torch.zeros(count, dtype=torch.bool, device=self.graph.device),
            )
            for layer in self.model.layers
        ]

    def rows_after(self, nodes: Tensor, layer: int) -> Tensor:
        """A layer's output for ascending nodes, on the host. With `remember`, no work is done for
        nodes that they cannot see."""
        if not self.remember:
            return self._layer_by_layer(nodes, layer + 1, HOST)(nodes)
        table = self._table_with(nodes, layer)
        return table.index_select(0, nodes.to(table.device)).cpu()

    def _table_with(self, nodes: Tensor, layer: int) -> Tensor:
        """A layer's remembered output, in which the rows of these ascending nodes are filled."""
        table, known = self._remembered[layer]
        if len(missing := nodes[~known[nodes]]):
            rows = self._computed(missing, layer, table.device)
            table[missing.to(table.device)] = rows.to(table.device)
            known[missing] = True
        return table

    def _computed(self, nodes: Tensor, layer: int, device: torch.device) -> Tensor:
        features = self.pipeline.features
        if layer:
            reached = [nodes]
            for chunk in self._chunks(nodes, layer):
                by_type = zip(self._block(chunk, layer).bags, self.graph.type_starts, strict=False)
                reached += [bags.index.long() + start for bags, start in by_type]
            below = self._table_with(deduplicate(torch.cat(reached)).unique_nids, layer - 1)
            features = tuple(map(PlacedFeatures.of_rows, below.split(list(self.graph.node_counts))))
        return self._layer(layer, nodes, features, None, device)(nodes)

    def _chunks(self, nodes: Tensor, layer: int) -> tuple[Tensor, ...]:
        """Of about `chunk_edges` edges, or fewer so that they fit in `CHUNK_BYTES` and each rank
        gets one. A hub is never cut."""
        if len(nodes) <= 1:
            return (nodes,)
        graph, fanout = self.graph, self.fanouts[layer]
        drawn = most_drawn(graph, nodes, fanout, self.sampler.scope)
        cost = (drawn.edges if fanout <= 0 else graph.in_degree(nodes)) + ROW_COST
        if self.pipeline.costs:
            share = self.pipeline.costs[layer].of(drawn) / CHUNK_BYTES
            cost = cost.maximum((share * CHUNK_EDGES).long())
        size = min(self.chunk_edges, int(cost.sum()) // self.ranks.size + 1)
        sizes = (cost.cumsum(0) // size).unique_consecutive(return_counts=True)[1]
        return nodes.split(sizes.tolist())

    def _hop(self, layer: int) -> tuple[int, int]:
        """The fanout and the key of a layer's draw, for nodes without times."""
        return self.fanouts[layer], stream_key("inference", layer)

    def _block(self, chunk: Tensor, layer: int) -> Block:
        return self.sampler.hop(chunk, *self._hop(layer))

    def _with_sources(self, nodes: Tensor, layer: int) -> Tensor:
        graph = self.graph
        reached = nodes.new_zeros(graph.num_nodes, dtype=torch.uint8).index_fill_(0, nodes, 1)
        by_type = reached.split(list(graph.node_counts))
        if (whole := self._whole_source_types(nodes, layer)) is not None:
            for number in whole:
                by_type[number].fill_(1)
            return reached.nonzero().squeeze(1)
        for chunk in self._chunks(nodes, layer)[self.ranks.rank :: self.ranks.size]:
            for flags, bags in zip(by_type, self._block(chunk, layer).bags, strict=True):
                flags.index_fill_(0, bags.index.long(), 1)
        return self.ranks.max_(reached).nonzero().squeeze(1)

    def _whole_source_types(self, nodes: Tensor, layer: int) -> list[int] | None:
        """Where whole types are asked for and draw on most of their sources, all of those are
        computed: finding the few that are not needed would cost more."""
        graph = self.graph
        counts = dict(zip(graph.node_types, graph.node_counts, strict=True))
        asked = dict(zip(counts, map(len, graph.split_by_type(nodes)), strict=True))
        if self.fanouts[layer] >= 0 or any(0 < asked[name] < counts[name] for name in counts):
            return None
        edges = dict.fromkeys(counts, 0)
        for relation, count in zip(graph.relations, graph.edge_counts, strict=True):
            edges[relation.src] += count * (asked[relation.dst] > 0)
        if any(0 < edges[name] < 2 * counts[name] and not asked[name] for name in counts):
            return None
        return [number for number, name in enumerate(counts) if edges[name]]

    def _layer(
        self,
        layer: int,
        nodes: Tensor,
        features: Sequence[PlacedFeatures],
        positions: list[Tensor | None] | None,
        device: torch.device,
    ) -> Callable[[Tensor], Tensor]:
        """The layer as a function of some of `nodes`."""
        pipeline = self.pipeline
        products = Projections.of(pipeline, layer, nodes) if self.fanouts[layer] < 0 else None

        def rows(chunk: Tensor) -> Tensor:
            block = self._block(chunk, layer)
            return run_layer(pipeline, layer, block, features, positions, products)

        def rows_of(some: Tensor) -> Tensor:
            parts = self.ranks.map(rows, self._chunks(some, layer))
            return collect(pipeline, parts, len(some), device)

        return rows_of


def run_layer(
    pipeline: Pipeline,
    layer: int,
    block: Block,
    features: Sequence[PlacedFeatures],
    positions: list[Tensor | None] | None = None,
    products: Projections | None = None,
) -> Tensor:
    """A hidden layer's output is a table of fixed features to the layer after it. Where that table
    has only some nodes, `positions` has their rows."""
    model, device = pipeline.model, pipeline.placement.compute
    edges = pipeline.edges(block) if pipeline.edges else None
    if positions:
        block = _renumbered(block, positions)
    needs = model.layers[layer].needs if layer else model.needs
    inputs, block = fetch_inputs(block, features, needs, device)
    sources = _as_sources(inputs) if layer else model.encode(inputs, device)
    if products:
        block = products.add_to(block, sources, features)
    return model.apply_layer(layer, sources, block, edges)


def _as_sources(inputs: Sequence[Any]) -> list[Source]:
    return [
        rows.fixed if rows.roots is None else Reduced.of(rows.fixed, rows.roots) for rows in inputs
    ]


def _positions(ids: Tensor, count: int) -> Tensor | None:
    """Where each of `ids` is among them; None if they are all of the type's nodes."""
    if len(ids) == count:
        return None
    positions = ids.new_empty(count, dtype=torch.int32)
    positions[ids] = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    return positions


def _renumbered(block: Block, positions: list[Tensor | None]) -> Block:
    bags = tuple(
        bags
        if row is None
        else replace(
            bags, index=row.index_select(0, bags.index), roots=row.index_select(0, bags.roots)
        )
        for bags, row in zip(block.bags, positions, strict=True)
    )
    return replace(block, bags=bags)


def collect(
    pipeline: Pipeline, parts: Iterator[Tensor], count: int, device: torch.device
) -> Tensor:
    """The `count` rows of one or more parts, on `device` if they fit there, and else in the host's
    memory or in a file."""
    first = next(parts)
    if device != HOST and OUTPUTS_HELD * count * first[:1].nbytes <= pipeline.placement.spare:
        out, start = first.new_empty(count, first.shape[1], device=device), 0
        for rows in chain([first], parts):
            out[start : start + len(rows)] = rows
            start += len(rows)
        return out
    writer = RowWriter(count, output_budget(pipeline.settings))
    for rows in chain([first], parts):
        writer.append(rows)
    return writer.finish()
