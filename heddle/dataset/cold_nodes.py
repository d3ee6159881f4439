"""Nodes for ids that the graph lacks. They have no edges, and have always existed.

Their features are those of a node that its type's table does not list.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import Columns, Dataset, RawGraph, RawNodes
from heddle.data.stacked import rows_of
from heddle.features.inputs import node_inputs

ColdIds = Mapping[str, Sequence[str]]  # By type.
D = TypeVar("D", bound=Dataset)


def with_cold_nodes(raw: RawGraph, ids: ColdIds, like: Dataset) -> RawGraph:
    """A type that `raw` lacks takes the form that it has in `like`."""
    nodes = dict(raw.nodes)
    for name, new in ids.items():
        nodes[name] = _padded(nodes.get(name) or _no_nodes(like, name), new)
    return replace(raw, nodes=nodes)


def marked(dataset: D, ids: ColdIds) -> D:
    """The same data set, from which `cold_nodes` can tell which nodes these are."""
    return replace(dataset, readings=dataset.readings | {"cold": ids}) if ids else dataset


def cold_nodes(dataset: Dataset) -> Tensor:
    """Their global ids."""
    found = [
        torch.from_numpy(dataset.find(name, pa.array(ids))) + dataset.graph.start_of(name)
        for name, ids in dataset.readings.get("cold", {}).items()
    ]
    return torch.cat([torch.empty(0, dtype=torch.int64), *found])


def _no_nodes(like: Dataset, name: str) -> RawNodes:
    number = like.graph.node_types.index(name)
    features, time = rows_of(like.features[number], torch.arange(0)), like.times[number]
    # A type without fixed inputs reads a constant, which a node gets only as it joins the graph.
    has_inputs = any(column.dense for column in node_inputs(like, name)) or any(
        state["type"] == "category" for state in like.encoders.get(name, ())
    )
    return RawNodes(
        0,
        pa.array([], pa.large_string()),
        features.dense if has_inputs else None,
        features.tokens,
        time=None if time is None else time[:0],
        history_columns=features.history_columns,
        dates=features.dates,
    )


def _padded(nodes: RawNodes, ids: Sequence[str]) -> RawNodes:
    def rows(values: Tensor, fill: float) -> Tensor:
        return torch.cat([values, values.new_full((len(ids), *values.shape[1:]), fill)])

    def columns(named: Columns | None) -> Columns | None:
        return named and replace(named, values=rows(named.values, torch.nan))

    assert nodes.ids is not None
    bags = nodes.tokens
    return replace(
        nodes,
        count=nodes.count + len(ids),
        ids=pa.concat_arrays([nodes.ids, pa.array(ids, nodes.ids.type)]),
        dense=None if nodes.dense is None else rows(nodes.dense, 0),
        tokens=bags and replace(bags, ptr=rows(bags.ptr, len(bags.tokens))),
        time=None if nodes.time is None else rows(nodes.time, -torch.inf),
        history_columns=columns(nodes.history_columns),
        dates=columns(nodes.dates),
    )
