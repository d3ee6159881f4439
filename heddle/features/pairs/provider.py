"""The provider of pair features: from (source, relation, target, time) to named columns.

It also finds candidates: the targets that those columns say something about, and popular ones.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import TypeAdapter

from heddle.data.dataset import Dataset
from heddle.data.graph import LATE, Relation
from heddle.data.overlay import Overlay
from heddle.features.durations import duration_text, round_duration
from heddle.features.pairs.edge_log import EdgeLog, Lists, edges_between
from heddle.features.pairs.item_scores import ItemScores
from heddle.features.provider import ColumnRecord
from heddle.ingest.cells.clock import Clock
from heddle.ops.cpu import pairs as kernels
from heddle.ops.cpu.pairs import Asked, ItemTables, Rules
from heddle.ops.cpu.sampling import offsets

LIVES = (1 / 8, 1 / 2, 2, 12)  # In units of time, before they are rounded.
MOST_NAMED = 4
FANOUTS = 48, 128  # Of a walk. The second is for forecasts, which have far fewer queries.
QUERIES_A_THREAD, GIVEN_A_THREAD = 32, 1 << 14
MOST_POPULAR_LISTS = 64


@dataclass(frozen=True)
class PairFeatures:
    """It is fitted once, and its fields are stored with the run. It reads an edge only from the
    time at which that is known."""

    unit: float
    lives: tuple[float, ...]
    is_calendar: bool
    relations: tuple[Relation, ...]  # Those that are asked about, in each direction that is.
    named: tuple[Relation, ...]  # Others between the same types, which get columns of their own.
    repeats: bool  # Whether a target that the source is linked to may be a candidate.
    fanout: int
    popular_among: int = 1 << 16

    @staticmethod
    def fit(
        dataset: Dataset, relations: Sequence[Relation], unit: float, repeats: bool = True
    ) -> "PairFeatures":
        graph, is_calendar = dataset.graph, Clock(dataset.readings.get("clock")).is_calendar
        ends, own = {(r.src, r.dst) for r in relations}, {r.name for r in relations}
        named = [r for r in graph.relations if (r.src, r.dst) in ends and r.name not in own]
        named = [r for r in named if LATE not in r.name]
        is_forecast = bool(dataset.examples and dataset.examples.horizon)
        unit = unit if is_forecast else round_duration(unit, is_calendar)
        lives = tuple(round_duration(share * unit, is_calendar) for share in LIVES)
        columns = tuple(relations), tuple(named[:MOST_NAMED])
        return PairFeatures(unit, lives, is_calendar, *columns, repeats, FANOUTS[is_forecast])

    @cached_property
    def columns(self) -> list[ColumnRecord]:
        """In the order of the kernel."""
        lives = [f"half-life {duration_text(life, self.is_calendar)}" for life in self.lives]
        walks = lives[1], lives[-1], "latest edges first"
        own, alike = "this pair's links", "links to targets like this one"
        following, popular = "links that this target often follows", "links to the target"

        def group(name: str, *statistics: str) -> list[ColumnRecord]:
            return [ColumnRecord(f"{name}, {statistic}", group=name) for statistic in statistics]

        def tally(name: str) -> list[ColumnRecord]:
            ages = group(name, "time since the last", "time since the first")
            counts = group(name, "count", *(f"count with {life}" for life in lives))
            return [
                *counts,
                *(replace(age, is_duration=True, group=f"{name}, ages") for age in ages),
            ]

        return [
            *tally("the source's edges"),
            *tally("the source's links"),
            *tally("the target's edges"),
            *tally(popular),
            *group("the source's links", "distinct times"),
            *group(popular, f"count in the last {duration_text(self.unit, self.is_calendar)}"),
            ColumnRecord("the relation asked about"),
            *group(own, "count for each time that the source linked"),
            *group(own, *(f"share of the source's with {life}" for life in lives)),
            *group("neighbours in common", *walks),
            *group("walks of three steps", *walks),
            *group(alike, "score", "score of the later ones", "score of the latest"),
            *group(following, "score of the latest"),
            *tally(own),
            *tally("this pair's links the other way"),
            *tally("this pair's other edges"),
            *tally("this pair's other edges the other way"),
            *(
                column
                for r in self.named
                for column in tally(f"this pair's {r.name} edges{' the other way' * r.reverse}")
            ),
        ]

    def open(self, dataset: Dataset, items: ItemScores | None = None) -> "PairReader":
        return PairReader.of(self, dataset, EdgeLog.of(dataset), items or ItemScores.empty())

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def restore(stored: dict[str, Any]) -> "PairFeatures":
        return TypeAdapter(PairFeatures).validate_python(stored)


class Ragged(NamedTuple):
    """Some values for each query."""

    ptr: np.ndarray
    values: np.ndarray

    @staticmethod
    def of(query: np.ndarray, values: np.ndarray, queries: int) -> "Ragged":
        """Each query's values ascend."""
        return Ragged(
            offsets(np.bincount(query, minlength=queries)), values[np.lexsort((values, query))]
        )

    @staticmethod
    def nothing(queries: int) -> "Ragged":
        return Ragged(np.zeros(queries + 1, np.int64), np.empty(0, np.int64))

    def part(self, start: int, stop: int) -> "Ragged":
        ptr = self.ptr[start : stop + 1]
        return Ragged(ptr - ptr[0], self.values[ptr[0] : ptr[-1]])


class Candidates(NamedTuple):
    """A row for each query and target, query by query."""

    query: np.ndarray
    target: np.ndarray
    columns: np.ndarray  # float32 [rows, columns]
    is_found: np.ndarray  # False for a target that is there only because it was given.

    def take(self, rows: np.ndarray) -> "Candidates":
        return Candidates(*(part[rows] for part in self))


@dataclass(frozen=True)
class PairReader:
    """A provider, open on one data set."""

    provider: PairFeatures
    log: EdgeLog
    lists: Lists
    rules: Rules
    tables: ItemTables
    later: tuple[float, ItemTables] | None = None  # These serve the queries from that time on.

    @staticmethod
    def of(
        provider: PairFeatures, dataset: Dataset, log: EdgeLog, items: ItemScores
    ) -> "PairReader":
        graph, lives = dataset.graph, np.array(provider.lives, np.float64)
        relations, named = graph.relations, {r: 4 + at for at, r in enumerate(provider.named)}
        types = np.array([graph.node_types.index(r.dst) for r in relations])
        born = np.full(graph.num_nodes, -np.inf)
        for name in graph.node_types:
            if (time := dataset.time_of(name, nodes := graph.nodes_of(name))) is not None:
                born[nodes.numpy()] = time.numpy()
        rules = Rules(
            lives,
            float(provider.unit),
            provider.fanout,
            provider.popular_among,
            provider.repeats,
            graph.reverses.numpy(),
            np.array([named.get(r, 2 + r.reverse) for r in relations]),
            np.array(graph.type_starts)[types[:, None] + [0, 1]],
            born,
        )
        asked = np.array([relation in provider.relations for relation in relations])
        return PairReader(provider, log, log.lists(lives), rules, items.tables(log.keys, asked))

    @cached_property
    def _popular(self) -> dict[tuple[float, ...], np.ndarray]:
        """By number, relation and time. Finding them is most of the work for one source."""
        return {}

    def with_new_rows(self, overlay: Overlay, items: ItemScores | None = None) -> "PairReader":
        log = self.log.with_new_rows(overlay)
        return PairReader.of(self.provider, overlay, log, items or ItemScores.empty())

    def with_items(self, items: ItemScores) -> "PairReader":
        return replace(self, tables=items.tables(self.log.keys, self.tables.relations))

    def with_later_items(self, since: float, items: ItemScores) -> "PairReader":
        return replace(self, later=(since, items.tables(self.log.keys, self.tables.relations)))

    def only_met(self) -> "PairReader":
        """Its candidates are the nodes that have a time or a timed edge by then. That any other is
        in the graph at all may be owed to a later link."""
        known, timed = self.rules.known_from, np.isfinite(self.log.time)
        known = np.where(np.isfinite(known), known, np.inf)
        np.minimum.at(known, self.log.target[timed], self.log.time[timed])
        return replace(self, rules=self.rules._replace(known_from=known))

    def numbers_of(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each copy of one of `[3, edges]`: that one's position, and its number in the log."""
        lists = self.lists.by_source
        pair, places = edges_between(lists, edges[0], edges[2])
        is_copy = lists.relation[places] == edges[1, pair]
        return pair[is_copy], lists.edge[places[is_copy]]

    def __call__(
        self, edges: np.ndarray, time: np.ndarray, hidden: Ragged | None = None
    ) -> np.ndarray:
        """`[pairs, columns]` of any `[3, pairs]`, from the edges up to and including `time`.

        A pair does not see its `hidden` edges, which go by their numbers in the log.
        """
        own = np.zeros(len(time), np.int64)  # The pairs of one query share its walks.
        if hidden:
            own = np.arange(1, len(time) + 1) * (np.diff(hidden.ptr) > 0)
        moments = np.unique(time, return_inverse=True)[1]
        _, first, query = np.unique(
            np.stack([own, moments, edges[0], edges[1]]), True, True, axis=1
        )
        if hidden:  # The queries that hide any come last, in the order of their pairs.
            hidden = Ragged(offsets(np.diff(hidden.ptr)[first]), hidden.values)
        source, relation = edges[:2, first]
        given, anything = Ragged.of(query, edges[2], len(first)), np.full(len(first), np.nan)
        found = self.candidates(source, relation, time[first], 0, anything, given, hidden)
        nodes = len(self.log.keys)
        rows = (found.query * nodes + found.target).searchsorted(query * nodes + edges[2])
        return found.columns[rows]

    def candidates(
        self,
        source: np.ndarray,
        relation: np.ndarray,
        time: np.ndarray,
        wanted: int,
        exists_by: np.ndarray,
        given: Ragged | None = None,
        hidden: Ragged | None = None,
    ) -> Candidates:
        """`wanted` targets for each query, and those of the `given` that may be candidates. A
        query's result does not depend on the other queries."""
        count, width = len(source), len(self.provider.columns)
        given, hidden = given or Ragged.nothing(count), hidden or Ragged.nothing(count)
        wanted = min(wanted, int(np.diff(self.rules.targets[relation]).max(initial=0)))

        is_late = time >= (self.later[0] if self.later else np.inf)

        def run(start: int, stop: int) -> Candidates:
            # Copies of fixed types, since the kernel would be compiled again for any other.
            asked = Asked._make(
                [part[start:stop].astype(np.int64) for part in (source, relation)]
                + [part[start:stop].astype(np.float64) for part in (time, exists_by)]
                + [part.astype(np.int64) for of in (given, hidden) for part in of.part(start, stop)]
            )
            tables = self.later[1] if self.later and is_late[start:stop].any() else self.tables
            first, last = (
                (wanted, *asked.relation[at].tolist(), *asked.time[at].tolist())
                for at in (slice(1), slice(-1, None))
            )
            (ptr, found, targets, columns), popular = kernels.describe_pairs(
                self.lists, self.rules, tables, asked, wanted, width, self._popular.get(first)
            )
            if len(self._popular) > MOST_POPULAR_LISTS:
                self._popular.clear()
            self._popular[last] = popular.copy()
            query = np.arange(stop - start).repeat(np.diff(ptr))
            is_found = np.arange(len(query)) - ptr[query] < found[query]
            return Candidates(query + start, targets, columns, is_found)

        work = max(count // QUERIES_A_THREAD, min(count, len(given.values) // GIVEN_A_THREAD))
        threads = max(1, min(torch.get_num_threads(), work))
        shares = np.linspace(0, count, threads + 1).astype(int)
        bounds = np.union1d(shares, np.flatnonzero(np.diff(is_late)) + 1).tolist()
        if len(bounds) <= 2:
            return run(0, count)
        with ThreadPoolExecutor(threads) as pool:
            parts = list(pool.map(run, bounds, bounds[1:]))
        return Candidates(*map(np.concatenate, zip(*parts, strict=True)))
