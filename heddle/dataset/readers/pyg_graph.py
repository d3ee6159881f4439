"""From a PyG `Data` or `HeteroData` to a raw graph."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from heddle.data.dataset import (
    TRAIN,
    EdgeTarget,
    NodeTarget,
    RawEdgeTable,
    RawGraph,
    RawNodes,
    SplitRule,
)
from heddle.data.graph import Edges, Relation
from heddle.dataset.readers.pyg_edges import TIME_KEYS, EdgeType, find_mirrors, with_times_of
from heddle.dataset.readers.pyg_labels import (
    as_labels,
    given_split,
    has_node_labels,
    node_labels,
    takes_classes_from_split,
)
from heddle.dataset.readers.pyg_store import Store, feature_rows, one_number_each
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.origin import Source
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.sources import read_table
from heddle.questions.splits import first_empty, random_split, strata_of, time_split
from heddle.runtime.errors import HeddleError, suggest

_NODE_TIME_KEYS = ("node_time", "time")
_ALL_TIME_KEYS = (*TIME_KEYS, *_NODE_TIME_KEYS)
_ABOUT_SPLITS = re.compile(r"(^|_)(train|val|valid|test|split|time|timestamp|label_index)(_|$)")


class PygImport:
    """One pass over the graph.

    A trained model gets the optional attributes that it was trained with, and no others.
    """

    def __init__(self, data: Any, options: ReadOptions, ignore: Sequence[str]) -> None:
        self.options, self.stored = options, options.readings or {}
        self.notes: list[str] = []
        self.warnings: list[str] = []
        allowed = self.stored.get("attributes")
        if hasattr(data, "node_types"):
            self.node_stores = {n: Store(n, data[n], allowed, ignore) for n in data.node_types}
            edge_stores = {
                Relation(*triple): Store("__".join(triple), data[triple], allowed, ignore)
                for triple in data.edge_types
            }
            whole = Store("", data.stores[0], allowed, ignore)
            self.stores = [*self.node_stores.values(), *edge_stores.values(), whole]
        else:
            whole = Store("", data, allowed, ignore)
            self.node_stores, self.stores = {"node": whole}, [whole]
            edge_stores = {Relation("node", "to", "node"): whole}
        known = [name for s in self.stores for key in s.unread for name in (key, s.full(key))]
        if unknown := [name for name in ignore if name not in known]:
            raise HeddleError(
                f"data.ignore: the graph has no '{unknown[0]}'. {suggest(unknown[0], known)}"
            )
        self.counts = {name: _count(name, store) for name, store in self.node_stores.items()}
        self.types = [EdgeType(r, store, self.counts) for r, store in edge_stores.items()]
        self.nodes: dict[str, RawNodes] = {}

    def run(self, wanted: str | None, normalize: bool) -> RawGraph:
        self.nodes = {name: self._nodes(name, normalize) for name in self.node_stores}
        for kind in self.types:
            kind.read_pairs()
            kind.read_values()
        target: NodeTarget | EdgeTarget | None = None
        task = self.options.task
        on_edges = task == "link_prediction" or task.startswith("edge_")
        if self.options.with_labels and not on_edges:
            target = self._node_target(wanted)
            on_edges = target is None and task == "auto"
        if on_edges or task == "unsupervised":
            raw = self._one_way_graph(on_edges)
            raw = raw if on_edges else replace(raw, target=target)
        else:
            edges = self._relations()
            mirrors = find_mirrors(edges, self._rank(edges, []))
            edges |= {r: with_times_of(edges[mirror], edges[r]) for r, mirror in mirrors.items()}
            raw = RawGraph(self.nodes, edges, target, mirrored=frozenset(mirrors))
        return self._finished(raw)

    def _nodes(self, name: str, normalize: bool) -> RawNodes:
        store, count = self.node_stores[name], self.counts[name]
        time = store.optional(_NODE_TIME_KEYS, count, one_number_each)
        if "time" in store.chosen and not store.name and count in store.shape("edge_index"):
            self.notes.append("`time` is taken as that of the nodes. For edges, name it edge_time.")
        nodes = RawNodes(count, time=None if time is None else torch.from_numpy(time))
        if "x" not in store.keys:
            return replace(nodes, embedding_min_degree=0)
        need = f"have one row of finite numbers for each of the {count:,} nodes"
        try:
            x = torch.from_numpy(feature_rows(store.array("x")))
        except ValueError as error:
            raise store.error("x", need) from error
        if len(x) != count:
            raise store.error("x", need)
        return replace(nodes, dense=torch.nn.functional.normalize(x, p=1) if normalize else x)

    def _node_target(self, wanted: str | None) -> NodeTarget | None:
        names = [
            n for n, store in self.node_stores.items() if has_node_labels(store, self.counts[n])
        ]
        likely = [name for name in names if not self.node_stores[name].allows("y_index")]
        if self.options.task != "unsupervised" or len(names) == 1:  # There, labels are optional.
            likely = likely or names
        if not likely and wanted is None:
            return None
        name = wanted or (likely[0] if len(likely) == 1 else "")
        if name not in names:
            raise HeddleError(
                f"data.target must name a node type that has y. {suggest(name, names)}"
            )
        store, count = self.node_stores[name], self.counts[name]
        y = node_labels(store, count)
        protocol, at_random = "the data's own split", False
        split = given_split(store, ("{}_mask", "{}_idx"), count)
        labels, labelled = as_labels(store, "y", y, split, self.options)
        if split is None and (time := self.nodes[name].time) is not None:
            protocol, split = "a split by time", np.zeros(count, np.int8)
            split[labelled] = time_split(time.numpy()[labelled], SplitRule())
            if not first_empty(split):
                self._warn_of_time_split(f"{name} nodes")
            else:
                self.warnings.append(f"The {name} nodes have too few times for a split by time.")
                split = None
        if split is None:
            protocol, at_random = "a random split", True
            split = random_split(np.where(labelled, strata_of(labels), -1), self.options.split_seed)
        split_tensor = torch.from_numpy(split * labelled)
        return NodeTarget(name, labels, split_tensor, protocol=protocol, split_at_random=at_random)

    def _one_way_graph(self, predicts: bool) -> RawGraph:
        """An edge must be held out or left out together with its mirror, so one of each is kept."""
        edges = self._relations()
        reads_targets = predicts and self.stored.get("edge_targets", True)
        listed = self._read_edge_targets() if reads_targets else []
        chosen = [kind for kind in self.types if kind.edges.split is not None]
        rank = self._rank(edges, {r for kind in chosen for r in kind.rows})
        mirrors = find_mirrors(edges, rank)
        dropped = {r for r, mirror in mirrors.items() if rank(mirror) < rank(r)}
        if dropped:
            names = ", ".join(map(str, sorted(dropped)[:10])) + ", ..." * (len(dropped) > 10)
            self.notes.append(f"Left out as the reverse of another relation: {names}.")
        kept: dict[Relation, Edges] = {}
        for kind in self.types:
            for relation, pairs in kind.relations().items():
                if kind not in listed and relation in mirrors:
                    pairs = with_times_of(edges[mirrors[relation]], pairs)
                if relation not in dropped:
                    kept[relation] = pairs
        symmetric = frozenset(r for r in kept if mirrors.get(r) == r)
        raw = RawGraph(self.nodes, kept, None, symmetric)
        if not (predicts and self.options.with_labels):
            return raw
        relations = tuple(r for kind in chosen for r in kind.rows if r in kept)
        if not relations and self.options.task != "link_prediction":
            return raw
        given = any((np.asarray(kept[r].split) > TRAIN).any() for r in relations)
        labels = next((kind.labels for kind in chosen), None)
        rule = SplitRule("given" if given else "auto")
        target = EdgeTarget(relations or tuple(kept), rule, labels)
        return self._with_usable_times(replace(raw, target=target), target)

    def _read_edge_targets(self) -> list[EdgeType]:
        """Read the edges' splits and labels. Returns the types whose edges now come from lists."""
        types = sorted(self.types, key=lambda kind: kind.relation.name.startswith("rev_"))
        labelled = [kind for kind in types if kind.label_key][:1]
        if self.options.task == "link_prediction":
            labelled = []
        elif not labelled and self.options.task != "auto":
            return []
        listed = []
        for kind in labelled or types if self.options.with_labels else []:
            kind.read_split(self._has_node_masks(kind))
        for kind in [] if labelled else types:
            if kind.edges.split is None:
                kind.read_lists()
                listed += [kind] * (kind.edges.split is not None)
        if labelled and self.options.with_labels:
            labelled[0].read_labels(self.options)
        return listed

    def _has_node_masks(self, kind: EdgeType) -> bool:
        store = kind.store
        if store is not self.node_stores.get("node"):
            return False
        masks = [key for key in store.keys if re.fullmatch("(train|val|valid|test)_mask", key)]
        fit = bool(masks) and all(store.shape(key)[:1] == (len(kind.edges),) for key in masks)
        count = self.counts["node"]
        return not fit or (len(kind.edges) == count and has_node_labels(store, count))

    def _with_usable_times(self, raw: RawGraph, target: EdgeTarget) -> RawGraph:
        """The graph without its times, where they and the split of the edges exclude each other."""
        timed = {r: t for r in target.relations if (t := raw.edge_times(r)) is not None and len(t)}
        if not timed:
            return raw
        time = np.concatenate(list(timed.values()))
        if target.rule.by == "given":
            split = np.concatenate([raw.edges[relation].split for relation in timed])
            offsets = dict(zip(self.counts, np.cumsum([0, *self.counts.values()]), strict=False))
            source = np.concatenate([raw.edges[r].src + offsets[r.src] for r in timed])
            first_held = np.full(sum(self.counts.values()), np.inf)
            np.minimum.at(first_held, source[split > TRAIN], time[split > TRAIN])
            if (time < first_held[source])[split == TRAIN].all():
                return raw
            reason = "the data's own split trains on edges that come after held-out ones"
        elif not first_empty(time_split(time, SplitRule())):
            self._warn_of_time_split("edges")
            return raw
        else:
            reason = "the edges have too few times for a split by time"
        self.warnings.append(f"The times are left out, since {reason}.")
        for store in self.stores:
            store.give_up(_ALL_TIME_KEYS, reason)
        return replace(
            raw,
            nodes={name: replace(nodes, time=None) for name, nodes in raw.nodes.items()},
            edges={relation: replace(edges, time=None) for relation, edges in raw.edges.items()},
        )

    def _warn_of_time_split(self, what: str) -> None:
        self.warnings.append(
            f"The {what} have times and no split of their own, so the latest are held out. "
            "Results are not comparable with those of a random split."
        )

    def _relations(self) -> dict[Relation, Edges]:
        return {r: edges for kind in self.types for r, edges in kind.relations().items()}

    def _rank(
        self, edges: dict[Relation, Edges], chosen: Collection[Relation]
    ) -> Callable[[Relation], Any]:
        """Orders relations, so that the first of two mirrored ones is the one to keep."""
        trained = set(self.stored.get("relations", ()))
        by_name = self.stored.get("relation_order") == "name"
        order = {r: at for at, r in enumerate(sorted(edges) if by_name else edges)}
        return lambda r: (
            str(r) not in trained,
            r not in chosen,
            r.name.startswith("rev_"),
            order[r],
        )

    def _finished(self, raw: RawGraph) -> RawGraph:
        """With its edge tables, its readings, and a note of all that was read or left out."""
        timed = any(key in _ALL_TIME_KEYS for store in self.stores for key in store.chosen)
        readings: dict[str, Any] = {
            "attributes": [store.full(key) for store in self.stores for key in store.chosen],
            "relations": list(map(str, raw.edges)),
            "history": self.stored.get("history", self.options.history),
            "own_columns": dict(self.stored.get("own_columns", {})),
            "clock": _plain_clock() if timed else {},
        }
        if takes_classes_from_split(self.options):
            readings["classes_from_split"] = True
        tables: dict[str, RawEdgeTable] = {}
        for kind in self.types:
            relations = tuple(r for r in kind.rows if r in raw.edges)
            if kind.features is not None and relations:
                name = kind.store.name or "edges"
                if kind.labels and name not in readings["own_columns"]:
                    readings["own_columns"][name] = kind.columns_without_label()
                kept = readings["own_columns"].get(name)
                tables[name] = kind.table(relations, readings["history"], kept)
        if readings["attributes"]:
            self.notes.append(f"Read from PyG: {', '.join(readings['attributes'])}.")
        self._name_what_is_left_out(raw.target)
        notes, warnings = tuple(self.notes), tuple(self.warnings)
        return replace(raw, notes=notes, warnings=warnings, edge_tables=tables, readings=readings)

    def _name_what_is_left_out(self, target: NodeTarget | EdgeTarget | None) -> None:
        unread = [(s.full(key), key, why) for s in self.stores for key, why in s.unread.items()]
        if not (unread and self.options.with_labels):
            return
        names = (f"{name} ({why})" if why else name for name, _, why in unread)
        self.notes.append(f"Left out of the PyG graph: {', '.join(names)}.")
        if isinstance(target, NodeTarget):
            ours = target.protocol != "the data's own split"
        else:
            ours = target is not None and target.rule.by != "given"
        if ours and (splitting := [name for name, key, _ in unread if _ABOUT_SPLITS.search(key)]):
            self.warnings.append(
                f"Heddle made its own split and left out {', '.join(splitting)}, so results may "
                "not be comparable with those published for this data."
            )


def _count(name: str, store: Store) -> int:
    try:
        return int(store.pyg.num_nodes)
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise HeddleError(
            f"The node type '{name}' has neither a tensor x nor num_nodes. Set one."
        ) from error


def _plain_clock() -> dict[str, Any]:
    """PyG compares times as they stand, so whatever they count they stay plain numbers."""
    source = Source(Path(), "the PyG graph", frame=pa.table({"time": [0]}), time_unit="steps")
    clock = Clock()
    clock.read(read_table(source, None, []), "time")
    return clock.state
