"""Digests of a data set, by which a resumed run and the other ranks know that it is the same."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
import xxhash

from heddle.data.dataset import Dataset, Examples
from heddle.data.mapped import backing_of, row_blocks
from heddle.runtime.files import file_digest


def data_digests(dataset: Dataset) -> dict[str, str]:
    """Stored runs hold these, so a part keeps its fields and their order. Add new parts instead."""
    g, examples = dataset.graph, dataset.examples
    names = g.node_types, g.node_counts, g.relations, g.edge_counts
    tables = tuple((t.name, t.relations, t.start, t.count, t.features) for t in dataset.edge_tables)
    asked = dataset.readings.get("question", {}).get("predict", {}).get("keys", {})
    parts = {
        "graph": (*names, g.run_ptr, g.run_relation, g.edge_ptr, g.source, g.time, g.weight_sums),
        "ids": dataset.ids,
        "features": tuple(
            (f.dense, f.tokens, f.embedding_rows, f.num_embeddings, f.has_degrees, None)
            for f in dataset.features
        ),
        "times": dataset.times,
        "target": examples and _target(examples),
        "examples": examples and (examples.subjects, examples.time, examples.inputs),
        "history columns": tuple((f.history_columns, f.dates) for f in dataset.features),
        "edge features": (g.edge_id, tables) if _has_features(dataset) else None,
        "weights": examples and examples.weight,
        "`gap` or `quantiles`": (asked.get("gap"), asked.get("quantiles")),
    }
    return {name: _digest(part) for name, part in parts.items()}


def _has_features(dataset: Dataset) -> bool:
    features = (table.features for table in dataset.edge_tables)
    return any(
        part is not None
        for f in features
        for part in (f.dense, f.tokens, f.history_columns, f.dates)
    )


def _target(e: Examples) -> tuple[Any, ...]:
    if e.node_type is not None:
        return e.node_type, e.labels, e.split
    return e.edges, e.relations, e.split, e.time, e.labels, e.protocol, e.columns


def _digest(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        array, digest = value.numpy(), xxhash.xxh3_64()
        if (backing := backing_of(array)) and isinstance(backing.file.name, str):
            return file_digest(Path(backing.file.name))
        for block in row_blocks(array):
            digest.update(block.ravel().view("u1").data)
        return digest.hexdigest()
    if isinstance(value, pa.Array):
        parts: Any = [
            len(value),
            *(xxhash.xxh3_64_hexdigest(b or b"") for b in value.buffers()[2:]),
        ]
    elif is_dataclass(value):
        parts = [_digest(getattr(value, field.name)) for field in fields(value)]
    else:
        parts = list(map(_digest, value)) if isinstance(value, tuple) else value
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())
