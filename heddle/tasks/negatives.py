"""Training steps for links: a batch of edges with negatives of the right node type."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Dataset
from heddle.ops.keys import stream_key
from heddle.runtime.options import setting
from heddle.tasks.base import Job, Request, TaskOptions
from heddle.tasks.decoders import LinkHead
from heddle.tasks.edges import just_before
from heddle.tasks.ranking import Queries

# Timed edges are shuffled only among this many batches of neighbours in time.
TIME_WINDOW = 8


@dataclass
class DrawOptions(TaskOptions):
    num_negatives: int | None = setting(
        None,
        "Links: how many draws; null for 4 if `uniform`, 256 if `shared`, and 4,096 in a forecast.",
        least=1,
        most=10**8,
    )


@dataclass
class NegativeOptions(DrawOptions):
    decoder: str = setting(
        "distmult", "Links: scores a pair.", choices=("dot", "distmult", "complex")
    )
    reciprocal: bool = setting(False, "Links: each direction of a relation has its own vector.")
    negatives: str = setting(
        "shared",
        "Links: drawn for each edge or once for the batch, the batch's other ends, or all nodes.",
        choices=("uniform", "shared", "in_batch", "all"),
    )
    loss: str = setting("softmax", "Links: the loss.", choices=("softmax", "binary", "bpr"))
    penalty: float = setting(0.0, "Links: the weight of the N3 regulariser.", least=0)

    def make_head(self, dataset: Dataset, channels: int) -> LinkHead:
        relations = len(dataset.graph.relations)
        return LinkHead(self.decoder, channels, relations, self.reciprocal, self.loss, self.penalty)


class LinkBatches:
    """With times, each source is seen as it was just before its edge. All destinations, true and
    false alike, are seen as they were before the batch's earliest edge, so that they can be shared
    and no edge's future is among them. Only destinations are ranked then."""

    notes: tuple[str, ...] = ()

    def __init__(self, dataset: Dataset, edges: Tensor, time: Tensor | None, job: Job) -> None:
        if time is not None:
            time, order = time.sort(stable=True)
            edges = edges[:, order]
        self.edges, self.time, self.seed = edges, time, job.seed
        self.how = job.options.negatives
        # Each uniform negative is a seed of its own, with a neighbourhood to sample.
        self.count = job.options.num_negatives or (4 if self.how == "uniform" else 256)
        self.shuffle_window = None if time is None else TIME_WINDOW
        self.graph = graph = dataset.graph
        self.starts = torch.tensor(graph.type_starts)
        ends = [graph.node_types.index(name) for r in graph.relations for name in (r.dst, r.src)]
        self.answer_type = torch.tensor(ends)  # By role.

    def seeds_per_step(self, batch_size: int) -> int:
        edges, nodes = min(batch_size, self.edges.shape[1]), int(self.starts[-1])
        negatives = {"uniform": 2 * edges * self.count, "shared": 2 * self.count, "all": nodes}
        return 2 * edges + negatives.get(self.how, 0)

    def request(self, items: Tensor, step: int, part: slice) -> Request:
        """Exclusion, the earliest time and the draws are those of all ranks' edges together."""
        edges = self.edges.index_select(1, items)
        queries = Queries.of(edges, both_directions=self.time is None)
        chosen = torch.arange(len(queries)).view(-1, len(items))[:, part]
        candidates, not_negative = self._negatives(queries, chosen.flatten(), step)
        seeds, time = torch.cat([edges[0, part], edges[2, part], candidates]), None
        if self.time is not None:
            moments = just_before(self.time.index_select(0, items))
            time = torch.cat([moments[part], moments.min().expand(len(seeds) - chosen.shape[1])])
        targets = queries.role[chosen], not_negative
        return Request(seeds, targets, time, self.graph.with_reverses(edges))

    def _negatives(self, of_all_ranks: Queries, chosen: Tensor, step: int) -> tuple[Tensor, Tensor]:
        random = np.random.default_rng(stream_key("negatives", self.seed, step))
        all_wanted = self.answer_type[of_all_ranks.role]
        queries, wanted = of_all_ranks[chosen], all_wanted[chosen]

        def draw(types: Tensor) -> Tensor:
            low, high = (self.starts[types + i, None].numpy() for i in (0, 1))
            return torch.from_numpy(random.integers(low, high, (len(types), self.count)))

        if self.how == "uniform":
            drawn = draw(all_wanted)[chosen]
            return drawn.flatten(), (drawn == queries.answer[:, None])[:, None]
        types = all_wanted.unique()
        if self.how == "shared":
            candidates = draw(types).unique()
        elif self.how == "in_batch":
            candidates = queries.answer.unique()
        else:
            candidates = torch.cat([torch.arange(*self.starts[t : t + 2]) for t in types.tolist()])
        not_negative = torch.zeros(len(queries), len(candidates), dtype=torch.bool)
        if len(types) > 1:
            type_of = torch.searchsorted(self.starts, candidates, right=True) - 1
            not_negative = wanted[:, None] != type_of
        columns = torch.searchsorted(candidates, queries.answer).clamp(max=len(candidates) - 1)
        rows = (candidates[columns] == queries.answer).nonzero().squeeze(1)
        not_negative[rows, columns[rows]] = True
        return candidates, not_negative
