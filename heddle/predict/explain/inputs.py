"""The columns that one prediction reads: those of the user's tables, and those of its history."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from heddle.data.dataset import EdgeTable
from heddle.features.inputs import NamedInput, column_groups, edge_inputs, node_inputs, pair_inputs
from heddle.features.provider import ColumnRecord
from heddle.predict.explain.changes import LABEL, PAIR, Statistics
from heddle.predict.explain.pair_features import pair_variants
from heddle.predict.explain.view import View
from heddle.tasks.base import Case

MAX_UNNAMED = 32  # Up to this width, each value of features without names is a column.


class HistoryRow(NamedTuple):
    columns: list[ColumnRecord]
    values: np.ndarray
    unit: float  # Of the windows, and of a time since something.


class Inputs:
    def __init__(self, case: Case, view: View) -> None:
        self.case, self.view, self.dataset = case, view, case.dataset
        self._columns: dict[int | str, list[NamedInput]] = {}

    def table_of(self, edge: int) -> tuple[EdgeTable | None, int]:
        """And the edge's row in it."""
        row = int(self.view.rows[self.view.edges.row[edge]])
        tables = (t for t in self.dataset.edge_tables if 0 <= row - t.start < t.count)
        table = next(tables, None)
        return table, row - (table.start if table else 0)

    def of_node(self, node: int) -> list[NamedInput]:
        graph = self.dataset.graph
        number = graph.type_of(self.view.nodes[node])
        if number not in self._columns:
            found = node_inputs(self.dataset, graph.node_types[number], with_degrees=True)
            found = self._columns[number] = _one_by_one(found)
            known = self.case.embed.pipeline.known
            if known and known.node_type == number:
                label = self.dataset.readings.get("question", {}).get("label") or LABEL
                found.append(NamedInput(label, state={"type": LABEL}))
        return self._columns[number]

    def of_edge(self, edge: int) -> list[NamedInput]:
        table = self.table_of(edge)[0]
        if table and table.name not in self._columns:
            self._columns[table.name] = _one_by_one(edge_inputs(self.dataset, table))
        return self._columns[table.name] if table else []

    def of_pair(self) -> list[NamedInput]:
        features = self.case.inputs
        return _one_by_one(pair_inputs(self.dataset, features)) if features else []

    @cached_property
    def histories(self) -> dict[int, HistoryRow]:
        """By `Statistics.of`."""
        case, found = self.case, {}
        time = np.array([case.time], np.float64)
        if history := case.embed.pipeline.history:
            for place, seed in enumerate(case.seeds.tolist()):
                number = self.dataset.graph.type_of(seed)
                node = np.array([seed - self.dataset.graph.type_starts[number]])
                row = history.of_type(number, node, time)[0]
                found[place] = HistoryRow(history.layout.columns[number], row, history.layout.unit)
        if pairs := case.task.pair_history:
            past = pairs.between(case.seeds[:1], case.seeds[1:], torch.from_numpy(time))
            for row in past.statistics.numpy():
                found[PAIR] = HistoryRow(pairs.head.provider.columns, row, pairs.head.provider.unit)
        if reader := case.task.pair_reader:
            (row,) = pair_variants(case, self.view, [()])
            found[PAIR] = HistoryRow(reader.provider.columns, row, reader.provider.unit)
        return found

    def statistics(self) -> list[Statistics]:
        """In groups, except that each length of time is a reason of its own."""
        return [
            Statistics(place, tuple(positions))
            for place, (columns, *_) in self.histories.items()
            for group in column_groups(columns)
            for positions in ([[at] for at in group] if columns[group[0]].is_duration else [group])
        ]


def _one_by_one(columns: list[NamedInput]) -> list[NamedInput]:
    """Splits up features that have no names, if they are few."""
    found = []
    for column in columns:
        is_whole = column.state or column.tokens or len(column.dense) > MAX_UNNAMED
        found += [column] if is_whole else column.each_value()
    return found
