"""The history of one prediction, under each variant of it.

A provider whose events are few enough is *followed*: they are copied into the view, and its columns
are computed again for each variant. Any other keeps its real values, whatever edge is cut. That
holds for running effects, which depend on the whole past, and for a hub's lists beyond the seed's
own. Their columns are still reasons of their own.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from heddle.data.batch import SeedHistory
from heddle.data.dataset import Dataset
from heddle.data.graph import Relation
from heddle.engine.neighbourhood import EdgeList
from heddle.features.provider import Provider
from heddle.tasks.base import Case

MAX_JOINED = 4096  # The events that are copied from beyond the seeds' own edges.


class CaseHistory:
    def __init__(self, case: Case) -> None:
        self.case, self._room = case, MAX_JOINED
        self._copied: dict[Relation, list[np.ndarray]] = defaultdict(list)  # Their destinations.
        self._followed: list[tuple[int, Provider, slice]] = []  # With the seed, and its columns.
        graph, history = case.dataset.graph, case.embed.pipeline.history
        self._real = history(case.seeds, case.times(len(case.seeds))) if history else None
        if case.task.pair_history:
            self._copied[case.task.pair_history.relation].append(case.seeds.numpy())
        if case.task.pair_reader and case.relation is not None:  # The source's own links.
            for number in (case.relation, int(graph.reverses[case.relation])):
                self._copied[graph.relations[number]].append(case.seeds.numpy()[:1])
        for end, seed in enumerate(case.seeds.tolist() if history else ()):
            start = 0
            for provider in history.layout.providers[graph.type_of(seed)] if history else ():
                span = slice(start, start := start + len(provider.columns))
                if provider.is_local and self._follows(provider, seed):
                    self._followed.append((end, provider, span))

    @cached_property
    def depth(self) -> int:
        """The steps of the longest path that is followed."""
        return max((len(p.columns[0].reach) for _, p, _ in self._followed), default=1)

    def _edges_into(self, relation: Relation, nodes: np.ndarray) -> EdgeList:
        number = self.case.dataset.graph.relations.index(relation)
        at, src, time, row, _ = self.case.dataset.edges_into(number, torch.from_numpy(nodes))
        edges = EdgeList(src, np.full(len(src), number), nodes[at], time, row)
        return edges.take(time <= self.case.time)

    def _follows(self, provider: Provider, seed: int) -> bool:
        """Whether there is room for its events. If so, they will be copied."""
        room, steps = self._room, []
        for path in dict.fromkeys(column.reach for column in provider.columns):
            nodes = np.array([seed])
            for depth, relation in enumerate(reversed(path)):
                steps.append((relation, nodes))
                nodes = self._edges_into(relation, nodes).src
                room -= len(nodes) * bool(depth)
                if room < 0 or (len(nodes) > room and depth + 1 < len(path)):
                    return False
        for relation, nodes in steps:
            self._copied[relation].append(nodes)
        self._room = room
        return True

    def events(self) -> EdgeList:
        """The edges that the followed providers read, in global ids."""
        events = EdgeList.joined(
            [self._edges_into(r, np.unique(np.concatenate(to))) for r, to in self._copied.items()]
        )
        return events.take(np.lexsort((events.relation, events.dst)))

    def of_variants(self, events: Dataset, seeds: Tensor, time: Tensor) -> SeedHistory:
        """`seeds` are each variant's first and then each one's second, as `events` numbers them."""
        assert self._real is not None
        graph, ends = events.graph, seeds.view(len(self.case.seeds), -1).numpy()
        count, real = ends.shape[1], self._real
        by_type = tuple(part.repeat_interleave(count, 0) for part in real.by_type)
        rows = real.rows[:, None] * count + torch.arange(count)
        starts = np.cumsum([0, *map(len, by_type)])
        for end, provider, span in self._followed:
            number = graph.type_of(ends[end, 0])
            nodes, places = (
                ends[end] - graph.type_starts[number],
                rows[end].numpy() - starts[number],
            )
            values = provider.read_once(events, nodes, time.numpy()[:count])
            by_type[number].numpy()[places, span] = values
        return SeedHistory(by_type, rows.flatten())
