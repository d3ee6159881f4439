"""Inference: one layer at a time, over only the nodes that the targets need."""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.batch import Reduced, fetch_inputs
from heddle.data.dataset import Features
from heddle.data.sampler import Block
from heddle.errors import HeddleError
from heddle.files import cache_root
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
    """

    def __init__(self, pipeline: Pipeline, chunk_edges: int = CHUNK_EDGES) -> None:
        self.pipeline, self.chunk_edges = pipeline, chunk_edges
        self.model, self.graph = pipeline.model, pipeline.dataset.graph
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
        pipeline, out = self.pipeline, self._rows(len(nodes))
        sampler = copy.copy(pipeline.sampler)
        sampler.fanouts = sampler.fanouts[-depth:]
        size = pipeline.settings.sampler.batch_size
        for seeds, moments in zip(nodes.split(size), time.split(size), strict=True):
            out.append(self.model(replace(pipeline, sampler=sampler).batch(seeds, -1, moments)))
        return out.finish()

    def _rows(self, count: int) -> "_Rows":
        return _Rows(count, int(self.pipeline.settings.trainer.inference_memory_gb * 2**30))

    def _layer_by_layer(self, nodes: Tensor, depth: int) -> Tensor:
        targets, rows = deduplicate(nodes.long())
        needed = [targets]
        for layer in range(depth - 1, 0, -1):
            needed.insert(0, self._with_sources(needed[0], layer))
        out = self._layer(0, needed[0], self.pipeline.dataset.features, None)
        for layer in range(1, depth):
            by_type = self.graph.split_by_type(needed[layer - 1])
            features = [Features(dense=part) for part in out.split([len(ids) for ids in by_type])]
            positions = list(map(_positions, by_type, self.graph.node_counts))
            out = self._layer(layer, needed[layer], features, positions)
        return out if torch.equal(targets, nodes.long()) else out.index_select(0, rows)

    def _blocks(self, nodes: Tensor, layer: int) -> Iterator[Block]:
        """Chunks of about `chunk_edges` edges. A hub is a chunk of its own."""
        fanout, key = self.fanouts[layer], stream_key("inference", layer)
        cost = self.graph.in_degree(nodes) * (fanout != 0) + ROW_COST
        sizes = (cost.cumsum(0) // self.chunk_edges).unique_consecutive(return_counts=True)[1]
        for chunk in nodes.split(sizes.tolist() or [0]):
            yield self.pipeline.sampler.hop(chunk, fanout, key)

    def _with_sources(self, nodes: Tensor, layer: int) -> Tensor:
        reached = nodes.new_zeros(self.graph.num_nodes, dtype=torch.bool)
        reached[nodes] = True
        for block in self._blocks(nodes, layer):
            for bags, start in zip(block.bags, self.graph.type_starts, strict=False):
                reached[start:][bags.index] = True
        return reached.nonzero().squeeze(1)

    def _layer(
        self,
        layer: int,
        nodes: Tensor,
        features: Sequence[Features],
        positions: list[Tensor | None] | None,
    ) -> Tensor:
        """A hidden layer's output is a table of fixed features to the layer after it."""
        out = self._rows(len(nodes))
        for block in self._blocks(nodes, layer):
            if positions:
                block = _renumbered(block, positions)
            inputs, block = fetch_inputs(block, features, self.model.batch_format)
            sources = _as_sources(inputs) if layer else self.model.encode(inputs)
            out.append(self.model.apply_layer(layer, sources, block))
        return out.finish()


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


class _Rows:
    """A float32 matrix that is filled from the top, in memory or, past `budget` bytes, on disk."""

    def __init__(self, count: int, budget: int) -> None:
        self.count, self.budget, self.filled = count, budget, 0
        self.matrix = torch.empty(0)
        self.file: IO[bytes] | None = None

    def append(self, rows: Tensor) -> None:
        if not self.filled:
            self.width = rows.shape[1]
            if self.count * self.width * 4 > self.budget:
                # Not the system's temporary folder, which is often held in memory.
                self.file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
            else:
                self.matrix = torch.empty(self.count, self.width)
        if self.file is None:
            self.matrix[self.filled : self.filled + len(rows)] = rows
        else:
            try:  # An ordinary write: under a memory map, a full disk would kill the process.
                self.file.write(rows.cpu().float().contiguous().numpy().data)
                self.file.flush()
            except OSError as error:
                raise HeddleError(
                    f"Inference cannot spill to {cache_root()}: {error}. Free some space, set "
                    "HEDDLE_CACHE_DIR, or raise trainer.inference_memory_gb."
                ) from error
        self.filled += len(rows)

    def finish(self) -> Tensor:
        if self.file is None:
            return self.matrix
        with self.file:
            return torch.from_numpy(
                np.memmap(self.file, np.float32, "r+", 0, (self.count, self.width))
            )
