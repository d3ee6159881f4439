"""The task for links with times: forecasts, rolling links, and recommendation."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import TRAIN, Dataset, Examples
from heddle.data.graph import Relation
from heddle.data.overlay import Overlay
from heddle.dataset.cold_nodes import cold_nodes
from heddle.dataset.prediction_inputs import show_times
from heddle.features.pairs.item_scores import ItemScores
from heddle.features.pairs.provider import PairFeatures, PairReader, Ragged
from heddle.ingest.cells.months import later
from heddle.models.trees import fit_trees
from heddle.tasks.base import (
    Embed,
    Job,
    PredictionRequest,
    Request,
    Task,
    TaskState,
    table_spans,
)
from heddle.tasks.blend import Blend, MemberScores
from heddle.tasks.decoders import LinkHead
from heddle.tasks.edges import edge_columns
from heddle.tasks.lookup import moment_of
from heddle.tasks.outcomes import Metrics, Outcomes
from heddle.tasks.pairs import Pairs, PairTask
from heddle.tasks.timed_links.evaluation import RankedSplit, baseline_places
from heddle.tasks.timed_links.head import CandidateHead
from heddle.tasks.timed_links.lists import ListSteps, TrainingLists
from heddle.tasks.timed_links.queries import LinkQueries, LinkSplits, periods
from heddle.tasks.timed_links.scoring import (
    POOL,
    Ranked,
    Ranker,
    Scores,
    head_scores,
    tree_scores,
    uses_gnn,
)
from heddle.tasks.top_k import shortlist_of, sources_to_rank, top_k_of

CANDIDATES = 100, 200  # The second is for forecasts, which have far fewer queries.
FEW_QUERIES = 1500  # So many pick the checkpoint, end the boosting and weigh the relations.
# Evaluation embeds the candidates again for each time. Beyond these limits, it does so only as
# each of fewer periods begins. Sources and pair features always have the query's own time.
MOST_PERIODS, MOST_EMBEDDINGS = 64, 1 << 14
SCALER_ROWS = 50_000
TREES = {"learning_rate": 0.08, "num_leaves": 15, "lambda_l2": 10.0, "rounds": 250, "patience": 25}


class TimedLinkTask(PairTask):
    """It stands in for `link_prediction` and `link_forecast` under `model.pair_features`."""

    head: CandidateHead
    names_relations = True
    shuffle_window = 1
    has_trees = True

    def __init__(self, name: str, dataset: Dataset, job: Job, state: TaskState | None) -> None:
        super().__init__(name, dataset, job, state)
        self.is_forecast, self.k = name == "link_forecast", job.options.k
        self.wanted = max(job.options.num_candidates or CANDIDATES[self.is_forecast], 2 * self.k)
        self._most_queries: int | None = None
        self._kept: dict[Any, Any] = {}  # Copies with another blend share it.
        if state:
            provider = PairFeatures.restore(state.head["provider"])
            self.head = self._head(provider, ItemScores.empty(state.head["items"]), state.head)
            self.head.add_later_scores(state.head["since"], ItemScores.empty(state.head["later"]))
        else:
            self._prepare_training()
        top = f"recall@{self.k}", f"ndcg@{self.k}"
        by_rank, ends = ("mrr", "hits@1", "hits@3", "hits@10"), self.relations[0]
        self.metric_names = (*top, *by_rank) if ends.src != ends.dst else (*by_rank, *top)
        if self.is_forecast:
            self.metric_names = (*top, f"map@{self.k}")
        elif len(self.relations) > 1:
            self.metric_names = (*by_rank, *top)

    @staticmethod
    def fits(name: str, examples: Examples) -> bool:
        return name.startswith("link_") and examples.time is not None

    @property
    def wants_trees(self) -> bool:
        return self.embeds_nodes

    def _head(
        self, provider: PairFeatures, items: ItemScores, stored: dict[str, Any] | None
    ) -> CandidateHead:
        relations = stored["relations"] if stored else len(self.dataset.graph.relations)
        if not self.embeds_nodes:
            link: Any = self.scorer.link_head(None)
        elif stored:
            link = LinkHead(**stored["link"] | {"relations": relations})
        elif self.is_forecast:
            link = LinkHead("distmult", self.job.channels, relations, False, "softmax")
        else:
            link = self.scorer.link_head(None)
        return CandidateHead(link, provider, relations, items)

    # Pair features

    def _open(self, reader: PairReader) -> PairReader:
        if len((items := self.head.later_scores).keys):
            reader = reader.with_later_items(self.head.since, items)
        return reader.only_met() if self.is_forecast else reader

    @property
    def pair_reader(self) -> PairReader:  # type: ignore[override]
        """It opens late, since a trained model's item scores come with its weights."""
        if "reader" not in self._kept:
            self._kept["reader"] = self._open(
                self.head.provider.open(self.dataset, self.head.item_scores)
            )
        return self._kept["reader"]

    @property
    def queries(self) -> LinkSplits:
        if "queries" not in self._kept:
            self._kept["queries"] = LinkSplits(self.dataset, self.examples)
        return self._kept["queries"]

    def on(self, overlay: Overlay) -> Self:
        other = super().on(overlay)
        reader = self.pair_reader.with_new_rows(overlay, self.head.item_scores)
        other._kept = {"reader": self._open(reader)}
        return other

    # Training

    def _prepare_training(self) -> None:
        dataset, examples, job, queries = self.dataset, self.examples, self.job, self.queries
        groups = queries.training(job.options.max_queries, job.seed)
        asked = tuple(dataset.graph.relations[number] for number in np.flatnonzero(queries.asked))
        if job.pair_provider:  # After a warm start, more relations may be asked about.
            provider = replace(PairFeatures.restore(job.pair_provider), relations=asked)
        else:
            provider = PairFeatures.fit(dataset, asked, queries.unit, examples.repeats)
        reader = provider.open(dataset)
        reader = reader.only_met() if self.is_forecast else reader

        def items(until: np.ndarray) -> ItemScores:
            return ItemScores.fit(reader.log, queries.asked, until)

        self.lists = TrainingLists.joined(
            [
                TrainingLists.of(reader.with_items(items(until)), part, self.wanted, job.seed)
                for part, until in groups
            ]
        )
        fitted = items(np.full(dataset.graph.num_nodes, queries.training_ends))
        self.head, rows = self._head(provider, fitted, None), self.lists.columns
        if self.is_forecast and len(valid := queries.held_out["valid"]):
            since = float(later(valid.time[-1], examples.horizon or 0))
            self.head.add_later_scores(since, items(np.full(dataset.graph.num_nodes, since)))
        self._kept["reader"] = reader = self._open(reader.with_items(fitted))
        self.head.fit_scaler(rows[:: len(rows) // SCALER_ROWS + 1])
        self.steps = ListSteps(self.lists, reader, self.scorer, job, 4 if self.is_forecast else 1)

    @property
    def num_items(self) -> int:
        return len(self.lists.queries)

    @property
    def seeds_per_step(self) -> int:
        return self.steps.seeds_per_step(self.job.batch_size)

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        return self.steps.request(items.numpy(), step, part)

    def fit_trees(
        self, embed: Any, splits: tuple[str, ...] = ("train",), like: Blend | None = None
    ) -> Blend:
        def lists_of(split: str, most: int) -> TrainingLists:
            queries = self.queries.held_out[split].sample(most, self.job.seed)
            return TrainingLists.of(self.pair_reader, queries, self.wanted, self.job.seed)

        more = [lists_of(split, self.job.options.max_queries // 2) for split in splits[1:]]
        lists = TrainingLists.joined([self.lists, *more]) if more else self.lists
        columns = like.inputs["columns"] if like else lists.informative_columns()
        settings: dict[str, Any] = TREES | {"seed": self.job.seed % 2**31}
        valid = None
        if like:
            settings["rounds"] = like.trees[0].rounds
        elif "valid" in self.splits:
            valid = lists_of("valid", FEW_QUERIES).for_trees(columns)
        trees = fit_trees("binary", lists.for_trees(columns), valid, **settings)
        return Blend((trees,), {"columns": columns})

    def state(self) -> TaskState:
        if not self.is_forecast:
            return super().state()
        end = later(self.lists.queries.time.max(), self.examples.horizon or 0)
        return TaskState(
            self.name, self.head.describe(), self.target | {"trained_until": float(end)}
        )

    @property
    def protocol(self) -> str:
        repeats = "" if self.is_forecast or self.examples.repeats else ", of new links only"
        return f"{self.examples.protocol}; ranks among about {self.wanted} candidates{repeats}"

    def summary(self) -> list[str]:
        sizes = [f"{len(queries):,} {split}" for split, queries in self.queries.held_out.items()]
        lines = [f"Protocol: {self.protocol}"] if self.is_forecast else super().summary()
        lines.append(f"Queries: {self.num_items:,} train, {', '.join(sizes)}")
        options = self.job.options
        if not self.is_forecast and (options.eval_negatives or options.negatives != "shared"):
            lines.append(
                "Note: task.negatives and task.eval_negatives are for links without times."
            )
        return lines

    # Measuring

    def frozen_times(self) -> Tensor:
        return torch.from_numpy(self.queries.frozen_times)

    def _ranked(self, embed: Any, split: str, blend: Blend | None, most: int | None) -> RankedSplit:
        """Once there are trees, the weights no longer change, and so the last result is kept."""
        key, pipeline = (split, most), embed.pipeline
        if blend and key in self._kept and pipeline.dataset is self.dataset:
            of_trees, weight, found = self._kept[key]
            if of_trees == blend.trees and (0 < weight < 1 or weight == blend.weight):
                return found
        splits, reader, barred = self.queries, self.pair_reader, []
        queries = splits.held_out[split]
        queries = queries.sample(most or len(queries), self.job.split_seed)
        if pipeline.dataset.graph is not self.dataset.graph:  # The report has removed edges.
            rules = reader.rules
            reader = replace(
                reader.provider.open(pipeline.dataset, self.head.item_scores), rules=rules
            )
            barred.append(splits.first_links)
        barred += [splits.filtered(split)] if splits.is_frozen else []
        pool = min(POOL, int(np.diff(reader.rules.targets[queries.relation]).max()))
        count = 1 if splits.is_frozen else min(MOST_PERIODS, MOST_EMBEDDINGS // pool)
        chunks, baselines, repeats = [], [], self.examples.repeats
        for rows in periods(queries.time, count):
            some = queries[rows]
            times = (splits.training_ends, math.inf) if splits.is_frozen else (some.time[0], None)
            ranker = Ranker(reader, self.scorer, self.head, embed, *times)
            for part, found, scores in ranker(some, self.wanted, blend, [] if repeats else barred):
                chunks.append(Ranked.of(some[part], found, scores))
                baselines.append(baseline_places(chunks[-1], found, self.is_forecast, repeats))
        found = RankedSplit(chunks, baselines, self.dataset.graph, self.k, self.metric_names)
        if blend and pipeline.dataset is self.dataset:
            self._kept[key] = blend.trees, blend.weight, found
        return found

    def member_scores(self, embed: Embed, blend: Blend, split: str) -> MemberScores:
        self._ranked(embed, split, blend, None)
        return MemberScores(self, embed, split)

    def evaluate(self, embed: Embed, split: str) -> Metrics:
        return self._metrics(self._ranked(embed, split, self.blend, None))

    @property
    def validates_on_sample(self) -> bool:
        return len(self.queries.held_out["valid"]) > FEW_QUERIES

    def validate(self, embed: Embed) -> Metrics:
        return self._metrics(self._ranked(embed, "valid", self.blend, FEW_QUERIES))

    def _metrics(self, ranked: RankedSplit) -> Metrics:
        sources, measure = ranked.of_queries("source"), ranked.measure(ranked.places(self.blend))
        metrics, rows = measure(np.arange(len(sources))), np.arange(len(sources))
        recall = f"recall@{self.k}"
        beside = [recall] if self.is_forecast else ["mrr", "hits@10", recall, f"ndcg@{self.k}"]
        if not self.is_forecast and not (warm := np.isin(sources, self._trained)).all():
            metrics["cold_sources"] = len(np.unique(sources[~warm]))
            for kind, chosen in (("cold", rows[~warm]), ("warm", rows[warm])):
                values = measure(chosen)
                metrics |= {
                    f"{kind}_{k}": values[k] if len(chosen) else math.nan for k in ("mrr", recall)
                }
        for baseline, of_baseline in ranked.baseline_measures().items():
            values = of_baseline(rows)
            metrics |= {f"{baseline}_{name}": values[name] for name in beside}
        return metrics

    @cached_property
    def _trained(self) -> np.ndarray:
        return self.examples.nodes[:, self.examples.split == TRAIN].unique().numpy()

    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        ranked = self._ranked(embed, split, self.blend, self._most_queries)
        return ranked.outcomes(self.blend, "sources" if self.is_forecast else "queries")

    def for_weighing(self) -> tuple[Task, int | None]:
        most = FEW_QUERIES // 3
        if len(self.queries.held_out["valid"]) <= most:
            return self, None
        thinned = copy.copy(self)
        thinned._most_queries = most
        return thinned, most

    # Answering

    def moment(self, at: Any) -> Tensor:
        return moment_of(self.dataset, at)

    def view_of(
        self, edges: Tensor, time: Tensor | None, at: Any
    ) -> tuple[Sequence[Relation], Tensor]:
        """A forecast's pair sees all up to and including its date. Where repeats count, a pair's
        earlier links are its history, and are not hidden."""
        hidden, until = super().view_of(edges, time, at)
        if time is not None and self.is_forecast:
            until = time
        until = self.moment(at).expand(edges.shape[1]) if until is None else until
        return () if self.is_forecast or self.head.provider.repeats else hidden, until

    def pair_columns(
        self, edges: np.ndarray, time: np.ndarray, cut: Ragged | None = None
    ) -> np.ndarray:
        """Without `repeats`, no pair in training has a link of its own, so none sees one here."""
        reader = self.pair_reader
        if reader.provider.repeats:
            return reader(edges, time, cut)
        both = self.dataset.graph.with_reverses(torch.from_numpy(edges)).numpy()
        pair, numbers = reader.numbers_of(both)
        pair %= max(1, len(time))
        known = reader.log.time[numbers] <= time[pair]
        pair, numbers = pair[known], numbers[known]
        if cut:
            pair = np.r_[pair, np.arange(len(time)).repeat(np.diff(cut.ptr))]
            numbers = np.r_[numbers, cut.values]
        return reader(edges, time, Ragged.of(pair, numbers, len(time)))

    def _scores(
        self, ends: Sequence[Tensor] | None, edges: Tensor, time: np.ndarray, columns: np.ndarray
    ) -> Tensor:
        gnn, rows = None, np.arange(len(time))
        if ends and uses_gnn(self.blend):
            pairs = rows, edges[1].contiguous().numpy(), rows + len(rows), columns
            gnn = head_scores(self.head, torch.cat(list(ends)), *pairs)
        scores = Scores(gnn, tree_scores(self.blend, columns, time))
        return torch.from_numpy(scores.mixed(self.blend))[:, None]

    def pair_outputs(self, embed: Embed, pairs: Pairs) -> Iterator[tuple[slice, Tensor]]:
        assert pairs.time is not None
        width, of_source = len(self.head.provider.columns), pairs.time.expand(2, -1)[0]
        spans: Any = ((span,) for span in table_spans(len(of_source), width))
        if uses_gnn(self.blend):
            until = pairs.time if self.embeds_nodes else of_source
            spans = self.scorer.ends(embed, pairs.edges, until, width)
        for span, *ends in spans:
            edges, time = pairs.edges[:, span], of_source[span].contiguous().numpy()
            yield span, self._scores(ends, edges, time, self.pair_columns(edges.numpy(), time))

    def through_head(self, src: Tensor, dst: Tensor, pairs: Pairs) -> Tensor:
        assert pairs.time is not None
        time, columns = pairs.time.numpy(), pairs.past
        if columns is None:
            columns = self.pair_columns(pairs.edges.numpy(), time)
        return self._scores((src, dst), pairs.edges, time, columns)

    def _top(self, ranked: Ranked, k: int) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """Trees give many ties. The targets' order settles them, whatever the other candidates."""
        scores = ranked.mixed(self.blend)
        contenders = np.broadcast_to(np.arange(scores.shape[1]), scores.shape)
        if scores.shape[1] > 8 * k:  # Only those that reach some row's k-th score are sorted.
            least = np.partition(scores, -k)[:, -k, None]
            most = int((scores >= least).sum(1).max(initial=1))
            contenders = scores.argpartition(-most)[:, -most:]
        keys = [np.take_along_axis(part, contenders, 1) for part in (ranked.target, -scores)]
        best = np.take_along_axis(contenders, np.lexsort(keys)[:, :k], 1)
        row, place = np.isfinite(np.take_along_axis(scores, best, 1)).nonzero()
        cells = row, best[row, place]
        return row, ranked.target[cells], {"rank": place + 1, "score": scores[cells]}

    def _table(self, edges: np.ndarray, time: np.ndarray, columns: dict[str, Any]) -> pa.Table:
        ends = edge_columns(self.dataset, torch.from_numpy(edges))
        times = {"time": show_times(time, self.dataset.readings)}
        return pa.table(ends | times | columns if self.is_forecast else ends | columns | times)

    def pair_table(self, pairs: Pairs, outputs: Tensor) -> pa.Table:
        assert pairs.at is not None
        return self._table(pairs.edges.numpy(), pairs.at.numpy(), {"score": outputs[:, 0].numpy()})

    def predictions(self, embed: Embed) -> Iterator[pa.Table]:
        """Of a forecast: the top k of each held-out source, and whether each came true."""
        if not self.is_forecast:
            yield from super().predictions(embed)
            return
        for split in self.splits:
            for ranked in self._ranked(embed, split, self.blend, None).chunks:
                (query, target, columns), queries = self._top(ranked, self.k), ranked.queries
                columns["split"] = pa.repeat(split, len(query))
                columns["label"] = queries.are_answers(query, target)
                yield self._table(queries.edges(query, target), queries.time[query], columns)

    def best_targets(self, asked: PredictionRequest, embed: Embed) -> Iterator[pa.Table]:
        k, moment = top_k_of(asked), self.moment(asked.at)
        by_relation, time = sources_to_rank(self, asked, moment), float(moment)
        shortlist, ranker = shortlist_of(self, asked), self._ranker_at(embed, time)
        for relation, sources in by_relation.items():
            number = self.dataset.graph.relations.index(relation)
            queries = LinkQueries.asking(sources.numpy(), number, time)
            wanted = max(self.wanted, 2 * k) + (
                excluded := shortlist.most_excluded(sources, number)
            )
            among = None if asked.candidates is None else shortlist.targets(relation.dst).numpy()
            for rows, found, scores in ranker(queries, wanted, self.blend, among=among):
                if excluded:
                    pairs = torch.from_numpy(found.query), torch.from_numpy(found.target)
                    kept = ~shortlist.excludes(sources[rows], number, *pairs).numpy()
                    found, scores = found.take(kept), scores.take(kept)
                ranked = Ranked.of(queries[rows], found, scores)
                query, target, columns = self._top(ranked, k)
                edges = ranked.queries.edges(query, target)
                yield self._table(edges, np.full(len(query), time), columns)

    def _ranker_at(self, embed: Embed, time: float) -> Ranker:
        """It is kept, with the vectors that it has. A cold node counts as met."""
        if "ranker" not in self._kept or self._kept["ranker"].time != time:
            reader = self.pair_reader
            if len(cold := cold_nodes(self.dataset)):
                reader.rules.known_from[cold.numpy()] = -np.inf  # The reader serves one question.
            self._kept["ranker"] = Ranker(reader, self.scorer, self.head, embed, time)
        return self._kept["ranker"]
