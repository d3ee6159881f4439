"""Link forecasts under `model.pair_features=false`, which score the whole catalogue.

Most of what people buy they have bought before, and two embeddings cannot say what that was. So
a pair that has a history is scored on that history too.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import SPLITS, Dataset, Examples
from heddle.data.overlay import Overlay
from heddle.dataset.prediction_inputs import show_times
from heddle.features.providers.event_statistics import EventStatistics
from heddle.ops.keys import stream_key
from heddle.ops.segments import segment_ids, select_segments
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import Embed, Job, PredictionRequest, Request, TaskState
from heddle.tasks.edges import edge_columns
from heddle.tasks.lookup import moment_of
from heddle.tasks.negatives import DrawOptions
from heddle.tasks.outcomes import Metrics, Outcomes
from heddle.tasks.pair_history import (
    DateStep,
    OverlaidPairHistory,
    PairHead,
    PairHistory,
    Score,
    positions_in,
)
from heddle.tasks.pairs import Pairs, PairTask
from heddle.tasks.ranking import Queries, Standing, queries_at_once, top_k_values, top_standing
from heddle.tasks.scorers.base import Grid, Ranker
from heddle.tasks.timed_links.options import CandidateOptions
from heddle.tasks.top_k import TopKOptions, asked_sources, best_cells, shortlist_of, top_k_of

DEFAULT_NEGATIVES = 4096
FEWEST_NEGATIVES = 256  # For each date of a step.
SOURCES_AT_ONCE = 1024
Values = dict[str, np.ndarray]  # Each metric for each source.

log = logging.getLogger(__name__)


@dataclass
class LinkForecastOptions(TopKOptions, DrawOptions, CandidateOptions):
    pass


@dataclass(frozen=True)
class _Items:
    """An item is a source at a date, with the destinations of its window."""

    source: Tensor
    time: Tensor
    ptr: Tensor
    answers: Tensor

    @staticmethod
    def of(examples: Examples, split: str) -> "_Items":
        rows = examples.rows[split]
        assert examples.time is not None
        (source, answers), time = examples.nodes[:, rows], examples.time[rows]
        starts = torch.ones(len(rows) + 1, dtype=torch.bool)
        starts[1:-1] = (source.diff() != 0) | (time.diff() != 0)
        ptr = starts.nonzero().squeeze(1)
        return _Items(source[ptr[:-1]], time[ptr[:-1]], ptr, answers)

    def answers_of(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """Each answer, after the position of its item among `items`."""
        entries, ptr = select_segments(self.ptr, items)
        return segment_ids(ptr, len(entries)), self.answers[entries]


class LinkForecastTask(PairTask):
    Options = LinkForecastOptions
    head: PairHead
    pair_history: PairHistory
    shuffle_window = 1  # A step then has few dates, and its sources share their candidates.

    def __init__(self, name: str, dataset: Dataset, job: Job, state: TaskState | None) -> None:
        super().__init__(name, dataset, job, state)
        if len(self.relations) > 1:
            raise HeddleError("model.pair_features=false: a forecast of many relations needs them.")
        (self.relation,), self.k = self.relations, job.options.k
        self.metric_names = f"recall@{self.k}", f"ndcg@{self.k}", f"map@{self.k}"
        graph = dataset.graph
        self.number = graph.relations.index(self.relation)
        if state:
            self.head = self.scorer.forecast_head(**state.head)
        else:
            # A source's own edges are those that reach it through the reverse.
            reverse = graph.relations[int(graph.reverses[self.number])]
            provider = EventStatistics.of(dataset, reverse, float(self.examples.horizon or 0))
            of_edges = job.pair_provider or replace(provider, of_source=()).describe()
            self.head = self.scorer.forecast_head(job.channels, of_edges, self.examples.repeats)
        self.pair_history = PairHistory(dataset, self.head)
        if not state:
            items = self._items["train"]
            some = torch.linspace(0, len(items.source) - 1, SOURCES_AT_ONCE).long().unique()
            self.pair_history.fit_scaler(items.source[some], items.time[some])

    @staticmethod
    def fits(name: str, examples: Examples) -> bool:
        return bool(examples.relations) and examples.horizon is not None

    @cached_property
    def _items(self) -> dict[str, _Items]:
        return {split: _Items.of(self.examples, split) for split in SPLITS[1:]}

    @cached_property
    def _order(self) -> Tensor:
        """The training items by date, and at random within each."""
        time = self._items["train"].time.numpy()
        draws = np.random.default_rng(stream_key("items", self.job.seed)).random(len(time))
        return torch.from_numpy(np.lexsort((draws, time)))

    @property
    def num_items(self) -> int:
        return len(self._order)

    @property
    def seeds_per_step(self) -> int:
        items, negatives = min(self.job.batch_size, self.num_items), self.job.options.num_negatives
        if not self.embeds_nodes:
            return items
        answers = items * len(self._items["train"].answers) // self.num_items
        return items + 2 * min(
            answers + (negatives or DEFAULT_NEGATIVES), len(self.pair_history.targets)
        )

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        """The candidates of a date are those of all ranks' items together."""
        train, items = self._items["train"], self._order[items]
        dates, grids, steps = train.time[items].unique(), [], []
        count = self.job.options.num_negatives or max(
            FEWEST_NEGATIVES, DEFAULT_NEGATIVES // len(dates)
        )
        for number, date in enumerate(dates):
            dated = items[part][train.time[items[part]] == date]
            if len(dated):
                wanted = train.answers_of(items[train.time[items] == date])[1]
                key = stream_key("negatives", self.job.seed, step, number)
                candidates, shift = self._draw(
                    self.pair_history.candidates(date), wanted, count, key
                )
                steps.append(self._step(dated, date, candidates, shift))
                grids.append(Grid(train.source[dated], candidates, date))
        return self.scorer.request_grids(self.number, grids, tuple(steps))

    @staticmethod
    def _draw(candidates: Tensor, wanted: Tensor, count: int, key: int) -> tuple[Tensor, Tensor]:
        """The wanted candidates and `count` others, and the log of how many each stands for."""
        is_wanted = torch.isin(candidates, wanted)
        others, shift = (~is_wanted).nonzero().squeeze(1), torch.zeros(len(candidates))
        if len(others) <= count:
            return candidates, shift
        drawn = others[np.random.default_rng(key).choice(len(others), count, replace=False)]
        is_wanted[drawn], shift[drawn] = True, float(np.log(len(others) / count))
        return candidates[is_wanted], shift[is_wanted]

    def _step(self, items: Tensor, date: Tensor, candidates: Tensor, shift: Tensor) -> DateStep:
        """An answer that does not exist yet at the date cannot be learned, and is passed over."""
        train = self._items["train"]
        rows, answers = train.answers_of(items)
        columns, found = positions_in(candidates, answers)
        shares = 1 / rows.bincount(minlength=len(items))[rows[found]]
        past = self.pair_history.among(train.source[items], date, candidates)
        return DateStep(len(items), past, shift, (rows * len(candidates) + columns)[found], shares)

    def state(self) -> TaskState:
        end = float(self._items["train"].time.max()) + self.head.horizon
        target = self.target | {"trained_until": end}
        return TaskState(self.name, self.head.describe(), target)

    def summary(self) -> list[str]:
        sizes = [
            f"{len(items.source):,} {split} sources on {len(items.time.unique()):,} dates"
            for split, items in self._items.items()
        ]
        return [f"Split: {', '.join(sizes)}", f"Protocol: {self.protocol}"]

    def _scores(
        self, ranker: Ranker, sources: Tensor, date: Tensor, among: Tensor | None = None
    ) -> tuple[Tensor, Score]:
        """A date's candidates, and the scores of any of the `sources` against them."""
        candidates = self.pair_history.candidates(date, among)
        against = ranker.for_anchors(sources)

        def score(some: Tensor) -> Tensor:
            past = self.pair_history.among(some, date, candidates)
            scores = against(Queries.asking(some, self.number), candidates, past)
            if scores.isnan().any():
                raise HeddleError("The scores are not finite. Lower trainer.lr.")
            return scores

        return candidates, score

    def _split_scores(self, embed: Embed, split: str) -> tuple[Tensor, Score]:
        sources, date = self._items[split].source, self._items[split].time[0]
        return self._scores(self.scorer.ranker(embed, self.head, date), sources, date)

    def _chunks(self, sources: Tensor, candidates: Tensor) -> tuple[Tensor, ...]:
        """Positions among the sources. There is at least one chunk."""
        size = min(SOURCES_AT_ONCE, queries_at_once(len(candidates), self.head.device))
        return torch.arange(len(sources)).split(size)

    def _top(
        self, sources: Tensor, candidates: Tensor, score: Score, k: int
    ) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
        """In chunks: the position of a source, one of its best candidates, and their columns."""
        for chunk in self._chunks(sources, candidates):
            row, column, columns = best_cells(score(sources[chunk]), k)
            yield chunk[row], candidates[column], columns

    def _hits(self, items: _Items, rows: Tensor, targets: Tensor) -> Tensor:
        nodes = self.dataset.graph.num_nodes
        truth = segment_ids(items.ptr, len(items.answers)) * nodes + items.answers
        return torch.isin(rows * nodes + targets, truth)

    def _values(self, split: str, candidates: Tensor, score: Score) -> Values:
        """An answer that is no candidate has no place, and counts as missed."""
        items = self._items[split]
        above, tied = torch.full_like(items.answers, self.k), torch.zeros_like(items.answers)
        for chunk in self._chunks(items.source, candidates):
            rows, answers = items.answers_of(chunk)
            columns, found = positions_in(candidates, answers)
            standing = top_standing(score(items.source[chunk]), rows[found], columns[found], self.k)
            at = items.ptr[chunk[0]] + found.nonzero().squeeze(1)
            above[at], tied[at] = standing.above, standing.tied
        values = top_k_values(segment_ids(items.ptr, len(above)), Standing(above, tied), self.k)
        return {name: value.numpy() for name, value in values.items()}

    @cached_property
    def _baselines(self) -> dict[str, dict[str, Values]]:
        """By split: what was popular in the last window, and each source's own favourites."""
        found = {}
        for split in self.splits:
            date = self._items[split].time[0]
            candidates, scores = self.pair_history.baselines(date)
            found[split] = {
                name: self._values(split, candidates, score) for name, score in scores.items()
            }
        return found

    def evaluate(self, embed: Embed, split: str) -> Metrics:
        recall, baselines = self.metric_names[0], self._baselines[split].items()
        beside = {f"{name}_{recall}": float(values[recall].mean()) for name, values in baselines}
        return self.outcomes(embed, split).overall() | beside

    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        items = self._items[split]
        values = self._values(split, *self._split_scores(embed, split))
        name, best = max(
            self._baselines[split].items(), key=lambda b: b[1][self.metric_names[0]].mean()
        )
        return Outcomes(
            "sources",
            lambda rows: _means(values, rows),
            self.dataset.graph.in_degree(items.source).numpy(),
            name.replace("_", " ").capitalize(),
            lambda rows: _means(best, rows),
            list,
            "relation",
        )

    def predictions(self, embed: Embed) -> Iterator[pa.Table]:
        """The top k of each held-out source, and whether each came true."""
        for split in self.splits:
            items, scored = self._items[split], self._split_scores(embed, split)
            for rows, targets, columns in self._top(items.source, *scored, self.k):
                columns["split"] = pa.repeat(split, len(rows))
                columns["label"] = self._hits(items, rows, targets).numpy()
                yield self._table(items.source[rows], targets, items.time[rows], columns)

    def on(self, overlay: Overlay) -> Self:
        other = super().on(overlay)
        other.pair_history = OverlaidPairHistory(self.pair_history, overlay)
        return other

    def moment(self, at: Any) -> Tensor:
        return moment_of(self.dataset, at)

    def best_targets(self, asked: PredictionRequest, embed: Embed) -> Iterator[pa.Table]:
        k, date = top_k_of(asked), self.moment(asked.at)
        sources = asked_sources(self, asked, date)[self.relation]
        shortlist = shortlist_of(self, asked)
        among = None if shortlist.candidates is None else shortlist.targets(self.relation.dst)
        candidates, score = self._scores(self.ranker_at(embed, date), sources, date, among)

        def allowed(some: Tensor) -> Tensor:
            shortlist.leave_out(scores := score(some), some, self.number, candidates)
            return scores

        for rows, targets, columns in self._top(sources, candidates, allowed, k):
            yield self._table(sources[rows], targets, date.expand(len(rows)), columns)

    def view_of(self, edges: Tensor, time: Tensor | None, at: Any) -> tuple[tuple[()], Tensor]:
        """A pair's time is the date of its forecast, so it sees all up to and including it."""
        return (), (self.moment(at) if time is None else time).expand(edges.shape[1])

    def through_head(self, src: Tensor, dst: Tensor, pairs: Pairs) -> Tensor:
        assert pairs.time is not None
        past = pairs.past or self.pair_history.between(pairs.edges[0], pairs.edges[2], pairs.time)
        return self.head.of_pairs(src, dst, past)[:, None]

    def pair_table(self, pairs: Pairs, outputs: Tensor) -> pa.Table:
        assert pairs.time is not None
        scores = {"score": outputs[:, 0].cpu().numpy()}
        return self._table(pairs.edges[0], pairs.edges[2], pairs.time, scores)

    def _table(self, src: Tensor, dst: Tensor, time: Tensor, columns: dict[str, Any]) -> pa.Table:
        edges = torch.stack([src, torch.full_like(src, self.number), dst])
        times = show_times(time.contiguous().numpy(), self.dataset.readings)
        return pa.table(edge_columns(self.dataset, edges) | {"time": times} | columns)


def _means(values: Values, rows: np.ndarray) -> Metrics:
    return {name: float(value[rows].mean()) for name, value in values.items()}
