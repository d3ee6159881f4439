"""New rows for the tables of a loaded graph, read as that graph's own were."""

import pickle
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from heddle.data.dataset import Dataset, RawGraph
from heddle.dataset.active_nodes import ActiveNodes, activity_rule
from heddle.dataset.assemble import goes_by
from heddle.dataset.joined_rows import JoinedRows, Outsiders
from heddle.dataset.overlay_building import ChangesOldRows, NewPart
from heddle.dataset.raw_graph import graph_of
from heddle.ingest.cells import values
from heddle.ingest.cells.origin import Source, fold, same_table
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.sources import read_tables
from heddle.ingest.spec.computed import stored_columns
from heddle.ingest.spec.fields import parts_of
from heddle.ingest.spec.known import as_known
from heddle.ingest.spec.spec import EdgeSpec, GraphSpec, NodeSpec, TimeFrom
from heddle.ingest.tables.entries import Entries, entry_columns, with_columns, with_stored_delimiter
from heddle.ingest.tables.joined import Joined
from heddle.ingest.tables.row_cells import ExtendedTable, Row, Spelling, extended, merged, read_rows
from heddle.ingest.tables.vectors import vectors
from heddle.questions.population import asked_rows
from heddle.runtime.errors import HeddleError, suggest

# The new rows of each source that has any.
NewRows = dict[Source, list[Row]]
_LONG_READINGS = {"edge_encoders", "profiles", "headers", "activity"}  # As `_Fitted`.


class _Fitted(dict[str, Any]):
    """States that reading leaves as they are. A vocabulary is too long to copy for each request."""

    def __deepcopy__(self, memo: Any) -> dict[str, Any]:
        return dict(self)


class _Readings(dict[str, Any]):
    """Each request reads by a copy of these, which unpickling makes many times sooner."""

    def __init__(self, readings: dict[str, Any]) -> None:
        super().__init__(readings)
        self._fitted = {key: readings[key] for key in readings.keys() & _LONG_READINGS}
        self._others = pickle.dumps({k: v for k, v in readings.items() if k not in self._fitted})

    def __deepcopy__(self, memo: Any) -> dict[str, Any]:
        return pickle.loads(self._others) | {k: dict(v) for k, v in self._fitted.items()}


class RowReader:
    """`dataset` is what a trained model reads of `spec`, without the `dropped` relations."""

    def __init__(self, spec: GraphSpec, dataset: Dataset, dropped: Sequence[str]) -> None:
        self.dropped, spec = dropped, as_known(spec, dataset.readings)
        self._on_disk, self.spec, self.dataset = spec, _for_rows(spec), dataset
        self._options = ReadOptions(
            encoders=_Fitted(dataset.encoders),
            readings=_Readings(dataset.readings),
            with_labels=False,
        )
        sources = spec.sources
        self._same = {a: [b for b in sources if same_table(a, b)] for a in sources}
        self._spellings: dict[Source, dict[str, Spelling]] = defaultdict(dict)
        self._headers: dict[Source, set[str]] = defaultdict(set)
        self._rule = activity_rule(spec, dataset.readings)
        self._matched: dict[Source, list[str]] = defaultdict(list)  # What only that rule reads.
        matched = list(self._rule.forecast.where) if self._rule and self._rule.forecast else []
        for key, entry in self.spec.entries.items():
            if entry.source:
                (header := self._headers[entry.source]).update(dataset.readings["headers"][key])
                self._spellings[entry.source] |= self._spellings_of(key, entry)
                columns = stored_columns(matched, entry.compute)
                self._matched[entry.source] += [name for name in columns if fold(name) in header]

    @cached_property
    def may_change_old_rows(self) -> bool:
        """Whether graph.yaml allows any rows for which `part` raises `ChangesOldRows`."""
        dataset = self.dataset
        symmetric = [t.name for t in dataset.edge_tables if {*t.relations} & {*dataset.symmetric}]
        return (
            any(
                node.where or node.duplicates == "last" or name not in dataset.graph.node_types
                for name, node in self.spec.nodes.items()
            )
            or any(
                edge.dangling != "error" or (name in symmetric and (edge.features or edge.weight))
                for name, edge in self.spec.edges.items()
            )
            or any(entry.unique for entry in self.spec.entries.values())
        )

    def parse(self, rows: Any) -> NewRows:
        """A row belongs to its entry's table, and so to all of the entries that read that."""
        if not isinstance(rows, Mapping):
            raise HeddleError("rows: expected {ENTRY: [{column: value}, ...]}.")
        found: NewRows = {}
        for name, given in rows.items():
            entry = self._entry(name)
            assert entry.source
            same = self._same[entry.source]
            used = [name for s in same for name in (*self._matched[s], *self._spellings[s])]
            new = read_rows(name, given, used, _key_columns(entry), self._headers[entry.source])
            found |= dict.fromkeys(same, merged(found.get(entry.source, []), new))
        return {source: new for source, new in found.items() if new}

    def part(self, rows: NewRows) -> NewPart:
        """With no work for the old rows. Raises `ChangesOldRows`."""
        joined = self._joined_alone(rows)
        listed = {name: joined.listed_counts(name) for name in joined.spec.nodes}
        return NewPart(self._graph_of(joined), listed)

    def open_events(self, rows: NewRows) -> pa.Table:
        """The edges whose label is empty, as a table of pairs. If `rows` add to the table of the
        events, only they count."""
        question = self.dataset.readings["question"]
        name = question["edge"]
        joined: Joined | None = None
        added = len(rows.get(self.spec.edges[name].source, ()))
        with suppress(ChangesOldRows):
            joined = self._joined_alone(rows) if added else None
        joined = joined or self._joined(rows)
        spec, table, edges = self.spec.edges[name], joined.edge_tables[name], joined.edges[name]
        label = next(f.column for f in spec.features if fold(f.column) == fold(question["label"]))
        cells = table.columns[label]
        if not values.is_list(cells.type):
            cells = values.text(table, label)
            is_amount = self.dataset.readings["label"]["type"] == "numeric"
            cells = values.without_missing_marks(cells) if is_amount else cells
        is_open = as_mask(cells.is_null())
        is_open &= asked_rows(joined, f"edges.{name}", table)
        if added and isinstance(table, ExtendedTable):
            is_open &= table.are_new()
        if not (chosen := is_open[edges.rows]).any():
            raise HeddleError(
                f"Every {'new ' * bool(added)}row of edges.{name} has its '{label}' already"
                f"{' or does not meet predict.for' * bool(spec.asked_for)}, so there is none to "
                "predict. Add rows that leave it empty, or give pairs=FILE."
            )
        edges, time = edges.take(chosen), joined.edge_times(name)
        assert time is not None
        own = with_columns(table, {column: column for column in question["own"]}).columns
        pairs = {column: own[column].take(edges.rows) for column in own.column_names}
        pairs["src"] = joined.ids[spec.src.type].take(edges.src)
        pairs["dst"] = joined.ids[spec.dst.type].take(edges.dst)
        return pa.table(pairs | {"time": joined.entries.clock.show(time[chosen])})

    def active_nodes(self, rows: NewRows) -> ActiveNodes:
        """For a forecast that has an `activity_rule`."""

        def with_rows(source: Source, old: Table) -> Table:
            known = self._spellings[source]
            spellings = {name: known.get(name, Spelling()) for name in old.columns.column_names}
            return extended(source, old, rows.get(source, []), spellings)

        assert self._rule
        return ActiveNodes.read(self._on_disk, self._rule, self._options, with_rows)

    def _joined_alone(self, rows: NewRows) -> JoinedRows:
        edges = {name: edge for name, edge in self.spec.edges.items() if edge.source in rows}
        named = {end.type for edge in edges.values() for end in (edge.src, edge.dst)}
        named |= {e.time.node_type for e in edges.values() if isinstance(e.time, TimeFrom)}
        nodes = {
            k: node for k, node in self.spec.nodes.items() if k in named or node.source in rows
        }
        if not nodes.keys() <= set(self.dataset.graph.node_types):
            raise ChangesOldRows  # The graph keeps no ids of a type that the model does not know.
        spec = self.spec.model_copy(update={"nodes": nodes, "edges": edges})
        for name, node in nodes.items():
            if node.source in rows and self._has_loose_keys(name):
                raise ChangesOldRows
        tables = {s: extended(s, None, rows.get(s, []), self._spellings[s]) for s in spec.sources}
        entries = Entries(spec, self._options, tables)
        return JoinedRows(entries, self.dataset, self._outsiders, self._owners)

    def _has_loose_keys(self, node_type: str) -> bool:
        """Whether old edges may hold a key to a column of this type that no node had."""
        dropping = (edge for edge in self.spec.edges.values() if edge.dangling == "drop")
        return any(end.to and end.type == node_type for e in dropping for end in (e.src, e.dst))

    def whole(self, rows: NewRows) -> RawGraph:
        """All of the tables, with the rows at their ends."""
        return self._graph_of(self._joined(rows))

    def _joined(self, rows: NewRows) -> Joined:
        tables = {
            source: extended(source, old, rows.get(source, []), self._spellings[source])
            for source, old in self.tables.items()
        }
        return Joined(Entries(self.spec, self._options, tables))

    def _graph_of(self, joined: Joined) -> RawGraph:
        raw, known = graph_of(joined), set(self.dataset.graph.relations)
        edges = {r: e for r, e in raw.edges.items() if not any(goes_by(r, n) for n in self.dropped)}
        for name, table in raw.edge_tables.items():
            for relation in set(table.relations) & edges.keys() - known:
                if len(rows := edges.pop(relation).row):  # type: ignore[arg-type]
                    problem = f"the model was not trained on {relation}. Leave the row out."
                    column = str(self.spec.edges[name].relation)
                    raise joined.edge_tables[name].error(int(rows[0]), column, problem)  # type: ignore[index]
        return replace(raw, edges=edges)

    def prepare(self) -> None:
        """Read the tables now, so that no request has to."""
        _ = self.tables, self._outsiders

    @cached_property
    def tables(self) -> dict[Source, Table]:
        """Read at the first use, and kept. Vectors from files of their own become columns."""
        spec, wanted = self._on_disk, defaultdict[Any, list[str]](list)
        for key, entry in spec.entries.items():
            if entry.source:
                source = with_stored_delimiter(entry.source, key, self.dataset.readings)
                wanted[source] += entry_columns(spec, entry)
        tables = read_tables(wanted, [])
        for entry in spec.entries.values():
            for feature in entry.features:
                if feature.file and entry.source:
                    table = tables[entry.source]
                    matrix = vectors(table, feature.column, feature.file)[0].astype("float32")
                    cells = pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
                    columns = table.columns.append_column(feature.column, cells)
                    tables[entry.source] = replace(table, columns=columns)
        return tables

    @cached_property
    def _outsiders(self) -> Outsiders:
        if not self.may_change_old_rows:
            return Outsiders()
        return Outsiders.of(Joined(Entries(self.spec, self._options, self.tables)))

    @cached_property
    def _owners(self) -> dict[Source, str]:
        graph = self.dataset.graph
        by_size = sorted(zip(graph.node_counts, graph.node_types, strict=True))
        nodes = [(name, self.spec.nodes.get(name)) for _, name in by_size]
        return {s: name for name, n in nodes if n and n.source for s in self._same[n.source]}

    def _entry(self, name: Any) -> NodeSpec | EdgeSpec:
        entries = {key: entry for key, entry in self.spec.entries.items() if entry.source}
        found = [entries[key] for key in (name, f"nodes.{name}", f"edges.{name}") if key in entries]
        if len(found) > 1:
            raise HeddleError(f"rows.{name}: say which is meant, nodes.{name} or edges.{name}.")
        if found:
            return found[0]
        if name in self.spec.nodes:
            raise HeddleError(
                f"rows.{name}: this type has no table. A new id in one of its edges is a new node."
            )
        hint = suggest(name, [key.partition(".")[2] for key in entries])
        raise HeddleError(f"rows.{name!s:.60}: graph.yaml has no such nodes or edges. {hint}")

    def _spellings_of(self, key: str, entry: NodeSpec | EdgeSpec) -> dict[str, Spelling]:
        readings, (kind, _, name) = self.dataset.readings, key.partition(".")
        encoders = self.dataset.encoders if kind == "nodes" else readings.get("edge_encoders", {})
        found = {}
        for column in entry_columns(self.spec, entry):
            reading = readings.get("columns", {}).get(key, {}).get(column, {})
            is_amount = "keeps_point" not in reading and entry.source
            decimal = is_amount and (entry.source.decimal or reading.get("decimal"))  # type: ignore[union-attr]
            found[column] = Spelling(decimal or ".", keeps_point=bool(reading.get("keeps_point")))
        for end in (entry.src, entry.dst) if isinstance(entry, EdgeSpec) else ():
            for column in found.keys() & end.columns:
                found[column] = replace(found[column], separator=end.separator or "|")
        late = [table.name for table in self.dataset.edge_tables if table.entry == key]
        stored = [encoders.get(name, []), *(readings["edge_encoders"][part] for part in late)]
        states = {fold(state["column"]): state for part in stored for state in part}
        for feature in (f for f in entry.features if f.column in found):  # Not a computed one.
            spelling, state = found[feature.column], states.get(fold(feature.column), {})
            if feature.type == "vector":
                spelling = Spelling(is_vector=True)
            elif feature.type in ("category", "tags"):
                known = frozenset(state.get("vocabulary", ()))
                spelling = replace(spelling, separator=feature.separator or "|", categories=known)
            found[feature.column] = spelling
        if isinstance(entry, EdgeSpec):
            for column in found.keys() & entry.explode:
                found[column] = replace(found[column], separator=entry.separator or "|")
        return found


def _for_rows(spec: GraphSpec) -> GraphSpec:
    """Errors name the rows, and not a file. Every vector is in a column."""

    def inline(entry: Any) -> Any:
        features = tuple(feature.model_copy(update={"file": None}) for feature in entry.features)
        return entry.model_copy(update={"features": features})

    nodes, edges = ({k: inline(v) for k, v in group.items()} for group in (spec.nodes, spec.edges))
    return spec.model_copy(update={"origin": "rows", "nodes": nodes, "edges": edges})


def _key_columns(entry: NodeSpec | EdgeSpec) -> list[str]:
    """Those without which a row would silently add nothing."""
    if isinstance(entry, NodeSpec):
        return stored_columns([*parts_of(entry.id), *entry.where], entry.compute)
    ends = [end.columns[0] for end in (entry.src, entry.dst) if len(end.columns) == 1]
    named = [*(part for end in ends for part in parts_of(end)), *entry.where]
    return stored_columns(named, entry.compute)
