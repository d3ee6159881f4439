"""New rows joined to a graph that is built already, with no work for the rest of it."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.data.dataset import Dataset
from heddle.data.ids import IdIndex
from heddle.dataset.overlay_building import ChangesOldRows
from heddle.ingest.cells import values
from heddle.ingest.cells.origin import Source
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.spec.spec import EdgeSpec
from heddle.ingest.tables.edges import read_end
from heddle.ingest.tables.entries import Entries
from heddle.ingest.tables.joined import Joined
from heddle.ingest.tables.keys import key_name, time_key
from heddle.ingest.tables.nodes import NodeTable, read_node_ids
from heddle.runtime.errors import HeddleError


@dataclass(frozen=True)
class Outsiders:
    """By type, ids that the old tables name although the type's own table does not keep them."""

    left_out: dict[str, IdIndex] = field(default_factory=dict)
    all: dict[str, IdIndex] = field(default_factory=dict)  # With those that only edges name.
    listed: dict[str, int] = field(default_factory=dict)  # How many ids each table keeps.
    unique: dict[str, IdIndex] = field(
        default_factory=dict
    )  # By edge table, its first such column.

    @staticmethod
    def of(joined: Joined) -> "Outsiders":
        found = {}
        for name, listed in joined.node_tables.items():
            named = [joined.left_out.get(name, listed.ids[:0])] + [
                read_end(joined.edge_tables[table], end).ids
                for table, edge in joined.spec.edges.items()
                for end in (edge.src, edge.dst)
                if end.type == name and edge.dangling != "error" and not end.to
            ]
            found[name] = IdIndex(_others(named, listed.ids))
        left_out = {name: IdIndex(ids) for name, ids in joined.left_out.items()}
        listed_counts = {name: len(nodes.ids) for name, nodes in joined.node_tables.items()}
        unique = {
            name: IdIndex(values.distinct(values.ids(joined.edge_tables[name], edge.unique[0])))
            for name, edge in joined.spec.edges.items()
            if edge.unique
        }
        return Outsiders(left_out, found, listed_counts, unique)


class JoinedRows(Joined):
    """Its tables hold only the new rows. Its nodes are the new ones, and the old that they name.

    `owners` has the node type, if any, whose rows each source holds.
    """

    most_combinations = 100_000

    def __init__(
        self, entries: Entries, old: Dataset, outsiders: Outsiders, owners: dict[Source, str]
    ) -> None:
        self.old, self.outsiders, self.owners = old, outsiders, owners
        super().__init__(entries)

    def listed_counts(self, name: str) -> tuple[int, int]:
        """How many old nodes of a type its table lists, and how many new ones."""
        if name not in self.node_tables:
            return 0, 0
        old = self.outsiders.listed.get(name, len(self.old.ids_of(name)))
        return old, len(self.node_tables[name].ids)

    def _is_old(self, name: str, ids: pa.Array) -> np.ndarray:
        return self.old.find(name, ids) >= 0

    def _node_table(self, name: str) -> NodeTable:
        ids = values.ids(self.entries.tables[f"nodes.{name}"], self.spec.nodes[name].id)
        if name in self.outsiders.all and (self.outsiders.all[name].find(ids) >= 0).any():
            raise ChangesOldRows
        for to in self.spec.nodes[name].unique_columns:
            table = self.entries.tables[f"nodes.{name}"]
            owners = self.old.ids_by_key(key_name(name, to), values.whole(values.ids(table, to)))
            problem = f"another {name} has this value already, but keys need it to be unique."
            table.refuse(as_mask(pc.not_equal(owners, ids)), to, problem)
        return super()._node_table(name)

    def _ids_by_key(self, name: str, cells: values.Cells) -> values.Cells:
        old = self.old.ids_by_key(name, values.whole(cells))
        return pc.coalesce(old, super()._ids_by_key(name, cells))

    def _edge_table(self, name: str) -> Table:
        table = super()._edge_table(name)
        if unique := self.spec.edges[name].unique:
            ids = values.distinct(values.ids(table, unique[0]))
            if (self.outsiders.unique[name].find(ids) >= 0).any():
                raise ChangesOldRows
        return table

    def _listed(self, name: str, table: Table) -> NodeTable:
        node = self.spec.nodes[name]
        found = read_node_ids(name, node, table, [])
        if not (repeated := self._is_old(name, found.ids)).any():
            return found
        if node.duplicates == "last" or node.unique:
            raise ChangesOldRows
        if node.duplicates == "error":
            row = int(repeated.argmax())
            raise found.table.error(
                row,
                node.id,
                f"the graph has the {name} {values.shown(found.ids[row])} already. Give a new id, "
                f"or let a row replace an older one with `duplicates: last` under nodes.{name}.",
            )
        return NodeTable(found.table.take(np.flatnonzero(~repeated)), found.ids.filter(~repeated))

    def _owner(self, edge: EdgeSpec) -> str | None:
        return self.owners.get(edge.source)

    def _known(self, name: str, named: list[values.Cells]) -> pa.Array:
        listed = super()._known(name, named)
        for table, edge in self.spec.edges.items():
            if (column := time_key(self.spec, edge)) and edge.time.node_type == name:  # type: ignore[union-attr]
                self.edge_tables[table].reading(column).update(self.entries.readings["ids"][name])
                named = [*named, values.ids(self.edge_tables[table], column)]
        others = _others(named, listed)
        if (new := self.left_out.get(name)) is not None:
            earlier = others.filter(self.outsiders.left_out[name].find(others) >= 0)
            self.left_out[name] = pa.concat_arrays([new.filter(~self._is_old(name, new)), earlier])
        if not (is_old := self._is_old(name, others)).all():
            others = others.filter(is_old)
        return pa.concat_arrays([listed, others]) if len(listed) else others

    def _old_times(self, name: str) -> np.ndarray:
        """NaN for a new node."""
        nodes = self.old.find(name, self.ids[name])
        old = self.old.times[self.old.graph.node_types.index(name)]
        time = np.full(len(nodes), np.nan)
        time[nodes >= 0] = -np.inf if old is None else old.numpy()[nodes[nodes >= 0]]
        return time

    def _read_node_times(self, name: str) -> np.ndarray | None:
        if name not in self.node_times and (time := super()._read_node_times(name)) is not None:
            old = self._old_times(name)
            self.node_times[name] = np.where(np.isnan(old), time, old)
        return self.node_times[name]

    def _time_error(self, name: str, node: int, message: str) -> HeddleError:
        if (listed := self.node_tables.get(name)) and node < len(listed.ids):
            return listed.table.error(node, self.spec.nodes[name].id, message)
        return super()._time_error(name, node, message)

    def _inherited_times(self, name: str, giver: str) -> np.ndarray:
        """An old node has its one giver, so an edge to a node of another time is one too many."""
        time, (nodes, givers) = self._old_times(name), self._givers(name, giver)
        given = self._times_of(giver, givers, f"nodes.{name}.time") if len(nodes) else time[:0]
        counts = np.bincount(nodes[given != time[nodes]], minlength=len(time)) + ~np.isnan(time)
        self._require_one_giver(name, giver, counts)
        time[nodes] = given
        return time


def _others(named: list[values.Cells], listed: pa.Array) -> pa.Array:
    """The distinct ids that are not listed."""
    chunks = [part for cells in named for part in getattr(cells, "chunks", [cells])]
    ids = pc.unique(pa.chunked_array(chunks, listed.type))
    ids = ids.drop_null() if ids.null_count else ids
    return ids.filter(pc.invert(pc.is_in(ids, listed))) if len(listed) else ids
