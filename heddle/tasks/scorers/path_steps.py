"""Training steps for `model=paths`: each query scores its answer and a sample of negatives."""

import numpy as np
import torch
from torch import Tensor

from heddle.data.frontier import ANY_RELATION, PathGraph, Reach, rows_of
from heddle.data.graph import Graph
from heddle.ops.keys import stream_key
from heddle.ops.segments import offsets, ranges, segment_ids
from heddle.tasks.base import Request
from heddle.tasks.edges import just_before
from heddle.tasks.negatives import LinkBatches
from heddle.tasks.ranking import Answers, Queries

# The shares of the draws: near the anchor, among the role's answers, and among all of the type.
NEAR, POPULAR, UNIFORM = 0.5, 0.35, 0.15
DEFAULT_NEGATIVES = 128
ENOUGH_TO_TELL = 100  # Validation edges.


def arrival(queries: Queries, reverses: Tensor) -> Tensor:
    """The relation of an edge from each anchor to its answer."""
    relation = queries.role // 2
    return torch.where(queries.role % 2 == 1, reverses[relation], relation)


def _joins_only_new_pairs(valid: Tensor, graph: Graph) -> bool:
    """Whether held-out edges join only pairs that no other edge joins, as in FB15k-237. A step
    must then hide every edge between its pairs, or it would learn to rely on them."""
    (src, _, dst), known, nodes = valid, graph.edge_list(), graph.num_nodes
    joined = np.isin((src * nodes + dst)[src != dst], known[0] * nodes + known[2])
    return len(joined) >= ENOUGH_TO_TELL and not joined.any()


class PathSteps:
    """Most nodes are easy to rule out, so the draws favour near and popular ones. A negative's
    score is raised by how unlikely its draw was, so the loss estimates a softmax over all nodes."""

    shuffle_window: int | None = None  # Each query has its own time.

    def __init__(
        self, links: LinkBatches, paths: PathGraph, count: int | None, valid: Tensor
    ) -> None:
        self.links, self.paths, self.count = links, paths, count or DEFAULT_NEGATIVES
        self.hide_pairs = _joins_only_new_pairs(valid, links.graph)
        hiding = "Paths: no validation edge joins a joined pair, so a step hides its whole pairs"
        self.notes = (hiding,) * self.hide_pairs
        self.nodes, trained = links.graph.num_nodes, Queries.of(links.edges)
        self.known = Answers(links.edges, links.graph.reverses)
        self.by_role = (trained.role * self.nodes + trained.answer).sort().values
        self.role_ptr = offsets(trained.role.bincount(minlength=len(links.answer_type)))

    def seeds_per_step(self, batch_size: int) -> int:
        return 2 * min(batch_size, self.links.edges.shape[1])

    def request(self, items: Tensor, step: int, part: slice) -> Request:
        """Exclusion and the draws are those of all ranks' edges together."""
        links, graph = self.links, self.links.graph
        edges = links.edges.index_select(1, items)
        chosen = torch.arange(2 * len(items)).view(2, -1)[:, part].flatten()
        queries, exclude = Queries.of(edges)[chosen], graph.with_reverses(edges)
        if self.hide_pairs:
            exclude[1] = ANY_RELATION
        until = None if links.time is None else just_before(links.time[items]).repeat(2)[chosen]
        reach = self.paths.reach(self.paths.seen(len(chosen), until, exclude), queries.anchor)
        random = np.random.default_rng(stream_key("negatives", links.seed, step))
        luck = torch.from_numpy(random.random((2 * len(items), self.count)))[chosen]
        keys, chance = self._negatives(queries, reach, luck)

        rows, answers = self.known.find(queries)
        keeps = torch.from_numpy(~np.isin(keys, rows * self.nodes + answers))
        right = torch.arange(len(chosen)) * self.nodes + queries.answer
        keys, order = torch.cat([keys[keeps], right]).sort()
        raised = torch.cat([-chance[keeps].log().float(), torch.zeros(len(chosen))])[order]
        query = keys // self.nodes
        targets = rows_of(query, keys % self.nodes, len(chosen))
        cells = torch.stack([query, torch.arange(len(keys)) - targets.ptr[query]])
        frontier = self.paths.frontier(arrival(queries, graph.reverses), reach, targets)
        compared = cells, raised, torch.searchsorted(keys, right), int(targets.ptr.diff().max())
        return Request(queries.anchor, compared, frontier=frontier)

    def _negatives(self, queries: Queries, reach: Reach, luck: Tensor) -> tuple[Tensor, Tensor]:
        """Distinct `query * nodes + node` keys of the right types, and each one's chance."""
        links, nodes, count = self.links, self.nodes, luck.shape[1]
        wanted, each = links.answer_type[queries.role], torch.arange(len(queries))
        low, size = links.starts[wanted], links.starts.diff()[wanted]
        if links.how == "all" or size.max() <= count:
            keys, _ = ranges(each * nodes + low, size)
            return keys, torch.ones(len(keys))

        # Every hop gets as many of the near draws.
        near = segment_ids(reach.rows.ptr, len(reach.rows)) * nodes + reach.rows.nodes
        group = near // nodes * self.paths.layers + reach.hops
        shares = 1 / group.bincount()[group].double()
        ends = torch.cat([shares.new_zeros(1), shares.cumsum(0)])
        start, hops = ends[reach.rows.ptr[:-1]], ends[reach.rows.ptr].diff().round()
        first, answers = self.role_ptr[queries.role], self.role_ptr.diff()[queries.role]
        draws = [int(count * NEAR), int(count * POPULAR)]
        draws.append(count - sum(draws))
        a, b, c = luck.split(draws, dim=1)
        places = torch.searchsorted(ends, start[:, None] + a * hops[:, None], right=True) - 1
        popular = self.by_role[first[:, None] + (b * answers[:, None]).long()] % nodes
        uniform = low[:, None] + (c * size[:, None]).long()
        drawn = near[places.clamp_(max=len(near) - 1)], torch.cat([popular, uniform], dim=1)
        keys = torch.cat([drawn[0], drawn[1] + each[:, None] * nodes], dim=1).unique()
        query, node = keys // nodes, keys % nodes

        at = torch.searchsorted(near, keys).clamp_(max=len(near) - 1)
        in_role = queries.role[query] * nodes + node
        copies = [torch.searchsorted(self.by_role, in_role, right=r) for r in (False, True)]
        expected = (
            draws[0] * shares[at] * (near[at] == keys) / hops[query]
            + draws[1] * (copies[1] - copies[0]) / answers[query]
            + draws[2] / size[query]
        )
        fits = (node >= low[query]) & (node < (low + size)[query])
        return keys[fits], -(-expected[fits]).expm1()
