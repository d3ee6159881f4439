"""The lists of candidates that both members learn from. They are computed once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from heddle.data.merged_runs import spans
from heddle.features.pairs.provider import Candidates, PairReader, Ragged
from heddle.models.trees import Rows
from heddle.ops.cpu.sampling import offsets
from heddle.ops.keys import stream_key
from heddle.tasks.base import Job, Request
from heddle.tasks.scorers.base import PairScorer
from heddle.tasks.scorers.paths import PathScorer
from heddle.tasks.timed_links.head import ListStep, PairRows
from heddle.tasks.timed_links.queries import LinkQueries, periods

QUERIES_AT_ONCE = 1024
SURE, DRAWN = 16, 20  # A list keeps its first false candidates, and about so many of the others.
RANDOM = 2  # Nodes that nothing proposed, so that any pair gets a sensible score.
DEFAULT_NEGATIVES = 256


@dataclass(frozen=True)
class TrainingLists:
    """An answer that is no candidate is not in its list, just as evaluation would not rank it."""

    queries: LinkQueries
    ptr: np.ndarray
    target: np.ndarray  # They ascend within a list.
    columns: np.ndarray
    label: np.ndarray
    weight: np.ndarray  # How many candidates each stands for.

    @staticmethod
    def of(reader: PairReader, queries: LinkQueries, wanted: int, seed: int) -> "TrainingLists":
        parts, random = [], np.random.default_rng(stream_key("lists", seed))
        for start in range(0, len(queries), QUERIES_AT_ONCE):
            some = queries[np.arange(start, min(start + QUERIES_AT_ONCE, len(queries)))]
            others = _existing(reader, some.relation, some.time[0], RANDOM, random)
            given = Ragged(np.arange(len(some) + 1) * others.shape[1], others.ravel())
            found = reader.candidates(
                some.source, some.relation, some.time, wanted, some.time, given
            )
            parts.append(_list_of(some, found, random))
        return TrainingLists.joined(parts)

    @staticmethod
    def joined(parts: list["TrainingLists"]) -> "TrainingLists":
        def join(of: list, name: str) -> np.ndarray:
            return np.concatenate([getattr(part, name) for part in of])

        asked = [part.queries for part in parts]
        answers = Ragged(offsets(join(asked, "sizes")), join([q.answers for q in asked], "values"))
        source, relation, time = (join(asked, key) for key in ("source", "relation", "time"))
        queries = LinkQueries(source, relation, time, answers)
        ptr = offsets(np.concatenate([np.diff(part.ptr) for part in parts]))
        rows = (join(parts, key) for key in ("target", "columns", "label", "weight"))
        return TrainingLists(queries, ptr, *rows)

    @cached_property
    def shares(self) -> np.ndarray:
        """Each answer's part of its query, since metrics are means over the queries."""
        return self.label / self.queries.sizes.repeat(np.diff(self.ptr)).astype(np.float32)

    def informative_columns(self) -> list[int]:
        """Those that vary, and repeat no other."""
        firsts: dict[bytes, int] = {}
        some = np.nan_to_num(self.columns[:: len(self.columns) // 50_000 + 1].T, nan=-1)
        for at, values in enumerate(some):
            if (values != values[:1]).any():
                firsts.setdefault(values.tobytes(), at)
        return list(firsts.values()) or [0]

    def for_trees(self, columns: list[int]) -> Rows:
        """Only the lists that have an answer, if any does. One with many weighs a little more."""
        sizes = np.diff(self.ptr)
        useful = (np.diff(offsets(self.label)[self.ptr]) > 0) | (not self.label.any())
        rows = np.flatnonzero(useful.repeat(sizes))
        weights = self.weight * self.queries.sizes.repeat(sizes) ** -0.5
        matrix = self.columns[rows[:, None], columns]
        return Rows(matrix, self.label[rows].astype(np.float32), weights[rows])


def _list_of(queries: LinkQueries, found: Candidates, random: np.random.Generator) -> TrainingLists:
    label = queries.are_answers(found.query, found.target)
    sizes = np.bincount(found.query, minlength=len(queries))
    place = np.arange(len(label)) - offsets(sizes)[found.query]
    weight = np.maximum(1, (sizes - SURE) / DRAWN)[found.query].astype(np.float32)
    weight[label | (place < SURE) | ~found.is_found] = 1
    rows = np.flatnonzero(weight * random.random(len(label)) < 1)
    rows = rows[np.lexsort((found.target[rows], found.query[rows]))]
    ptr = offsets(np.bincount(found.query[rows], minlength=len(queries)))
    kept = found.target, found.columns, label, weight
    return TrainingLists(queries, ptr, *(part[rows] for part in kept))


def _existing(
    reader: PairReader, relation: np.ndarray, time: float, count: int, random: np.random.Generator
) -> np.ndarray:
    """`[relations, count]` of random targets that exist by `time`. Where none does, any node."""
    nodes = np.flatnonzero(reader.rules.known_from <= time)
    low, high = nodes.searchsorted(reader.rules.targets[relation]).T[:, :, None]
    drawn = low + (random.random((len(relation), count)) * (high - low)).astype(np.int64)
    return np.append(nodes, 0)[drawn]


class ListSteps:
    """A step takes queries that are close in time. Each source is seen at its own time, and the
    targets at the earliest of a period, so that they are shared and none sees an answer."""

    def __init__(
        self, lists: TrainingLists, reader: PairReader, scorer: PairScorer, job: Job, most: int
    ) -> None:
        """`most` is the number of periods in a step."""
        self.lists, self.reader, self.scorer, self.seed = lists, reader, scorer, job.seed
        self.count, self.most = job.options.num_negatives or DEFAULT_NEGATIVES, most
        draws = np.random.default_rng(stream_key("items", job.seed)).random(len(lists.queries))
        self.order = np.lexsort((draws, lists.queries.time))

    def seeds_per_step(self, batch_size: int) -> int:
        items = min(batch_size, len(self.order))
        listed = items * (1 + len(self.lists.target) // len(self.order)) + self.most * self.count
        return items + min(listed, self.most * len(self.reader.log.keys)) * self.scorer.embeds_nodes

    def request(self, items: np.ndarray, step: int, part: slice) -> Request:
        """The periods and the draws are those of all ranks' items together."""
        lists, items = self.lists, self.order[np.sort(items)]
        everyone, own = lists.queries[items], items[part]
        queries, sizes = lists.queries[own], np.diff(lists.ptr)[own]
        query, rows = spans(lists.ptr[own], sizes)
        target, relation = lists.target[rows], queries.relation[query]

        def targets(*ends: np.ndarray, drawn: tuple | None = None) -> tuple[ListStep]:
            pairs = PairRows(
                *map(torch.from_numpy, (ends[0], relation, ends[1], lists.columns[rows]))
            )
            cells = torch.from_numpy(np.stack([query, rows - lists.ptr[own][query]]))
            shift, shares = map(torch.from_numpy, (np.log(lists.weight[rows]), lists.shares[rows]))
            shape = len(own), int(sizes.max(initial=1))
            return (ListStep(pairs, cells, shape, shift, shares, drawn),)

        if isinstance(self.scorer, PathScorer):
            asked: Any = map(
                torch.from_numpy, (queries.source, queries.relation, queries.time, query, target)
            )
            return self.scorer.request_lists(targets(*[np.arange(len(rows))] * 2), *asked)

        runs = periods(everyone.time, self.most)
        starts, nodes = everyone.time[[run[0] for run in runs]], len(self.reader.log.keys)
        period = starts.searchsorted(queries.time, "right") - 1
        random = np.random.default_rng(stream_key("negatives", self.seed, step))
        picked = everyone.answers.ptr[:-1] + (random.random(len(items)) * everyone.sizes).astype(
            int
        )
        answers = period * nodes + everyone.answers.values[picked[part]]
        ranges = self.reader.rules.targets
        by_type = everyone.relation[np.unique(ranges[everyone.relation, 0], return_index=True)[1]]
        negatives = np.concatenate(
            [
                at * nodes + np.unique(_existing(self.reader, by_type, time, self.count, random))
                for at, time in enumerate(starts)
            ]
        )
        low, high = (period[:, None] * nodes + ranges[queries.relation]).T[:, :, None]
        not_negative = (negatives < low) | (negatives >= high) | (negatives == answers[:, None])
        keys, places = np.unique(
            np.r_[answers, negatives, period[query] * nodes + target], return_inverse=True
        )
        drawn, listed = np.split(len(own) + places, [len(answers) + len(negatives)])
        of_link = np.r_[np.arange(len(own)), drawn], 2 * queries.relation[None], not_negative
        return Request(
            torch.from_numpy(np.r_[queries.source, keys % nodes]),
            targets(query, listed, drawn=tuple(map(torch.from_numpy, of_link))),
            torch.from_numpy(np.r_[queries.time, starts[keys // nodes]]),
        )
