"""The edges of a PyG graph: their values, their splits, and the reverses that it holds already."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from heddle.data.dataset import TRAIN, UNUSED, Columns, Features, Labels, RawEdgeTable
from heddle.data.graph import Edges, Relation
from heddle.dataset.readers.pyg_labels import PART_NAMES, as_labels, given_split
from heddle.dataset.readers.pyg_store import Store, feature_rows, one_number_each
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.tables.edges import group_by
from heddle.runtime.errors import HeddleError

TIME_KEYS = ("edge_time", "time")
_LISTS = ("{}_edge_index", "{}_pos_edge_index")


@dataclass(eq=False)
class EdgeType:
    """One edge type of PyG, which `edge_type` may divide into several relations."""

    relation: Relation
    store: Store
    counts: Mapping[str, int]  # The nodes of each type.
    edges: Edges = field(init=False)
    kinds: np.ndarray | None = None  # Each edge's `edge_type`.
    rows: dict[Relation, Any] = field(init=False)  # Which of `edges` each relation has.
    features: np.ndarray | None = None
    labels: Labels | None = None
    _value_keys: list[str] = field(default_factory=list)

    def read_pairs(self) -> None:
        key = self.store.first(["edge_index", *(form.format("train") for form in _LISTS)])
        if key is None:
            raise HeddleError(f"{self.relation} has no edge_index.")
        self.edges, self.kinds = self._listed(key)
        self._divide()

    def _divide(self) -> None:
        self.rows = {self.relation: slice(None)}
        if self.kinds is not None:
            kinds, numbers = np.unique(self.kinds, return_inverse=True)
            self.rows = {
                replace(self.relation, name=f"{self.relation.name}:{kind}"): rows
                for kind, rows in zip(kinds, group_by(numbers, len(kinds)), strict=True)
            }

    def _listed(self, key: str) -> tuple[Edges, np.ndarray | None]:
        """The pairs of `edge_index` or the like, and their `edge_type`."""
        pairs = self.store.integers(key)
        if pairs.ndim != 2 or 2 not in pairs.shape:
            raise self.store.error(key, "have shape [2, edges]")
        src, dst = pairs if len(pairs) == 2 else pairs.T
        for ids, name in ((src, self.relation.src), (dst, self.relation.dst)):
            if name not in self.counts or ((ids < 0) | (ids >= self.counts[name])).any():
                raise HeddleError(
                    f"The {key} of {self.relation} names a '{name}' node that is absent."
                )
        if (key := key.replace("index", "type")) not in self.store.keys:
            return Edges(src, dst), None
        kinds = self.store.array(key)
        if kinds.size == len(src):
            return Edges(src, dst), kinds.ravel()
        one_hot = kinds.ndim == 2 and len(kinds) == len(src) and np.isin(kinds, (0, 1)).all()
        if not (one_hot and (kinds.sum(axis=1) == 1).all()):
            raise self.store.error(key, f"hold one number for each of the {len(src):,} edges")
        return Edges(src, dst), kinds.argmax(axis=1)

    def read_values(self) -> None:
        store, count, before = self.store, len(self.edges), len(self.store.chosen)
        self.features = store.optional(["edge_attr"], count, feature_rows)
        self.edges = replace(
            self.edges,
            time=store.optional(TIME_KEYS, count, one_number_each),
            weight=store.optional(["edge_weight"], count, _weights),
            row=None if self.features is None else np.arange(count),
        )
        self._value_keys = store.chosen[before:]

    def read_split(self, node_masks: bool) -> None:
        """With `node_masks`, this is a `Data` whose `train_mask` and the like belong to nodes."""
        store, count = self.store, len(self.edges)
        forms = ["edge_{}_mask", "{}_edge_mask", *([] if node_masks else ["{}_mask", "{}_idx"])]
        if (split := given_split(store, forms, count)) is not None:
            if not (split == TRAIN).any():
                split[split == UNUSED] = TRAIN
            if (split > TRAIN).any():
                self.edges = replace(self.edges, split=split)

    def read_lists(self) -> None:
        """Take the split from lists such as `valid_edge_index`, whose edges have no values."""
        store, keys = self.store, {}
        for part, names in PART_NAMES.items():
            spellings = (form.format(name) for name in names for form in _LISTS)
            if key := next(filter(store.allows, spellings), None):
                keys[part] = key
        typed = {key.replace("index", "type") in store.keys for key in keys.values()}
        typed |= set() if TRAIN in keys else {self.kinds is not None}
        if (
            keys.keys() <= {TRAIN}
            or len(typed) > 1
            or (self.kinds is not None and typed == {False})
        ):
            return
        parts = {TRAIN: (self.edges, self.kinds)} | {
            part: self._listed(keys[part]) for part in keys
        }
        if TRAIN in keys:
            replaced = {"edge_index", "edge_type"} & set(store.keys)
            store.unread |= dict.fromkeys(sorted(replaced), f"{keys[TRAIN]} takes its place")
        store.give_up(self._value_keys, "the lists of held-out edges have none")
        store.chosen += keys.values()
        pairs, kinds = zip(*parts.values(), strict=True)
        self.edges = Edges(
            np.concatenate([edges.src for edges in pairs]),
            np.concatenate([edges.dst for edges in pairs]),
            split=np.repeat(np.array(list(parts), np.int8), list(map(len, pairs))),
        )
        self.kinds, self.features = np.concatenate(kinds) if typed == {True} else None, None
        self._divide()

    @property
    def label_key(self) -> str | None:
        """With `edge_label_index`, the labels are those of other pairs, often made-up ones.
        In a `Data`, a `y` with a row for each node is the nodes'."""
        store, rows = self.store, (len(self.edges),)
        if "edge_label_index" in store.keys:
            return None
        if store.shape("edge_label")[:1] == rows:
            return "edge_label"
        is_of_edges = bool(store.name) or rows != (self.counts[self.relation.src],)
        return "y" if is_of_edges and store.allows("y") and store.shape("y")[:1] == rows else None

    def read_labels(self, options: ReadOptions) -> None:
        key, given = str(self.label_key), self.edges.split
        self.store.chosen += ["y"] * (key == "y")
        self.labels, labelled = as_labels(self.store, key, self.store.array(key), given, options)
        split = np.int8(TRAIN) if given is None else given
        self.edges = replace(self.edges, label=self.labels.values.numpy(), split=split * labelled)

    def relations(self) -> dict[Relation, Edges]:
        return {relation: self.edges.take(rows) for relation, rows in self.rows.items()}

    def columns_without_label(self) -> list[int]:
        """The columns of `edge_attr` that are no copy of the label, scaled or one-hot."""
        assert self.features is not None and self.labels is not None
        rows = np.asarray(self.edges.split) != UNUSED
        label = self.labels.values.numpy()[rows].astype(np.float64)
        label = label[:, None] if label.ndim == 1 else label
        _, first, groups = np.unique(label, axis=0, return_index=True, return_inverse=True)

        def is_copy(column: np.ndarray) -> bool:
            if 2 * len(first) <= len(label):
                return bool((column == column[first][groups.ravel()]).all())
            with np.errstate(all="ignore"):
                return len(label) > 2 and abs(np.corrcoef(column, label[:, 0])[0, 1]) > 0.9999

        return [i for i, column in enumerate(self.features[rows].T) if not is_copy(column)]

    def table(
        self, relations: tuple[Relation, ...], history: bool, without_label: list[int] | None
    ) -> RawEdgeTable:
        assert self.features is not None
        dense = torch.from_numpy(self.features)
        names = tuple(f"edge_attr[{column}]" for column in range(dense.shape[1]))
        return RawEdgeTable(
            relations,
            len(dense),
            dense,
            history_columns=Columns(names, dense) if history else None,
            pair_features=Features(dense[:, without_label]) if without_label else None,
        )


def _weights(array: np.ndarray) -> np.ndarray:
    if not ((weights := one_number_each(array)) > 0).all():
        raise ValueError("some weights are not above zero")
    return weights


def find_mirrors(
    edges: dict[Relation, Edges], rank: Callable[[Relation], Any]
) -> dict[Relation, Relation]:
    """For each relation that has one, the first by `rank` that holds its edges reversed.

    An undirected relation is its own mirror.
    """

    def fingerprint(src_type: str, dst_type: str, pairs: Edges) -> tuple[str, str, int]:
        return src_type, dst_type, hash(np.sort(_keys(pairs)).tobytes())

    forward = {r: fingerprint(r.src, r.dst, pairs) for r, pairs in edges.items()}
    flipped = {r: fingerprint(r.dst, r.src, pairs.flipped()) for r, pairs in edges.items()}
    owners = {forward[r]: r for r in sorted(edges, key=rank, reverse=True)}
    return {
        r: r if mark == forward[r] else owners[mark]
        for r, mark in flipped.items()
        if mark in owners
    }


def with_times_of(mirror: Edges, edges: Edges) -> Edges:
    """A reverse without times of its own would show every edge before it happened."""
    if edges.time is not None or mirror.time is None:
        return edges
    time = np.empty(len(edges))
    time[_keys(edges).argsort(kind="stable")] = mirror.time[
        _keys(mirror.flipped()).argsort(kind="stable")
    ]
    return replace(edges, time=time)


def _keys(edges: Edges) -> np.ndarray:
    return (edges.src.astype(np.int64) << 32) | edges.dst
