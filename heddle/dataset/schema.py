"""What a model remembers of its graph, and the mapping of a later graph onto that, by name."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from heddle.data.dataset import Dataset, Features, InputShape, RawGraph, RawNodes, TokenBags
from heddle.data.graph import Edges, Relation
from heddle.data.ids import IdIndex
from heddle.dataset.assemble import assemble, find_relations, goes_by
from heddle.runtime.errors import HeddleError


@dataclass(frozen=True)
class TypeSchema:
    inputs: InputShape
    degrees: bool
    embedding_ids: pa.Array | None  # The id of each row of the learned table.


@dataclass(frozen=True)
class GraphSchema:
    types: dict[str, TypeSchema]
    relations: tuple[Relation, ...]
    symmetric: tuple[Relation, ...]
    dropped: tuple[str, ...]  # The names of relations that training left out.
    encoders: dict[str, Any]
    readings: dict[str, Any]

    @staticmethod
    def of(dataset: Dataset, dropped: list[str]) -> "GraphSchema":
        types = {}
        for name, features in zip(dataset.graph.node_types, dataset.features, strict=True):
            rows, ids = features.embedding_rows, None
            if rows is not None:
                ids = dataset.ids_of(name).filter((rows >= 0).numpy())
            types[name] = TypeSchema(InputShape.of(features), features.has_degrees, ids)
        return GraphSchema(
            types,
            dataset.graph.relations,
            dataset.symmetric,
            tuple(dropped),
            dataset.encoders,
            dataset.readings,
        )


def align(raw: RawGraph, schema: GraphSchema, drop: list[str], split_seed: int = 0) -> Dataset:
    """A missing relation or node type is empty. An unknown relation is refused unless dropped."""
    known = [relation for relation in schema.relations if not relation.reverse]
    dropped = find_relations(raw.edges, drop, "data.drop_relations")
    dropped |= {r for r in raw.edges if any(goes_by(r, name) for name in schema.dropped)}
    if unknown := sorted(raw.edges.keys() - dropped - set(known)):
        raise HeddleError(
            f"The model was not trained on {', '.join(map(str, unknown[:5]))}. Train again, or "
            f"leave it out with data.drop_relations=[{','.join(r.name for r in unknown[:20])}]"
        )
    notes = list(raw.notes)
    edges = {r: raw.edges[r] for r in known if r in raw.edges and r not in dropped}
    if missing := [r for r in known if r not in edges]:
        names = ", ".join(relation.name for relation in missing[:10])
        notes.append(f"{len(missing):,} of the model's relations have no edges here: {names}.")
    if extra := sorted(raw.nodes.keys() - schema.types.keys()):
        notes.append(f"The model was not trained on these node types: {', '.join(extra)}.")
    nothing = Edges(np.empty(0, np.int64), np.empty(0, np.int64))
    conformed = replace(
        raw,
        nodes={name: _nodes(raw.nodes.get(name), stored) for name, stored in schema.types.items()},
        edges=edges | dict.fromkeys(missing, nothing),
        symmetric=frozenset(schema.symmetric),
        mirrored=frozenset(r for r in known if r.flipped() not in schema.relations),
    )
    dataset = assemble(conformed, split_seed=split_seed)
    notes += dataset.notes[len(raw.notes) :]
    features = tuple(
        _features(dataset, name, found, schema.types[name], notes)
        for name, found in zip(dataset.graph.node_types, dataset.features, strict=True)
    )
    return replace(dataset, features=features, notes=tuple(notes))


def _nodes(nodes: RawNodes | None, stored: TypeSchema) -> RawNodes:
    nodes = nodes or RawNodes(0, pa.array([], pa.large_string()))
    return replace(nodes, embedding_min_degree=None, degrees=stored.degrees)


def _features(
    dataset: Dataset, name: str, found: Features, stored: TypeSchema, notes: list[str]
) -> Features:
    shape, ids = stored.inputs, dataset.ids_of(name)
    dense, tokens, rows = found.dense, found.tokens, None
    if len(ids) == 0:
        dense = torch.empty(0, shape.dense or 0)
        none = torch.empty(0, dtype=torch.int32)
        tokens = TokenBags(torch.zeros(1, dtype=torch.int64), none, none.float(), 0)
    dense = None if shape.dense is None else dense
    tokens = None if shape.vocabulary is None else tokens
    width = None if dense is None else dense.shape[1]
    if width != shape.dense or (tokens is None) != (shape.vocabulary is None):
        raise HeddleError(
            f"The features of '{name}' are not those that the model was trained on: "
            f"it takes {shape.dense or 0} fixed values, and this graph gives {width or 0}."
        )
    if stored.embedding_ids is not None:
        rows = torch.from_numpy(IdIndex(stored.embedding_ids).find(ids)).int()
        if cold := int((rows < 0).sum()):
            notes.append(
                f"{cold:,} of {len(ids):,} {name} ids have no learned embedding, and get zeros."
            )
    return replace(
        found, dense=dense, tokens=tokens, embedding_rows=rows, num_embeddings=shape.embeddings or 0
    )
