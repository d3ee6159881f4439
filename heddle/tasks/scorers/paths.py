"""Scoring pairs with `model=paths`, which gives one row for a pair and none for a node."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from heddle.data.frontier import Frontier, PathGraph, kept_rows, rows_of
from heddle.ops.path_types import QueryRows, SeenEdges
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import Head, Request, table_spans
from heddle.tasks.negatives import LinkBatches
from heddle.tasks.ranking import Queries
from heddle.tasks.scorers.base import Grid, LinkSteps, PairScorer, Ranker
from heddle.tasks.scorers.path_heads import PathHead, PathPairHead
from heddle.tasks.scorers.path_steps import PathSteps, arrival

# Below this share of the graph, finding the rows that candidates need saves more than it costs.
FEW_CANDIDATES = 1 / 8


class PathOutputs(Protocol):
    """What `Embed` is to the other models."""

    paths: PathGraph
    channels: int  # Of an output.
    rows_at_once: int

    def __call__(self, frontier: Frontier) -> Tensor:
        """A row for each target, on the host."""

    def without(self, edges: Tensor) -> "PathOutputs": ...


class PathScorer(PairScorer):
    forecast_head, embeds_nodes = PathPairHead, False

    @cached_property
    def paths(self) -> PathGraph:
        assert self.job.paths
        return PathGraph(self.dataset.graph, self.job.paths)

    def link_head(self, stored: dict[str, Any] | None) -> Head:
        return PathHead()

    def link_steps(self, batches: LinkBatches, valid: Tensor) -> LinkSteps:
        return PathSteps(batches, self.paths, self.job.options.num_negatives, valid)

    def request_pairs(
        self, edges: Tensor, time: Tensor | None, exclude: Tensor, targets: tuple[Any, ...]
    ) -> Request:
        return Request(edges[0], targets, frontier=self.paths.to_pairs(edges, time, exclude))

    def request_grids(self, relation: int, grids: list[Grid], targets: tuple[Any, ...]) -> Request:
        anchors = torch.cat([grid.sources for grid in grids])
        until = torch.cat([grid.date.expand(len(grid.sources)) for grid in grids])
        each = [grid.candidates for grid in grids for _ in grid.sources]
        query = torch.repeat_interleave(torch.tensor(list(map(len, each))))
        relations = torch.full_like(anchors, relation)
        return self.request_lists(targets, anchors, relations, until, query, torch.cat(each))

    def request_lists(
        self,
        targets: tuple[Any, ...],
        anchors: Tensor,
        relations: Tensor,
        until: Tensor,
        query: Tensor,
        nodes: Tensor,
    ) -> Request:
        """A step with a row for each of `nodes`, which ascend within each `query`."""
        reach = self.paths.reach(self.paths.seen(len(anchors), until), anchors)
        frontier = self.paths.frontier(relations, reach, rows_of(query, nodes, len(anchors)))
        return Request(anchors, targets, frontier=frontier)

    def ends(
        self, embed: PathOutputs, edges: Tensor, time: Tensor | None, width: int
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """A pair's one row stands for both of its ends."""
        for span in table_spans(edges.shape[1], width):
            rows = pair_rows(embed, edges[:, span], None if time is None else time[span])
            yield span, rows, rows

    def ranker(self, embed: PathOutputs, head: Any, time: Tensor | None) -> Ranker:
        return PathRanker(embed, head, time)


class _Chunks:
    """Spans of queries, each as long as the work of those before it allows."""

    def __init__(self, count: int, rows_at_once: int) -> None:
        self.count, self.rows_at_once, self.rows = count, rows_at_once, 0

    def __iter__(self) -> Iterator[slice]:
        start, size = 0, (least := torch.get_num_threads())
        while start < self.count:
            self.rows = 0
            yield slice(start, min(start + size, self.count))
            start += size
            size = max(least, min(2 * size, size * self.rows_at_once // max(1, self.rows)))


def _finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise HeddleError("The scores are not finite. Lower trainer.lr.")
    return outputs


def pair_rows(model: PathOutputs, edges: Tensor, time: Tensor | None = None) -> Tensor:
    """A row for each of `[3, edges]`, asked from its source, which sees up to `time`."""
    paths, nodes = model.paths, model.paths.graph.num_nodes
    time = torch.full((edges.shape[1],), torch.inf).double() if time is None else time
    times, moment = time.unique(return_inverse=True)
    asked, query = torch.stack([edges[0], edges[1], moment]).unique(dim=1, return_inverse=True)
    keys, order = (query * nodes + edges[2]).unique(return_inverse=True)
    found, chunks = [], _Chunks(asked.shape[1], model.rows_at_once)
    for span in chunks:
        anchor, relation, moment = asked[:, span].contiguous()
        low, high = torch.searchsorted(keys, torch.tensor([span.start, span.stop]) * nodes).tolist()
        targets = rows_of(keys[low:high] // nodes - span.start, keys[low:high] % nodes, len(anchor))
        reach = paths.reach(paths.seen(len(anchor), times[moment]), anchor)
        found.append(model(paths.frontier(relation, reach, targets)))
        chunks.rows = len(reach.rows) + len(targets)
    return _finite(torch.cat(found))[order] if found else torch.empty(0, model.channels)


class PathRanker:
    """Nodes out of a query's reach score alike for every anchor, so they are scored once for each
    relation. Ask queries in the order of their roles."""

    def __init__(self, model: PathOutputs, head: Any, moment: Tensor | None = None) -> None:
        self.model, self.paths, self.head, self.moment = model, model.paths, head, moment
        self._far: tuple[int, Tensor, Tensor] | None = None

    def for_anchors(self, anchors: Tensor, candidates: Tensor | None = None) -> Self:
        return self

    @torch.no_grad()
    def __call__(self, queries: Queries, candidates: Tensor, *more: Any) -> Tensor:
        return self.head.of_table(self._outputs(queries, candidates), *more)

    def _outputs(self, queries: Queries, candidates: Tensor) -> Tensor:
        paths, nodes = self.paths, self.paths.graph.num_nodes
        keys = arrival(queries, paths.graph.reverses) * nodes + queries.anchor
        keys, copies = keys.unique(return_inverse=True)
        relation, anchor = keys // nodes, keys % nodes
        scores = torch.empty(len(keys), len(candidates))
        if not scores.numel():
            return scores[copies]
        for number in relation.unique().tolist():
            scores[relation == number] = self._out_of_reach(number, candidates)
        columns = torch.full((nodes,), -1).index_copy_(0, candidates, torch.arange(len(candidates)))
        prune = len(candidates) < FEW_CANDIDATES * nodes
        for span in (chunks := _Chunks(len(keys), self.model.rows_at_once)):
            reach = paths.reach(self._seen(len(anchor[span])), anchor[span], to_the_end=True)
            column = columns.index_select(0, reach.rows.nodes)
            targets = kept_rows(reach.rows, (column >= 0).numpy())
            found = self.model(paths.frontier(relation[span], reach, targets, prune))[:, 0]
            row = torch.repeat_interleave(targets.ptr.diff()) + span.start
            scores.view(-1).index_copy_(0, row * len(candidates) + column[column >= 0], found)
            chunks.rows = len(reach.rows)
        return _finite(scores).index_select(0, copies)

    def _seen(self, queries: int) -> SeenEdges:
        return self.paths.seen(
            queries, None if self.moment is None else self.moment.expand(queries)
        )

    def _out_of_reach(self, relation: int, candidates: Tensor) -> Tensor:
        if not (self._far and self._far[0] == relation and self._far[1].equal(candidates)):
            reach, found = self.paths.nowhere(self._seen(1)), []
            for part in candidates.int().split(self.model.rows_at_once):
                targets = QueryRows(torch.tensor([0, len(part)]), part)
                frontier = self.paths.frontier(torch.tensor([relation]), reach, targets, False)
                found.append(self.model(frontier)[:, 0])
            self._far = relation, candidates, torch.cat(found)
        return self._far[2]
