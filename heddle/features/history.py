"""A seed's history: the columns of all its providers side by side, as of its time.

A mean over sampled neighbours cannot count, so a timed model gets these beside its messages. They
are computed on the host, where the seeds come from, whatever the placement.
"""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.batch import SeedHistory
from heddle.data.dataset import Dataset
from heddle.data.graph import Relation
from heddle.data.overlay import Overlay
from heddle.features.joins import Joins
from heddle.features.provider import ColumnRecord, Provider, Read, registered, restore_provider
from heddle.ops.cpu.memo import number_pairs

FEW_ROWS = 64


@dataclass(frozen=True)
class HistoryLayout:
    """The fitted providers of each node type. It is stored with the model."""

    unit: float
    providers: tuple[tuple[Provider, ...], ...]

    @staticmethod
    def fit(joins: Joins, seed_types: Collection[str], with_edges: bool = True) -> "HistoryLayout":
        """With every column that the providers offer."""
        kinds = [kind for kind in registered() if with_edges or not kind.reads_edges]
        by_type = (
            tuple(p for kind in kinds if name in seed_types for p in kind.fit(joins, name))
            for name in joins.dataset.graph.node_types
        )
        return HistoryLayout(joins.unit, tuple(by_type))

    def describe(self) -> dict[str, Any]:
        by_type = [[provider.describe() for provider in of_type] for of_type in self.providers]
        return {"unit": self.unit, "providers": by_type}

    @staticmethod
    def restore(stored: dict[str, Any]) -> "HistoryLayout":
        by_type = (tuple(map(restore_provider, of_type)) for of_type in stored["providers"])
        return HistoryLayout(float(stored["unit"]), tuple(by_type))

    @cached_property
    def columns(self) -> list[list[ColumnRecord]]:
        """For each node type."""
        return [[column for p in of_type for column in p.columns] for of_type in self.providers]

    @cached_property
    def relations(self) -> list[Relation]:
        """Those whose edges any column reads."""
        providers = (provider for of_type in self.providers for provider in of_type)
        return list(dict.fromkeys(r for provider in providers for r in provider.relations))

    def of_pairs(self, src: int, dst: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """What the running effects of two ends predict together, from the rows of both. Trees
        need this, since they cannot add two columns."""
        ours, theirs = (
            {
                (min(c.path[0], c.path[0].flipped()), c.sources, c.statistic): at
                for at, c in enumerate(self.columns[node_type])
                if c.pair_sign
            }
            for node_type in (src, dst)
        )
        a, b = ([places[key] for key in ours if key in theirs] for places in (ours, theirs))
        signs = np.array([self.columns[src][at].pair_sign for at in a], np.float32)
        return first[:, a] + signs * second[:, b]


class _Memo:
    """The rows that one node type has had computed, up to `most` of them."""

    def __init__(self, most: int, width: int) -> None:
        self.rows, self.count = np.empty((most, width), np.float32), 0
        self.table, self.lock = np.zeros((2 << most.bit_length(), 3), np.int64), threading.Lock()

    def __call__(self, nodes: np.ndarray, time: np.ndarray, compute: Read) -> np.ndarray:
        nodes, time = np.array(nodes, np.int64), np.array(time, np.float64)
        with self.lock:
            places = number_pairs(
                self.table, nodes, time.view(np.int64), self.count, len(self.rows)
            )
            if not len(missing := np.flatnonzero((places < 0) | (places >= self.count))):
                return self.rows[places]
            found, is_kept = compute(nodes[missing], time[missing]), places[missing] >= 0
            self.rows[places[missing[is_kept]]] = found[is_kept]
            self.count = max(self.count, int(places.max()) + 1)
            out = self.rows[places]
        out[missing] = found
        return out


@dataclass(frozen=True)
class History:
    """A layout's providers, open on one data set."""

    layout: HistoryLayout
    reads: list[list[Read]]  # As `layout.providers`.
    type_starts: Sequence[int]
    memos: Sequence[_Memo] = ()  # For each node type, or none.

    @staticmethod
    def open(dataset: Dataset, layout: HistoryLayout) -> "History":
        reads = [[provider.open(dataset) for provider in of_type] for of_type in layout.providers]
        return History(layout, reads, dataset.graph.type_starts)

    def remembering(self, rows: int, limit: int) -> "History":
        """It computes a node's row for a time only once, since no step changes it. It keeps up to
        `rows` of each type, in about `limit` bytes."""
        widths = list(map(len, self.layout.columns))
        most = max(1, min(rows, limit // max(1, sum(4 * width + 96 for width in widths if width))))
        return replace(self, memos=[_Memo(most if width else 1, width) for width in widths])

    def with_new_rows(self, overlay: Overlay) -> "History":
        reads = [
            [provider.reopen(read, overlay) for provider, read in zip(*of_type, strict=True)]
            for of_type in zip(self.layout.providers, self.reads, strict=True)
        ]
        return History(self.layout, reads, overlay.graph.type_starts)

    def of_type(self, node_type: int, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        """float32 `[nodes, columns]`, for ids within one type."""
        if not (len(nodes) and self.reads[node_type]):
            return np.empty((len(nodes), len(self.layout.columns[node_type])), np.float32)

        def compute(nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
            parts = [read(nodes, time) for read in self.reads[node_type]]
            return np.concatenate(parts, axis=1, dtype=np.float32, casting="unsafe")

        if self.memos:
            return self.memos[node_type](nodes, time, compute)
        if len(nodes) > FEW_ROWS:
            return compute(nodes, time)
        asked, (before, rows) = (nodes.tolist(), time.tolist()), self._last[node_type]
        if asked != before:
            self._last[node_type] = asked, (rows := compute(nodes, time))
        return rows.copy()

    @cached_property
    def _last(self) -> list[tuple[Any, Any]]:
        """Each type's last small question and its rows, which the GNN and the trees both ask."""
        return [(None, None)] * len(self.reads)

    def __call__(self, seeds: Tensor, time: Tensor) -> SeedHistory:
        nodes, now, starts = seeds.numpy().astype(np.int64), time.numpy(), self.type_starts
        types = np.array(starts).searchsorted(nodes, "right") - 1
        groups = [(types == number).nonzero()[0] for number in range(len(starts) - 1)]
        by_type = tuple(
            torch.from_numpy(self.of_type(number, nodes[rows] - starts[number], now[rows]))
            for number, rows in enumerate(groups)
        )
        return SeedHistory(by_type, torch.from_numpy(np.concatenate(groups).argsort()))
