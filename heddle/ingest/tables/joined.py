"""The entries joined on their ids: each type's nodes, each table's edges, and their times."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.origin import fold, same_table
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.spec.spec import EdgeSpec, EndSpec, TimeFrom
from heddle.ingest.tables.edges import End, TableEdges, pair_up, read_end, refuse_dangling
from heddle.ingest.tables.entries import Entries
from heddle.ingest.tables.keys import ids_by_key, key_name, time_key
from heddle.ingest.tables.nodes import NodeTable, join_ids, read_node_ids
from heddle.ingest.tables.repeats import once_each
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError

LEFT_OUT = -2  # In place of a node's position, for an id that its type's `where` left out.


def latest_of(times: list[np.ndarray]) -> np.ndarray | None:
    """For each row, the latest of any of these columns. A lone one is not copied."""
    return reduce(partial(pieces.rowwise, np.maximum), times) if times else None


class Joined:
    """A type's first nodes are the rows of its table. Those that only edges name come after."""

    most_combinations = 200_000_000  # Edges of a table whose rows list several ids at both ends.

    def __init__(self, entries: Entries) -> None:
        self.entries, self.spec = entries, entries.spec
        for name in self.spec.nodes:
            self._settle_ids(name)
        self.left_out: dict[str, pa.Array] = {}
        # The values of each column that keys point `to`, and the id of each.
        self.keys = {
            key_name(name, to): ids_by_key(entries.tables[f"nodes.{name}"], node.id, to)
            for name, node in self.spec.nodes.items()
            for to in node.unique_columns
        }
        self.node_tables = {
            name: self._node_table(name) for name, node in self.spec.nodes.items() if node.source
        }
        self.edge_tables = {name: self._edge_table(name) for name in self.spec.edges}
        self.ids: dict[str, pa.Array] = {}
        self.edges = self._join()
        self.node_times: dict[str, np.ndarray | None] = {}
        for name in self.spec.nodes:
            self._read_node_times(name)
        self.row_times = {name: self._row_times(name) for name in self.spec.edges}

    def find(self, node_type: str, table: Table, column: str, to: str | None = None) -> np.ndarray:
        """Each id's position within the type; -1 for an unknown one, or `LEFT_OUT`."""
        if not to:
            table.reading(column).update(self.entries.readings["ids"][node_type])
        ids = values.ids(table, column)
        ids = self._ids_by_key(key_name(node_type, to), ids) if to else ids
        nodes = values.codes(ids, self.ids[node_type])
        if node_type in self.left_out:
            nodes[as_mask(pc.is_in(ids, self.left_out[node_type]))] = LEFT_OUT
        return nodes

    def note_dropped(self, key: str, things: str, nodes: np.ndarray) -> None:
        for mark, what in ((-1, "an unknown id"), (LEFT_OUT, "a node that `where` left out")):
            if count := np.count_nonzero(nodes == mark):
                self.entries.notes.append(f"{key}: dropped {count:,} {things} that name {what}.")

    def edge_times(self, name: str) -> np.ndarray | None:
        """From when each edge of a table exists, which is no earlier than its ends do."""
        spec, edges = self.spec.edges[name], self.edges[name]
        parts = [
            pieces.take(time, which)
            for time, which in (
                (self.row_times[name], edges.rows),
                (self.node_times[spec.src.type], edges.src),
                (self.node_times[spec.dst.type], edges.dst),
            )
            if time is not None
        ]
        return latest_of(parts)

    def _settle_ids(self, name: str) -> None:
        """All columns with a type's ids read them alike, and so will those that ask about them."""
        tables, node = self.entries.tables, self.spec.nodes[name]
        columns = [
            (tables[f"edges.{table}"], column, end.separator)
            for table, edge in self.spec.edges.items()
            for end in (edge.src, edge.dst)
            if end.type == name and not end.to
            for column in end.columns
        ]
        columns += [(tables[f"nodes.{name}"], node.id, None)] if node.source else []
        settled = self.entries.readings.setdefault("ids", {}).setdefault(name, {})
        table, column, _ = columns[0]
        table.reading(column).update(settled)
        settled["keeps_point"] = values.settle_ids(columns)

    def _ids_by_key(self, name: str, cells: values.Cells) -> values.Cells:
        """Null for a value that no node has."""
        keys, ids = self.keys[name]
        return pc.take(ids, pc.index_in(cells, keys))

    def _read_end(self, table: Table, spec: EndSpec) -> End:
        end = read_end(table, spec)
        if not spec.to:
            return end
        ids = self._ids_by_key(key_name(spec.type, spec.to), end.ids)
        return replace(end, ids=ids.fill_null(""), keys=end.ids)

    def _node_table(self, name: str) -> NodeTable:
        key, node = f"nodes.{name}", self.spec.nodes[name]
        table = once_each(self.entries.tables[key], node.unique, self.entries.notes)
        if not node.where:
            return self._listed(name, table)
        kept = table.take(np.flatnonzero(self.entries.kept_rows(key, table)))
        found = self._listed(name, kept)
        listed = pc.unique(values.ids(table, node.id)).drop_null()
        self.left_out[name] = listed.filter(pc.invert(pc.is_in(listed, found.ids)))
        return found

    def _listed(self, name: str, table: Table) -> NodeTable:
        node = self.spec.nodes[name]
        if len(table) == 0:
            raise table.column_error(node.id, f"the table of nodes.{name} has no rows.")
        return read_node_ids(name, node, table, self.entries.notes)

    def _edge_table(self, name: str) -> Table:
        key, edge = f"edges.{name}", self.spec.edges[name]
        table = self.entries.tables[key]
        if (kept := self._rows_of_nodes(edge, table)) is not None and len(kept) < len(table):
            dropped = f"{key}: the {len(table) - len(kept):,} dropped rows give no edges."
            self.entries.notes.append(dropped)
            if edge.time_column and 2 * len(kept) < len(table) and not self.left_out:
                self.entries.warnings.append(
                    f"{dropped} If they are events, take the nodes from a table of their own, "
                    "or from the edges alone."
                )
            table = table.take(kept)
        if edge.where:
            table = table.take(np.flatnonzero(self.entries.kept_rows(key, table)))
        return once_each(table, edge.unique, self.entries.notes)

    def _rows_of_nodes(self, edge: EdgeSpec, table: Table) -> np.ndarray | None:
        """A row that a node table dropped gives no foreign keys either. In a forecast, though,
        and where timed edges are predicted, rows with a time of their own are events and count."""
        if (owner := self._owner(edge)) is None:
            return None
        node = self.spec.nodes[owner]
        rule = self.entries.readings["known"] or {}
        asks_edges = rule.get("timed") and rule.get("strictly_before")
        if (self.entries.readings["recipe"] or asks_edges) and edge.time_column:
            return None
        for end in (edge.src, edge.dst):
            if end.type == owner and [*map(fold, end.columns)] == [fold(node.id)]:
                kept = self.node_tables[owner].table.positions
                if kept is None or table.positions is None:
                    return kept
                return np.flatnonzero(np.isin(table.positions, kept))
        return None

    def _owner(self, edge: EdgeSpec) -> str | None:
        """A table's rows are nodes of the type that has the most ids in it."""
        sharing = [
            name for name, node in self.spec.nodes.items()
            if node.source and same_table(node.source, edge.source)
        ]  # fmt: skip
        return max(sharing, key=lambda name: len(self.node_tables[name].ids), default=None)

    def _join(self) -> dict[str, TableEdges]:
        specs, notes = self.spec.edges, self.entries.notes
        ends = {
            (name, side): self._read_end(self.edge_tables[name], end)
            for name, edge in specs.items()
            for side, end in enumerate((edge.src, edge.dst))
        }
        positions: dict[tuple[str, int], np.ndarray] = {}
        for node_type in self.spec.nodes:
            of_type = {key: end for key, end in ends.items() if end.spec.type == node_type}
            positions |= self._join_type(node_type, of_type)
        edges = {}
        for name, edge in specs.items():
            table = self.edge_tables[name]
            both = [(ends[name, side], positions[name, side]) for side in (0, 1)]
            for end, nodes in both if edge.dangling != "drop" else ():
                refuse_dangling(name, table, end, nodes == -1)
            found = pair_up(name, table, both, self.most_combinations, notes)
            lowest = np.minimum(found.src, found.dst)
            self.note_dropped(f"edges.{name}", "edges", lowest)
            edges[name] = found.take(lowest >= 0) if (lowest < 0).any() else found
        return edges

    def _join_type(
        self, name: str, ends: dict[tuple[str, int], End]
    ) -> dict[tuple[str, int], np.ndarray]:
        listed = self.node_tables.get(name)
        known = self._known(name, [end.ids for end in ends.values()])
        left_out = self.left_out.get(name, known[:0])
        extend = [  # A key to another column has no id to add.
            not listed or (self.spec.edges[table].dangling == "add" and not end.spec.to)
            for (table, _), end in ends.items()
        ]
        reserved = pa.concat_arrays([known, left_out]) if len(left_out) else known
        ids, found = join_ids(reserved, [end.ids for end in ends.values()], extend)
        if len(left_out):
            added = np.arange(len(known), len(ids) - len(left_out))
            renumbered = np.r_[: len(known), [LEFT_OUT] * len(left_out), added, -1].astype(np.int32)
            ids = pa.concat_arrays([known, ids[len(reserved) :]])
            found = [renumbered[nodes] for nodes in found]
        if listed and len(ids) > len(known):
            count = len(ids) - len(known)
            self.entries.notes.append(f"Added {count:,} {name} nodes that only edges name.")
        self.ids[name] = ids
        return dict(zip(ends, found, strict=True))

    def _known(self, name: str, named: list[values.Cells]) -> pa.Array:
        """The ids that a type has before its edges, which have `named` some, add any."""
        listed = self.node_tables.get(name)
        return listed.ids if listed else pa.array([], values.TEXT)

    def _read_node_times(self, name: str) -> np.ndarray | None:
        """A node that its type's table lacks has always existed, unless it inherits a time."""
        if name not in self.node_times:
            time, found = self.spec.nodes[name].time, None
            if isinstance(time, TimeFrom):
                found = self._inherited_times(name, time.node_type)
            elif time:
                found = self.entries.times(self.spec.nodes[name], self.node_tables[name].table)
                found = np.pad(
                    found, (0, len(self.ids[name]) - len(found)), constant_values=-np.inf
                )
            self.node_times[name] = found
        return self.node_times[name]

    def _inherited_times(self, name: str, giver: str) -> np.ndarray:
        key = f"nodes.{name}.time"
        if not any({e.src.type, e.dst.type} == {name, giver} for e in self.spec.edges.values()):
            raise self.entries.error(key, f"no table of edges joins {name} to {giver}. Add one.")
        nodes, givers = self._givers(name, giver)
        self._require_one_giver(name, giver, np.bincount(nodes, minlength=len(self.ids[name])))
        return self._times_of(giver, givers, key)

    def _givers(self, name: str, giver: str) -> tuple[np.ndarray, np.ndarray]:
        """The distinct pairs of nodes of the two types that an edge joins, in ascending order."""
        parts = [np.empty(0, np.int64)]
        for table, edge in self.spec.edges.items():
            edges = self.edges[table]
            if (edge.src.type, edge.dst.type) == (name, giver):
                parts.append(edges.src.astype(np.int64) << 32 | edges.dst)
            elif (edge.dst.type, edge.src.type) == (name, giver):
                parts.append(edges.dst.astype(np.int64) << 32 | edges.src)
        return np.divmod(np.unique(np.concatenate(parts)), 1 << 32)

    def _require_one_giver(self, name: str, giver: str, counts: np.ndarray) -> None:
        if (wrong := counts != 1).any():
            node = int(wrong.argmax())
            raise self._time_error(
                name,
                node,
                f"the {name} {values.shown(self.ids[name][node])} is joined to {counts[node]:,} "
                f"{giver} nodes ({wrong.sum():,} such nodes), but takes its time from exactly one. "
                f"Correct the edges, leave it out with `where`, or give nodes.{name} its own time.",
            )

    def _time_error(self, name: str, node: int, message: str) -> HeddleError:
        return self.entries.error(f"nodes.{name}.time", message)

    def _times_of(self, node_type: str, nodes: np.ndarray, key: str) -> np.ndarray:
        known = self._read_node_times(node_type)
        assert known is not None
        if not np.isfinite(time := known[nodes]).all():
            cell = values.shown(self.ids[node_type][nodes[np.isfinite(time).argmin()]])
            problem = f"the {node_type} {cell} has no time to give. Add it to its table."
            raise self.entries.error(key, problem)
        return time

    def _row_times(self, name: str) -> np.ndarray | None:
        spec, table, edges = self.spec.edges[name], self.edge_tables[name], self.edges[name]
        if not isinstance(spec.time, TimeFrom):
            return pieces.spilled(self.entries.times(spec, table)) if spec.time else None
        key, giver = f"edges.{name}.time", spec.time.node_type
        if column := time_key(self.spec, spec):
            nodes = self.find(giver, table, column)[edges.rows]
            if (nodes < 0).any():
                problem = f"{key} comes from a {giver}, but the graph has none with this id."
                fix = "Correct the id, or leave the row out with `where`."
                raise table.error(int(edges.rows[nodes.argmin()]), column, f"{problem} {fix}")
        elif (spec.src.type == giver) != (spec.dst.type == giver):
            nodes = edges.src if spec.src.type == giver else edges.dst
        else:
            raise self.entries.error(key, f"exactly one end must be a {giver}. Name a column.")
        # A row that lists several nodes takes the earliest; each edge still waits for its own ends.
        time = np.full(len(table), np.inf)
        np.minimum.at(time, edges.rows, self._times_of(giver, nodes, key))
        return time
