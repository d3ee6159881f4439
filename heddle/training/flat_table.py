"""Examples as one flat table, which is what a person without a GNN would learn from."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Columns, Dataset, Examples, Features
from heddle.data.graph import Graph
from heddle.engine.pipeline import Pipeline
from heddle.features.history import History, HistoryLayout
from heddle.features.history_columns import MAX_HISTORY_COLUMNS
from heddle.features.inputs import NamedInput, PathNames, edge_inputs, example_inputs, node_inputs
from heddle.features.joins import Joins
from heddle.features.names import HistoryNames
from heddle.features.providers.event_statistics import timed_relations
from heddle.ops.segments import segment_ids, select_segments
from heddle.tasks.edges import just_before
from heddle.training.setup import unit_of_time

MAX_PLAIN = 64  # A column of more fixed values than this is wide.
MAX_VECTOR = 2048
MAX_DEGREES = 128
MAX_EVENTS = 50_000_000  # For a history that only the baselines would use.
ROWS_AT_ONCE = 8192


@dataclass
class FlatTable:
    """Each column has a value for every chosen example, with NaN where there is none."""

    plain: dict[str, np.ndarray] = field(default_factory=dict)
    # Those of its columns that are matrices: text, tags, large categories and long vectors.
    wide: dict[str, Any] = field(default_factory=dict)
    history: dict[str, np.ndarray] = field(default_factory=dict)  # With the degrees.
    timed: bool = False  # Whether `history` holds more than degrees.
    notes: list[str] = field(default_factory=list)


def flat_table(pipeline: Pipeline, examples: Examples, rows: Tensor) -> FlatTable:
    """Nothing in it is later than its example, and no edge counts itself."""
    dataset, table, ends = pipeline.dataset, FlatTable(), examples.nodes[:, rows]
    graph, time = dataset.graph, _as_of(dataset, examples, rows)
    types = examples.node_types[:2]
    history, names = _history(pipeline, types, table.notes), PathNames(graph)
    if pipeline.model.needs.one_hot_rows:
        table.notes.append("With one-hot input, the baselines get no node's columns either.")
    for end, (name, nodes) in enumerate(zip(types, ends, strict=True)):
        number, local = graph.node_types.index(name), nodes - graph.start_of(name)
        prefix = ""
        if examples.relations:
            prefix = f"{name if types[0] != types[1] else ('source', 'destination')[end]} "
        _add_cells(table, prefix, dataset.features[number], node_inputs(dataset, name), local, time)
        columns = _degrees(graph, names, examples, name, nodes, ends[end - 1])
        if history:
            past = _past(history, dataset, number, local.numpy(), time, bool(examples.relations))
            table.timed |= bool(past)
            which = f"the {prefix}".strip() if prefix else f"this {name}"
            table.history |= {key.replace(f"this {name}", which): v for key, v in past.items()}
        table.history |= {prefix + key: values for key, values in columns.items()}
    if examples.inputs:
        input_rows = examples.input_rows_of(rows)
        _add_cells(table, "", examples.inputs, example_inputs(dataset), input_rows, time)
    return table


def _as_of(dataset: Dataset, examples: Examples, rows: Tensor) -> np.ndarray:
    if examples.time is None:
        return np.full(len(rows), dataset.last_time or 0.0)
    if examples.relations and dataset.graph.time is not None and len(dataset.graph.time):
        # The graph ends where the held-out edges begin, so later windows would all be empty.
        return just_before(examples.time[rows]).clamp(max=dataset.graph.time.max()).numpy()
    return examples.time[rows].numpy()


def _add_cells(
    table: FlatTable,
    prefix: str,
    features: Features,
    inputs: list[NamedInput],
    rows: Tensor,
    time: np.ndarray,
) -> None:
    from scipy import sparse

    for column in inputs:
        name, dense = prefix + column.name, column.dense
        if column.dates and features.dates:
            dates = features.dates.values[rows, column.dates[0]].numpy()
            table.plain[f"{prefix}time since {column.name}"] = _finite(time - dates)
        if dense and features.dense is not None:
            if len(dense) > MAX_VECTOR:
                table.notes.append(f"The baselines read the first {MAX_VECTOR:,} values of {name}.")
            stop = min(dense.stop, dense.start + MAX_VECTOR)
            values = features.dense[:, dense.start : stop][rows].float().numpy()
            if len(dense) > MAX_PLAIN:
                is_sparse = np.count_nonzero(values) < values.size / 10
                table.wide[name] = sparse.csr_array(values) if is_sparse else values
                continue
            if column.categories:
                table.plain[name] = values.argmax(1).astype(np.float32)
            names = (prefix + value.name for value in column.each_value())
            table.plain |= zip(names, values.T, strict=True)
        if column.tokens and (bags := features.tokens):
            entries, ptr = select_segments(bags.ptr, rows)
            parts = bags.weights[entries].numpy(), bags.tokens[entries].numpy(), ptr.numpy()
            matrix = sparse.csr_array(parts, shape=(len(rows), bags.vocabulary_size))
            tokens = matrix[:, column.tokens.start : column.tokens.stop]
            table.wide[f"{name} (tokens)" if dense else name] = tokens


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def _degrees(
    graph: Graph,
    names: PathNames,
    examples: Examples,
    node_type: str,
    nodes: Tensor,
    others: Tensor,
) -> dict[str, np.ndarray]:
    """Under each relation without times. `others` are the other ends of labelled edges."""
    timed = set(timed_relations(graph, node_type))
    numbers = [n for n, r in enumerate(graph.relations) if r.dst == node_type and r not in timed]
    numbers = sorted(numbers, key=lambda number: -graph.edge_counts[number])[:MAX_DEGREES]
    place = torch.full((len(graph.relations),), len(numbers))
    place[numbers] = torch.arange(len(numbers))
    runs, ptr = select_segments(graph.run_ptr, nodes)
    degrees = torch.zeros(len(numbers) + 1, len(nodes))
    lengths = graph.edge_ptr[runs + 1] - graph.edge_ptr[runs]
    degrees[place[graph.run_relation[runs]], segment_ids(ptr, len(runs))] = lengths.float()
    columns = {}
    for number, degree in zip(numbers, degrees.numpy(), strict=False):
        relation = graph.relations[number]
        if {relation, relation.flipped()} & set(examples.relations):
            degree = degree - _copies(graph, number, nodes, others)
        columns[names.title([relation], "count")] = degree
    if len(columns) > 1:
        name = f"count of all edges{' without times' * bool(timed)}"
        columns[name] = np.sum(list(columns.values()), axis=0)
    return columns


def _copies(graph: Graph, relation: int, nodes: Tensor, others: Tensor) -> np.ndarray:
    """How often the graph joins each pair. A training edge is in the graph, and a held-out one is
    not, and its relation may be its label."""
    distinct = nodes.unique()
    positions, ptr = graph.edges_of(relation, distinct)
    keys = distinct[segment_ids(ptr, len(positions))] * graph.num_nodes + graph.source[positions]
    known, pairs = np.sort(keys.numpy()), (nodes * graph.num_nodes + others).numpy()
    return np.searchsorted(known, pairs, "right") - np.searchsorted(known, pairs)


def _history(pipeline: Pipeline, types: list[str], notes: list[str]) -> History | None:
    """The model's own where it has one."""
    dataset, time = pipeline.dataset, pipeline.dataset.graph.time
    if pipeline.history and pipeline.history.layout.relations:
        return pipeline.history
    if time is None or not (events := int(time.isfinite().sum())):
        return None
    if events > MAX_EVENTS:
        notes.append("The graph is too large to work out history for the baselines alone.")
        return None
    unit = unit_of_time(dataset, "report.enabled")
    by_type = zip(dataset.graph.node_types, dataset.features, strict=True)
    of_nodes = [_with_history_columns(part, node_inputs(dataset, name)) for name, part in by_type]
    tables = [
        replace(table, features=_with_history_columns(table.features, edge_inputs(dataset, table)))
        for table in dataset.edge_tables
    ]
    dataset = replace(dataset, features=tuple(of_nodes), edge_tables=tuple(tables))
    return History.open(dataset, HistoryLayout.fit(Joins(dataset, unit), types))


def _with_history_columns(features: Features, inputs: list[NamedInput]) -> Features:
    """Tables that were read without history have none, so their scaled inputs are summed."""
    named = [
        (value.name, value.dense.start)
        for column in inputs
        if len(column.dense) <= MAX_HISTORY_COLUMNS
        for value in column.each_value()[: None if column.categories else 1]
    ]
    if features.history_columns or features.dense is None or not named:
        return features
    names, positions = zip(*named[:MAX_HISTORY_COLUMNS], strict=True)
    return replace(features, history_columns=Columns(names, features.dense[:, positions].float()))


def _past(
    history: History,
    dataset: Dataset,
    node_type: int,
    nodes: np.ndarray,
    time: np.ndarray,
    of_edges: bool,
) -> dict[str, np.ndarray]:
    columns = history.layout.columns[node_type]
    values = np.empty((len(columns), len(nodes)), np.float32)
    for start in range(0, len(nodes), ROWS_AT_ONCE):
        span = slice(start, start + ROWS_AT_ONCE)
        values[:, span] = _finite(history.of_type(node_type, nodes[span], time[span])).T
    if of_edges:  # An edge without a time would see itself.
        values[:, ~np.isfinite(time)] = np.nan
    by_column, names = zip(columns, values, strict=True), HistoryNames(dataset, history.layout.unit)
    return {names.title(c): row for c, row in by_column if not c.restates_cells}
