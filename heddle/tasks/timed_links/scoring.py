"""Scoring pairs with both members: any given pairs, or the candidates of some queries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.features.pairs.provider import Candidates, PairReader, Ragged
from heddle.ops import deduplicate
from heddle.ops.cpu.ranges import first_after
from heddle.runtime.errors import HeddleError
from heddle.tasks.blend import Blend
from heddle.tasks.scorers.base import PairScorer
from heddle.tasks.timed_links.head import CandidateHead, PairRows
from heddle.tasks.timed_links.queries import FirstLinks, LinkQueries

POOL = 4096  # The embeddings propose from so many nodes of a type: those with the most edges.
PROPOSED = 1 / 4  # As a share of the other candidates.
ROWS_AT_ONCE = 1 << 17
HEAD_ROWS = 1 << 12  # These stay in the cache.


@dataclass(frozen=True)
class Scores:
    """Each member's, for some pairs. A member without weight has none."""

    gnn: np.ndarray | None
    trees: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Scores":
        return Scores(*(None if part is None else part[rows] for part in (self.gnn, self.trees)))

    def mixed(self, blend: Blend | None) -> np.ndarray:
        return self.gnn if blend is None else blend.mix(self.gnn, self.trees)  # type: ignore[return-value]


def uses_gnn(blend: Blend | None) -> bool:
    return blend is None or blend.weight < 1


def tree_scores(blend: Blend | None, columns: np.ndarray, time: np.ndarray) -> np.ndarray | None:
    if blend is None or not blend.weight:
        return None
    scores = blend.raw_scores(columns.take(blend.inputs["columns"], axis=1), time)
    return scores[:, 0].astype(np.float32)


@torch.no_grad()
def head_scores(head: CandidateHead, outputs: Tensor, *pairs: np.ndarray) -> np.ndarray:
    """`pairs` are the parts of `PairRows`."""
    as_ends = head.ends(outputs := outputs.to(head.device))
    chunks = zip(*(torch.from_numpy(part).split(HEAD_ROWS) for part in pairs), strict=True)
    found = [head(outputs, PairRows(*chunk), as_ends).cpu() for chunk in chunks]
    if not (scores := torch.cat(found)).isfinite().all():
        raise HeddleError("The scores are not finite. Lower trainer.lr.")
    return scores.numpy()


class Ranker:
    """Ranks candidates whose embeddings are as of one time. It keeps those for later queries.

    `exists_by` is the time by which a candidate must exist.
    """

    def __init__(
        self,
        reader: PairReader,
        scorer: PairScorer,
        head: CandidateHead,
        embed: Any,
        time: float,
        exists_by: float | None = None,
    ) -> None:
        self.reader, self.scorer, self.head, self.embed = reader, scorer, head, embed
        self.time, self.exists_by = time, exists_by
        self._pools: dict[int, tuple[np.ndarray, Tensor]] = {}

    def __call__(
        self,
        queries: LinkQueries,
        wanted: int,
        blend: Blend | None,
        barred: Sequence[FirstLinks] = (),
        among: np.ndarray | None = None,
    ) -> Iterator[tuple[np.ndarray, Candidates, Scores]]:
        """In chunks, each after the positions of its queries. There is at least one.

        A link that one of `barred` has by a query's time is no candidate. With `among`, those
        ascending targets are scored for each query, and no others are looked for.
        """
        each = min(wanted, len(self.reader.log.keys)) if among is None else len(among)
        chunks, wanted = len(queries) * each // ROWS_AT_ONCE + 1, wanted * (among is None)
        for rows in np.array_split(np.arange(len(queries)), min(chunks, max(1, len(queries)))):
            some, given, sources = queries[rows], None, None
            if uses_gnn(blend) and self.scorer.embeds_nodes:
                sources = self.embed(
                    torch.from_numpy(some.source), time=torch.from_numpy(some.time)
                )
            if among is not None:
                given = Ragged(np.arange(len(rows) + 1) * len(among), np.tile(among, len(rows)))
            elif sources is not None:
                given = self._proposed(some, sources, int(wanted * PROPOSED))
            exists_by = some.time if self.exists_by is None else np.full(len(rows), self.exists_by)
            asked = some.source, some.relation, some.time
            found = self.reader.candidates(*asked, wanted, exists_by, given)
            found.is_found[:] |= among is not None
            for links in barred:
                linked = links(some.edges(found.query, found.target))
                found = found.take(linked > some.time[found.query])
            gnn = self._of_gnn(some, sources, found) if uses_gnn(blend) else None
            yield (
                rows,
                found,
                Scores(gnn, tree_scores(blend, found.columns, some.time[found.query])),
            )

    def _of_gnn(
        self, queries: LinkQueries, sources: Tensor | None, found: Candidates
    ) -> np.ndarray:
        relation = queries.relation[found.query]
        if sources is not None:
            targets, places = map(Tensor.numpy, deduplicate(torch.from_numpy(found.target)))
            outputs, ends = torch.cat([sources, self._vectors(targets)]), places + len(sources)
            return head_scores(self.head, outputs, found.query, relation, ends, found.columns)
        edges = torch.from_numpy(queries.edges(found.query, found.target))
        spans = self.scorer.ends(self.embed, edges, torch.from_numpy(queries.time[found.query]), 1)
        outputs, rows = torch.cat([part for _, part, _ in spans]), np.arange(len(relation))
        return head_scores(self.head, outputs, rows, relation, rows, found.columns)

    @cached_property
    def _table(self) -> tuple[Tensor, np.ndarray]:
        """Room for a vector of each node, and which have one. Untouched pages take no memory."""
        nodes = len(self.reader.log.keys)
        return torch.empty(nodes, self.head.in_channels), np.zeros(nodes, bool)

    def _vectors(self, nodes: np.ndarray) -> Tensor:
        table, known = self._table
        if len(new := torch.from_numpy(nodes[~known[nodes]])):
            time = torch.full(new.shape, self.time, dtype=torch.float64)
            table[new], known[nodes] = self.embed(new, time=time), True
        return table.index_select(0, torch.from_numpy(nodes))

    def _pool(self, first: int, stop: int) -> tuple[np.ndarray, Tensor]:
        if first not in self._pools:
            edges, until = self.reader.lists.by_source, self.exists_by or self.time
            nodes = first + np.flatnonzero(self.reader.rules.known_from[first:stop] <= until)
            now, low = np.full(len(nodes), self.time), edges.ptr[nodes]
            degree = first_after(edges.time, now, low, edges.ptr[nodes + 1]) - low
            nodes = nodes[np.lexsort((self.reader.log.keys[nodes], -degree))[:POOL]]
            self._pools[first] = nodes, self._vectors(nodes).T.contiguous().to(self.head.device)
        return self._pools[first]

    @torch.no_grad()
    def _proposed(self, queries: LinkQueries, sources: Tensor, count: int) -> Ragged:
        """Each query's best targets by the embeddings alone."""
        ranges, found = self.reader.rules.targets[queries.relation], [np.empty((2, 0), np.int64)]
        for first, stop in np.unique(ranges, axis=0).tolist():
            nodes, vectors = self._pool(first, stop)
            if len(nodes):
                rows = np.flatnonzero(ranges[:, 0] == first)
                roles = torch.from_numpy(2 * queries.relation[rows])
                scores = self.head.link.against(sources[rows], roles, vectors)
                best = scores.topk(min(count, len(nodes)), sorted=False).indices.cpu().numpy()
                found.append(np.stack([rows.repeat(best.shape[1]), nodes[best].ravel()]))
        query, targets = np.concatenate(found, axis=1)
        return Ragged.of(query, targets, len(queries))


@dataclass(frozen=True)
class Ranked:
    """The candidates of some queries, as `[queries, candidates]`. A gap has the target -1."""

    queries: LinkQueries
    target: np.ndarray
    is_found: np.ndarray  # False where only the embeddings proposed it.
    scores: Scores

    @staticmethod
    def of(queries: LinkQueries, found: Candidates, scores: Scores) -> "Ranked":
        gnn, trees = (
            None if part is None else padded(found, len(queries), part, 0)
            for part in (scores.gnn, scores.trees)
        )
        is_found = padded(found, len(queries), found.is_found, False)
        target = padded(found, len(queries), found.target, -1)
        return Ranked(queries, target, is_found, Scores(gnn, trees))

    def listed(self, blend: Blend | None) -> np.ndarray:
        """Without the GNN, the embeddings propose nothing."""
        return self.target >= 0 if uses_gnn(blend) else self.is_found

    def mixed(self, blend: Blend | None) -> np.ndarray:
        return np.where(self.listed(blend), self.scores.mixed(blend), -np.inf)


def padded(found: Candidates, queries: int, values: np.ndarray, gap: Any) -> np.ndarray:
    sizes = np.bincount(found.query, minlength=queries)
    table = np.full((queries, sizes.max(initial=1)), gap, values.dtype)
    table[np.arange(table.shape[1]) < sizes[:, None]] = values
    return table
