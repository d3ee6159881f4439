"""The names of all that a model's weights are indexed by: relations, ids, columns and classes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import InputShape
from heddle.data.ids import IdIndex
from heddle.engine.checkpoint import Description
from heddle.tasks.label_kinds import LABEL_KINDS
from heddle.tasks.labels import LabelHead

Names: TypeAlias = Sequence[Hashable] | pa.Array


@dataclass(frozen=True)
class Match:
    """Where each entry of the new model was in the old one."""

    positions: Tensor  # int64 [entries], -1 for a new one
    old_count: int

    @staticmethod
    def of(old: Names, new: Names) -> "Match":
        if isinstance(old, pa.Array) and isinstance(new, pa.Array):
            return Match(torch.from_numpy(IdIndex(old).find(new)), len(old))
        numbers = {name: number for number, name in enumerate(old)}
        return Match(torch.tensor([numbers.get(name, -1) for name in new]).long(), len(old))

    @staticmethod
    def same(count: int) -> "Match":
        return Match(torch.arange(count), count)

    def __len__(self) -> int:
        return len(self.positions)

    def __mul__(self, inner: "Match") -> "Match":
        """For an axis that holds all of `inner`'s entries for each of these."""
        outer = self.positions[:, None]
        both = outer * inner.old_count + inner.positions
        is_new = (outer < 0) | (inner.positions < 0)
        return Match(both.masked_fill(is_new, -1).flatten(), self.old_count * inner.old_count)

    @property
    def kept(self) -> int:
        return int((self.positions >= 0).sum())

    @property
    def is_same(self) -> bool:
        return len(self) == self.old_count and self.positions.equal(torch.arange(len(self)))


def label_kind(model: Description) -> type[LabelHead] | None:
    return LABEL_KINDS.get(model.task.head.get("kind", ""))


def outputs(model: Description) -> Names:
    """Of a head for labels. Two classes share one output."""
    kind, classes = label_kind(model), model.task.head.get("classes", [])
    return [(kind, *classes)] if kind and kind.one_score else classes


def label_columns(model: Description) -> Names:
    """Those in which `model.label_input` reads a neighbour's label."""
    kind, classes = label_kind(model), model.task.head["classes"]
    if not classes:
        return [("amount",), ("is labelled",)]
    return [*classes, ("is labelled",)] if kind and kind.has_tags else classes


def relations_from(model: Description, node_type: str) -> Names:
    return [relation for relation in model.schema.relations if relation.src == node_type]


def ids(model: Description, node_type: str) -> Names:
    known = model.schema.types[node_type].embedding_ids
    return pa.array([], pa.large_string()) if known is None else known


def node_columns(model: Description, node_type: str) -> Names:
    """Those of the first layer's input."""
    stored = model.schema.types[node_type]
    degrees = [r for r in model.schema.relations if r.dst == node_type and stored.degrees]
    return _columns(stored.inputs, model.settings.model.table_width, degrees)


def pair_columns(model: Description) -> Names:
    """Those that a head for edge labels reads: both ends, their product, and the edge's own."""
    head = model.task.head
    of_edge = _columns(InputShape(**head["inputs"]), head["channels"]) if head.get("inputs") else []
    return [*(("ends", at) for at in range(3 * head["channels"])), *of_edge]


def edge_parts(model: Description, node_type: str) -> dict[tuple[str, ...], InputShape]:
    return model.edges.parts(_number(model, node_type)) if model.edges else {}


def edge_columns(model: Description, node_type: str) -> Names:
    parts, width = edge_parts(model, node_type), model.settings.model.table_width
    return [(name, column) for name, part in parts.items() for column in _columns(part, width)]


def message_columns(model: Description, node_type: str) -> Names:
    """For a layer that lays an edge's inputs beside its source's row."""
    of_source = [("source", name) for name in node_columns(model, node_type)]
    return [*of_source, *edge_columns(model, node_type)]


def hidden_message_columns(model: Description, node_type: str) -> Names:
    """The same in a later layer."""
    return [*range(model.settings.model.hidden_channels), *edge_columns(model, node_type)]


def history_columns(model: Description, node_type: str) -> Names:
    return model.history.columns[_number(model, node_type)] if model.history else []


def _number(model: Description, node_type: str) -> int:
    return list(model.schema.types).index(node_type)


def _columns(shape: InputShape, width: int, degrees: Sequence[Any] = ()) -> list[Hashable]:
    """Fixed values keep their positions, because a table's new features follow its old ones."""
    tables = [name for name in ("vocabulary", "embeddings") if getattr(shape, name) is not None]
    fixed = range((shape.dense or 0) - len(degrees))
    return [*fixed, *degrees, *((name, at) for name in tables for at in range(width))]
