"""The audit of a question with times, for features that were written after their examples.

It looks only at columns without `known`, so declaring one settles it. The evidence itself is in
ingest/tables/leaks.py.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from heddle.data.dataset import EdgeTarget, NodeTarget, RawGraph
from heddle.ingest.cells import values
from heddle.ingest.cells.dates import dates
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.origin import fold
from heddle.ingest.cells.table import Table
from heddle.ingest.spec.known import own_keys
from heddle.ingest.spec.spec import FeatureSpec
from heddle.ingest.tables import leaks
from heddle.ingest.tables.data_warnings import looks_like_dates
from heddle.ingest.tables.joined import Joined
from heddle.questions.events import only
from heddle.questions.splits import strata_of
from heddle.runtime import pieces
from heddle.runtime.errors import SuspectDataError

Finding = tuple[str, str, str]  # An entry's key, a column, and what gives it away.
_MOST_PHRASES = 32  # Text with no more values is audited as a category is.


def refuse_leaks(joined: Joined, graph: RawGraph) -> None:
    audit = _Audit(joined, graph)
    if not len(audit.asked):
        return
    lines: dict[tuple[str, str], str] = {}
    checks = audit.late_dates, audit.giveaways, audit.summaries, audit.summaries_over_two_joins
    for key, column, why in (finding for check in checks for finding in check()):
        where, fix = f"{key}, column {column}", "add `static: true` to this entry"
        if feature := audit.undeclared[key].get(column):
            where = f"{key}.features.{column}"
            fix = f"write `{column}: {{type: {feature.type}, known: at_once}}`"
        if column in joined.spec.entries[key].asked_for:
            where, fix = f"predict.for.{column}", f"{fix} under {key}.features"
        lines.setdefault((key, column), f"- {where}: {why}. If it is known in advance, {fix}.")
    if lines:
        raise SuspectDataError(
            f"{joined.spec.origin}: these columns seem to be written after the examples that read "
            "them, so the scores would be too good.\n" + "\n".join(lines.values()) + "\nOtherwise "
            "remove each, or say when it is known with `known:` and `after`, a column of times or "
            "a delay such as `2d`. Other columns of the same tables may be as late."
        )


class _Audit:
    def __init__(self, joined: Joined, graph: RawGraph) -> None:
        self.joined, self.spec, self.graph = joined, joined.spec, graph
        self._columns: dict[tuple[str, str], np.ndarray] = {}
        predict = joined.entries.predict
        self.undeclared: dict[str, dict[str, FeatureSpec]] = {}
        for key, entry in self.spec.entries.items():
            # An edge's label may be a feature, which its own example never reads.
            label = predict.column if predict and key in predict.entries else None
            exempt = [fold(name) for name in (label, entry.time_column) if name]
            self.undeclared[key] = {
                f.column: f
                for f in (*entry.features, *self._of_population(key))
                if f.known is None and f.type != "vector" and fold(f.column) not in exempt
            }
        self.suspects = {
            key: {name: f for name, f in features.items() if _is_plain(f)}
            for key, features in self.undeclared.items()
        }

    def _of_population(self, key: str) -> Iterator[FeatureSpec]:
        """A column of `predict.for` chooses the examples, so it must be as early as a feature."""
        entry = self.spec.entries[key]
        listed = {fold(feature.column) for feature in entry.features}
        for column in (name for name in entry.asked_for if fold(name) not in listed):
            rule, kind = entry.asked_for[column], "category"
            while rule.unlike and not (rule.above or rule.below):
                rule = rule.unlike
            if rule.above or rule.below:
                kind = "date" if looks_like_dates(self._table(key), column) else "numeric"
            yield FeatureSpec.model_construct(column=column, type=kind)

    @cached_property
    def _node_examples(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, node and time of each example in use."""
        target = self.graph.target
        assert isinstance(target, NodeTarget)
        rows = np.flatnonzero(target.split.numpy())
        nodes = rows if target.nodes is None else target.nodes.numpy()[rows]
        if target.time is not None:
            return rows, nodes, target.time.numpy()[rows]
        exists = self.joined.node_times[target.node_type]
        return rows, nodes, np.full(len(rows), -np.inf) if exists is None else exists[nodes]

    @cached_property
    def asked(self) -> np.ndarray:
        """The examples' times, in order. A question without times has none."""
        entries = self.joined.entries
        times: list[np.ndarray | None] = []
        if entries.predict and entries.predict.edges:
            times = list(map(self.joined.edge_times, entries.predict.edges))
        elif entries.options.task == "link_prediction":  # It takes all edges.
            times = list(map(self.joined.edge_times, self.spec.edges))
        elif isinstance(self.graph.target, NodeTarget):
            times = [self._node_examples[2]]
        time = np.concatenate([np.empty(0), *(time for time in times if time is not None)])
        return np.unique(time[np.isfinite(time)])

    def late_dates(self) -> Iterator[Finding]:
        for key in self.suspects if self.joined.entries.clock.is_calendar else ():
            for column in (name for name, f in self.suspects[key].items() if f.type == "date"):
                cells = self._column(key, column)
                if share := leaks.share_of_late_dates(cells, self._since(key), self.asked):
                    yield key, column, f"{share:.0%} of its dates lie ahead when their row is read"

    def giveaways(self) -> Iterator[Finding]:
        target, predict = self.graph.target, self.joined.entries.predict
        if not (target and target.labels and predict):
            return
        if isinstance(target, EdgeTarget):
            key, edges = predict.entries[0], [self.graph.edges[r] for r in target.relations]
            rows = np.concatenate([np.asarray(e.row)[np.asarray(e.split) > 0] for e in edges])
            subjects, time = rows, self._since(key)[rows]
        else:
            key, (rows, subjects, time) = f"nodes.{target.node_type}", self._node_examples
        keys = self._optional_keys(key)
        if not (self.undeclared[key] or keys):
            return
        # Each subject's last example, since a column of unique values would tell its earlier ones.
        order = np.flatnonzero(subjects < len(self._table(key)))
        order = order[time[order].argsort(kind="stable")]
        order = order[np.sort(len(order) - 1 - np.unique(subjects[order][::-1], True)[1])]
        label = strata_of(target.labels) if target.labels.classes else target.labels.values.numpy()
        subjects, label = subjects[order], label[rows[order]]
        columns = {name: self._column(key, name)[subjects] for name in self.undeclared[key]}
        for (name,) in leaks.giveaways({n: has[subjects] for n, has in keys.items()}, label):
            edge = self.spec.edges[name]
            column = (edge.dst, edge.src)[
                own_keys(self.spec, key.removeprefix("nodes."))[name]
            ].columns[0]
            yield f"edges.{name}", column, "whether it is empty gives the label away"
        for names in leaks.giveaways(columns, label):
            for name in names:
                how = "".join(f"with '{other}' " for other in names if other != name) or "alone "
                yield key, name, f"{how}it gives the label away almost perfectly"

    def _optional_keys(self, key: str) -> dict[str, np.ndarray]:
        """For each key in a node's own row that is empty at times, 1 where it is filled."""
        kind, _, node_type = key.partition(".")
        found = {}
        for name, side in own_keys(self.spec, node_type).items() if kind == "nodes" else ():
            edges, count = self.joined.edges[name], len(self._table(key))
            filled = np.bincount((edges.src, edges.dst)[side], minlength=count)[:count].clip(max=1)
            if not (filled.all() or self.spec.edges[name].static):
                found[name] = filled
        return found

    def summaries_over_two_joins(self) -> Iterator[Finding]:
        """Such as a customer's total of the amounts in the lines of their orders."""
        for middle, node in self.spec.nodes.items():
            for up, side in own_keys(self.spec, middle).items() if node.source else ():
                edge, keys = self.spec.edges[up], self.joined.edges[up]
                own = f"nodes.{(edge.dst, edge.src)[side].type}"
                if not any(f.type == "numeric" for f in self.suspects[own].values()):
                    continue
                parent, count = np.full(len(self.joined.ids[middle]), -1), len(self._table(own))
                parent[(keys.src, keys.dst)[side]] = (keys.dst, keys.src)[side]
                for name, nodes, time, cells in self._rows_naming(middle):
                    kept = ((owner := parent[nodes]) >= 0) & (owner < count)
                    cells = {column: found[kept] for column, found in cells.items()}
                    is_calendar = self.joined.entries.clock.is_calendar
                    linked = leaks.LinkedRows(owner[kept], time[kept], cells, is_calendar)
                    of = f"edges.{name}, through edges.{up}"
                    yield from self._summaries(own, np.arange(count), linked, of)

    def _rows_naming(
        self, node_type: str
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray, dict[str, np.ndarray]]]:
        """Each other timed table's name, and its rows' nodes of this type, times and columns."""
        keys = own_keys(self.spec, node_type)
        for name, edge in self.spec.edges.items():
            edges, ends = self.joined.edges[name], (edge.src.type, edge.dst.type)
            if name in keys or node_type not in ends:
                continue
            side, nodes = ends.index(node_type), (edges.src, edges.dst)
            if (time := self.joined.edge_times(name)) is not None:
                cells = self._cells(f"nodes.{ends[1 - side]}", nodes[1 - side])
                yield name, nodes[side], time, cells | self._cells(f"edges.{name}", edges.rows)

    def summaries(self) -> Iterator[Finding]:
        """A node's totals may be in its own table, or be repeated in each of its edges' rows."""
        for name, edge in self.spec.edges.items():
            if (time := self.joined.edge_times(name)) is None:
                continue
            key, edges = f"edges.{name}", self.joined.edges[name]
            ends = [(f"nodes.{edge.src.type}", edges.src), (f"nodes.{edge.dst.type}", edges.dst)]
            for (own, nodes), (other, others) in (ends, ends[::-1]):
                if not (self.suspects[own] or self.suspects[key]):
                    continue
                cells = self._cells(other, others) | self._cells(key, edges.rows)
                is_calendar = self.joined.entries.clock.is_calendar
                first, owner = _first_of_each(nodes)
                if self.suspects[key] and len(first) < len(nodes):
                    linked = leaks.LinkedRows(owner, time, cells, is_calendar)
                    yield from self._summaries(key, edges.rows[first], linked, key)
                if self.suspects[own]:
                    kept = nodes < (count := len(self._table(own)))
                    owner, when, *found = only(kept, nodes, time, *cells.values())
                    cells = dict(zip(cells, found, strict=True))
                    linked = leaks.LinkedRows(owner, when, cells, is_calendar)
                    yield from self._summaries(own, np.arange(count), linked, key)

    def _summaries(
        self, key: str, rows: np.ndarray, linked: leaks.LinkedRows, of: str
    ) -> Iterator[Finding]:
        """`rows` of the entry at `key` own the `linked` ones, which are those of `of`."""
        columns = {name: self._column(key, name)[rows] for name in self.suspects[key]}
        if key == of:  # Only what all of an owner's rows share can be its total.
            columns = {
                name: cells
                for name, cells in columns.items()
                if all(
                    np.array_equal(cells[linked.owner[s]], linked.columns[name][s], equal_nan=True)
                    for s in pieces.spans(len(linked.owner))
                )
            }
        if not columns:
            return
        since = np.full(len(rows), np.inf)
        np.minimum.at(since, linked.owner, linked.time)
        since = np.maximum(since if key == of else self._since(key), self.asked[0])
        for name, phrase in leaks.summaries(columns, since, linked).items():
            yield key, name, f"it follows from {phrase} of {of}, later ones included"

    def _table(self, key: str) -> Table:
        kind, _, name = key.partition(".")
        joined = self.joined
        return joined.edge_tables[name] if kind == "edges" else joined.node_tables[name].table

    def _since(self, key: str) -> np.ndarray:
        """From when each row can be read: its time, or else that of its first edge or example."""
        joined, (kind, _, name) = self.joined, key.partition(".")
        count, target = len(self._table(key)), self.graph.target
        if kind == "nodes" and (time := joined.node_times[name]) is not None:
            return time[:count]
        uses = [(joined.edges[name].rows, joined.edge_times(name))] if kind == "edges" else []
        for table, edge in self.spec.edges.items() if kind == "nodes" else ():
            ends = (edge.src, joined.edges[table].src), (edge.dst, joined.edges[table].dst)
            uses += [(nodes, joined.edge_times(table)) for end, nodes in ends if end.type == name]
        if isinstance(target, NodeTarget) and key == f"nodes.{target.node_type}":
            uses.append(self._node_examples[1:])
        since = np.full(count + 1, np.inf)
        for rows, time in uses:
            # An edge without a time tells nothing of when its nodes came to be.
            if time is not None or kind == "edges":
                np.minimum.at(since, rows.clip(max=count), -np.inf if time is None else time)
        return np.where(np.isfinite(since), since, self.asked[0])[:count]

    def _cells(self, key: str, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Some rows of the columns that a total could sum or count by. Other nodes are empty."""
        names = [f.column for f in self.spec.entries[key].features if _is_plain(f)]
        names += self.suspects[key]
        forecast = (predict := self.joined.entries.predict) and predict.forecast
        if forecast and forecast.column and forecast.aggregate in ("sum", "mean", "min", "max"):
            names += [forecast.column] * (
                self.joined.entries.forecast_entries[forecast.column][1] == key
            )
        found = {}
        for name in names:
            cells = self._column(key, name)
            empty = np.nan if cells.dtype.kind == "f" else -1
            found[name] = pieces.take(np.append(cells, empty), rows.clip(max=len(cells)))
        return found

    def _column(self, key: str, name: str) -> np.ndarray:
        if (key, name) not in self._columns:
            table = self._table(key)
            features = *self.spec.entries[key].features, *self.undeclared[key].values()
            kind = next((f.type for f in features if f.column == name), "numeric")
            if kind in ("text", "tags") and values.is_list(table.columns[name].type):
                rows = values.lists(table, name, None)[0]
                found = np.bincount(rows, minlength=len(table)).clip(max=1)
            elif kind in ("category", "text", "tags"):
                cells = values.text(table, name)
                found = values.codes(cells, values.distinct(cells))
                if kind != "category" and found.max(initial=0) >= _MOST_PHRASES:
                    found = found.clip(max=0)  # Of free text, only whether there is any.
            else:
                found = (dates if kind == "date" else numbers)(table, name, True)[0]
            self._columns[key, name] = pieces.spilled(found)
        return self._columns[key, name]


def _first_of_each(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct node first occurs, in their order, and each one's number among them."""
    first = np.full(int(nodes.max(initial=-1)) + 1, len(nodes))
    np.minimum.at(first, nodes, np.arange(len(nodes)))
    occurs = first < len(nodes)
    return first[occurs], pieces.take((occurs.cumsum() - 1).astype(nodes.dtype), nodes)


def _is_plain(feature: FeatureSpec) -> bool:
    return feature.type in ("numeric", "category", "date")
