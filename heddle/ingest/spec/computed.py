"""What `compute` means for the rest of a spec: what it reads, and how late that makes it."""

from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.expressions import parse
from heddle.ingest.cells.origin import Source, fold, same_table
from heddle.ingest.spec.fields import SpecError, parts_of
from heddle.ingest.spec.spec import (
    AFTER,
    AT_ONCE,
    EdgeSpec,
    FeatureSpec,
    GraphSpec,
    NodeSpec,
    PredictSpec,
    known_column,
)
from heddle.runtime.errors import HeddleError

Compute = Mapping[str, str]  # The SQL of each column, under its folded name.


def made_from(column: str, compute: Compute) -> list[str]:
    """All the columns that a computed one reads, through other computed ones too."""
    direct = parse(sql).columns if (sql := compute.get(fold(column))) else ()
    return list(dict.fromkeys(n for name in direct for n in (name, *made_from(name, compute))))


def with_inputs(column: str, compute: Compute) -> set[str]:
    """Folded: the parts of a column, and all that they are computed from."""
    return {fold(n) for part in parts_of(column) for n in (part, *made_from(part, compute))}


def stored_columns(columns: Iterable[str], compute: Compute) -> list[str]:
    """Those that a table must hold, so that it has these."""
    needed = (name for column in columns for name in (column, *made_from(column, compute)))
    return [name for name in needed if fold(name) not in compute]


def share_computed(spec: GraphSpec) -> None:
    """A computed column belongs to its table, and so to all of the entries that read that."""
    tables: dict[str, NodeSpec | EdgeSpec | PredictSpec] = {**spec.entries}
    tables |= {"predict": spec.predict} if spec.predict else {}
    for key, entry in [(key, entry) for key, entry in tables.items() if entry.compute]:
        if not entry.source:
            raise SpecError(f"{key}.compute", "put this under the entry that names the table.")
        for other_key, other in tables.items():
            if not (other.source and same_table(other.source, entry.source)):
                continue
            for name, sql in entry.compute.items():
                if parse(other.compute.setdefault(name, sql)).tree != parse(sql).tree:
                    problem = f"{other_key} computes it in another way from the same table."
                    raise SpecError(f"{key}.compute.{name}", f"{problem} Rename one of the two.")
    for key, entry in tables.items():
        reads = {name: map(fold, parse(sql).columns) for name, sql in entry.compute.items()}
        try:
            TopologicalSorter(reads).prepare()
        except CycleError as error:
            problem = "this is computed from itself. Give it a name that its inputs do not have."
            raise SpecError(f"{key}.compute.{error.args[1][0]}", problem) from None


def settle_known(spec: GraphSpec) -> None:
    """Write the `known` that computed columns imply into the spec, and refuse what would leak."""
    predict = spec.predict
    for key, entry in spec.entries.items():
        is_asked = predict and predict.asked_for and key == predict.asked_entry
        if entry.source and (entry.compute or is_asked):
            _Lateness(spec, entry.source, entry.compute).settle(key, entry)


class _Lateness:
    """Of one table, by folded column.

    `declared` has what the spec says. `implied` has what follows from it, which a column's own
    `known` overrules: a label's inputs are as late as the label, and a time that a `known` names is
    known only when it comes.
    """

    def __init__(self, spec: GraphSpec, source: Source, compute: Compute) -> None:
        self.spec, self.compute = spec, compute
        self.entries = {
            key: e for key, e in spec.entries.items() if e.source and same_table(e.source, source)
        }
        features = [feature for entry in self.entries.values() for feature in entry.features]
        stated = sorted((f for f in features if f.known), key=lambda feature: feature.is_late)
        self.declared = {fold(feature.column): str(feature.known) for feature in stated}
        predict, self.label, self.inputs = spec.predict, "", set[str]()
        knowns = list(self.declared.values())
        labelled = predict and predict.column and spec.entries.get(predict.entries[0], predict)
        if predict and labelled and labelled.source and same_table(labelled.source, source):
            self.label = fold(str(predict.column))
            self.inputs = set(map(fold, made_from(self.label, compute))) - self._own_row()
            knowns.append(predict.known or AFTER)
        self.implied = {fold(column): column for column in map(known_column, knowns) if column}
        if predict and self.label:
            known = self._latest("predict.known", self._of_inputs(self.label), predict.known)
            if spec.asks_events and known not in (AT_ONCE, AFTER):
                predict.known = known
            self.declared[self.label] = AFTER if known == AT_ONCE else known
            self.implied |= dict.fromkeys(self.inputs, self.declared[self.label])
        for column in self._own_row():
            self.implied.pop(column, None)

    def _own_row(self) -> set[str]:
        """What an example always sees: its row's time, and the ids of what it is about."""
        columns = [entry.time_column for entry in self.entries.values()]
        asked = self.spec.predict and self.entries.get(self.spec.predict.asked_entry)
        if isinstance(asked, EdgeSpec):
            columns += [*asked.src.columns, *asked.dst.columns]
        elif asked:
            columns.append(asked.id)
        return {name for c in columns if c for name in with_inputs(c, self.compute)}

    def _of_inputs(self, column: str, implied: bool = True) -> set[str]:
        sql = self.compute.get(fold(column))
        names = parse(sql).columns if sql else ()
        return {known for name in names for known in self._of(name, implied)}

    def _of(self, column: str, implied: bool = True) -> set[str]:
        """All that the column waits for."""
        own = self.declared.get(fold(column))
        waits = self._of_inputs(column, implied and not own)
        return waits | {own or (implied and self.implied.get(fold(column))) or AT_ONCE} - {AT_ONCE}

    def _latest(self, key: str, waits: set[str], own: str | None) -> str:
        """One `known` that is no earlier than any of `waits`, nor than the column's `own`."""
        waits = waits | {own or AT_ONCE}
        if not (timed := waits - {AT_ONCE, AFTER}):
            return AFTER if AFTER in waits else AT_ONCE
        if len(set(map(fold, timed))) == 1:
            return min(timed)
        if not (columns := {fold(known) for known in timed if known_column(known)}):
            return max(timed, key=_length)
        if own and fold(own) in self.compute and columns <= with_inputs(own, self.compute):
            return own
        raise SpecError(
            key,
            f"this waits for {' and '.join(sorted(timed))}, and either may be the later. Compute "
            "the later time, as with greatest(), and name that column as its `known`.",
        )

    def settle(self, key: str, entry: NodeSpec | EdgeSpec) -> None:
        entry.features = tuple(self._settled(key, feature) for feature in entry.features)
        late = {fold(feature.column) for feature in entry.features if feature.is_late}
        for name, column in self._shown(key, entry):
            is_derived = fold(column) in self.inputs or self._of_inputs(column)
            # An edge waits for its relation, weight and ends, if they are late features.
            can_wait = name != "where" and self.spec.is_timed(key.partition(".")[2])
            if is_derived and self._of(column) and not (can_wait and fold(column) in late):
                raise SpecError(
                    f"{key}.{name}",
                    f"'{column}' is known only later than its row, since the label is computed "
                    "from it or it is computed from a late column. Remove it here. If it is known "
                    "in advance, list it under `features` with `known: at_once`.",
                )
        predict = self.spec.predict
        for column in predict.asked_for if predict and key == predict.asked_entry else ():
            if self._of(column):
                raise SpecError(
                    f"predict.for.{column}",
                    "this column is known only later than its row, so it would choose the examples "
                    "by their future. Name one that is known at once.",
                )

    def _shown(self, key: str, entry: NodeSpec | EdgeSpec) -> Iterator[tuple[str, str]]:
        """The keys, other than features, through which the graph shows a column."""
        if isinstance(entry, NodeSpec) or (self.spec.predict and key in self.spec.predict.entries):
            return
        yield from (("where", column) for column in entry.where)
        uses = {"src": entry.src.columns, "dst": entry.dst.columns}
        for name, columns in (
            uses | {"relation": [entry.relation], "weight": [entry.weight]}
        ).items():
            yield from ((name, part) for c in columns if c for part in parts_of(c))

    def _settled(self, key: str, feature: FeatureSpec) -> FeatureSpec:
        place, name = f"{key}.features.{feature.column}", fold(feature.column)
        if name == self.label or not (name in self.compute or name in self.inputs):
            return feature
        known = self._latest(place, self._of(name), feature.known)
        if known == AT_ONCE:
            return feature
        if feature.known == AT_ONCE:
            problem = f"this is computed from a column with `known: {known}`, and so is as late."
            raise SpecError(f"{place}.known", f"{problem} Remove this key.")
        predict = self.spec.predict
        is_other_type = key.startswith("nodes.") and predict and key != predict.asked_entry
        if is_other_type and name in self.inputs and not self.spec.asks_events:
            problem = "the label is computed from this column, so it could give the answer away."
            raise SpecError(place, f"{problem} Remove it, or vouch for it with `known: at_once`.")
        return feature.model_copy(update={"known": known})


def _length(delay: str) -> float:
    try:
        return Clock().duration(delay)
    except HeddleError:  # It is zero, or the reading of its own column will refuse it.
        return 0.0
