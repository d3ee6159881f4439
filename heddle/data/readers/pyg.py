"""The readers for PyG: a `Data` or `HeteroData` object, and a data set by name."""

import inspect
import os
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import SPLITS, Labels, NodeTarget, RawGraph, RawNodes
from heddle.data.graph import Edges, Relation
from heddle.data.readers.base import NameSettings, PathSettings, Reader, ReadOptions
from heddle.data.splits import random_split, strata_of
from heddle.data.tables.edges import group_by
from heddle.errors import HeddleError, suggest
from heddle.files import cache_root
from heddle.options import setting

_FAMILIES = dict.fromkeys(("Cora", "CiteSeer", "PubMed"), "Planetoid")


@dataclass
class PygSettings(NameSettings, PathSettings):
    target: str | None = setting(None, "PyG: the node type to predict, if several have `y`.")
    normalize: bool = setting(False, "PyG: scale each row of `x` to sum to 1.")
    options: dict[str, Any] = setting({}, "PyG: more arguments, as `+data.options.split=full`.")

    def open(self) -> Reader:
        root = self.location if self.path else None
        data = load_pyg_dataset(str(self.name), root, self.options)
        return PygReader(data, self.target, self.normalize)


class PygReader(Reader):
    """Reads `x`, `y`, the masks, `edge_index` and `edge_type`. A node's id is its position."""

    def __init__(self, data: Any, target: str | None = None, normalize: bool = False) -> None:
        self.data, self.target, self.normalize = data, target, normalize

    def inputs(self) -> None:
        return None

    def read(self, options: ReadOptions) -> RawGraph:
        data = self.data
        hetero = hasattr(data, "node_types")
        stores = {name: data[name] for name in data.node_types} if hetero else {"node": data}
        nodes = {name: self._nodes(name, store) for name, store in stores.items()}
        edges: dict[Relation, Edges] = {}
        for triple in data.edge_types if hetero else [("node", "to", "node")]:
            edges |= _relations(Relation(*triple), data[triple] if hetero else data, nodes)
        target = self._target(stores, nodes, options) if options.with_labels else None
        mirrors = _mirrors(edges)
        if options.task not in ("link_prediction", "unsupervised"):
            return RawGraph(nodes, edges, target, mirrored=frozenset(mirrors))
        # An edge must be held out or left out together with its mirror, so one of each is kept.
        kept = {r: e for r, e in edges.items() if _plainness(r) <= _plainness(mirrors.get(r, r))}
        return RawGraph(nodes, kept, target, frozenset(r for r in kept if mirrors.get(r) == r))

    def _nodes(self, name: str, store: Any) -> RawNodes:
        count, x = store.num_nodes, store.get("x")
        if count is None:
            raise HeddleError(f"The node type '{name}' has neither x nor num_nodes. Set one.")
        if x is None:
            return RawNodes(int(count), embedding_min_degree=0)
        x = torch.as_tensor(x).detach().cpu().to_dense().float()
        x = (x[:, None] if x.dim() == 1 else x.flatten(1)).contiguous()
        if len(x) != count or not x.isfinite().all():
            raise HeddleError(f"x of '{name}' must have one row of finite numbers for each node.")
        if self.normalize:
            x = torch.nn.functional.normalize(x, p=1, dim=1)
        return RawNodes(int(count), dense=x)

    def _target(
        self, stores: dict[str, Any], nodes: dict[str, RawNodes], options: ReadOptions
    ) -> NodeTarget | None:
        with_labels = [name for name, store in stores.items() if _node_labels(store) is not None]
        if not with_labels and self.target is None:
            return None
        name = self.target or (with_labels[0] if len(with_labels) == 1 else "")
        if name not in with_labels:
            raise HeddleError(
                f"data.target must name a node type that has y. {suggest(name, with_labels)}"
            )
        labels, labelled = _labels(_node_labels(stores[name]), options.implied_label_type)
        split = _masks(stores[name], nodes[name].count)
        if split is None:
            split = random_split(np.where(labelled, strata_of(labels), -1), options.split_seed)
        return NodeTarget(name, labels, torch.from_numpy(split * labelled))


def _node_labels(store: Any) -> Any:
    y = store.get("y")
    if y is not None and len(y) == store.num_nodes:
        return y.detach().cpu()
    if "train_y" not in store:
        return None
    y = torch.full((store.num_nodes,), -1)  # As PyG's RDF data sets hold them.
    for part in ("train", "test"):
        y[store[f"{part}_idx"]] = store[f"{part}_y"]
    return y


def _labels(y: Tensor, implied: str | None) -> tuple[Labels, np.ndarray]:
    """NaN, and a negative class, mark a node without a label."""
    y = y.squeeze(1) if y.dim() == 2 else y
    if y.dim() == 2:
        if not ((y == 0) | (y == 1) | y.isnan()).all():
            raise HeddleError(
                "A y with several columns must hold only 0 and 1: one for each class."
            )
        names = tuple(map(str, range(y.shape[1])))
        return Labels("multilabel", names, y == 1), y.isfinite().all(1).numpy()
    if implied == "numeric" or (y.is_floating_point() and implied is None):
        return Labels("regression", (), y.double().nan_to_num(0, 0, 0)), y.isfinite().numpy()
    labelled = y.isfinite() & (y >= 0)
    classes, numbers = y[labelled].long().unique(return_inverse=True)
    values = torch.zeros(len(y), dtype=torch.int64).masked_scatter(labelled, numbers)
    kind = "binary" if len(classes) == 2 else "multiclass"
    return Labels(kind, tuple(map(str, classes.tolist())), values), labelled.numpy()


def _masks(store: Any, count: int) -> np.ndarray | None:
    """The split from masks or index lists. Of several columns of masks, the first is used."""
    split = np.zeros(count, np.int8)
    for name, prefixes in (("train", ["train"]), ("valid", ["val", "valid"]), ("test", ["test"])):
        keys = [f"{prefix}_{form}" for prefix in prefixes for form in ("mask", "idx")]
        for key in [key for key in keys if key in store][:1]:
            rows = store[key].cpu().numpy()
            rows = rows[:, 0] if rows.ndim == 2 else rows
            rows = rows.astype(bool) if key.endswith("mask") else rows
            if split[rows].any():
                raise HeddleError(f"{key} overlaps another split. Each node may be in only one.")
            split[rows] = SPLITS.index(name)
    return split if split.any() else None


def _relations(relation: Relation, store: Any, nodes: dict[str, RawNodes]) -> dict[Relation, Edges]:
    if store.get("edge_index") is None:
        raise HeddleError(f"{relation} has no edge_index.")
    src, dst = store["edge_index"].cpu().numpy()
    for ids, name in ((src, relation.src), (dst, relation.dst)):
        if name not in nodes or (len(ids) and not 0 <= ids.min() <= ids.max() < nodes[name].count):
            raise HeddleError(f"The edge_index of {relation} names a '{name}' node that is absent.")
    if store.get("edge_type") is None:
        return {relation: Edges(src, dst)}
    types, numbers = np.unique(store["edge_type"].cpu().numpy(), return_inverse=True)
    return {
        Relation(relation.src, f"{relation.name}:{kind}", relation.dst): Edges(src[at], dst[at])
        for kind, at in zip(types, group_by(numbers, len(types)), strict=True)
    }


def _plainness(relation: Relation) -> tuple[bool, Relation]:
    return relation.name.startswith("rev_"), relation


def _mirrors(edges: dict[Relation, Edges]) -> dict[Relation, Relation]:
    """PyG graphs often hold their reverses already: in a relation of their own, or undirected."""

    def fingerprint(src_type: str, dst_type: str, pairs: Edges) -> tuple[str, str, int]:
        keys = np.sort((pairs.src.astype(np.int64) << 32) | pairs.dst)
        return src_type, dst_type, hash(keys.tobytes())

    own = {r: fingerprint(r.src, r.dst, pairs) for r, pairs in edges.items()}
    flipped = {r: fingerprint(r.dst, r.src, pairs.flipped()) for r, pairs in edges.items()}
    owners = {mark: r for r, mark in sorted(own.items())}
    return {
        r: r if mark == own[r] else owners[mark] for r, mark in flipped.items() if mark in owners
    }


def load_pyg_dataset(name: str, root: Path | None, options: dict[str, Any]) -> Any:
    """The graph of a class in `torch_geometric.datasets`: `DBLP`, or `Planetoid/Cora`."""
    from torch_geometric import datasets

    family, _, member = (f"{_FAMILIES[name]}/{name}" if name in _FAMILIES else name).partition("/")
    if family not in datasets.__all__:
        known = [*_FAMILIES, *datasets.__all__]
        raise HeddleError(f"data.name: PyG has no data set '{family}'. {suggest(family, known)}")
    kind = getattr(datasets, family)
    arguments = {**options, **({"name": member} if member else {})}
    with ExitStack() as stack:
        if "root" in inspect.signature(kind).parameters:
            root = root or cache_root() / "pyg" / family
            if root.is_dir() and not (root.stat().st_mode & 0o222 and os.access(root, os.W_OK)):
                root = _linked_copy(root, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            arguments["root"] = str(root)
        stack.enter_context(redirect_stdout(sys.stderr))
        try:
            dataset = kind(**arguments)
        except Exception as error:  # Each class fails in its own way, often in a download.
            raise HeddleError(
                f"PyG could not load '{name}': {type(error).__name__}: {error}\nCheck data.name "
                "(Class or Class/name), data.options, and that data.path holds or can fetch it."
            ) from error
        if len(dataset) != 1:
            raise HeddleError(f"data.name: '{name}' holds {len(dataset)} graphs, not one.")
        return dataset[0]


def _linked_copy(folder: Path, copy: Path) -> Path:
    """PyG writes beside its raw files, so a read-only folder is mirrored by links."""
    for path in folder.rglob("*"):
        if path.is_file():
            link = copy / path.relative_to(folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
    return copy
