"""From what the search found to reasons that the user can read."""

import math
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from heddle.data.dataset import TRAIN, Dataset
from heddle.data.known_labels import MOST_DEVIATIONS, MOST_LABELS
from heddle.data.overlay import node_features
from heddle.features.durations import duration_text
from heddle.features.inputs import NamedInput
from heddle.features.names import HistoryNames
from heddle.ingest.cells.clock import Clock
from heddle.predict.explain.cells import Cells, beyond, date_text, rounded, worked_back
from heddle.predict.explain.changes import (
    LABEL,
    PAIR,
    Cut,
    EdgeCell,
    NodeCell,
    PairCell,
    Statistics,
    Swap,
)
from heddle.predict.explain.inputs import Inputs
from heddle.predict.explain.reasons import NamedEdge, Node, Reason
from heddle.predict.explain.search import Trial
from heddle.tasks.base import Case
from heddle.tasks.labelled import LabelledTask

SHORT_TYPES = ("numeric", "category")  # The columns that an edge's `value` lists.


def node_named(dataset: Dataset, node: int) -> Node:
    node_type = dataset.graph.node_types[dataset.graph.type_of(node)]
    return Node(node_type, dataset.ids_at(torch.tensor([node]))[0].as_py())


def link_named(dataset: Dataset, src: int, relation: int, dst: int) -> NamedEdge:
    """From an edge as `Graph.edge_list` numbers it, which may be a reverse."""
    found = dataset.graph.relations[relation]
    src, dst = (dst, src) if found.reverse else (src, dst)
    return NamedEdge(node_named(dataset, src), found.name, node_named(dataset, dst))


def time_named(dataset: Dataset, time: float | None) -> str | None:
    if time is None or not math.isfinite(time):
        return None
    return date_text(time) if _is_calendar(dataset) else f"{time:.15g}"


def _is_calendar(dataset: Dataset) -> bool:
    return Clock(dataset.readings.get("clock")).is_calendar


class Namer:
    def __init__(self, inputs: Inputs, cells: Cells) -> None:
        self.inputs, self.cells = inputs, cells
        self.case, self.view, self.dataset = inputs.case, inputs.view, inputs.dataset

    def __call__(self, trial: Trial) -> Reason:
        change, route = trial.change, tuple(map(self._link, trial.route))
        if isinstance(change, Cut | Swap):
            link, value = self._link(trial.edge), self._about(trial.edge)
            reason = Reason("edge", trial.effect, *link, value=value, route=(*route, link))
            other = link.dst if self.view.edges.src[trial.edge] == trial.node else link.src
            return replace(reason, typical=other.type) if isinstance(change, Swap) else reason
        if isinstance(change, Statistics):
            reason = self._statistic(change.of, trial.leading, trial.effect)
            if change.typical is None or np.isnan(usual := change.typical[trial.leading]):
                return reason
            return replace(reason, usual=self._number(change.of, trial.leading, float(usual)))
        if isinstance(change, NodeCell):
            node = self.view.nodes[change.node]
            reason = Reason("feature", trial.effect, node_named(self.dataset, node), route=route)
            reason = replace(reason, age=self._age(int(node), change.column))
            value = self._node_cell(int(node), change.column)
        elif isinstance(change, EdgeCell):
            link, value = self._link(change.edge), self._edge_cell(change.edge, change.column)
            reason = Reason("feature", trial.effect, *link, route=(*route, link))
        else:
            assert isinstance(change, PairCell) and self.case.inputs is not None
            src, relation, dst = self._pair()
            # Where a column names each edge's relation, that may be the label.
            reason = Reason("feature", trial.effect, src, relation.partition(":")[0], dst)
            value = worked_back(self.case.inputs, 0, change.column)
        return replace(reason, column=change.column.name, value=value, words=trial.words)

    def _pair(self) -> NamedEdge:
        src, dst = self.case.seeds.tolist()
        return link_named(self.dataset, src, self.case.relation or 0, dst)

    def _link(self, edge: int) -> NamedEdge:
        nodes, edges = self.view.nodes, self.view.edges
        src, dst = nodes[edges.src[edge]], nodes[edges.dst[edge]]
        return link_named(self.dataset, src, edges.relation[edge], dst)

    def _node_cell(self, node: int, column: NamedInput) -> str | None:
        if column.state.get("type") == LABEL:
            return _labels_text(self.case, node)
        number, named = self.dataset.graph.type_of(node), node_named(self.dataset, node)
        features = node_features(self.dataset, number, np.array([node]))
        return self.cells.value(f"nodes.{named.type}", named.id, features, 0, column)

    def _age(self, node: int, column: NamedInput) -> str | None:
        """Of a date that the model reads by its age."""
        if not column.dates or self.case.time is None:
            return None
        dates = node_features(
            self.dataset, self.dataset.graph.type_of(node), np.array([node])
        ).dates
        assert dates is not None
        if not math.isfinite(age := self.case.time - float(dates.values[0, column.dates[0]])):
            return None
        return f"{duration_text(abs(age), True)} {'earlier' if age >= 0 else 'later'}"

    def _edge_cell(self, edge: int, column: NamedInput) -> str | None:
        table, row = self.inputs.table_of(edge)
        assert table is not None
        return self.cells.value(table.entry, None, table.features, row, column)

    def _about(self, edge: int) -> str | None:
        """Its time and short cells, which tell it from other edges between the same nodes."""
        known = time_named(self.dataset, self.view.edges.time[edge])
        parts = [known and known.removesuffix(" 23:59:59")]  # A row dated by day is known then.
        for column in self.inputs.of_edge(edge):
            if column.state.get("type") in SHORT_TYPES and (cell := self._edge_cell(edge, column)):
                parts.append(f"{column.name}={cell}")
        return ", ".join(filter(None, parts)) or None

    def _number(self, of: int, position: int, number: float) -> str:
        columns, _, unit = self.inputs.histories[of]
        if columns[position].is_duration:
            return HistoryNames(self.dataset, unit).duration(number)
        return f"{number:.6g}" if abs(number) < 1e5 else f"{number:.0f}"

    def _statistic(self, of: int, position: int, effect: float) -> Reason:
        columns, values, unit = self.inputs.histories[of]
        column, value = columns[position], self._number(of, position, float(values[position]))
        names = HistoryNames(self.dataset, unit)
        if of == PAIR:
            name = column.name_with(names.duration)
            return Reason("feature", effect, *self._pair(), name, value, is_history=True)
        node, name = node_named(self.dataset, int(self.case.seeds[of])), names.title(column)
        if not column.path:
            return Reason("feature", effect, node, column=name, value=value)
        relation = column.path[-1].name
        return Reason("feature", effect, node, relation, None, name, value, is_history=True)


def _labels_text(case: Case, node: int) -> str:
    """The training labels of a node that the prediction reads, the latest last."""
    table, task = case.embed.pipeline.label_table, cast(LabelledTask, case.task)
    assert task.stored is not None
    rows = torch.arange(*table.ptr[node - table.start :][:2].tolist())
    if table.times is not None and case.time is not None:
        rows = rows[table.times[table.keys[rows] % len(table.times)] <= case.time]
    head, bags, items = task.labels, table.tokens, table.items[rows[-MOST_LABELS:]].tolist()
    if head.classes:
        found = (bags.tokens[bags.ptr[item] : bags.ptr[item + 1]].tolist() for item in items)
        names = ([head.classes[at] for at in bag if at < len(head.classes)] for bag in found)
        return ", ".join(map("|".join, names))
    mean, deviation = float(head.offset), float(head.scale)
    if task.stored.labels is not None:  # A forecast's head is centred on the median.
        trained = task.stored.labels[task.stored.split == TRAIN]
        mean, deviation = float(trained.mean()), float(trained.std(correction=0)) or 1.0
    error = deviation * torch.finfo(bags.weights.dtype).eps
    return ", ".join(
        rounded(mean + deviation * scaled, error) + beyond(scaled, MOST_DEVIATIONS)
        for scaled in bags.weights[bags.ptr[items]].tolist()
    )
