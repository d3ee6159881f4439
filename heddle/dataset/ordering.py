"""Numbering nodes by their ids, so that no result depends on the order of a file's rows."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from heddle.data.dataset import (
    Columns,
    Features,
    NodeTarget,
    RawEdgeTable,
    RawGraph,
    RawNodes,
    TokenBags,
)
from heddle.data.graph import Edges
from heddle.data.hashing import id_keys, mix, row_keys
from heddle.data.mapped import as_tensor, take_rows
from heddle.ops.keys import stream_key
from heddle.ops.segments import segment_ids, select_segments
from heddle.runtime import pieces


def in_id_order(raw: RawGraph) -> tuple[RawGraph, dict[str, Tensor]]:
    """The same graph, and for each type that it renumbers, the new number of each old one."""
    orders = {name: _id_order(nodes.ids) for name, nodes in raw.nodes.items()}
    numbers = {name: order.argsort() for name, order in orders.items() if order is not None}

    def renumbered(node_type: str, ids: np.ndarray) -> np.ndarray:
        if node_type not in numbers:
            return ids
        return pieces.take(numbers[node_type].numpy().astype(ids.dtype), ids)

    nodes = {name: _reordered(part, orders[name]) for name, part in raw.nodes.items()}
    edges = {
        r: replace(part, src=renumbered(r.src, part.src), dst=renumbered(r.dst, part.dst))
        for r, part in raw.edges.items()
    }
    for table in raw.edge_tables.values():
        if (keys := content_keys(table, table.count)) is not None:
            edges |= {r: _by_content(edges[r], keys) for r in table.relations if r in edges}
    target = raw.target
    if isinstance(target, NodeTarget) and (order := orders[target.node_type]) is not None:
        if target.nodes is None:
            labels = replace(target.labels, values=target.labels.values[order])
            columns = {k: v[order] for k, v in vars(target).items() if isinstance(v, Tensor)}
            target = replace(target, labels=labels, **columns)  # type: ignore[arg-type]
        else:
            target = replace(target, nodes=numbers[target.node_type][target.nodes])
    return replace(raw, nodes=nodes, edges=edges, target=target), numbers


def node_keys(nodes: Mapping[str, RawNodes]) -> dict[str, np.ndarray]:
    """A uint64 hash of each node's type and id."""
    return {
        name: mix(
            (np.arange(raw.count, dtype=np.uint64) if raw.ids is None else id_keys(raw.ids))
            ^ np.uint64(stream_key("type", name))
        )
        for name, raw in nodes.items()
    }


def _id_order(ids: pa.Array | None) -> Tensor | None:
    """Whole numbers by size and then all else as text, so that most files are in order already."""
    if ids is None:
        return None
    size = pc.if_else(pc.ascii_is_decimal(ids), pc.binary_length(ids), 1 << 30)
    keys = [("size", "ascending"), ("id", "ascending")]
    order = pc.sort_indices(pa.table({"size": size, "id": ids}), keys).to_numpy().astype(np.int64)
    return None if (np.diff(order) > 0).all() else torch.from_numpy(order)


def id_rank(text: str) -> tuple[int, str]:
    """What `_id_order` sorts by."""
    return len(text) if text.isascii() and text.isdecimal() else 1 << 30, text


def place_among(ids: pa.Array, text: str) -> int:
    """How many of the `ids`, which are in the order of `_id_order`, come before this one."""
    return bisect_left(ids, id_rank(text), key=lambda cell: id_rank(cell.as_py()))


def _reordered(nodes: RawNodes, order: Tensor | None) -> RawNodes:
    if order is None or nodes.ids is None:
        return nodes

    def columns(given: Columns | None) -> Columns | None:
        return given and replace(given, values=given.values[order])

    dense, tokens = nodes.dense, nodes.tokens
    if tokens is not None:
        entries, ptr = select_segments(tokens.ptr, order)
        tokens = TokenBags(
            ptr, tokens.tokens[entries], tokens.weights[entries], tokens.vocabulary_size
        )
    return replace(
        nodes,
        ids=nodes.ids.take(order.numpy()),
        dense=None if dense is None else as_tensor(take_rows(dense.numpy(), order.numpy())),
        tokens=tokens,
        time=None if nodes.time is None else nodes.time[order],
        history_columns=columns(nodes.history_columns),
        dates=columns(nodes.dates),
    )


def content_keys(table: RawEdgeTable | Features, count: int) -> np.ndarray | None:
    """A hash of each row's features, if it has any."""
    matrices = [part.values for part in (table.history_columns, table.dates) if part is not None]
    matrices += [] if table.dense is None else [table.dense]
    if not matrices and table.tokens is None:
        return None
    keys = np.zeros(count, np.uint64)
    for matrix in matrices:
        keys = pieces.rowwise(lambda old, new: mix(old) + new, keys, row_keys(matrix.numpy()))
    if bags := table.tokens:
        rows = segment_ids(bags.ptr, len(bags.tokens)).numpy()
        np.add.at(keys, rows, mix(bags.tokens.numpy().astype(np.uint64)))
    return keys


def _by_content(edges: Edges, keys: np.ndarray) -> Edges:
    """Copies of one edge at one time keep this order in the graph."""
    if edges.row is None:
        return edges
    return edges.take(pieces.joined(pieces.sorted_pieces([pieces.take(keys, edges.row)])))
