"""A parent's history, as of the example: the earlier delays at a flight's airport."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from heddle.data.dataset import Dataset
from heddle.data.graph import Relation
from heddle.data.overlay import Overlay
from heddle.features.joins import Joins, Parents, Path, is_late, parents_of, same_rows
from heddle.features.provider import ColumnRecord, Derived, Provider, Read
from heddle.features.providers.event_statistics import EventStatistics
from heddle.features.providers.own_dates import OwnDates
from heddle.features.providers.running_effects import RunningEffects

Step = Callable[[np.ndarray, np.ndarray], np.ndarray]  # As `Parents`.


@dataclass(frozen=True)
class ParentHistory(Derived):
    """The columns of another provider, for the node that the latest edges along `path` come from.

    That is a parent, a parent's parent, or the parent of the latest child, such as the team of a
    driver's last race. The parent's own list is read, so a hub costs no more than any node.
    """

    kind = "parent_history"

    path: tuple[Relation, ...]
    of_many: tuple[bool, ...]  # For each step, whether it takes the latest of many edges.

    @classmethod
    def fit(cls, joins: Joins, node_type: str) -> list[Self]:
        firsts = [r for r in joins.into(node_type) if not is_late(r)]
        firsts = [r for r in firsts if joins.is_key(r) or joins.is_timed(r)]
        paths: list[Path] = [(relation,) for relation in firsts]
        paths += [(key, r) for r in firsts for key in joins.keys(r.src) if not same_rows(key, r)]
        return [
            cls(joins.unit, provider, path, tuple(not joins.is_key(r) for r in path))
            for path in paths
            for provider in _of_parent(joins, path)
        ]

    @property
    def columns(self) -> list[ColumnRecord]:
        return [
            replace(column, path=column.path + self.path, parents=self.of_many, pair_sign=0)
            for column in self.of.columns
        ]

    @property
    def relations(self) -> tuple[Relation, ...]:
        return tuple(dict.fromkeys(self.of.relations + self.path))

    @property
    def is_local(self) -> bool:
        return self.of.is_local

    def only(self, positions: Sequence[int]) -> Self:
        return replace(self, of=self.of.only(positions))

    def open(self, dataset: Dataset) -> Read:
        return _OfParent([Parents(dataset, r) for r in self.path], self.of.open(dataset))

    def read_once(self, dataset: Dataset, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        return self._on_demand(dataset, partial(self.of.read_once, dataset))(nodes, time)

    def reopen(self, read: "_OfParent", overlay: Overlay) -> Read:
        return self._on_demand(overlay, self.of.reopen(read.of_parent, overlay))

    def _on_demand(self, dataset: Dataset, of_parent: Read) -> Read:
        return _OfParent([partial(parents_of, dataset, r) for r in self.path], of_parent)


@dataclass(frozen=True)
class _OfParent:
    steps: Sequence[Step]
    of_parent: Read

    def __call__(self, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        for step in reversed(self.steps):
            nodes = step(nodes, time)
        if not len(rows := np.flatnonzero(nodes >= 0)) < len(nodes):
            return self.of_parent(nodes, time)
        found = self.of_parent(nodes[rows], time[rows])
        out = np.full((len(nodes), found.shape[1]), np.nan, np.float32)
        out[rows] = found
        return out


def _of_parent(joins: Joins, path: Path) -> list[Provider]:
    """Only a node's own parents have their joins followed too."""
    parent, is_own = path[0].src, len(path) == 1 and joins.is_key(path[0])
    lists = [r for r in joins.timed(parent) if not joins.is_key(r)]
    return [
        *(EventStatistics.along(joins, (relation,)) for relation in lists),
        *(EventStatistics.joined(joins, parent, 2) if is_own else ()),
        *RunningEffects.fit(joins, parent),
        *(OwnDates.fit(joins, parent) if joins.is_key(path[0]) else ()),
    ]
