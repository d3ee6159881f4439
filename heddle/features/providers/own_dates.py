"""A node's own dates, as the time since each: a date of birth becomes an age."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from heddle.data.dataset import Dataset
from heddle.features.joins import Joins
from heddle.features.provider import ColumnRecord, Provider, Read
from heddle.features.providers.event_statistics import select_columns


@dataclass(frozen=True)
class OwnDates(Provider):
    kind = "own_dates"
    reads_edges = False

    node_type: str
    dates: tuple[str, ...]

    @classmethod
    def fit(cls, joins: Joins, node_type: str) -> list[Self]:
        dates = joins.dataset.features[joins.dataset.graph.node_types.index(node_type)].dates
        return [cls(joins.unit, node_type, dates.names)] if dates else []

    @property
    def columns(self) -> list[ColumnRecord]:
        return [
            ColumnRecord("time since", sources=(name,), centred=True, is_duration=True)
            for name in self.dates
        ]

    def open(self, dataset: Dataset) -> Read:
        columns = dataset.features[dataset.graph.node_types.index(self.node_type)].dates

        def read(nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
            dates, rows = select_columns(columns, self.dates, nodes)
            return (time[:, None] - dates[rows]) / self.unit

        return read
