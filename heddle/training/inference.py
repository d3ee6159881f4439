"""Inference: one layer at a time, over only the nodes that the targets need."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from heddle.data.batch import Reduced, fetch_inputs
from heddle.data.dataset import Features
from heddle.data.mapped import RowWriter
from heddle.data.placement import HOST
from heddle.data.sampler import Block
from heddle.models.messages import Source
from heddle.ops import deduplicate
from heddle.ops.keys import stream_key
from heddle.training.pipeline import Pipeline

CHUNK_EDGES = 1 << 19
ROW_COST = 8  # A destination's own rows take about as much memory as this many edges.


class Inference:
    """Takes every neighbour, unless the choice of neighbours is part of the model.

    That is so for the LSTM aggregator, for the recent and weighted strategies, and for timed nodes,
    which cannot share layers. They keep the training fanouts, with one fixed draw for each node and
    hop, so that a node's result does not depend on which other nodes are asked for.

    It computes in float32, whatever training does. Ranks take turns at its chunks, and all get the
    whole result.
    """

    def __init__(self, pipeline: Pipeline, chunk_edges: int = CHUNK_EDGES) -> None:
        self.pipeline, self.ranks = pipeline, pipeline.ranks
        self.model, self.graph = pipeline.model, pipeline.sampler.graph
        self.chunk_edges = chunk_edges
        uniform = pipeline.sampler.strategy == "uniform"
        takes_all = uniform and self.model.uses_edges and not self.model.sequential
        self.fanouts = [-1 if takes_all else n for n in reversed(pipeline.sampler.fanouts)]

    @torch.no_grad()
    def __call__(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Tensor:
        """`[len(nodes), width]` on the host. A model of one layer has only its output to give."""
        was_training = self.model.training
        self.model.eval()
        depth = max(1, len(self.fanouts) - hidden)
        try:
            if time is None or self.graph.time is None:
                return self._layer_by_layer(nodes, depth)
            return self._seed_by_seed(nodes, time, depth)
        finally:
            self.model.train(was_training)

    def _seed_by_seed(self, nodes: Tensor, time: Tensor, depth: int) -> Tensor:
        sampler = copy.copy(self.pipeline.sampler)
        sampler.fanouts = sampler.fanouts[-depth:]
        pipeline = replace(self.pipeline, sampler=sampler)

        def rows(chunk: tuple[Tensor, Tensor]) -> Tensor:
            return self.model(pipeline.batch(chunk[0], -1, chunk[1]))

        size = pipeline.settings.sampler.batch_size
        chunks = list(zip(nodes.split(size), time.split(size), strict=True))
        return self._collect(self.ranks.map(rows, chunks), len(nodes), HOST)

    def _collect(self, parts: Iterable[Tensor], count: int, device: torch.device) -> Tensor:
        budget = int(self.pipeline.settings.trainer.inference_memory_gb * 2**30)
        out = RowWriter(count, budget, device)
        for rows in parts:
            out.append(rows)
        return out.finish()

    def _layer_by_layer(self, nodes: Tensor, depth: int) -> Tensor:
        targets, rows = deduplicate(nodes.long())
        needed = [targets.to(self.graph.device)]
        for layer in range(depth - 1, 0, -1):
            needed.insert(0, self._with_sources(needed[0], layer))
        devices = [*[self.pipeline.placement.features] * (depth - 1), HOST]
        out = self._layer(0, needed[0], self.pipeline.features, None, devices[0])
        for layer in range(1, depth):
            by_type = self.graph.split_by_type(needed[layer - 1])
            features = [Features(dense=part) for part in out.split([len(ids) for ids in by_type])]
            positions = list(map(_positions, by_type, self.graph.node_counts))
            out = self._layer(layer, needed[layer], features, positions, devices[layer])
        return out if torch.equal(targets, nodes.long()) else out.index_select(0, rows)

    def _chunks(self, nodes: Tensor, layer: int) -> tuple[Tensor, ...]:
        """Of about `chunk_edges` edges, or fewer so that each rank gets one. A hub is never cut."""
        cost = self.graph.in_degree(nodes) * (self.fanouts[layer] != 0) + ROW_COST
        size = min(self.chunk_edges, int(cost.sum()) // self.ranks.size + 1)
        sizes = (cost.cumsum(0) // size).unique_consecutive(return_counts=True)[1]
        return nodes.split(sizes.tolist() or [0])

    def _block(self, chunk: Tensor, layer: int) -> Block:
        return self.pipeline.sampler.hop(chunk, self.fanouts[layer], stream_key("inference", layer))

    def _with_sources(self, nodes: Tensor, layer: int) -> Tensor:
        graph = self.graph
        reached = nodes.new_zeros(graph.num_nodes, dtype=torch.uint8).index_fill_(0, nodes, 1)
        by_type = reached.split(list(graph.node_counts))
        if (whole := self._whole_source_types(nodes, layer)) is not None:
            for number in whole:
                by_type[number].fill_(1)
            return reached.nonzero().squeeze(1)
        for chunk in self._chunks(nodes, layer)[self.ranks.rank :: self.ranks.size]:
            for own, bags in zip(by_type, self._block(chunk, layer).bags, strict=True):
                own.index_fill_(0, bags.index.long(), 1)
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
        features: Sequence[Features],
        positions: list[Tensor | None] | None,
        device: torch.device,
    ) -> Tensor:
        """A hidden layer's output is a table of fixed features to the layer after it."""

        def rows(chunk: Tensor) -> Tensor:
            block, form = self._block(chunk, layer), self.model.batch_format
            if positions:
                block = _renumbered(block, positions)
            inputs, block = fetch_inputs(block, features, form, self.pipeline.placement)
            sources = _as_sources(inputs) if layer else self.model.encode(inputs)
            return self.model.apply_layer(layer, sources, block)

        return self._collect(self.ranks.map(rows, self._chunks(nodes, layer)), len(nodes), device)


def _as_sources(inputs: Sequence[Any]) -> list[Source]:
    return [fetched if isinstance(fetched, Reduced) else fetched.dense for fetched in inputs]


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
