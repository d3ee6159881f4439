"""Every question about timed links, as queries: (source, relation, time) with its true targets.

| question | a query's time | its answers |
|---|---|---|
| a forecast | its date | the links of the window after it |
| rolling | just before an edge | the source's edges of that moment |
| frozen, as with `per: src` | just before the source's first held-out edge | its held-out edges |
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from heddle.data.dataset import SPLITS, TRAIN, Dataset, Examples
from heddle.data.graph import Graph
from heddle.data.merged_runs import spans
from heddle.features.durations import round_duration
from heddle.features.pairs.provider import Ragged
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.months import later
from heddle.ops.cpu.sampling import offsets
from heddle.ops.keys import stream_key
from heddle.runtime.errors import HeddleError

# Where history is frozen, training asks at these shares of each source's edges about the next ones.
CUTS, AHEAD = (0.875, 0.75, 0.625, 0.5), 0.25
UNITS_IN_TRAINING = 36
PERIODS = 4  # Otherwise the training queries are cut into so many by their times.


@dataclass(frozen=True)
class LinkQueries:
    """In order of time and relation. One towards a source asks under the reverse relation."""

    source: np.ndarray
    relation: np.ndarray
    time: np.ndarray  # It sees the edges up to and including this.
    answers: Ragged

    @staticmethod
    def of(edges: np.ndarray, time: np.ndarray) -> "LinkQueries":
        order = np.lexsort((edges[2], edges[0], edges[1], time))
        (source, relation, target), time = edges[:, order], time[order]
        starts = np.ones(len(time), bool)
        starts[1:] = np.any([key[1:] != key[:-1] for key in (source, relation, time)], axis=0)
        distinct = starts | (np.diff(target, prepend=-1) != 0)
        ptr = offsets(np.bincount(starts.cumsum()[distinct] - 1, minlength=starts.sum()))
        answers = Ragged(ptr, target[distinct])
        return LinkQueries(source[starts], relation[starts], time[starts], answers)

    @staticmethod
    def asking(sources: np.ndarray, relation: int, time: float) -> "LinkQueries":
        same = np.full(len(sources), relation), np.full(len(sources), time)
        return LinkQueries(sources, *same, Ragged.nothing(len(sources)))

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: np.ndarray) -> "LinkQueries":
        sizes = self.sizes[rows]
        answers = Ragged(
            offsets(sizes), self.answers.values[spans(self.answers.ptr[rows], sizes)[1]]
        )
        return LinkQueries(self.source[rows], self.relation[rows], self.time[rows], answers)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.answers.ptr)

    @cached_property
    def owners(self) -> np.ndarray:
        """The query of each answer."""
        return np.arange(len(self)).repeat(self.sizes)

    def edges(self, query: np.ndarray, target: np.ndarray) -> np.ndarray:
        return np.stack([self.source[query], self.relation[query], target])

    def are_answers(self, query: np.ndarray, target: np.ndarray) -> np.ndarray:
        return np.isin(query << 40 | target, self.owners << 40 | self.answers.values, kind="sort")

    def sample(self, most: int, seed: int) -> "LinkQueries":
        if len(self) <= most:
            return self
        random = np.random.default_rng(stream_key("queries", seed))
        return self[np.sort(random.choice(len(self), most, replace=False))]


def periods(time: np.ndarray, most: int) -> list[np.ndarray]:
    """The positions of ascending times, in at most so many runs. Equal times stay together."""
    starts = np.flatnonzero(np.diff(time, prepend=-np.inf) > 0)
    if len(starts) > most:
        starts = np.unique(time.searchsorted(time[np.arange(most) * len(time) // most]))
    return np.split(np.arange(len(time)), starts[1:])


class FirstLinks:
    """When each of some `[3, edges]` first appeared."""

    def __init__(self, edges: np.ndarray, time: np.ndarray, graph: Graph) -> None:
        self.graph = graph
        order = np.lexsort((time, keys := self._keys(edges)))
        self.keys, self.time = np.append(keys[order], 2**63 - 1), np.append(time[order], np.inf)

    def _keys(self, edges: np.ndarray) -> np.ndarray:
        return (edges[1] * self.graph.num_nodes + edges[0]) * self.graph.num_nodes + edges[2]

    def __call__(self, edges: np.ndarray) -> np.ndarray:
        at = self.keys.searchsorted(keys := self._keys(edges))
        return np.where(self.keys[at] == keys, self.time[at], np.inf)


class LinkSplits:
    """The queries of each split. `asked` flags the relations that they may have."""

    def __init__(self, dataset: Dataset, examples: Examples) -> None:
        self.examples, self.graph = examples, (graph := dataset.graph)
        assert examples.time is not None and graph.time is not None
        self.asked = asked = asked_relations(graph, examples)
        self.is_calendar = Clock(dataset.readings.get("clock")).is_calendar
        self.is_frozen = not (examples.rolling or examples.horizon)
        edges, time, split = examples.edges, examples.time.numpy(), examples.split.numpy()
        if not examples.horizon:
            both = asked[graph.reverses[edges[1]].numpy()] & (edges[0] != edges[2]).numpy()
            both = np.r_[np.ones(len(time), bool), both & _has_reverse(graph)[edges[1].numpy()]]
            edges, time = graph.with_reverses(edges)[:, both], np.tile(time, 2)[both]
            split = np.tile(split, 2)[both]
        self.edges, self.time, self.split = edges.numpy(), time, split
        self.held_out = {name: self._held_out(name) for name in SPLITS[2:]}

    @cached_property
    def frozen_times(self) -> np.ndarray:
        """For each node: just before its first held-out edge as a source, or else the end."""
        examples, last = self.examples, float(self.graph.time.max())  # type: ignore[union-attr]
        held, times = (examples.split > TRAIN).numpy(), np.full(self.graph.num_nodes, last)
        before = np.nextafter(self.time[: len(held)][held], -np.inf)
        np.minimum.at(times, self.edges[0, : len(held)][held], before)
        return times

    @property
    def training_ends(self) -> float:
        """The last time whose edges anything may be fitted to."""
        if self.is_frozen:
            return float(self.graph.time.max())  # type: ignore[union-attr]
        time = self.time[self.split == TRAIN].max()
        return float(later(time, self.examples.horizon) if self.examples.horizon else time)

    @property
    def unit(self) -> float:
        """Of time: the horizon, or else a round share of the training period."""
        time = self.time[(self.split == TRAIN) & np.isfinite(self.time)]
        return self.examples.horizon or float(np.ptp(time)) / UNITS_IN_TRAINING or 1.0

    @property
    def _links(self) -> tuple[np.ndarray, np.ndarray]:
        """The graph's edges of the asked relations, and their times."""
        edges, time = self.graph.edge_list().numpy(), self.graph.time.numpy()  # type: ignore[union-attr]
        own = self.asked[edges[1]]
        return edges[:, own], time[own]

    @cached_property
    def first_links(self) -> FirstLinks:
        return FirstLinks(*self._links, self.graph)

    def filtered(self, name: str) -> FirstLinks:
        """The other splits' edges. Where history is frozen, the graph lacks some of them."""
        others = (self.split >= TRAIN) & (self.split != SPLITS.index(name))
        return FirstLinks(self.edges[:, others], np.full(others.sum(), -np.inf), self.graph)

    def _queries(self, rows: np.ndarray, time: np.ndarray | None = None) -> LinkQueries:
        """Without `repeats`, a link is an answer only while it is new."""
        edges = self.edges[:, rows]
        if self.examples.horizon:
            return LinkQueries.of(edges, self.time[rows])
        time = np.nextafter(self.time[rows], -np.inf) if time is None else time
        is_new = (
            np.full(len(time), True) if self.examples.repeats else self.first_links(edges) > time
        )
        return LinkQueries.of(edges[:, is_new], time[is_new])

    def _held_out(self, name: str) -> LinkQueries:
        rows = np.flatnonzero(self.split == SPLITS.index(name))
        found = self._queries(
            rows, self.frozen_times[self.edges[0, rows]] if self.is_frozen else None
        )
        if len(rows) and not len(found):
            raise HeddleError(
                f"predict: every {name} edge joins a pair that was linked before, so there is no "
                "new link to rank. To count those too, add `repeats: true`."
            )
        return found

    def training(self, most: int, seed: int) -> list[tuple[LinkQueries, np.ndarray]]:
        """At most so many queries, in groups. With each, a time for every node: anything that is
        fitted to edges may read those up to then, and so none of the group's answers."""
        rows = np.flatnonzero((self.split == TRAIN) & np.isfinite(self.time))
        if self.is_frozen:
            groups = [self._cut_at(rows, share, most // len(CUTS), seed) for share in CUTS]
        else:  # The later queries are most like those to come.
            queries = self._queries(rows)
            if self.examples.horizon and 2 * len(queries) < most:
                queries = self._with_more_dates(rows)
            queries = queries[np.arange(len(queries))[-max(most, len(queries) // 4) :]]
            parts = map(
                (queries := queries.sample(most, seed)).__getitem__, periods(queries.time, PERIODS)
            )
            groups = [
                (part, np.full(self.graph.num_nodes, part.time[0])) for part in parts if len(part)
            ]
        if not (groups := [group for group in groups if len(group[0])]):
            raise HeddleError("predict: no training edge has a time, or none is a new link.")
        return groups

    def _with_more_dates(self, rows: np.ndarray) -> LinkQueries:
        """A forecast's training queries, and those of some dates between theirs. Their windows
        overlap, but still show the model more of the same period."""
        horizon, (edges, time) = self.examples.horizon or 0, self._links
        step, dates = round_duration(horizon / 3, self.is_calendar), np.unique(self.time[rows])
        found, moments = [(self.edges[:, rows], self.time[rows])], np.unique(time)
        for before, after in pairwise(dates):
            for date in np.arange(before + step, after - step / 2 - step / 100, step)[:2]:
                passed = moments.searchsorted([date - step, date], "right")
                if passed[0] < passed[1]:  # Otherwise it would repeat the date before it.
                    links = edges[:, (time > date) & (time <= later(date, horizon))]
                    is_new = self.examples.repeats or self.first_links(links) > date
                    links = links[:, (links[0] != links[2]) & is_new]
                    found.append((links, np.full(links.shape[1], date)))
        return LinkQueries.of(*(np.concatenate(part, axis=-1) for part in zip(*found, strict=True)))

    def _cut_at(
        self, rows: np.ndarray, share: float, most: int, seed: int
    ) -> tuple[LinkQueries, np.ndarray]:
        rows = rows[np.lexsort((self.time[rows], self.edges[0, rows]))]
        source, time = self.edges[0, rows], self.time[rows]
        first, stop = source.searchsorted(source), source.searchsorted(source, "right")
        cut, end = (
            time[np.minimum(first + (part * (stop - first)).astype(int), stop - 1)]
            for part in (share, share + AHEAD)
        )
        before, until = np.nextafter(cut, -np.inf), np.full(self.graph.num_nodes, np.inf)
        until[source], ahead = before, (time >= cut) & (time <= end)
        return self._queries(rows[ahead], before[ahead]).sample(most, seed), until


def asked_relations(graph: Graph, examples: Examples) -> np.ndarray:
    """Flags. Links are ranked from both ends, except in a forecast or a recommendation."""
    relations, first = set(examples.relations), examples.relations[0]
    if not examples.horizon and (len(relations) > 1 or first.src == first.dst):
        relations |= {relation.flipped() for relation in relations}
    return np.array([relation in relations for relation in graph.relations])


def _has_reverse(graph: Graph) -> np.ndarray:
    """A relation between two types lacks one if the data has its own, under another name."""
    reverses = (graph.relations[number] for number in graph.reverses.tolist())
    return np.array([r.dst == back.src for r, back in zip(graph.relations, reverses, strict=True)])
