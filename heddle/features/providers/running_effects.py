"""Running effects, which generalise Elo: how much of an outcome is owed to each of its two ends.

For a column y of the events between a and b, every node keeps an effect r under the model
`y = mean + r[a] + r[b]`. Where both ends have one type it keeps another under `r[a] - r[b]`, which
is a rating. After each event both ends move by a rate times the error. So a win over a strong
opponent counts for more than a win over a weak one.

Events of one time do not see each other. A node with n of them moves by their mean error times
`(1 - (1 - 2 rate)^n) / 2`. That is the rate for one event, and a hub's busy day cannot overshoot.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from heddle.data.dataset import Dataset
from heddle.data.graph import InEdges, Relation
from heddle.data.overlay import Overlay
from heddle.features.joins import (
    Joins,
    Lists,
    edges_into,
    is_edited,
    parents_of,
    same_rows,
    spans_to_walk,
    take,
)
from heddle.features.provider import Chosen, ColumnRecord, Provider, Read
from heddle.features.providers.event_statistics import EventStatistics
from heddle.ops.cpu.effects import run_effects
from heddle.ops.cpu.sampling import offsets
from heddle.runtime import pieces

RATES = (0.01, 0.04)
MAX_OUTCOMES = 12
MAX_CELLS = 1 << 27  # The effects that one provider stores, over all events.
MOST_DEVIATIONS = 5  # An outcome further than this from its mean counts as this far.


@dataclass(frozen=True)
class RunningEffects(Provider):
    """Effects are in standard deviations of the outcome, and 0 before a node's first event.

    Args:
        events: Its relation leads from each event to a, and its sources are the outcomes.
        other: Where each event is a node, the key that leads to it from b. Else b is the source.
        scales: The mean and standard deviation of each outcome in training.
    """

    kind = "running_effects"

    events: EventStatistics
    other: Relation | None
    scales: tuple[tuple[float, float], ...]
    rates: tuple[float, ...]

    @classmethod
    def fit(cls, joins: Joins, node_type: str) -> list[Self]:
        found, relations = [], joins.dataset.graph.relations
        for relation in (r for r in joins.timed(node_type) if not joins.is_key(r)):
            events, keys = EventStatistics.along(joins, (relation,)), joins.keys(relation.src)
            if any(same_rows(key, relation) for key in keys):
                # Two keys to one type would give the same effects from either side.
                others = [key for key in keys if not same_rows(key, relation)]
                others = [k for k in others if k.src != node_type or k.name > relation.name]
                found += [cls._of(joins, events, key) for key in others]
            elif (
                relation.src != node_type or relation.reverse or relation.flipped() not in relations
            ):
                found.append(cls._of(joins, replace(events, of_source=()), None))
        return [provider for provider in found if provider.scales]

    @classmethod
    def _of(cls, joins: Joins, events: EventStatistics, other: Relation | None) -> Self:
        most = min(MAX_OUTCOMES, MAX_CELLS // (4 * len(RATES) * joins.edges(events.relation)))
        if not most:
            return cls(joins.unit, events, other, (), RATES)
        known = joins.known_edges(events.relation)
        values = pieces.joined(_outcomes(events, joins.dataset, edges) for edges in known)
        seen = (column[np.isfinite(column)].astype(np.float64) for column in values.T)
        scales = {
            name: (float(column.mean()), float(column.std()))
            for name, column in zip(events.sources, seen, strict=True)
            if len(column) and column.min() < column.max()
        }
        # Amounts first, since a category has a column for each of its values.
        kept = sorted(scales, key=lambda name: "=" in name or name.endswith(" is empty"))[:most]
        events = events.summing(kept)
        return cls(joins.unit, events, other, tuple(map(scales.__getitem__, events.sources)), RATES)

    @property
    def _has_one_type(self) -> bool:
        return (self.other or self.events.relation).src == self.events.relation.dst

    @property
    def _signs(self) -> tuple[int, ...]:
        return (1, -1) if self._has_one_type else (1,)

    @property
    def kinds(self) -> list[tuple[str, float, int]]:
        """The outcome, rate and sign of each column."""
        return [(y, r, s) for y in self.events.sources for r in self.rates for s in self._signs]

    @property
    def columns(self) -> list[ColumnRecord]:
        beside = f"beside {self.other.name} at " if self.other else ""
        return [
            ColumnRecord(
                f"running {'effect' if sign > 0 else 'rating'} ({beside}rate {rate:g})",
                (self.events.relation,),
                sources=(outcome,),
                group="running effects",
                centred=True,
                pair_sign=0 if self.other else sign,
            )
            for outcome, rate, sign in self.kinds
        ]

    @property
    def relations(self) -> tuple[Relation, ...]:
        return self.events.relation, *([self.other] if self.other else [])

    @property
    def is_local(self) -> bool:
        return False

    def only(self, positions: Sequence[int]) -> Provider:
        wanted = [self.columns[at] for at in positions]
        scales = dict(zip(self.events.sources, self.scales, strict=True))
        events = self.events.summing([column.sources[0] for column in wanted])
        fewer = replace(self, events=events, scales=tuple(scales[y] for y in events.sources))
        return Chosen.among(fewer, wanted)

    def open(self, dataset: Dataset) -> Read:
        relation = self.events.relation
        nodes = np.arange(len(dataset.graph.nodes_of(relation.dst)))

        def of_nodes(span: slice) -> _Meetings:
            edges = edges_into(dataset, relation, nodes[span])
            return self._meetings(dataset, edges._replace(row=edges.row + span.start))

        parts = map(of_nodes, spans_to_walk(dataset, (relation,), nodes))
        return self._replay(_Meetings(*pieces.joined_columns(parts)).in_order())

    def reopen(self, read: "_Effects", overlay: Overlay) -> Read:
        """Only the events from the first new one on are run again."""
        if not is_edited(overlay, self.relations):
            return read
        graph, new, relation = overlay.graph, overlay.runs.new, self.events.relation
        keyed = new.dst[new.relation == graph.relations.index(self.other)] if self.other else None
        gains_keys = keyed is not None and (overlay.runs.nodes.to_old(keyed) >= 0).any()
        if len(overlay.runs.gone) or gains_keys:
            return self.open(overlay)
        new = new.take(new.relation == graph.relations.index(relation))
        edges = (
            new.dst - graph.start_of(relation.dst),
            new.source,
            new.time,
            new.edge_id,
            new.weight,
        )
        added = self._meetings(overlay, InEdges(*edges)).in_order()
        if not len(added.time):
            return read
        since = read.meetings.time.searchsorted(added.time[0])
        later = (np.concatenate([a[since:], b]) for a, b in zip(read.meetings, added, strict=True))
        return self._replay(_Meetings(*later).in_order(), read)

    def _meetings(self, dataset: Dataset, edges: InEdges) -> "_Meetings":
        others = edges.source - dataset.graph.start_of(self.events.relation.src)
        if self.other:
            others = parents_of(dataset, self.other, others, edges.time)
        is_used = (others >= 0) & np.isfinite(edges.time)
        edges, (mean, deviation) = take(edges, is_used), np.array(self.scales).T
        values = (_outcomes(self.events, dataset, edges) - mean) / deviation
        values = values.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS).astype(np.float32, "C")
        ends = np.stack([2 * edges.row, 2 * others[is_used] + (not self._has_one_type)], axis=1)
        return _Meetings(ends, edges.time, values)

    def _replay(self, meetings: "_Meetings", before: "_Effects | None" = None) -> "_Effects":
        keys, sizes = np.unique(meetings.ends, return_counts=True)
        ends = pieces.rowwise(keys.searchsorted, meetings.ends)
        rates, signs = np.array([(r, s) for r in self.rates for s in self._signs]).T.copy()
        effects = np.zeros((len(keys), len(self.scales), len(rates)), np.float32)
        if before:
            then = np.full(len(keys), np.nextafter(meetings.time[0], -np.inf))
            effects = before.of_keys(keys, then).reshape(effects.shape)
        after = run_effects(ends, meetings.time, meetings.values, rates, signs, effects)
        order = pieces.joined(pieces.sorted_pieces([ends.ravel()]))
        lists = Lists(offsets(sizes), pieces.rowwise(lambda part: meetings.time[part // 2], order))
        after = pieces.spilled(after.reshape(len(order), len(self.scales) * len(rates)))
        return _Effects(meetings, keys, lists, order, after, before)


class _Meetings(NamedTuple):
    """A node's *key* is twice its id, plus one for the type of b where that is another."""

    ends: np.ndarray  # [events, 2], keys
    time: np.ndarray
    values: np.ndarray  # [events, outcomes], in standard deviations from the mean

    def in_order(self) -> "_Meetings":
        order = pieces.lexsort([self.time])
        return _Meetings(*(pieces.take(part, order) for part in self))


@dataclass(frozen=True)
class _Effects:
    """Each node's effects after each of its events, so that any time is one binary search."""

    meetings: _Meetings
    keys: np.ndarray  # Those that have events, ascending.
    lists: Lists  # For each of `keys`.
    rows: np.ndarray  # For each entry of `lists`, its row of `after`.
    after: np.ndarray
    before: "_Effects | None"  # What holds until a node's first event here.

    def of_keys(self, keys: np.ndarray, time: np.ndarray) -> np.ndarray:
        if self.before:
            out = self.before.of_keys(keys, time)
        else:
            out = np.zeros((len(keys), self.after.shape[1]), np.float32)
        if len(self.keys):
            groups = self.keys.searchsorted(keys)
            entries = self.lists.latest(groups, time)
            has_one = (entries >= 0) & (self.keys.take(groups, mode="clip") == keys)
            out[has_one] = self.after[self.rows[entries[has_one]]]
        return out

    def __call__(self, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        return self.of_keys(2 * nodes, time)


def _outcomes(events: EventStatistics, dataset: Dataset, edges: InEdges) -> np.ndarray:
    of_edge, edge_rows, of_source, source_rows = events.cells(dataset, edges)
    return np.hstack([of_edge[edge_rows], of_source[source_rows]])
