"""The two steps from a question to its examples.

`read_question` takes `predict` and the joined tables, and gives a target: labelled nodes, or the
edges to predict. The readers of other formats make a target themselves. `make_examples` then takes
any target, once the nodes are in their final order, and gives the `Examples`.

| `predict` asks for | the label is made in | the split is made in |
|---|---|---|
| a column of the nodes, or of a table of labels | nodes.py, labels.py | node_splits.py |
| a `forecast` | forecast.py, events.py | node_splits.py |
| edges, or a column of theirs | edges.py, labels.py | holdout.py |
| edges within a `horizon` | link_forecast.py | link_forecast.py |
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from heddle.data.dataset import TRAIN, EdgeTarget, Examples, NodeTarget, RawGraph
from heddle.data.graph import Edges, Relation
from heddle.ingest.spec.spec import EdgeSpec, GraphSpec
from heddle.ingest.tables.joined import Joined
from heddle.questions.changes import describe_predict
from heddle.questions.edges import edge_target, row_labels
from heddle.questions.holdout import hold_out
from heddle.questions.link_forecast import link_examples
from heddle.questions.nodes import node_examples, node_target
from heddle.questions.population import asked_ids
from heddle.questions.splits import time_split
from heddle.questions.timing import known_at
from heddle.questions.weights import read_example_weights


@dataclass(frozen=True)
class Seen:
    """What training sees: all up to a time, and only some rows of the entries that have labels."""

    until: float = np.inf
    rows: dict[str, np.ndarray] = field(default_factory=dict)  # By entry.


def read_question(
    joined: Joined, edges: dict[Relation, Edges], relations: Mapping[str, tuple[Relation, ...]]
) -> tuple[NodeTarget | EdgeTarget | None, Seen]:
    """The target, and what encoders may be fitted on. `relations` are those of each edge table.

    The edges to predict are replaced in `edges` by ones that have their label and split.
    """
    joined.keys |= asked_ids(joined)  # Prediction reads no labels, and still needs these.
    if (predict := joined.entries.predict) is None:
        return None, Seen()
    if predict.node:
        nodes = node_target(joined, predict, predict.node)
        return nodes, _seen_of_nodes(joined, nodes)
    splits, labels = {}, None
    for name in filter(predict.edges.__contains__, joined.spec.edges):
        labels, splits[name] = row_labels(joined, predict, name)
        for relation in relations[name]:
            rows = np.asarray(edges[relation].row)
            label = None if labels is None else labels.values.numpy()[rows]
            edges[relation] = replace(edges[relation], label=label, split=splits[name][rows])
    chosen = tuple(relation for name in splits for relation in relations[name])
    target = edge_target(joined, predict, chosen, labels)
    if labels and predict.weight:
        ((name, split),) = splits.items()
        table, rows = joined.edge_tables[name], np.arange(len(split))
        target = replace(target, weight=read_example_weights(predict, table, rows, split > 0))
    has_features = any(entry.features for entry in joined.spec.entries.values())
    return target, _seen_of_edges(joined, target, splits) if has_features else Seen()


def make_examples(
    raw: RawGraph,
    edges: dict[Relation, Edges],
    symmetric: Collection[Relation],
    seed: int,
    keys: Mapping[str, np.ndarray] | None,
    notes: list[str],
) -> tuple[Examples | None, dict[Relation, Edges]]:
    """The examples of `raw.target`, and those of `edges` that the graph may hold beside them.

    There is no graph yet, so nodes are numbered within their types, relations by their position in
    `Examples.relations`, and `input_rows` are edge ids. `keys` hash the nodes' ids.
    """
    if (target := raw.target) is None:
        return None, edges
    if isinstance(target, NodeTarget):
        examples = node_examples(target, raw.nodes[target.node_type], keys is not None)
    elif target.horizon:
        examples = link_examples(edges, target, symmetric)
    else:
        examples, edges = hold_out(edges, target, symmetric, seed, keys, notes)
    if examples.time is not None:
        known = known_at(examples.time.numpy(), examples.horizon)
        examples = replace(examples, known_at=torch.from_numpy(known))
    return examples, edges


def describe_question(spec: GraphSpec, task: str) -> dict[str, Any]:
    """How the question names its ids, times and label, so that prediction can read them alike."""
    if (predict := spec.predict) is None:
        return {}
    key, ids, times = predict.entries[-1], [predict.id], [predict.time]
    if predict.node:
        ids.append(spec.nodes[predict.node].id)
        if not predict.recipe:
            times.append(spec.nodes[predict.node].time_column)
    if predict.forecast:
        first, last = (predict.forecast.path[at] for at in (0, -1))
        key, edge = f"edges.{first}", spec.edges[first]
        ids.append((edge.src if edge.src.type == predict.node else edge.dst).columns[0])
        times += ["time", "date", edge.time_column, spec.edges[last].time_column]
    entry = spec.entries.get(key)
    ends = (entry.src, entry.dst) if isinstance(entry, EdgeSpec) else ()
    to = {column: end.to for end in ends for column in end.columns} | {predict.id: predict.to}
    return {
        "entry": key,
        "to": {column: unique for column, unique in to.items() if unique},
        "ids": list(filter(None, ids)),
        "times": list(filter(None, times)),
        "missing": list(spec.entries.get(key, predict).missing),
        "edge": predict.edges[-1] if predict.edges else None,
        "label": None if task == "link_prediction" else predict.column,
        "predict": describe_predict(spec, task),
    } | ({"active_within": predict.active_within} if predict.active_within else {})


def _seen_of_nodes(joined: Joined, target: NodeTarget) -> Seen:
    train = target.split.numpy() == TRAIN
    if target.time is not None:
        return Seen(target.time.numpy()[train].max(initial=-np.inf))
    nodes = np.flatnonzero(train) if target.nodes is None else target.nodes.numpy()[train]
    rows = np.zeros(len(joined.ids[target.node_type]), bool)
    rows[nodes] = True
    time = joined.node_times[target.node_type]
    until = np.inf if time is None else time[nodes].max(initial=-np.inf)
    return Seen(until, {f"nodes.{target.node_type}": rows})


def _seen_of_edges(joined: Joined, target: EdgeTarget, splits: dict[str, np.ndarray]) -> Seen:
    """`splits` has each row's split, for the tables to predict, before the rule is applied."""
    rule, rows = target.rule, {f"edges.{name}": split == TRAIN for name, split in splits.items()}
    if target.horizon and rule.valid is not None:
        return Seen(rule.valid)
    times, sources = [], []
    for name, split in splits.items():
        if (time := joined.edge_times(name)) is not None:
            usable = (split[joined.edges[name].rows] == TRAIN) & np.isfinite(time)
            times.append(time[usable])
            sources.append(joined.edges[name].src[usable])
    if not sum(map(len, times)):
        return Seen(rows=rows)
    time = np.concatenate(times)
    if rule.by != "given":
        groups = np.concatenate(sources) if rule.per_source else None
        time = time[time_split(time, rule, groups) == TRAIN]
    return Seen(time.max(initial=-np.inf), rows)
