"""The reader for tables that a `graph.yaml` describes."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from heddle.data.dataset import TRAIN, EdgeChoice, Labels, NodeTarget, RawGraph, RawNodes, SplitRule
from heddle.data.graph import Edges, Relation
from heddle.data.readers.base import PathSettings, Reader, ReaderSettings, ReadOptions
from heddle.data.splits import require_all_splits, time_split
from heddle.data.tables import features, labels, values
from heddle.data.tables.clock import Clock
from heddle.data.tables.edges import Pairs, by_relation, pair_up, read_end, read_weights
from heddle.data.tables.file_source import find_files
from heddle.data.tables.nodes import NodeTable, join_ids, read_node_ids
from heddle.data.tables.origin import Source, fold, same_table
from heddle.data.tables.parse import load_spec
from heddle.data.tables.sources import read_table
from heddle.data.tables.spec import (
    EdgeSpec,
    FeatureSpec,
    GraphSpec,
    PredictSpec,
    TimeSplit,
)
from heddle.data.tables.table import Table
from heddle.errors import HeddleError

WORDNET = Path(__file__).parents[2] / "datasets" / "wordnet" / "graph.yaml"


@dataclass
class TablesSettings(PathSettings):
    def open(self) -> Reader:
        return TablesReader(load_spec(self.location))


@dataclass
class WordnetSettings(ReaderSettings):
    def open(self) -> Reader:
        return TablesReader(load_spec(WORDNET))


class TablesReader(Reader):
    def __init__(self, spec: GraphSpec) -> None:
        self.spec = spec

    def inputs(self) -> tuple[Any, list[Path]] | None:
        if any(source.frame is not None for source in self.spec.sources):
            return None
        groups = [find_files(source) for source in self.spec.sources]
        vectors = [f.file for node in self.spec.nodes.values() for f in node.features if f.file]
        for path in vectors:
            if not path.is_file():
                raise HeddleError(f"{self.spec.origin}: there is no vector file {path}.")
        return [repr(self.spec), groups], [*(path for group in groups for path in group), *vectors]

    def read(self, options: ReadOptions) -> RawGraph:
        return _Import(self.spec, options).run()


class _Import:
    """One pass over the tables. Each file is read once, however many entries name it."""

    def __init__(self, spec: GraphSpec, options: ReadOptions) -> None:
        self.spec, self.options = spec, options
        self.predict = spec.predict if options.with_labels else None
        self.notes: list[str] = []
        self.clock = Clock()
        self.tables = {
            source: read_table(source, columns, self.notes)
            for source, columns in self._wanted_columns().items()
        }
        self.node_tables = {
            name: read_node_ids(name, node, self.tables[node.source], self.notes)
            for name, node in spec.nodes.items()
            if node.source
        }

    def run(self) -> RawGraph:
        ids, pairs = self._join()
        edges: dict[Relation, Edges] = {}
        symmetric: set[Relation] = set()
        target: NodeTarget | EdgeChoice | None = None
        for name, edge in self.spec.edges.items():
            table = self._edge_table(edge)
            by_row, found = self._edge_values(name, table)
            relations = by_relation(name, edge, table, pairs.pop(name), by_row)
            if self.predict and name in self.predict.edges:
                chosen = (*(target.relations if isinstance(target, EdgeChoice) else ()), *relations)
                columns = edge.src.columns[0], edge.dst.columns[0], edge.relation, edge.time
                target = EdgeChoice(chosen, self._rule(self.predict, edge.source), found, columns)
            if edges.keys() & relations.keys():
                raise HeddleError(f"{self.spec.origin}: edges.{name} repeats a relation's name.")
            edges |= relations
            symmetric.update(relations if edge.symmetric else ())
        times = {name: self._node_times(name, len(ids[name])) for name in self.spec.nodes}
        if self.predict and self.predict.node:
            target = self._target(self.predict, self.predict.node, len(ids[self.predict.node]))
        encoders: dict[str, Any] = {}
        nodes = {
            name: replace(self._nodes(name, ids[name], target, encoders), time=times[name])
            for name in self.spec.nodes
        }
        notes = tuple(dict.fromkeys(self.notes))
        return RawGraph(nodes, edges, target, frozenset(symmetric), encoders=encoders, notes=notes)

    def _wanted_columns(self) -> dict[Source, list[str]]:
        wanted: dict[Source, list[str]] = defaultdict(list)
        for name, node in self.spec.nodes.items():
            if node.source:
                wanted[node.source] += [node.id, *(f.column for f in node.features if not f.file)]
                wanted[node.source] += filter(None, [node.time])
                if self.predict and self.predict.node == name:
                    wanted[node.source] += filter(
                        None, [self.predict.column, self.predict.split_column(node.source)]
                    )
        for name, edge in self.spec.edges.items():
            columns = *edge.src.columns, *edge.dst.columns, edge.relation, edge.time, edge.weight
            wanted[edge.source] += filter(None, columns)
            if self.predict and name in self.predict.edges:
                wanted[edge.source] += filter(
                    None, [self.predict.column, self.predict.split_column(edge.source)]
                )
        return wanted

    def _edge_table(self, edge: EdgeSpec) -> Table:
        """A row that a node table dropped as a repeat gives no foreign keys either."""
        table = self.tables[edge.source]
        for end in (edge.src, edge.dst):
            node = self.spec.nodes[end.type]
            if node.source and same_table(node.source, edge.source):
                kept = self.node_tables[end.type].table.positions
                owns_rows = self._is_row_of(node.source, end.type)
                if kept is not None and owns_rows and [*map(fold, end.columns)] == [fold(node.id)]:
                    return table.take(kept)
        return table

    def _is_row_of(self, source: Source, node_type: str) -> bool:
        """Whether the file's rows are nodes of this type: of its types, it has the most ids."""
        sharing = [
            name for name, node in self.spec.nodes.items()
            if node.source and same_table(node.source, source)
        ]  # fmt: skip
        return node_type == max(sharing, key=lambda name: len(self.node_tables[name].ids))

    def _join(self) -> tuple[dict[str, pa.Array], dict[str, Pairs]]:
        edges = self.spec.edges
        tables = {name: self._edge_table(edge) for name, edge in edges.items()}
        ends = {
            (name, side): read_end(tables[name], end)
            for name, edge in edges.items()
            for side, end in enumerate((edge.src, edge.dst))
        }
        ids: dict[str, pa.Array] = {}
        positions: dict[tuple[str, int], np.ndarray] = {}
        for node_type in self.spec.nodes:
            keys = [key for key, end in ends.items() if end.spec.type == node_type]
            listed: NodeTable | None = self.node_tables.get(node_type)
            known = listed.ids if listed else pa.array([], values.TEXT)
            extend = [not listed or edges[name].dangling == "add" for name, _ in keys]
            ids[node_type], found = join_ids(known, [ends[key].ids for key in keys], extend)
            positions |= dict(zip(keys, found, strict=True))
            if listed and (added := len(ids[node_type]) - len(known)):
                self.notes.append(f"Added {added:,} {node_type} nodes that only edges name.")
        pairs = {}
        for name, edge in edges.items():
            both = [(ends[name, side], positions[name, side]) for side in (0, 1)]
            pairs[name] = pair_up(name, edge, tables[name], both, self.notes)
            if dropped := len(self.tables[edge.source]) - len(tables[name]):
                self.notes.append(f"edges.{name}: the {dropped:,} dropped rows give no edges.")
        return ids, pairs

    def _edge_values(self, name: str, table: Table) -> tuple[dict[str, np.ndarray], Labels | None]:
        """Each row's time, weight, label and split, and the kind of the labels."""
        edge, found = self.spec.edges[name], None
        by_row: dict[str, np.ndarray] = {}
        if edge.time:
            by_row["time"] = self.clock.read(table, edge.time)
        if edge.weight:
            by_row["weight"] = read_weights(table, edge.weight)
        if self.predict and name in self.predict.edges:
            usable = np.ones(len(table), bool)
            if self.predict.column and self.options.task != "link_prediction":
                found, usable = self._labels(table, self.predict)
                by_row["label"] = found.values.numpy()
            by_row["split"] = usable * np.int8(TRAIN)  # Until a rule splits the usable rows.
            if column := self.predict.split_column(table.source):
                by_row["split"] = labels.split_by_column(table, column, usable, self.notes)
        return by_row, found

    def _labels(self, table: Table, spec: PredictSpec) -> tuple[Labels, np.ndarray]:
        return labels.read_labels(table, spec, self.options.implied_label_type, self.notes)

    def _rule(self, predict: PredictSpec, source: Source) -> SplitRule:
        if not isinstance(split := predict.split, TimeSplit):
            return SplitRule("given" if predict.split_column(source) else split or "auto")
        valid, test = (
            self.clock.moment(text) if text else None for text in (split.valid, split.test)
        )
        return SplitRule(split.by, bool(split.per), valid, test)

    def _node_times(self, name: str, count: int) -> torch.Tensor | None:
        """A node that only edges name has always existed."""
        if (column := self.spec.nodes[name].time) is None:
            return None
        time = self.clock.read(self.node_tables[name].table, column)
        return torch.from_numpy(np.pad(time, (0, count - len(time)), constant_values=-np.inf))

    def _target(self, predict: PredictSpec, node_type: str, count: int) -> NodeTarget:
        assert predict.column is not None
        table, time = self.node_tables[node_type].table, self.spec.nodes[node_type].time
        found, labelled = self._labels(table, predict)
        if column := predict.split_column(table.source):
            split = labels.split_by_column(table, column, labelled, self.notes)
        elif time and isinstance(predict.split, TimeSplit):
            split = np.zeros(len(table), np.int8)
            split[labelled] = time_split(
                self.clock.read(table, time)[labelled], self._rule(predict, table.source)
            )
            require_all_splits(split, f"{node_type} nodes by time")
        else:
            seed = self.options.split_seed
            split = labels.split_at_random(table, predict.column, found, labelled, seed)
            if time:
                self.notes.append(
                    "A random split trains on later labels than it tests on. "
                    "`split: {by: time}` measures the model as it will be used."
                )
        padded: Labels = replace(found, values=_padded(found.values, count))
        return NodeTarget(node_type, padded, _padded(torch.from_numpy(split), count))

    def _nodes(
        self,
        name: str,
        ids: pa.Array,
        target: NodeTarget | EdgeChoice | None,
        encoders: dict[str, Any],
    ) -> RawNodes:
        node = self.spec.nodes[name]
        specs, encoders[name] = self._encoders(name)
        dense = tokens = None
        if specs:
            table = self.node_tables[name].table
            fit_rows = np.ones(len(table), bool)
            if isinstance(target, NodeTarget) and target.node_type == name:
                fit_rows = target.split[: len(table)].numpy() == TRAIN
            columns = [
                features.Column(table, spec, fit_rows, state, self.notes)
                for spec, state in zip(specs, encoders[name], strict=True)
            ]
            dense, tokens = features.encode(columns, len(ids))
        return RawNodes(
            len(ids), ids, dense, tokens, node.embedding_min_degree(False), node.degrees
        )

    def _encoders(self, name: str) -> tuple[list[FeatureSpec], list[dict[str, Any]]]:
        """A type's features with their states: new ones, or a trained model's, found by name."""
        specs = sorted(self.spec.nodes[name].features, key=lambda spec: fold(spec.column))
        if self.options.encoders is None:
            return specs, [{"column": spec.column, "type": spec.type} for spec in specs]
        by_name = {(fold(spec.column), spec.type): spec for spec in specs}
        states, chosen = self.options.encoders.get(name, []), []
        for state in states:
            if (spec := by_name.pop((fold(state["column"]), state["type"]), None)) is None:
                raise HeddleError(
                    f"{self.spec.origin}: nodes.{name}.features lacks `{state['column']}: "
                    f"{state['type']}`, which the model was trained on. Add it."
                )
            chosen.append(spec)
        for spec in by_name.values():
            self.notes.append(f"The model was not trained on {name}.{spec.column}, and ignores it.")
        return chosen, states


def _padded(rows: torch.Tensor, count: int) -> torch.Tensor:
    """With zeros for the nodes that only edges name."""
    return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])
