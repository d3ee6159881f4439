"""What was known when. This file is the only one that decides it.

Every cell has a time from which it is known, and an example sees only the cells known by its own.

- A row is known from its time, and no earlier than the nodes that it names. A row dated by day is
  known when that day ends, and likewise by month or year. The exception is a forecast from rows so
  dated: its window starts after the day, so it sees the day.
- A column with `known` is known later than its row. So is the label of an event.
- An example always sees its own row's keys and at-once columns.

The graph carries the result as the times of its edges. Late columns leave their table, and become
a table of their own whose edges have the later times. So whatever reads the graph as of a time
obeys the rule without knowing it: the sampler, history, baselines, new rows and explanations.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from heddle.data.dataset import SPLITS, TRAIN, UNUSED, VALID, EdgeTarget, Examples, NodeTarget
from heddle.data.graph import LATE, Edges, Relation
from heddle.ingest.cells import months, values
from heddle.ingest.cells.origin import fold
from heddle.ingest.cells.periods import PERIODS, period_ends, period_of, starts_period
from heddle.ingest.cells.table import Table
from heddle.ingest.spec.known import as_known, own_keys
from heddle.ingest.spec.spec import AFTER, AT_ONCE, FeatureSpec, TimeFrom, known_column
from heddle.ingest.tables.joined import Joined, latest_of
from heddle.questions.last_updates import hide_last_updates
from heddle.questions.timing import known_times
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError


@dataclass(frozen=True)
class TablePart:
    """The columns of an entry that become known together."""

    name: str  # Of its edge table or node type.
    entry: str
    known: str  # Empty for those that are known with their row.
    features: tuple[FeatureSpec, ...]
    time: np.ndarray | None  # For each row: from when it is known, or infinity for never.
    edges: dict[Relation, Edges]


class KnownTimes:
    def __init__(self, joined: Joined) -> None:
        self.joined, self.entries = joined, joined.entries
        rule = self.entries.readings["known"]
        self.rule: dict[str, Any] = rule if rule and rule["timed"] else {}
        if rule and self.entries.predict and self.entries.predict.static:
            rule["static"] = True  # The order of such labels does not matter.
        if self.rule and "seen_period" not in self.rule:
            self.rule["seen_period"] = self._period_of_forecast()
            hide_last_updates(joined, self.rule)
        self.nodes = {
            name: self._ends(f"nodes.{name}", time) for name, time in joined.node_times.items()
        }

    def _period_of_forecast(self) -> str | None:
        """What the rows from which a forecast makes its labels are all dated by, if anything."""
        joined, predict = self.joined, self.joined.spec.predict
        if not (predict and predict.horizon and (predict.forecast or predict.edges)):
            return None
        names = predict.forecast.path if predict.forecast else predict.edges
        rows = ((joined.row_times[name], joined.edge_times(name)) for name in names)
        parts = [of_edges if own is None else own for own, of_edges in rows]
        time = pieces.joined(part for part in parts if part is not None)
        period = period_of(time, self.entries.clock)
        return period if period and starts_period(time, period)[np.isfinite(time)].all() else None

    def _ends(self, key: str, time: np.ndarray | None) -> np.ndarray | None:
        """From when the rows with these written times are known. `key` names their column."""
        if time is None or not self.rule:
            return time
        period, seen = self._period(key, time), self.rule["seen_period"]
        if not period or (seen and PERIODS.index(period) <= PERIODS.index(seen)):
            return time
        self.entries.notes.append(f"Rows dated by {period} are known when that {period} ends.")
        return period_ends(time, period, self.entries.clock.zone)

    def _period(self, key: str, time: Any) -> str | None:
        """It is stored, because a few new rows could not tell."""
        periods, entry = self.rule.setdefault("periods", {}), self.joined.spec.entries.get(key)
        if key in periods:
            return periods[key]
        if entry and isinstance(entry.time, TimeFrom):
            giver = entry.time.node_type
            periods[key] = self._period(f"nodes.{giver}", self.joined.node_times[giver])
        elif entry and entry.time_of_day and self._lacks_hours(key, entry.time_of_day):
            periods[key] = "day"
        else:
            periods[key] = period_of(time, self.entries.clock)
        return periods[key]

    def _lacks_hours(self, key: str, column: str) -> bool:
        cells = values.text(self.entries.tables[key], column)
        return values.without_missing_marks(cells).null_count > 0

    def later(self, key: str, table: Table, known: str, time: np.ndarray) -> np.ndarray:
        """From when a late cell of each row is known, where the row is known from `time`."""
        after = np.nextafter(time, np.inf)
        if known in (AFTER, AT_ONCE):
            return after
        if not (column := known_column(known)):
            try:
                is_zero = not any(map(known.__contains__, "123456789"))
                return after if is_zero else months.later(time, self.entries.clock.duration(known))
            except HeddleError as error:
                raise self.entries.error(key, f"known: {error}") from error
        ends = self._ends(f"{key}{LATE}{fold(column)}", known_times(self.entries, table, column))
        return np.maximum(np.asarray(ends), after)

    def with_label_times(
        self, target: NodeTarget | EdgeTarget | None, edges: dict[Relation, Edges]
    ) -> NodeTarget | EdgeTarget | None:
        """The target with the times from which its labels are known. Examples that come before
        their node exists are left out."""
        joined, predict = self.joined, self.entries.predict
        if not (self.rule and predict and target and target.labels):
            return target
        key = predict.entries[0]
        if isinstance(target, EdgeTarget):
            (name,) = predict.edges
            time = self.of_rows(name)
            assert time is not None
            labelled = np.zeros(len(time), bool)
            for part in map(edges.__getitem__, target.relations):
                labelled[part.row] = np.asarray(part.split) > UNUSED
            known = self._of_labels(key, joined.edge_tables[name], time, labelled)
            return replace(target, known_at=torch.from_numpy(known))
        if target.time is not None:
            if predict.known and predict.id:
                table = self.entries.tables[key]
                nodes = joined.find(target.node_type, table, predict.id, predict.to)
                table, used = table.take(np.flatnonzero(nodes >= 0)), target.split.numpy() > UNUSED
                known = self._of_labels(key, table, target.time.numpy(), used)
                target = replace(target, known_at=torch.from_numpy(known))
            return self._after_their_nodes(target)
        if (time := self.nodes[target.node_type]) is None or target.nodes is not None:
            return target
        table, known = joined.node_tables[target.node_type].table, time.copy()
        rows = slice(len(table))
        known[rows] = self._of_labels(key, table, time[rows], target.split.numpy()[rows] > UNUSED)
        return replace(target, known_at=torch.from_numpy(known))

    def _after_their_nodes(self, target: NodeTarget) -> NodeTarget:
        exists, nodes, time = self.joined.node_times[target.node_type], target.nodes, target.time
        assert nodes is not None and time is not None
        split = target.split
        if exists is None or (kept := torch.from_numpy(exists)[nodes] <= time).all():
            return target
        problem = (
            f"{int((~kept).sum()):,} examples are earlier than the `time` of their "
            f"{target.node_type}, which does not exist yet."
        )
        if 2 * kept.sum() < len(kept) or len(split[kept].unique()) < len(split.unique()):
            fix = (
                f"Check that predict.time and nodes.{target.node_type}.time are the right columns."
            )
            raise self.entries.error("predict", f"{problem} {fix}")
        self.entries.notes.append(f"{problem} They are left out.")
        labels = replace(target.labels, values=target.labels.values[kept])
        columns = {k: v[kept] for k, v in vars(target).items() if isinstance(v, torch.Tensor)}
        return replace(target, labels=labels, **columns)  # type: ignore[arg-type]

    def _of_labels(self, key: str, table: Table, time: np.ndarray, labelled: Any) -> np.ndarray:
        """From when each row's label is known. `time` is from when the row is."""
        predict = self.entries.predict
        assert predict is not None
        known = self.later(key, table, predict.known or AFTER, time)
        if (never := labelled & np.isposinf(known) & np.isfinite(time)).any():
            raise table.error(
                int(never.argmax()),
                str(predict.known),
                f"this row has a label, but no time from which it is known ({never.sum():,} such "
                "rows). Give it one, or set predict.known to the delay after which every label is "
                "known, such as 30d.",
            )
        return known

    def of_rows(self, name: str) -> np.ndarray | None:
        """For each row of an edge table, from when all of its edges are known."""
        edges = self.joined.edges[name]
        time = self._of_edges(name, Edges(edges.src, edges.dst, row=edges.rows))
        return None if time is None else self._by_row(name, edges.rows, time)

    def _by_row(self, name: str, rows: Any, time: np.ndarray) -> np.ndarray:
        found = np.full(len(self.joined.edge_tables[name]), np.nan)
        np.fmax.at(found, rows, time)
        found[np.isnan(found)] = np.inf
        return pieces.spilled(found)

    def _of_edges(self, name: str, edges: Edges, into: int | None = None) -> np.ndarray | None:
        """From when each is known. The end `into` (0 or 1) counts from its time as written."""
        spec, key = self.joined.spec.edges[name], f"edges.{name}"
        own = self.joined.row_times[name]
        nodes = [self.joined.node_times if side == into else self.nodes for side in (0, 1)]
        sources: list[tuple[np.ndarray | None, Any]] = [
            (
                self._ends(key, None if own is None else pieces.take(own, np.asarray(edges.row))),
                None,
            ),
            (nodes[0][spec.src.type], edges.src),
            (nodes[1][spec.dst.type], edges.dst),
        ]
        found = ((time, at) for time, at in sources if time is not None)
        return latest_of([time if at is None else pieces.take(time, at) for time, at in found])

    def parts(self, edges: dict[str, dict[Relation, Edges]]) -> list[TablePart]:
        """Of every entry. `edges` are those of each edge table, with their times as written."""
        spec = as_known(self.joined.spec, self.entries.readings)  # The label has its type by now.
        found: list[TablePart] = []
        for name, edge in spec.edges.items():
            found += self._edge_parts(name, edge.features, edges[name])
        for name, node in spec.nodes.items():
            found += self._node_parts(name, node.features, edges)
        return found

    def _groups(self, features: tuple[FeatureSpec, ...], with_row: str = "") -> dict[str, Any]:
        """By `known`. The first group is known with its row, as is one known from `with_row`."""
        groups: dict[str, tuple[FeatureSpec, ...]] = defaultdict(tuple, {"": ()})
        for feature in features:
            is_late = self.rule and feature.is_late and feature.known != with_row
            groups[str(feature.known) if is_late else ""] += (feature,)
        return groups

    def _edge_parts(
        self, name: str, features: tuple[FeatureSpec, ...], edges: dict[Relation, Edges]
    ) -> list[TablePart]:
        key, table, spec = f"edges.{name}", self.joined.edge_tables[name], self.joined.spec
        groups = self._groups(features, AFTER if self.rule.get("strictly_before") else "")
        if (time := self.of_rows(name)) is None and len(groups) > 1:
            time = np.full(len(table), -np.inf)
        late = {k: self.later(key, table, k, time) for k in groups if k}  # type: ignore[arg-type]
        # An edge shows its relation, weight and ends, so it waits for any of them that is late.
        edge = spec.edges[name]
        shown = map(fold, filter(None, [edge.relation, edge.weight, *edge.src.columns]))
        shown_columns = {*shown, *map(fold, edge.dst.columns)}
        waits = [t for k, t in late.items() if shown_columns & {fold(f.column) for f in groups[k]}]
        if waits:
            time = np.maximum.reduce(waits)
            late = {k: np.maximum(t, time) for k, t in late.items()}
            edges = {r: _known_from(e, time[e.row]) for r, e in edges.items()}
        elif self.rule:
            edges = {r: self._with_own_keys(name, e) for r, e in edges.items()}
        return [TablePart(name, key, "", groups[""], time, edges)] + [
            TablePart(
                f"{name}{LATE}{known}",
                key,
                known,
                groups[known],
                by_row,
                {r.late(known): _known_from(e, by_row[e.row]) for r, e in edges.items()},
            )
            for known, by_row in late.items()
        ]

    def _with_own_keys(self, name: str, edges: Edges) -> Edges:
        """An edge that is part of a node's row, or was known before it, reaches that node as soon
        as the node exists. No other example gains by that, since it reaches the node only once the
        row is known."""
        joined, known = self.joined, self._of_edges(name, edges)
        if known is None:
            return edges
        spec, ids = joined.spec.edges[name], (edges.src, edges.dst)
        exists = [joined.node_times[end.type] for end in (spec.src, spec.dst)]
        parts = [pieces.take(t, at) for t, at in zip(exists, ids, strict=True) if t is not None]
        written = np.asarray(latest_of(parts if edges.time is None else [*parts, edges.time]))
        if np.array_equal(known, written):
            return edges
        into = [known, known]
        if joined.row_times[name] is not None:
            into = [np.asarray(self._of_edges(name, edges, side)) for side in (0, 1)]
        for side, end in enumerate((spec.src, spec.dst)):
            inherits = isinstance(spec.time, TimeFrom) and spec.time.node_type == end.type
            is_part = own_keys(joined.spec, end.type).get(name) == side
            is_part |= (inherits and spec.src.type != spec.dst.type) or (
                spec.static and exists[1 - side] is None
            )
            if is_part and (time := exists[side]) is not None:
                into[side] = np.where(written <= time[ids[side]], written, into[side])
        return replace(edges, known=pieces.spilled(np.stack(into[::-1], axis=1)))

    def _node_parts(
        self, name: str, features: tuple[FeatureSpec, ...], edges: dict[str, dict[Relation, Edges]]
    ) -> list[TablePart]:
        """Late columns go on a loop at their node, and on a copy of each key of its row. So they
        are one join away from the nodes that the row names, as its other columns are."""
        key, groups, exists = f"nodes.{name}", self._groups(features), self.nodes[name]
        found = [TablePart(name, key, "", groups.pop(""), exists, {})]
        for known, columns in groups.items():
            table = self.joined.node_tables[name].table
            rows = np.arange(len(table))
            time = np.full(len(rows), -np.inf) if exists is None else exists[rows]
            time = self.later(key, table, known, time)
            late = {Relation(name, name, name): _known_from(Edges(rows, rows, row=rows), time)}
            for other, side in own_keys(self.joined.spec, name).items():
                for relation, keys in edges[other].items():
                    keys = keys.take((keys.src, keys.dst)[side] < len(rows))
                    owner, shown = (keys.src, keys.dst)[side], self._of_edges(other, keys)
                    at = time[owner] if shown is None else np.maximum(time[owner], shown)
                    late[relation] = _known_from(Edges(keys.src, keys.dst, row=owner), at)
            late = {relation.late(known): part for relation, part in late.items()}
            found.append(TablePart(f"{key}{LATE}{known}", key, known, columns, time, late))
        return found

    def refusals(self, relations: dict[str, tuple[Relation, ...]]) -> dict[Relation, str]:
        """The relations that could show the question its future, each with the reason."""
        joined, spec, rule = self.joined, self.joined.spec, self.entries.readings["known"]
        predict = self.entries.predict
        found: dict[Relation, str] = {}
        is_labelled = predict and predict.column and self.entries.readings["question"].get("label")
        asks_label = is_labelled and self.entries.options.task != "unsupervised"
        for name, edge in spec.edges.items() if rule else ():
            if self.rule and not (edge.time or edge.static or self._is_key_of_a_node(name)):
                ends = [end.type for end in (edge.src, edge.dst) if spec.nodes[end.type].time]
                inherited = "".join(
                    f" If each row comes with its {end}, add `time: {{from: {end}}}`."
                    for end in dict.fromkeys(ends)
                )
                problem = (
                    f"edges.{name}: this table has no time, so each example would also see the "
                    f"rows that came after it. Name its column of times as `time`.{inherited} If "
                    "its rows have always been there, add `static: true`. Otherwise remove it."
                )
            elif not self.rule and asks_label and spec.is_timed(name) and not predict.static:  # type: ignore[union-attr]
                problem = (
                    f"predict: the label '{predict.column}' has no time, but edges.{name} has, so "  # type: ignore[union-attr]
                    "the model would see the rows that came after the label was decided. Ask a "
                    "`forecast`, or give the labelled rows a `time`. If the label never changes, "
                    "as a film's genre does not, add `static: true` under predict."
                )
            else:
                continue
            found |= dict.fromkeys(relations[name], f"{joined.spec.origin}: {problem}")
        return found

    def _is_key_of_a_node(self, name: str) -> bool:
        """A table that has more rows than nodes holds events, and so may one of nodes."""
        joined = self.joined
        return any(
            name in own_keys(joined.spec, node_type)
            and len(joined.edge_tables[name]) <= len(nodes.table)
            and (self.entries.trained or not self._may_hold_events(node_type))
            for node_type, nodes in joined.node_tables.items()
        )

    def _may_hold_events(self, node_type: str) -> bool:
        """Whether a type without a time is an edge table in all but name, as reviews with an id
        are: its rows name a node that is asked about, or two that have events, and no table comes
        back to them, as orders do to a product."""
        spec, predict = self.joined.spec, self.entries.predict
        asked = {predict.node} if predict else set()
        busy = set(asked)
        for name, edge in spec.edges.items():
            ends = {edge.src.type, edge.dst.type}
            asked |= ends if predict and name in predict.edges else set()
            busy |= ends if spec.is_timed(name) else set()
        if spec.nodes[node_type].time or node_type in asked:
            return False
        keys, named = own_keys(spec, node_type), []
        for name, edge in spec.edges.items():
            edges = self.joined.edges[name]
            for side, (end, nodes) in enumerate(((edge.src, edges.src), (edge.dst, edges.dst))):
                if keys.get(name) == 1 - side:
                    named.append(end.type)
                elif name not in keys and end.type == node_type and _has_repeats(nodes):
                    return False
        return not asked.isdisjoint(named) or sum(other in busy for other in named) > 1


def _has_repeats(nodes: np.ndarray) -> bool:
    return bool(np.bincount(nodes).max(initial=0) > 1)


def _known_from(edges: Edges, time: np.ndarray) -> Edges:
    """Without those that are never known."""
    return replace(edges, known=np.stack([time, time], axis=1)).take(time < np.inf)


def with_known_labels(examples: Examples, known: torch.Tensor, notes: list[str]) -> Examples:
    """Leave out each example whose label is not yet known when a later split begins.

    Splits that share no clock, such as one for each source, stay as they are.
    """
    assert examples.time is not None and examples.known_at is not None
    time, split, known = examples.time, examples.split, known.maximum(examples.known_at)
    late = torch.zeros(len(split), dtype=torch.bool)
    for part in () if examples.split_at_random else (TRAIN, VALID):
        rows, later = split == part, time[split > part]
        if not (len(later) and rows.any()):
            continue
        is_mixed = part == VALID and examples.rolling and time[rows].max() > later.min()
        if is_mixed and 2 * (time[rows] >= later.min()).sum() > rows.sum():
            raise HeddleError(
                "predict.split: most validation edges come after the test edges begin, so "
                "validation would see their outcomes. Use `split: {by: time}`."
            )
        if is_mixed or time[rows].max() <= later.min() > time[rows].min():
            late |= rows & (known > later.min())
            if late[rows].all():
                raise HeddleError(
                    f"predict.known: no label of the {SPLITS[part]} split is known when the next "
                    "split begins. Put the splits further apart, with `split: {by: time, valid: "
                    "DATE, test: DATE}`."
                )
    if count := int(late.sum()):
        notes.append(
            f"Left out {count:,} examples whose label is known after the next split begins."
        )
    return replace(examples, split=split.masked_fill(late, UNUSED), known_at=known)
