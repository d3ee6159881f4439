"""A graph with its features and labels: what readers produce, and what training takes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.graph import Edges, Graph, InEdges, Relation
from heddle.data.ids import IdIndex, take
from heddle.data.split_names import SPLITS, TEST, TRAIN, UNUSED, VALID  # noqa: F401
from heddle.ops.segments import segment_ids

ASKED = "for"  # Among a data set's `keys`: the ids that meet `predict.for`, if it has that.


@dataclass(frozen=True)
class TokenBags:
    """Each node's weighted tokens, from text, tags and large categories."""

    ptr: Tensor  # int64 [nodes + 1]
    tokens: Tensor  # int32 [entries], below `vocabulary_size`
    weights: Tensor  # float32 [entries]
    vocabulary_size: int


@dataclass(frozen=True)
class Columns:
    """Named columns in their own units, with NaN for an empty cell."""

    names: tuple[str, ...]
    values: Tensor  # [rows, names]


@dataclass(frozen=True)
class Features:
    """The inputs of one node type or edge table. The parts that exist are laid side by side."""

    dense: Tensor | None = None  # [nodes, width], fixed; float16 is widened as it is read
    tokens: TokenBags | None = None
    embedding_rows: Tensor | None = None  # int32 [nodes], a row of the learned table or -1
    num_embeddings: int = 0
    has_degrees: bool = False  # Whether the last columns of `dense` are degrees.
    history_columns: Columns | None = None  # float32, what history sums
    dates: Columns | None = None  # float64, the columns that count from a seed's time


@dataclass(frozen=True)
class InputShape:
    """The sizes of one node type's inputs. None stands for a part that it lacks."""

    dense: int | None
    vocabulary: int | None
    embeddings: int | None

    @staticmethod
    def of(features: Features) -> "InputShape":
        return InputShape(
            None if features.dense is None else features.dense.shape[1],
            None if features.tokens is None else features.tokens.vocabulary_size,
            None if features.embedding_rows is None else features.num_embeddings,
        )


@dataclass(frozen=True)
class Labels:
    """What to predict for each row. Values of rows outside the splits mean nothing."""

    kind: str  # multiclass, binary, multilabel or regression, as in tasks/label_kinds.py
    classes: tuple[str, ...]  # Empty for amounts. For binary, the negative and then the positive.
    values: Tensor  # int64 [rows], bool [rows, classes] or float64 [rows]

    @property
    def has_tags(self) -> bool:
        return self.values.dim() == 2


@dataclass(frozen=True)
class NodeTarget:
    """Labelled rows as a reader gives them: one for each node of the type, or a table of their own.

    A row at time t sees everything up to and including t. Its label is about (t, t + horizon].
    """

    node_type: str
    labels: Labels
    split: Tensor  # int8 [rows]
    nodes: Tensor | None = None  # int64 [rows], ids within the type, for a table of their own
    time: Tensor | None = None  # float64 [rows], for a table of their own that has times
    horizon: float | None = None
    protocol: str = ""  # How the rows were split, in a phrase.
    split_at_random: bool = False
    known_at: Tensor | None = None  # float64 [rows], from when the label of each event is known
    weight: Tensor | None = None  # float64 [rows], how much each counts


@dataclass(frozen=True)
class SplitRule:
    by: str = "auto"  # random, time or given; auto is time for timed edges, and else random.
    per_source: bool = False
    valid: float | None = None  # When each split begins. None for the last tenths of the rows.
    test: float | None = None


@dataclass(frozen=True)
class EdgeTarget:
    """Which edges to predict, before they are split."""

    relations: tuple[Relation, ...]
    rule: SplitRule = SplitRule()
    labels: Labels | None = None  # Only the kind and classes: the values are with the edges.
    columns: tuple[str | None, ...] = (None,) * 4  # The user's src, dst, relation and time columns.
    horizon: float | None = None  # For a link forecast, whose `rule` has both dates.
    every: float | None = None  # The step between a link forecast's training times.
    repeats: bool = False  # Whether links that exist already count again.
    frozen: bool = False  # Whether timed edges are all evaluated on the graph as of the split.
    known_at: Tensor | None = None  # As in `NodeTarget`, for each row of the edges' table.
    weight: Tensor | None = None  # Likewise.


@dataclass(frozen=True)
class Examples:
    """The rows to learn from and to test on: a node or a pair, a time, a label and a split.

    They are no part of the graph, so they use no hop, and none is visible to another.
    """

    # int64, as the graph numbers them: [1, rows] of nodes, or [3, rows] as in `Graph.edge_list`
    subjects: Tensor
    split: Tensor  # int8 [rows]
    time: Tensor | None = None  # float64 [rows]
    labels: Labels | None = None
    horizon: float | None = None  # From its time to the end of a label's window, with any gap.
    protocol: str = ""  # How the rows were split, and what the graph holds.
    order: Tensor | None = None  # The rows in an order that does not depend on their file's.
    split_at_random: bool = False

    # Of nodes.
    node_type: str | None = None
    listed: bool = False  # Whether they have a table of their own, and not one row for each node.

    # Of pairs.
    relations: tuple[Relation, ...] = ()
    columns: tuple[str | None, ...] = ()  # As in `EdgeTarget`.
    repeats: bool = False
    rolling: bool = False  # Whether held-out edges stay in the graph, hidden only by their times.
    inputs: Features | None = None  # The pairs' own features, by `input_rows`.
    input_rows: Tensor | None = None

    known_at: Tensor | None = None  # float64 [rows], from when each timed row's label is known
    weight: Tensor | None = None  # float64 [rows], how much each counts

    @property
    def nodes(self) -> Tensor:
        """`[1, rows]`, or `[2, rows]` of sources and destinations."""
        return self.subjects[::2]

    @property
    def edges(self) -> Tensor:
        assert self.relations, "these examples are nodes"
        return self.subjects

    @property
    def node_types(self) -> list[str]:
        """Of the nodes, or of each relation's source and then its destination."""
        return [end for r in self.relations for end in (r.src, r.dst)] or [str(self.node_type)]

    @property
    def held_out_from(self) -> float:
        """The time of the first validation or test example."""
        assert self.time is not None
        return float(self.time.numpy()[self.split.numpy() > TRAIN].min(initial=np.inf))

    def input_rows_of(self, rows: Tensor) -> Tensor:
        """Where some examples are in `inputs`."""
        return rows if self.input_rows is None else self.input_rows[rows]

    @cached_property
    def rows(self) -> dict[str, Tensor]:
        """Of each split."""
        order = torch.arange(len(self.split)) if self.order is None else self.order
        return {name: order[self.split[order] == SPLITS.index(name)] for name in SPLITS[1:]}


@dataclass(frozen=True)
class EdgeTable:
    """An edge table. Its rows are the edge ids from `start` on."""

    name: str
    relations: tuple[Relation, ...]
    start: int
    count: int
    features: Features
    entry: str = ""  # The key in graph.yaml that it comes from, such as `edges.shipped`.
    known: str = ""  # Where it holds late columns of that entry: their `known`.


@dataclass(frozen=True)
class RawNodes:
    """One node type as a reader gives it."""

    count: int
    ids: pa.Array | None = None  # Text. None where a node's id is its position.
    dense: Tensor | None = None
    tokens: TokenBags | None = None
    # Nodes of at least this degree get a learned embedding; with None, none do.
    embedding_min_degree: int | None = None
    degrees: bool = False  # Whether the degrees are features too.
    time: Tensor | None = None  # float64 [count], from when each node exists
    history_columns: Columns | None = None  # float32 [count], what history sums
    dates: Columns | None = None  # float64 [count], on the graph's clock


@dataclass(frozen=True)
class RawEdgeTable:
    """The features of an edge table, with a row for each value of `Edges.row`."""

    relations: tuple[Relation, ...]
    count: int
    dense: Tensor | None = None
    tokens: TokenBags | None = None
    history_columns: Columns | None = None  # As those of `RawNodes`.
    dates: Columns | None = None
    # Where the table's own edges have labels: its features, without the label's column.
    pair_features: Features | None = None
    entry: str = ""  # These two are as in `EdgeTable`.
    known: str = ""


@dataclass(frozen=True)
class RawGraph:
    """A reader's result: the user's relations, without reverses."""

    nodes: dict[str, RawNodes]
    edges: dict[Relation, Edges]
    target: NodeTarget | EdgeTarget | None
    symmetric: frozenset[Relation] = frozenset()
    # Relations whose reverse is already among `edges`.
    mirrored: frozenset[Relation] = frozenset()
    encoders: dict[str, Any] = field(default_factory=dict)  # Fitted state, as plain JSON values.
    notes: tuple[str, ...] = ()  # What was inferred, merged or dropped on the way in.
    warnings: tuple[str, ...] = ()  # What may make a result wrong. The report repeats these.
    edge_tables: dict[str, RawEdgeTable] = field(default_factory=dict)
    # All else that was fitted or inferred while reading, as plain JSON values.
    readings: dict[str, Any] = field(default_factory=dict)
    # The relations that could show the question its future, each with the message that refuses it.
    unsafe: dict[Relation, str] = field(default_factory=dict)

    @property
    def late_relations(self) -> set[Relation]:
        """Those that only carry late columns, and are no rows of the user's."""
        return {r for table in self.edge_tables.values() if table.known for r in table.relations}

    keys: tuple[tuple[str, pa.Array, pa.Array], ...] = ()  # As in `Dataset`.

    def edge_times(self, relation: Relation) -> np.ndarray | None:
        """From when each edge exists, which is no earlier than the nodes at its ends do."""
        edges = self.edges[relation]
        time = edges.time
        for name, ids in ((relation.src, edges.src), (relation.dst, edges.dst)):
            if (exists := self.nodes[name].time) is not None:
                time = (
                    exists.numpy()[ids] if time is None else np.maximum(exists.numpy()[ids], time)
                )
        return time


@dataclass(frozen=True)
class Dataset:
    """`features`, `ids` and `times` follow the order of `graph.node_types`."""

    graph: Graph
    features: tuple[Features, ...]
    ids: tuple[pa.Array | None, ...]
    times: tuple[Tensor | None, ...]
    examples: Examples | None
    symmetric: tuple[Relation, ...]
    encoders: dict[str, Any]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    edge_tables: tuple[EdgeTable, ...]
    readings: dict[str, Any]
    # Each type's nodes in the order of the user's table; None where they are numbered so.
    file_order: tuple[Tensor | None, ...]
    last_time: float | None  # Of any edge or node.
    # The name, the values and their ids, of each unique column that keys point `to`.
    keys: tuple[tuple[str, pa.Array, pa.Array], ...] = field(default=(), kw_only=True)

    @cached_property
    def all_ids(self) -> pa.Array:
        """The user's id for each global id."""
        return pa.concat_arrays([self.ids_of(name) for name in self.graph.node_types])

    @cached_property
    def _indexes(self) -> dict[str, IdIndex]:
        by_type = zip(self.graph.node_types, self.ids, self.graph.node_counts, strict=True)
        return {name: IdIndex(ids, count) for name, ids, count in by_type}

    def ids_of(self, node_type: str) -> pa.Array:
        """The user's ids of a type's nodes, as text."""
        return self._indexes[node_type].ids

    def find(self, node_type: str, ids: pa.Array, key: str | None = None) -> np.ndarray:
        """Each id's number within its type, or -1. With a `key`, they are that one's values."""
        return self._indexes[node_type].find(self.ids_by_key(key, ids) if key else ids)

    @cached_property
    def _key_indexes(self) -> dict[str, tuple[IdIndex, pa.Array]]:
        return {name: (IdIndex(values), ids) for name, values, ids in self.keys}

    def ids_by_key(self, key: str, values: pa.Array) -> pa.Array:
        """Null for a value that no node has."""
        index, ids = self._key_indexes[key]
        return ids.take(pa.array(rows := index.find(values), mask=rows < 0))

    def is_asked(self, nodes: Tensor) -> np.ndarray:
        """Which of some global ids of the type that is asked about meet `predict.for`."""
        if ASKED not in self._key_indexes:
            return np.ones(len(nodes), bool)
        return self._key_indexes[ASKED][0].find(self.ids_at(nodes)) >= 0

    def ids_at(self, nodes: Tensor) -> pa.Array:
        """The user's ids of some global ids."""
        return take(self.all_ids, nodes.numpy())

    def edges_into(self, relation: int, nodes: Tensor) -> InEdges:
        """A relation's edges into each of some global ids, oldest first."""
        positions, ptr = self.graph.edges_of(relation, nodes)
        return self.graph.edges_at(segment_ids(ptr, len(positions)).numpy(), positions.numpy())

    def listed(self, node_type: str) -> Tensor:
        """The global ids of a type, in the order of the user's table."""
        order = self.file_order[self.graph.node_types.index(node_type)]
        nodes = self.graph.nodes_of(node_type)
        return nodes if order is None else nodes[order]

    def time_of(self, node_type: str, nodes: Tensor) -> Tensor | None:
        """From when these global ids of one type exist, if the type has times."""
        time = self.times[self.graph.node_types.index(node_type)]
        return None if time is None else time[nodes - self.graph.start_of(node_type)]
