"""Feeding and running a `model=paths`. The host finds each frontier, and the compute device holds
a copy of the edges to walk it on."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from heddle.data.batch import fetch_bags
from heddle.data.dataset import Dataset
from heddle.data.frontier import Frontier, PathBatch, PathGraph, PathLimits
from heddle.data.transfer import map_tensors, send
from heddle.engine.layerwise import Inference, evaluating
from heddle.engine.memory import MemoryEstimate, resting_memory
from heddle.engine.pipeline import Pipeline
from heddle.ops.keys import stream_key
from heddle.settings import Settings
from heddle.tasks.ranking import CHUNK_SCORES
from heddle.tasks.scorers.path_steps import DEFAULT_NEGATIVES

# States in a chunk of queries: few enough for a CPU's cache, and enough to fill a GPU.
STATE_VALUES = {"cpu": 1 << 21, "gpu": 1 << 26}
TRIAL_QUERIES = 32


def path_limits(settings: Settings) -> PathLimits | None:
    model: Any = settings.model
    return PathLimits(model.num_layers, model.frontier) if model.kind == "paths" else None


def _path_graph(settings: Settings, dataset: Dataset) -> PathGraph:
    limits = path_limits(settings)
    assert limits
    return PathGraph(dataset.graph, limits)


@dataclass(frozen=True)
class PathPipeline(Pipeline):
    def __post_init__(self) -> None:
        _ = self._placed_edges  # Now, before a loader's thread or stream reads them.

    @staticmethod
    def estimate_memory(
        settings: Settings, dataset: Dataset, shape: Any, model: Any, known: Any, seeds: int | None
    ) -> tuple[tuple[()], MemoryEstimate]:
        """From the reach of a few anchors. Each seed is a query."""
        paths, nodes = _path_graph(settings, dataset), dataset.graph.num_nodes
        sources = dataset.graph.source.long()
        anchors = sources[:: len(sources) // TRIAL_QUERIES + 1].contiguous()
        hops = paths.reach(paths.seen(len(anchors), None), anchors).hops
        rows = int((paths.layers - hops.long()).sum()) / max(1, len(anchors))  # Of all levels.
        drawn = settings.task.num_negatives or DEFAULT_NEGATIVES
        negatives = nodes if settings.task.negatives == "all" else drawn
        row = 4 * settings.model.hidden_channels
        per_query = 5 * row * (rows + 2 * min(nodes, negatives))
        per_query += 3 * row * paths.layers * len(dataset.graph.relations)
        scratch = 32 * nodes * torch.get_num_threads()
        widest = max(4 * STATE_VALUES["cpu"], row * nodes)
        resting = resting_memory(settings, dataset, model, trains=seeds is not None)
        return (), replace(
            resting,
            graph=resting.graph
            + sum(t.nbytes for side in paths.sides for t in vars(side).values()),
            batch=int((seeds or 0) * per_query) + scratch,
            evaluation=8 * widest + 16 * max(CHUNK_SCORES, nodes) + scratch,
        )

    @cached_property
    def paths(self) -> PathGraph:
        return _path_graph(self.settings, self.dataset)

    @cached_property
    def _placed_edges(self) -> dict[int, Tensor]:
        """By the identity of each tensor on the host."""
        tensors = [part for side in self.paths.sides for part in vars(side).values()]
        return {id(part): part.to(self.placement.compute) for part in tensors}

    def fetch(self, sample: Any, step: int) -> Any:
        """From a `Frontier` to a `PathBatch`."""
        device, placed = self.placement.compute, self._placed_edges
        by_type = self.dataset.graph.split_by_type(sample.nodes)
        has_features: Any = self.model.has_features
        inputs = tuple(
            fetch_bags(placed, None, nodes, "sum", device) if has else None
            for placed, nodes, has in zip(self.features, by_type, has_features, strict=True)
        )
        frontier = map_tensors(
            sample, lambda part: placed[id(part)] if id(part) in placed else send(part, device)
        )
        key = stream_key("dropout", self.settings.seed, step * self.ranks.size + self.ranks.rank)
        return PathBatch(frontier, inputs, tuple(map(len, by_type)), key, sample)


class PathInference:
    """A `PathOutputs`. It computes in float32, whatever training does."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline, self.paths = pipeline, pipeline.paths
        self.channels = pipeline.shape.out_channels
        values = STATE_VALUES["gpu" if pipeline.placement.gpu else "cpu"]
        self.rows_at_once = max(1, values // pipeline.settings.model.hidden_channels)

    def __call__(self, frontier: Frontier) -> Tensor:
        with evaluating(self.pipeline.model):
            return self.pipeline.model(self.pipeline.fetch(frontier, 0)).cpu()

    def without(self, edges: Tensor) -> "PathInference":
        other = copy.copy(self)
        other.paths = self.paths.hiding(self.paths.graph.with_reverses(edges))
        return other


def open_inference(
    pipeline: Pipeline, of_nodes: Callable[[Pipeline], Inference] = Inference
) -> Any:
    """What the pipeline's task takes as its `embed`. `of_nodes` serves a model that embeds them."""
    return PathInference(pipeline) if isinstance(pipeline, PathPipeline) else of_nodes(pipeline)
