"""Labelled nodes: from their own table, from a table of labels, or from a forecast."""

from dataclasses import replace

import numpy as np
import torch

from heddle.data.dataset import Examples, NodeTarget, RawNodes
from heddle.data.hashing import row_keys
from heddle.ingest.cells import values
from heddle.ingest.spec.spec import PredictSpec
from heddle.ingest.tables.joined import Joined
from heddle.questions.forecast import forecast_rows
from heddle.questions.labels import read_labels
from heddle.questions.node_splits import LabelledRows, split_nodes
from heddle.questions.population import asked_nodes, only_asked_labels
from heddle.questions.thinning import thinned
from heddle.questions.timing import known_at, label_horizon, until_settled
from heddle.questions.weights import read_example_weights
from heddle.runtime import pieces


def node_target(joined: Joined, predict: PredictSpec, node_type: str) -> NodeTarget:
    horizon = label_horizon(joined.entries, predict)
    settled = horizon and until_settled(joined.entries, horizon)
    if predict.forecast and horizon:
        rows = forecast_rows(joined, predict, node_type, horizon)
    else:
        rows = _listed(joined, predict, node_type)
    split, protocol, at_random = split_nodes(joined, predict, node_type, rows, settled)
    target = NodeTarget(
        node_type,
        rows.labels,
        torch.from_numpy(split),
        protocol=protocol,
        split_at_random=at_random,
    )
    if rows.time is not None and settled != horizon:
        target = replace(target, known_at=torch.from_numpy(known_at(rows.time, settled)))
    if predict.weight:
        table = joined.node_tables[node_type].table if rows.table is None else rows.table
        of_table = rows.nodes if rows.table is None else np.arange(len(split))
        target = replace(target, weight=read_example_weights(predict, table, of_table, split > 0))
    if predict.source or predict.forecast:
        time = None if rows.time is None else torch.from_numpy(rows.time)
        nodes = torch.from_numpy(rows.nodes).long()
        target = replace(target, nodes=nodes, time=time, horizon=horizon)
        entries = joined.entries
        if not predict.forecast or entries.readings.get("all_examples"):
            return target
        return thinned(target, joined.ids[node_type], entries.options.split_seed, entries.notes)

    def padded(column: torch.Tensor) -> torch.Tensor:
        """With zeros for the nodes that only edges name."""
        unlisted = len(joined.ids[node_type]) - len(column)
        return torch.cat([column, column.new_zeros(unlisted, *column.shape[1:])])

    labels = replace(rows.labels, values=padded(rows.labels.values))
    weight = None if target.weight is None else padded(target.weight)
    return replace(target, labels=labels, split=padded(target.split), weight=weight)


def _listed(joined: Joined, predict: PredictSpec, node_type: str) -> LabelledRows:
    entries = joined.entries
    if predict.id is None:
        table = joined.node_tables[node_type].table
        table = only_asked_labels(joined, f"nodes.{node_type}", table, str(predict.column))
        return LabelledRows(
            np.arange(len(table)), None, *read_labels(entries, table, predict), table
        )
    table = entries.tables["predict"]
    nodes = joined.find(node_type, table, predict.id, predict.to)
    if predict.dangling == "error" and (unknown := nodes == -1).any():
        row, ids = int(unknown.argmax()), values.ids(table, predict.id)
        problem = f"the graph has no {node_type} {values.shown(ids[row])}"
        raise table.error(
            row,
            predict.id,
            f"{problem if ids[row].is_valid else 'this row has no id'} ({unknown.sum():,} such "
            "rows). Correct the id, or set `dangling: drop` under predict.",
        )
    joined.note_dropped("predict", "rows", nodes)
    kept = (nodes >= 0) & asked_nodes(joined, node_type)[nodes.clip(min=0)]
    table, nodes = table.take(np.flatnonzero(kept)), nodes[kept]
    entries.tables["predict"] = table  # From here on, its rows are the examples.
    time = entries.clock.read(table, predict.time) if predict.time else None
    rows = LabelledRows(nodes, time, *read_labels(entries, table, predict), table)
    keys = rows.keys(joined.ids[node_type])[rows.labelled]
    if repeats := len(keys) - len(np.unique(keys)):
        same = "id and time" if predict.time else "id"
        fix = "" if predict.time else " If they are of different times, name that column as `time`."
        entries.warnings.append(
            f"{table.source.file}: {repeats:,} labels repeat the {same} of another.{fix}"
        )
    return rows


def node_examples(target: NodeTarget, nodes: RawNodes, sort: bool) -> Examples:
    """An example without a time of its own has that of its node. With `sort`, training takes
    listed examples in an order that does not depend on that of their rows."""
    rows = torch.arange(nodes.count) if target.nodes is None else target.nodes
    time, split, order, listed = target.time, target.split, None, target.nodes is not None
    if time is None and nodes.time is not None:
        time = nodes.time[rows]
    if sort and listed:
        keys = [row_keys(target.labels.values.numpy()), rows.numpy()]
        keys = keys if target.weight is None else [target.weight.numpy(), *keys]
        order = torch.from_numpy(pieces.lexsort(keys if time is None else [*keys, time.numpy()]))
    return Examples(
        rows[None],
        split,
        time,
        target.labels,
        target.horizon,
        target.protocol,
        order,
        target.split_at_random,
        target.node_type,
        listed,
        weight=target.weight,
    )
