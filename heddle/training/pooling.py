"""Sampling for many steps at once, where an example's neighbours do not depend on the step."""

from collections.abc import Iterator
from itertools import islice

import torch

from heddle.data.blocks import Sample
from heddle.data.pool import Pool, distinct_seeds
from heddle.engine.pipeline import Pipeline
from heddle.tasks.base import Request, Task
from heddle.tasks.labelled import LabelledTask

POOL_BYTES = 1 << 27  # While a pool is made. Less than half of that stays.
EDGE_BYTES = 128  # Of a sampled edge, with its share of the bags and rows.
FEWEST_POOLED = 3  # Batches.


class PooledSampler:
    """Gives the samples that `Pipeline.sample` gives.

    When a step asks for a seed that the pool lacks, a new pool is made for the rest of the epoch,
    or for as much of it as fits. So the examples of a small training set are sampled only once.

    A GPU samples each step by itself, on a side stream.
    """

    def __init__(self, pipeline: Pipeline, task: Task) -> None:
        self._pipeline = pipeline
        self._pool: Pool | None = None
        # How many batches fit in a pool. The first one tells.
        self._batches: int | None = None if _can_pool(pipeline, task) else 0

    def sample(self, request: Request, step: int, coming: Iterator[Request]) -> Sample:
        """`coming` yields the requests from this step to the end of its epoch."""
        pipeline, seeds, time = self._pipeline, request.seeds, request.time
        if time is None or self._batches == 0 or _hides_edges(request):
            return pipeline.sample(seeds, step, time, request.exclude)
        if self._pool and (found := self._pool.sample(seeds, time)):
            return found
        if self._batches is None:
            self._batches = _batches_in_pool(pipeline, pipeline.sample(seeds, step, time))
        self.forget()  # Before the next pool takes its memory.
        if self._batches:
            self._pool = _pool_of(pipeline, [request, *islice(coming, self._batches)])
        self._batches *= self._pool is not None
        return (self._pool and self._pool.sample(seeds, time)) or pipeline.sample(seeds, step, time)

    def forget(self) -> None:
        self._pool = None


def _can_pool(pipeline: Pipeline, task: Task) -> bool:
    """A link task's seeds are its candidates, which take longer to find than to sample around."""
    if not (isinstance(task, LabelledTask) and pipeline.edges) or pipeline.known:
        return False
    sampler, needs = pipeline.sampler, pipeline.model.needs
    is_small = sampler.graph.source.dtype == torch.int32 and pipeline.placement.gpu is None
    return sampler.strategy == "recent" and is_small and not (needs.each_edge or needs.ordered)


def _hides_edges(request: Request) -> bool:
    hidden = request.exclude
    return hidden is not None and not (isinstance(hidden, torch.Tensor) and not hidden.numel())


def _batches_in_pool(pipeline: Pipeline, sample: Sample) -> int:
    """Of batches like this one, or 0 if they are too few to pool."""
    widths, layout = pipeline.model.layers[0].shape.edge_channels, pipeline.shape.history
    values = sum(
        k * len(b.dst) for block in sample.blocks for k, b in zip(widths, block.bags, strict=True)
    )
    values += len(sample.seeds) * max(map(len, layout.columns)) if layout else 0
    count = POOL_BYTES // (EDGE_BYTES * (sample.num_edges + len(sample.seeds)) + 8 * values)
    return count if count >= FEWEST_POOLED else 0


def _pool_of(pipeline: Pipeline, requests: list[Request]) -> Pool | None:
    """None if a draw depends on the step after all."""
    times = [request.time for request in requests if request.time is not None]
    seeds, time = distinct_seeds(
        torch.cat([request.seeds for request in requests]), torch.cat(times)
    )
    sample = pipeline.sample(seeds, -1, time)
    if pipeline.sampler.may_be_random(sample):
        return None
    assert pipeline.edges
    history = pipeline.history(seeds, time) if pipeline.history else None
    return Pool(sample, list(map(pipeline.edges, sample.blocks)), history)
