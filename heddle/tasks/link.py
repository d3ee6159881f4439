"""Link prediction: which edges will appear."""

import copy
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import SPLITS, UNUSED, Dataset, Examples
from heddle.data.graph import Graph, Relation
from heddle.data.transfer import send
from heddle.ops.keys import stream_key
from heddle.runtime.errors import HeddleError
from heddle.runtime.options import setting
from heddle.tasks import ranking
from heddle.tasks.base import Embed, Job, PredictionRequest, Request, Task, TaskState
from heddle.tasks.negatives import LinkBatches, NegativeOptions
from heddle.tasks.outcomes import Measure, Metrics, Outcomes
from heddle.tasks.pairs import Pairs, PairTask
from heddle.tasks.ranking import Answers, Queries, ScoreQueries
from heddle.tasks.scorers.base import LinkSteps
from heddle.tasks.timed_links.options import CandidateOptions
from heddle.tasks.top_k import TopKOptions, recommend

WEIGHING_EDGES = 300
# Each metric's value for every query, with the queries' anchors.
QueryValues = dict[str, tuple[Tensor, Tensor]]

log = logging.getLogger(__name__)


@dataclass
class LinkOptions(TopKOptions, NegativeOptions, CandidateOptions):
    eval_negatives: int | None = setting(
        None,
        "Links: rank against this many sampled nodes, not all. It flatters the metrics.",
        least=1,
    )


class LinkTask(PairTask):
    Options = LinkOptions
    head: Any  # The scorer chooses it.
    names_relations = True

    def __init__(self, name: str, dataset: Dataset, job: Job, state: TaskState | None) -> None:
        super().__init__(name, dataset, job, state)
        if not state and self.examples.rolling:
            raise HeddleError(
                "model.pair_features=false: embeddings alone cannot rank each link at its own "
                "time. Add data.frozen_history=true."
            )
        if not state and self.examples.repeats:
            raise HeddleError("predict.repeats: this needs model.pair_features=true.")
        self.k, self.sampled = job.options.k, job.options.eval_negatives
        self.head = self.scorer.link_head(state.head if state else None)
        by_rank = "mrr", "hits@1", "hits@3", "hits@10"
        top, relations = (f"recall@{self.k}", f"ndcg@{self.k}"), self.relations
        recommends = len(relations) == 1 and relations[0].src != relations[0].dst
        self.metric_names = (*top, *by_rank) if recommends else (*by_rank, *top)
        self._most_edges: int | None = None  # Of a split.
        self._popular: dict[str, QueryValues] = {}
        self._tested: tuple[Graph, QueryValues] | None = None
        if state:
            _warn_of_unknown_nodes(dataset, relations)

    @staticmethod
    def fits(name: str, examples: Examples) -> bool:
        return bool(examples.relations) and not examples.labels and examples.horizon is None

    @cached_property
    def batches(self) -> LinkBatches:
        examples, train = self.examples, self.examples.rows["train"]
        time = None if examples.time is None else examples.time[train]
        return LinkBatches(self.dataset, examples.edges[:, train], time, self.job)

    @cached_property
    def steps(self) -> LinkSteps:
        valid = self.examples.edges[:, self.examples.rows["valid"]]
        return self.scorer.link_steps(self.batches, valid)

    @property
    def shuffle_window(self) -> int | None:  # type: ignore[override]
        return self.steps.shuffle_window

    @property
    def seeds_per_step(self) -> int:
        return self.steps.seeds_per_step(self.job.batch_size)

    @property
    def protocol(self) -> str:
        against = f"{self.sampled:,} sampled" if self.sampled else "all"
        return f"{self.examples.protocol}; filtered ranks against {against} candidates"

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        return self.steps.request(items, step, part)

    def summary(self) -> list[str]:
        return [*super().summary(), *self.steps.notes]

    def evaluate(self, embed: Embed, split: str) -> Metrics:
        edges, values = self.ranked_edges(split), self.model_values(embed, split)
        metrics = {name: float(value.mean()) for name, (value, _) in values.items()}
        if cold := int((~self._trained[edges[0].unique()]).sum()):
            metrics["cold_sources"] = cold
        for name in ("mrr", f"recall@{self.k}"):
            value, anchors = values[name]
            if not (warm := self._trained[anchors]).all():
                metrics[f"cold_{name}"] = float(value[~warm].mean())
                metrics[f"warm_{name}"] = float(value[warm].mean()) if warm.any() else math.nan
        baseline = self._popularity_values(split)
        for name in ("mrr", "hits@10", f"recall@{self.k}", f"ndcg@{self.k}"):
            metrics[f"popularity_{name}"] = float(baseline[name][0].mean())
        sampled = {"sampled_negatives": self.sampled} if self.sampled else {}
        return metrics | sampled

    def model_values(self, embed: Any, split: str) -> QueryValues:
        """Where each query costs a pass of the model, the report reuses the summary's test. Only
        the final weights are tested, so the two differ in nothing but the graph."""
        if self.embeds_nodes or split != "test":
            return self._ranked_by(embed, split)
        graph = embed.pipeline.dataset.graph
        if self._tested is None or self._tested[0] is not graph:
            self._tested = graph, self._ranked_by(embed, split)
        return self._tested[1]

    def _ranked_by(self, embed: Embed, split: str) -> QueryValues:
        ranker = self.scorer.ranker(embed, self.head, self.frozen_times())
        anchors, candidates = self.ranked_edges(split)[::2].flatten(), self._candidates.values()
        return self.query_values(ranker.for_anchors(anchors, torch.cat([*candidates])), split)

    def for_weighing(self) -> tuple[Task, int | None]:
        if self.embeds_nodes or len(self.examples.rows["valid"]) <= WEIGHING_EDGES:
            return self, None
        thinned = copy.copy(self)
        thinned._most_edges, thinned._popular = WEIGHING_EDGES, {}
        return thinned, WEIGHING_EDGES

    def _popularity_values(self, split: str) -> QueryValues:
        if split not in self._popular:
            self._popular[split] = self.query_values(self._popularity, split)
        return self._popular[split]

    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        """An item is a source and a relation, with all of their held-out edges."""
        values, edges = self.model_values(embed, split), self.ranked_edges(split)
        graph = self.dataset.graph
        keys, item = Queries.of(edges, both_directions=False).keys.unique(return_inverse=True)
        source, relation = (torch.zeros_like(keys).scatter_(0, item, part) for part in edges[:2])

        def measure_of(by_query: QueryValues) -> Measure:
            both, sums = item.repeat(2), {}
            for name, (value, _) in by_query.items():
                owner = both if len(value) == len(both) else torch.arange(len(keys))
                sums[name] = owner.bincount(value).numpy(), owner.bincount().numpy()
            return lambda rows: {
                k: float(a[rows].sum() / n[rows].sum()) for k, (a, n) in sums.items()
            }

        measure = measure_of(values)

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
            measure_of(self._popularity_values(split)),
            by_relation,
            "relation",
            ranks=(1 / values["mrr"][0] + 1e-6).numpy(),
        )

    def query_values(self, score: ScoreQueries, split: str) -> QueryValues:
        edges, part = self.ranked_edges(split), SPLITS.index(split)
        known = self.examples.split != UNUSED
        # For the top k, a source's held-out answers compete with each other. For MRR they do not.
        others = Answers(
            self.examples.edges[:, known & (self.examples.split != part)],
            self.dataset.graph.reverses,
        )
        filters = [others, Answers(edges, self.dataset.graph.reverses)]
        queries = Queries.of(edges)
        counts = torch.zeros(2, 2, len(queries), dtype=torch.int64)
        wanted = self.batches.answer_type[queries.role]
        for node_type in wanted.unique().tolist():
            rows = (wanted == node_type).nonzero().squeeze(1)
            rows = rows[queries.keys[rows].argsort(stable=True)]  # Like queries share work.
            rows, candidates = rows[self.job.ranks.part(len(rows))], self._candidates[node_type]
            if len(rows):
                found = ranking.standings(
                    queries[rows], candidates, score, filters, not self.sampled, self.head.device
                )
                counts[:, :, rows] = torch.stack([torch.stack([s.above, s.tied]) for s in found])
        self.job.ranks.sum_(counts)
        forward = queries[torch.arange(edges.shape[1])]
        keys, group = forward.keys.unique(return_inverse=True)
        sources = torch.empty_like(keys).scatter_(0, group, forward.anchor)
        top = ranking.top_k_values(group, ranking.Standing(*counts[0, :, : len(forward)]), self.k)
        ranks = ranking.rank_values(ranking.Standing(*counts[1]))
        return {name: (value, queries.anchor) for name, value in ranks.items()} | {
            name: (value, sources) for name, value in top.items() if name in self.metric_names
        }

    def ranked_edges(self, split: str) -> Tensor:
        """An edge that a split repeats is ranked once."""
        edges = np.unique(self.examples.edges[:, self.examples.rows[split]].numpy(), axis=1)
        if self._most_edges:
            chosen = np.random.default_rng(self.job.split_seed).permutation(edges.shape[1])
            edges = edges[:, np.sort(chosen[: self._most_edges])]
        return torch.from_numpy(edges)

    @cached_property
    def _candidates(self) -> dict[int, Tensor]:
        """By node type. A sample is drawn once, and is the same for every run on these splits."""
        graph, found = self.dataset.graph, {}
        for name in sorted(set(self.examples.node_types)):
            nodes = graph.nodes_of(name)
            if self.sampled and self.sampled < len(nodes):
                random = np.random.default_rng(stream_key("candidates", self.job.split_seed, name))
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
        table, device = torch.stack(counts).float(), self.head.device
        return send(table, device).index_select(0, send(rows, device))

    def through_head(self, src: Tensor, dst: Tensor, pairs: Pairs) -> Tensor:
        return self.head.of_pairs(src, dst, pairs.edges[1])[:, None]

    def best_targets(self, asked: PredictionRequest, embed: Embed) -> Iterator[pa.Table]:
        return recommend(self, asked, embed)


def _warn_of_unknown_nodes(dataset: Dataset, relations: tuple[Relation, ...]) -> None:
    ends = {end for relation in relations for end in (relation.src, relation.dst)}
    for name, features in zip(dataset.graph.node_types, dataset.features, strict=True):
        rows = features.embedding_rows
        if name not in ends or rows is None:
            continue
        # A type with features may have had embeddings for only its best connected nodes.
        only_ids = features.dense is None and features.tokens is None
        if 2 * int((rows >= 0).sum()) < min(
            len(rows), math.inf if only_ids else features.num_embeddings
        ):
            log.warning(
                "Warning: the model has never seen most of the %s ids, so its scores for them mean "
                "little. model=paths ranks nodes that it has not seen.",
                name,
            )
