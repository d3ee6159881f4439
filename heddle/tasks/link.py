"""Link prediction: which edges will appear."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import SPLITS, TRAIN, UNUSED, Dataset, EdgeTarget
from heddle.errors import HeddleError
from heddle.models.messages import linear
from heddle.ops.keys import stream_key
from heddle.ranks import ALONE, Ranks
from heddle.settings import Settings
from heddle.tasks import ranking
from heddle.tasks.base import ROWS_PER_TABLE, Embed, Metrics, Request, Task, split_names
from heddle.tasks.decoders import LinkHead
from heddle.tasks.edges import audit, edge_columns, embedded_pairs, reverse_numbers, type_range
from heddle.tasks.negatives import LinkBatches
from heddle.tasks.outcomes import Outcomes
from heddle.tasks.ranking import Answers, Queries, Scorer


def link_head(dataset: Dataset, settings: Settings) -> LinkHead:
    task, channels = settings.task, settings.model.hidden_channels
    return LinkHead(
        task.decoder,
        channels,
        len(dataset.graph.relations),
        task.reciprocal,
        task.loss,
        task.penalty,
    )


class Embedded:
    """Some nodes, each embedded once."""

    def __init__(self, nodes: Tensor, embed: Embed, head: LinkHead) -> None:
        self.nodes, self.head = nodes.unique(), head
        self.table = embed(self.nodes)
        if not (self.table.isfinite().all() and head.relation.isfinite().all()):
            raise HeddleError("The embeddings are not finite. Lower trainer.lr.")
        self._columns: tuple[Tensor, Tensor] | None = None

    def rows(self, nodes: Tensor) -> Tensor:
        return self.table.index_select(0, torch.searchsorted(self.nodes, nodes.contiguous()))

    @torch.no_grad()
    def against(self, queries: Queries, candidates: Tensor) -> Tensor:
        if self._columns is None or self._columns[0] is not candidates:
            self._columns = candidates, self.rows(candidates).to(self.head.device).T.contiguous()
        vectors = self.head.query(self.rows(queries.anchor), queries.role)
        return linear(vectors, self._columns[1], None, "auto").cpu()


class LinkTask(Task):
    name = "link_prediction"
    head: LinkHead

    def __init__(
        self, dataset: Dataset, target: EdgeTarget, settings: Settings, ranks: Ranks = ALONE
    ) -> None:
        self.ranks = ranks
        self.dataset, self.target, self.k = dataset, target, settings.task.k
        self.sampled, self.split_seed = settings.task.eval_negatives, settings.data.split_seed
        train = target.split == TRAIN
        time = None if target.time is None else target.time[train]
        self.batches = LinkBatches(dataset, target.edges[:, train], time, settings)
        self.num_items, self.shuffle_window = int(train.sum()), self.batches.shuffle_window
        self.seeds_per_step = self.batches.seeds_per_step(settings.sampler.batch_size)
        self.splits = tuple(s for s in SPLITS[2:] if (target.split == SPLITS.index(s)).any())
        self.head = link_head(dataset, settings)
        by_rank, top = (
            ("mrr", "hits@1", "hits@3", "hits@10"),
            (f"recall@{self.k}", f"ndcg@{self.k}"),
        )
        recommends = (
            len(target.relations) == 1 and target.relations[0].src != target.relations[0].dst
        )
        self.metric_names = (*top, *by_rank) if recommends else (*by_rank, *top)
        against = f"{self.sampled:,} sampled" if self.sampled else "all"
        self.protocol = f"{target.protocol}; filtered ranks against {against} candidates"
        self._reverses = reverse_numbers(dataset)
        self._popular: dict[str, Metrics] = {}

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        return self.batches.request(items, step, part)

    def summary(self) -> list[str]:
        return list(audit(self.dataset, self.target, self.protocol))

    def evaluate(self, embed: Embed, split: str) -> Metrics:
        edges, values = self._edges(split), self._model_values(embed, split)
        metrics = {name: float(value.mean()) for name, (value, _) in values.items()}
        if cold := int((~self._trained[edges[0].unique()]).sum()):
            metrics["cold_sources"] = cold
        for name in ("mrr", f"recall@{self.k}"):
            value, anchors = values[name]
            if not (warm := self._trained[anchors]).all():
                metrics[f"cold_{name}"] = float(value[~warm].mean())
                metrics[f"warm_{name}"] = float(value[warm].mean()) if warm.any() else math.nan
        baseline = self._popularity_metrics(split)
        for name in ("mrr", "hits@10", f"recall@{self.k}", f"ndcg@{self.k}"):
            metrics[f"popularity_{name}"] = baseline[name]
        sampled = {"sampled_negatives": self.sampled} if self.sampled else {}
        return metrics | sampled

    def _model_values(self, embed: Embed, split: str) -> dict[str, tuple[Tensor, Tensor]]:
        nodes = torch.cat([self._edges(split)[::2].flatten(), *self._candidates.values()])
        return self.query_values(Embedded(nodes, embed, self.head).against, split)

    def _popularity_metrics(self, split: str) -> Metrics:
        if split not in self._popular:
            values = self.query_values(self._popularity, split)
            self._popular[split] = {name: float(v.mean()) for name, (v, _) in values.items()}
        return self._popular[split]

    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        """An item is a source and a relation, with all of their held-out edges."""
        values, edges, graph = (
            self._model_values(embed, split),
            self._edges(split),
            self.dataset.graph,
        )
        keys, item = Queries.of(edges, both_directions=False).keys.unique(return_inverse=True)
        source, relation = (torch.zeros_like(keys).scatter_(0, item, part) for part in edges[:2])
        both, sums = item.repeat(2), {}
        for name, (value, _) in values.items():
            owner = both if len(value) == len(both) else torch.arange(len(keys))
            sums[name] = owner.bincount(value).numpy(), owner.bincount().numpy()

        def measure(rows: np.ndarray) -> Metrics:
            return {name: float(a[rows].sum() / n[rows].sum()) for name, (a, n) in sums.items()}

        def by_relation() -> list[tuple[str, int, Metrics]]:
            groups = {r: np.flatnonzero(relation.numpy() == r) for r in relation.unique().tolist()}
            return [
                (graph.relations[r].name, len(rows), measure(rows)) for r, rows in groups.items()
            ]

        return Outcomes(
            "queries",
            measure,
            graph.in_degree(source).numpy(),
            "Popularity",
            lambda: self._popularity_metrics(split),
            by_relation,
            "relation",
            ranks=(1 / values["mrr"][0] + 1e-6).numpy(),
        )

    def query_values(self, score: Scorer, split: str) -> dict[str, tuple[Tensor, Tensor]]:
        """Each metric's value for every query, with the queries' anchors."""
        edges, part = self._edges(split), SPLITS.index(split)
        known = self.target.split != UNUSED
        # For the top k, a source's held-out answers compete with each other. For MRR they do not.
        others = Answers(self.target.edges[:, known & (self.target.split != part)], self._reverses)
        filters = [others, Answers(edges, self._reverses)]
        queries = Queries.of(edges)
        counts = torch.zeros(2, 2, len(queries), dtype=torch.int64)
        wanted = self.batches.answer_type[queries.role]
        for node_type in wanted.unique().tolist():
            rows = (wanted == node_type).nonzero().squeeze(1)
            rows, candidates = rows[self.ranks.part(len(rows))], self._candidates[node_type]
            if len(rows):
                found = ranking.standings(
                    queries[rows], candidates, score, filters, not self.sampled
                )
                counts[:, :, rows] = torch.stack([torch.stack([s.above, s.tied]) for s in found])
        self.ranks.sum_(counts)
        forward = torch.arange(edges.shape[1])
        top, anchors = ranking.top_k_values(
            queries[forward], ranking.Standing(*counts[0, :, forward]), self.k
        )
        ranks = ranking.rank_values(ranking.Standing(*counts[1]))
        return {name: (value, queries.anchor) for name, value in ranks.items()} | {
            name: (value, anchors) for name, value in top.items()
        }

    def _edges(self, split: str) -> Tensor:
        """An edge that a split repeats is ranked once."""
        edges = self.target.edges[:, self.target.split == SPLITS.index(split)]
        return torch.from_numpy(np.unique(edges.numpy(), axis=1))

    @cached_property
    def _candidates(self) -> dict[int, Tensor]:
        """By node type. A sample is drawn once, and is the same for every run on these splits."""
        graph, found = self.dataset.graph, {}
        for name in sorted({end for r in self.target.relations for end in (r.src, r.dst)}):
            nodes = type_range(graph, name)
            if self.sampled and self.sampled < len(nodes):
                random = np.random.default_rng(stream_key("candidates", self.split_seed, name))
                nodes = nodes[np.sort(random.choice(len(nodes), self.sampled, replace=False))]
            found[graph.node_types.index(name)] = nodes
        return found

    @cached_property
    def _trained(self) -> Tensor:
        seen = torch.zeros(self.dataset.graph.num_nodes, dtype=torch.bool)
        return seen.index_fill_(0, self.batches.edges[::2].flatten(), True)

    @cached_property
    def _answers_by_role(self) -> tuple[Tensor, Tensor]:
        queries = Queries.of(self.batches.edges)
        roles, order = queries.role.sort()
        return roles, queries.answer[order]

    def _popularity(self, queries: Queries, candidates: Tensor) -> Tensor:
        """How often each candidate is the answer in this role, in training."""
        roles, answers = self._answers_by_role
        distinct, rows = queries.role.unique(return_inverse=True)
        spans = torch.searchsorted(roles, torch.stack([distinct, distinct + 1], dim=1)).tolist()
        nodes = self.dataset.graph.num_nodes
        counts = [answers[a:b].bincount(minlength=nodes)[candidates] for a, b in spans]
        return torch.stack(counts).float().index_select(0, rows)

    def predictions(self, embed: Embed) -> Iterator[pa.Table]:
        """The score of each edge outside the training split."""
        rest = self.target.split != TRAIN
        tables = pair_scores(self.dataset, self.target.edges[:, rest], self.head, embed)
        for table, split in zip(tables, self.target.split[rest].split(ROWS_PER_TABLE), strict=True):
            yield table.append_column("split", split_names(split))


@torch.no_grad()
def pair_scores(
    dataset: Dataset, edges: Tensor, head: LinkHead, embed: Embed, time: Tensor | None = None
) -> Iterator[pa.Table]:
    for chunk, src, dst in embedded_pairs(edges, embed, time):
        scores = (head.query(src, 2 * chunk[1]).cpu() * dst).sum(1)
        yield pa.table(edge_columns(dataset, chunk) | {"score": scores.numpy()})


def top_targets(
    dataset: Dataset, queries: Queries, k: int, head: LinkHead, embed: Embed
) -> Iterator[pa.Table]:
    """For each query, the `k` best destinations that the graph does not join to it yet."""
    graph = dataset.graph
    types = [graph.relations[number].dst for number in (queries.role // 2).unique().tolist()]
    ranges = {name: type_range(graph, name) for name in sorted(set(types))}
    embedded = Embedded(torch.cat([queries.anchor, *ranges.values()]), embed, head)
    edges = graph.edge_list()
    known = Answers(edges[:, torch.isin(edges[1], queries.role // 2)], reverse_numbers(dataset))
    for name, candidates in ranges.items():
        has_type = torch.tensor([r.dst == name for r in graph.relations])[queries.role // 2]
        for rows in (
            has_type.nonzero().squeeze(1).split(ranking.CHUNK_SCORES // max(1, len(candidates)) + 1)
        ):
            chunk = queries[rows]
            scores = embedded.against(chunk, candidates)
            scores[known.among(chunk, candidates)] = -torch.inf
            scores[chunk.anchor[:, None] == candidates] = -torch.inf
            best = scores.topk(min(k, len(candidates)))
            row, place = best.values.isfinite().nonzero().T
            found = torch.stack(
                [chunk.anchor[row], chunk.role[row] // 2, candidates[best.indices[row, place]]]
            )
            columns = {"rank": (place + 1).numpy(), "score": best.values[row, place].numpy()}
            yield pa.table(edge_columns(dataset, found) | columns)
