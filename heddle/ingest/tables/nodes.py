"""The ids of each node type, and the join of edge endpoints onto them."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.table import Table
from heddle.ingest.spec.spec import NodeSpec
from heddle.runtime import pieces


@dataclass(frozen=True)
class NodeTable:
    table: Table  # One row for each id.
    ids: pa.Array


def read_node_ids(name: str, spec: NodeSpec, table: Table, notes: list[str]) -> NodeTable:
    ids = values.required_ids(table, spec.id)
    first = values.codes(ids, ids)  # The first row with the same id.
    rows = np.arange(len(ids))
    repeated = first != rows
    if not repeated.any():
        return NodeTable(table, ids)
    if spec.duplicates == "error":
        row = int(repeated.argmax())
        raise table.error(
            row,
            spec.id,
            f"the id {values.shown(ids[row])} is repeated from {table.place(first[row])} "
            f"({repeated.sum():,} such rows). Remove the repeats, or keep one of each with "
            f"`duplicates: first` or `duplicates: last` under nodes.{name}.",
        )
    notes.append(
        f"{table.source.file}: dropped {repeated.sum():,} rows that repeat an id, "
        f"keeping the {spec.duplicates} of each."
    )
    kept = rows.copy()
    if spec.duplicates == "last":
        np.maximum.at(kept, first, rows)
    kept = np.sort(kept[~repeated])
    return NodeTable(table.take(kept), ids.take(kept))


def join_ids(
    known: pa.Array, ends: list[values.Cells], extend: list[bool]
) -> tuple[pa.Array, list[np.ndarray]]:
    """A type's ids, and each endpoint's position among them, or -1.

    Unknown ids of the ends that may `extend` the type are added after the known ones, sorted. All
    ends share one hash table, so each cell is hashed once.
    """
    chunks = [known]
    for end in ends:
        chunks += end.chunks if isinstance(end, pa.ChunkedArray) else [end]
    encoded = pa.chunked_array(chunks, values.TEXT).dictionary_encode()
    if encoded.num_chunks == 0:
        return known, [np.empty(0, np.int32) for _ in ends]
    dictionary = encoded.chunk(0).dictionary  # In order of first appearance: `known` comes first.
    codes = pieces.joined(chunk.indices.to_numpy() for chunk in encoded.chunks)
    parts = [codes[a:b] for a, b in pairwise(accumulate(map(len, ends), initial=len(known)))]
    if len(dictionary) == len(known):
        return known, [pieces.spilled(part.copy()) for part in parts]

    is_new = np.zeros(len(dictionary), bool)
    for part, extends in zip(parts, extend, strict=True):
        if extends:
            is_new[part] = True
    is_new[: len(known)] = False
    new = np.flatnonzero(is_new)
    new = new[pc.sort_indices(dictionary.take(new)).to_numpy()]
    order = np.concatenate([np.arange(len(known)), new])
    position = np.full(len(dictionary), -1, np.int32)
    position[order] = np.arange(len(order))
    return dictionary.take(order), [pieces.take(position, part) for part in parts]
