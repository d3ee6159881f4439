"""The features of each node type and edge table, fitted on what training may see."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from heddle.data.dataset import Columns, Features, RawEdgeTable, RawNodes
from heddle.data.mapped import as_tensor
from heddle.features.drift.compare import MIN_ROWS, drift_warnings, profile_columns
from heddle.features.encoders import FeatureColumn, encode
from heddle.features.history_columns import choose_history_columns, read_history_columns
from heddle.ingest.cells.origin import fold
from heddle.ingest.cells.table import Table
from heddle.ingest.tables.joined import Joined
from heddle.questions.known import TablePart
from heddle.questions.question import Seen
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError


class EntryEncoder:
    """Encodes entries with new states, or with a trained model's, found by name."""

    def __init__(self, joined: Joined, seen: Seen) -> None:
        self.joined, self.entries, self.seen = joined, joined.entries, seen
        options, readings = self.entries.options, self.entries.readings
        self.encoders: dict[str, Any] = deepcopy(options.encoders or {})
        readings.pop("changed_from", None)  # It was about the data of an earlier run.
        if not self.entries.trained:
            readings["history"] = options.history
            readings["relative_dates"] = options.relative_dates and self.entries.clock.is_calendar
        # An example sees its own row at its own time, even if others see it only as the day ends.
        predict = self.entries.predict
        self._asked = predict and (f"nodes.{predict.node}" if predict.node else predict.entries[0])

    def nodes(self, part: TablePart) -> RawNodes:
        joined, key, name = self.joined, part.entry, part.name
        spec, ids, time = joined.spec.nodes[name], joined.ids[name], joined.node_times[name]
        fit_rows = self.seen.rows.get(key, np.ones(len(ids), bool))
        known = time if key == self._asked else part.time
        if known is not None and not self.entries.options.fits_late_nodes:
            fit_rows = fit_rows & (known <= self.seen.until)
        columns = self._columns(part, fit_rows, self.encoders)
        encoded = self._encode(key, columns, len(ids))
        self._watch(key, columns, time)
        return RawNodes(
            len(ids),
            ids,
            embedding_min_degree=spec.embedding_min_degree(bool(self.entries.readings["recipe"])),
            degrees=spec.degrees,
            time=None if time is None else torch.from_numpy(time),
            **encoded,
        )

    def edges(self, part: TablePart) -> RawEdgeTable:
        """An edge table, or the late columns of any table."""
        readings, key, count = self.entries.readings, f"edges.{part.name}", self._count(part)
        fit_rows, row_time = np.zeros(count, bool), None
        for edges in part.edges.values() if part.features else ():
            fit_rows[edges.row] = True
        if part.features and part.time is not None:
            row_time = pieces.spilled(np.where(fit_rows, part.time, np.nan))
            is_asked = key == self._asked and self.joined.spec.is_timed(part.name)
            fit_rows &= (self._written(part) if is_asked else row_time) <= self.seen.until
        fit_rows &= self.seen.rows.get(key, True)
        columns = self._columns(part, fit_rows, readings.setdefault("edge_encoders", {}))
        encoded = self._encode(key, columns, count)
        found = RawEdgeTable(
            tuple(part.edges), count, entry=part.entry, known=part.known, **encoded
        )
        question = readings.get("question", {})
        label = question.get("label") if question.get("entry") == part.entry else None
        others = [column for column in columns if not label or fold(column.name) != fold(label)]
        # New rows may well lack their label, and any other cell that comes late.
        own = [column for column in others if not column.spec.is_late]
        self._watch(key, others if part.known else own, row_time)
        if not label or part.known:
            return found
        question["own"] = {c.name: c.spec.model_dump(mode="json") for c in own}
        if not own:
            return found
        if len(own) == len(columns) and found.dates is None:
            return replace(found, pair_features=Features(found.dense, found.tokens))
        for column in own if found.dates and (readings["known"] or {}).get("label") else ():
            if column.spec.type == "date":
                column.asked = self._written(part)
                column.fitted("from_event", lambda: "scale" not in column.state)  # noqa: B023
        return replace(found, pair_features=Features(*encode(own, count)))

    def _written(self, part: TablePart) -> np.ndarray:
        """The time of each row of an edge table with times, or NaN if it makes no edge."""
        time = np.full(self._count(part), np.nan)
        of_edges = self.joined.edge_times(part.name)
        assert of_edges is not None
        np.fmin.at(time, self.joined.edges[part.name].rows, of_edges)
        return time

    def _table(self, part: TablePart) -> Table | None:
        kind, _, name = part.entry.partition(".")
        if kind == "edges":
            return self.joined.edge_tables[name]
        return listed.table if (listed := self.joined.node_tables.get(name)) else None

    def _count(self, part: TablePart) -> int:
        return len(self._table(part) or ())

    def _encode(self, key: str, columns: list[FeatureColumn], count: int) -> dict[str, Any]:
        readings, summed, dates = self.entries.readings, None, None
        if readings.get("history"):
            chosen = readings.setdefault("history_columns", {})
            if key not in chosen:
                chosen[key] = choose_history_columns(columns)
        dated = [column for column in columns if column.spec.type == "date"]
        if readings.get("relative_dates") and dated:
            matrix = np.full((count, len(dated)), np.nan)
            matrix[: len(dated[0].table)] = np.stack([column.amounts for column in dated], axis=1)
            dates = Columns(
                tuple(column.name for column in dated), as_tensor(pieces.spilled(matrix))
            )
        dense, tokens = encode([c for c in columns if not dates or c.spec.type != "date"], count)
        if dense is not None and key.startswith("edges."):  # The graph is built beside it.
            dense = as_tensor(pieces.spilled(dense.numpy()))
        if readings.get("history"):  # Last, since it needs the fitted vocabularies.
            summed = read_history_columns(columns, readings["history_columns"][key], count)
        return {"dense": dense, "tokens": tokens, "history_columns": summed, "dates": dates}

    def _watch(self, key: str, columns: list[FeatureColumn], time: np.ndarray | None) -> None:
        """Warn of encoded columns that differ from their profile, and make one for a new run."""
        if not columns or (count := len(columns[0].table)) < MIN_ROWS:
            return
        profiles = self.entries.readings.setdefault("profiles", {})
        time = None if time is None else time[:count]
        if key in profiles:
            for warning, onset in drift_warnings(key, columns, time, profiles[key]):
                self.entries.warnings.append(warning)
                if onset is not None:
                    self.entries.readings.setdefault("changed_from", {})[warning] = onset
        if key not in profiles or not self.entries.trained:
            profiles[key] = profile_columns(columns, time)

    def _columns(
        self, part: TablePart, fit_rows: np.ndarray, store: dict[str, Any]
    ) -> list[FeatureColumn]:
        """A part's features, with the states that `store` has or gets under its name."""
        entries, table, name = self.entries, self._table(part), part.name
        specs = sorted(part.features, key=lambda spec: fold(spec.column))
        if not entries.trained:  # New columns follow those of the run that training starts from.
            known = {fold(state["column"]) for state in store.setdefault(name, [])}
            new = (spec for spec in specs if fold(spec.column) not in known)
            store[name] += [{"column": spec.column, "type": spec.type} for spec in new]
        columns = []
        for state in store.setdefault(name, []):
            wanted = fold(state["column"]), state["type"]
            spec = next((s for s in specs if (fold(s.column), s.type) == wanted), None)
            if spec is None or table is None:
                problem = f"{part.entry}.features lacks `{state['column']}: {state['type']}`"
                fix = "which the model was trained on. Add it, with the `known` that it had."
                raise HeddleError(f"{entries.spec.origin}: {problem}, {fix}")
            specs.remove(spec)
            columns.append(FeatureColumn(table, spec, fit_rows[: len(table)], state, entries.notes))
        for spec in specs:
            entries.notes.append(
                f"The model was not trained on {name}.{spec.column}, and ignores it."
            )
        return columns
