"""Scoring pairs from an embedding of each end."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from heddle.data.placement import HOST
from heddle.data.transfer import send
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import Embed, Head, Request, table_spans
from heddle.tasks.decoders import LinkHead
from heddle.tasks.negatives import LinkBatches
from heddle.tasks.pair_history import PairHead, positions_in
from heddle.tasks.ranking import Queries
from heddle.tasks.scorers.base import Grid, LinkSteps, PairScorer, Ranker

KEPT_LISTS = 16  # Of candidates, whose vectors a ranker keeps.


class NodeVectors:
    """Some nodes, each embedded once: beside the head if they fit there, and else on the host."""

    def __init__(self, nodes: Tensor, embed: Embed, head: Any, time: Tensor | None = None) -> None:
        self.nodes, self.head = nodes.unique(), head
        if time is not None:
            time = time[self.nodes] if time.dim() else time.expand(len(self.nodes))
        self.table = (embed if head.device == HOST else embed.on_device)(self.nodes, time=time)
        if not all(part.isfinite().all() for part in (self.table, *head.parameters(False))):
            raise HeddleError("The embeddings are not finite. Lower trainer.lr.")
        self._columns: tuple[Tensor, Tensor] | None = None

    def has(self, nodes: Tensor) -> bool:
        """Whether all of the distinct `nodes` are here."""
        if len(nodes) >= len(self.nodes):
            return nodes.equal(self.nodes)
        return bool(positions_in(self.nodes, nodes)[1].all())

    def rows(self, nodes: Tensor) -> Tensor:
        rows = torch.searchsorted(self.nodes, nodes.contiguous())
        return self.table.index_select(0, send(rows, self.table.device))

    @torch.no_grad()
    def against(
        self, queries: Queries, candidates: Tensor, *more: Any, anchors: "NodeVectors | None" = None
    ) -> Tensor:
        if self._columns is None or self._columns[0] is not candidates:
            columns = self.rows(candidates).to(self.head.device).T
            self._columns = candidates, columns.contiguous() if columns.is_cpu else columns
        vectors = (anchors or self).rows(queries.anchor)
        return self.head.against(vectors, queries.role, self._columns[1], *more)


class EmbeddingRanker:
    def __init__(self, embed: Embed, head: Any, time: Tensor | None) -> None:
        self.model = embed, head, time
        self._kept: list[NodeVectors] = []

    def _vectors_of(self, candidates: Tensor) -> NodeVectors:
        """The longest lists stay, since they cost most and hold the shorter ones."""
        if (kept := next((each for each in self._kept if each.has(candidates)), None)) is None:
            self._kept = sorted(self._kept, key=lambda each: len(each.nodes))[1 - KEPT_LISTS :]
            self._kept.append(kept := NodeVectors(candidates, *self.model))
        return kept

    def for_anchors(
        self, anchors: Tensor, candidates: Tensor | None = None
    ) -> Callable[..., Tensor]:
        if candidates is not None:
            return NodeVectors(torch.cat([anchors, candidates]), *self.model).against
        vectors = NodeVectors(anchors, *self.model)

        def score(queries: Queries, candidates: Tensor, *more: Any) -> Tensor:
            if not (len(queries) and len(candidates)):
                return torch.empty(len(queries), len(candidates))
            kept = self._vectors_of(candidates)
            same = kept.nodes if len(kept.nodes) == len(candidates) else candidates
            return kept.against(queries, same, *more, anchors=vectors)

        return score


class EmbeddingScorer(PairScorer):
    forecast_head, embeds_nodes = PairHead, True

    def link_head(self, stored: dict[str, Any] | None) -> Head:
        if stored is None:
            return self.job.options.make_head(self.dataset, self.job.channels)
        return LinkHead(**stored)

    def link_steps(self, batches: LinkBatches, valid: Tensor) -> LinkSteps:
        return batches

    def request_pairs(
        self, edges: Tensor, time: Tensor | None, exclude: Tensor, targets: tuple[Any, ...]
    ) -> Request:
        time = None if time is None else time.repeat(2)
        return Request(edges[::2].flatten(), targets, time, exclude)

    def request_grids(self, relation: int, grids: list[Grid], targets: tuple[Any, ...]) -> Request:
        seeds = [torch.cat([grid.sources, grid.candidates]) for grid in grids]
        times = [grid.date.expand(len(nodes)) for grid, nodes in zip(grids, seeds, strict=True)]
        return Request(torch.cat(seeds), targets, torch.cat(times))

    def ends(
        self, embed: Embed, edges: Tensor, time: Tensor | None, width: int
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        spans = table_spans(edges.shape[1], width)
        if time is None:
            nodes, rows = edges[::2].unique(return_inverse=True)
            table = embed(nodes)
            for span in spans:
                yield span, table[rows[0, span]], table[rows[1, span]]
            return
        src, dst = time.expand(2, -1)
        for span in spans:
            yield span, embed(edges[0, span], time=src[span]), embed(edges[2, span], time=dst[span])

    def ranker(self, embed: Embed, head: Any, time: Tensor | None) -> Ranker:
        return EmbeddingRanker(embed, head, time)
