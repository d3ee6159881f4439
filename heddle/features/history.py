"""A seed's history: the columns of all its providers side by side, as of its time.

A mean over sampled neighbours cannot count, so a timed model gets these beside its messages. They
are computed on the host, where the seeds come from, whatever the placement.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.batch import SeedHistory
from heddle.data.dataset import Dataset
from heddle.data.graph import Relation
from heddle.data.overlay import Overlay
from heddle.features.provider import ColumnRecord, Provider, Read, registered, restore_provider


@dataclass(frozen=True)
class HistoryLayout:
    """The fitted providers of each node type. It is stored with the model."""

    unit: float
    providers: tuple[tuple[Provider, ...], ...]

    @staticmethod
    def fit(
        dataset: Dataset, seed_types: Collection[str], unit: float, with_edges: bool = True
    ) -> "HistoryLayout":
        kinds = [kind for kind in registered() if with_edges or not kind.reads_edges]
        by_type = (
            tuple(p for kind in kinds if name in seed_types for p in kind.fit(dataset, name, unit))
            for name in dataset.graph.node_types
        )
        return HistoryLayout(unit, tuple(by_type))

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
        paths = (column.path for of_type in self.columns for column in of_type)
        return list(dict.fromkeys(relation for path in paths for relation in path))


@dataclass(frozen=True)
class History:
    """A layout's providers, open on one data set."""

    layout: HistoryLayout
    reads: list[list[Read]]  # As `layout.providers`.
    type_starts: Sequence[int]

    @staticmethod
    def open(dataset: Dataset, layout: HistoryLayout) -> "History":
        reads = [[provider.open(dataset) for provider in of_type] for of_type in layout.providers]
        return History(layout, reads, dataset.graph.type_starts)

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
        parts = [read(nodes, time) for read in self.reads[node_type]]
        return np.concatenate(parts, axis=1, dtype=np.float32, casting="unsafe")

    def __call__(self, seeds: Tensor, time: Tensor) -> SeedHistory:
        nodes, now, starts = seeds.numpy().astype(np.int64), time.numpy(), self.type_starts
        types = np.searchsorted(starts, nodes, side="right") - 1
        groups = [np.flatnonzero(types == number) for number in range(len(starts) - 1)]
        by_type = tuple(
            torch.from_numpy(self.of_type(number, nodes[rows] - starts[number], now[rows]))
            for number, rows in enumerate(groups)
        )
        return SeedHistory(by_type, torch.from_numpy(np.concatenate(groups).argsort()))
