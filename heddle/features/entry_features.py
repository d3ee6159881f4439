"""The features of each node type and edge table, fitted on what training may see."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from heddle.data.dataset import Columns, Features, RawEdgeTable, RawNodes
from heddle.data.graph import Relation
from heddle.features.drift.compare import MIN_ROWS, drift_warnings, profile_columns
from heddle.features.encoders import FeatureColumn, encode
from heddle.features.history_columns import choose_history_columns, read_history_columns
from heddle.ingest.cells.origin import fold
from heddle.ingest.cells.table import Table
from heddle.ingest.tables.joined import Joined
from heddle.questions.question import Seen
from heddle.runtime.errors import HeddleError


class EntryEncoder:
    """Encodes entries with new states, or with a trained model's, found by name."""

    def __init__(self, joined: Joined, seen: Seen) -> None:
        self.joined, self.entries, self.seen = joined, joined.entries, seen
        options, readings = self.entries.options, self.entries.readings
        self.encoders: dict[str, Any] = deepcopy(options.encoders or {})
        if not self.entries.trained:
            readings["history"] = options.history
            readings["relative_dates"] = options.relative_dates and self.entries.clock.is_calendar

    def nodes(self, name: str) -> RawNodes:
        joined, key = self.joined, f"nodes.{name}"
        spec, ids, time = joined.spec.nodes[name], joined.ids[name], joined.node_times[name]
        fit_rows = self.seen.rows.get(key, np.ones(len(ids), bool))
        if time is not None and not self.entries.options.fits_late_nodes:
            fit_rows = fit_rows & (time <= self.seen.until)
        listed = joined.node_tables.get(name)
        columns = self._columns(
            key, listed.table if listed else None, fit_rows, self.encoders, name
        )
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

    def edges(self, name: str, relations: tuple[Relation, ...]) -> RawEdgeTable:
        joined, key, readings = self.joined, f"edges.{name}", self.entries.readings
        table, rows = joined.edge_tables[name], joined.edges[name].rows
        fit_rows, row_time = np.zeros(len(table), bool), None
        if joined.spec.edges[name].features:
            time = joined.edge_times(name)
            fit_rows[rows if time is None else rows[time <= self.seen.until]] = True
            fit_rows &= self.seen.rows.get(key, True)
            if time is not None:
                row_time = np.full(len(table), np.nan)
                row_time[rows] = time
        columns = self._columns(
            key, table, fit_rows, readings.setdefault("edge_encoders", {}), name
        )
        found = RawEdgeTable(relations, len(table), **self._encode(key, columns, len(table)))
        question = readings.get("question", {})
        label = question.get("label") if question.get("edge") == name else None
        others = [column for column in columns if not label or fold(column.name) != fold(label)]
        self._watch(key, others, row_time)  # Not the label, which new rows may well lack.
        if label:
            question["own"] = {c.name: c.spec.model_dump(mode="json") for c in others}
        if not (label and others):
            return found
        if len(others) == len(columns) and found.dates is None:
            return replace(found, pair_features=Features(found.dense, found.tokens))
        return replace(found, pair_features=Features(*encode(others, len(table))))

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
            dates = Columns(tuple(column.name for column in dated), torch.from_numpy(matrix))
        dense, tokens = encode([c for c in columns if not dates or c.spec.type != "date"], count)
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
            self.entries.warnings += drift_warnings(key, columns, time, profiles[key])
        if key not in profiles or not self.entries.trained:
            profiles[key] = profile_columns(columns, time)

    def _columns(
        self, key: str, table: Table | None, fit_rows: np.ndarray, store: dict[str, Any], name: str
    ) -> list[FeatureColumn]:
        """An entry's features, with the states that `store` has or gets under `name`."""
        entries = self.entries
        specs = sorted(entries.spec.entries[key].features, key=lambda spec: fold(spec.column))
        if not entries.trained:  # New columns follow those of the run that training starts from.
            known = {fold(state["column"]) for state in store.setdefault(name, [])}
            new = (spec for spec in specs if fold(spec.column) not in known)
            store[name] += [{"column": spec.column, "type": spec.type} for spec in new]
        columns = []
        for state in store.setdefault(name, []):
            wanted = fold(state["column"]), state["type"]
            spec = next((s for s in specs if (fold(s.column), s.type) == wanted), None)
            if spec is None or table is None:
                problem = f"{key}.features lacks `{state['column']}: {state['type']}`"
                fix = "which the model was trained on. Add it."
                raise HeddleError(f"{entries.spec.origin}: {problem}, {fix}")
            specs.remove(spec)
            columns.append(FeatureColumn(table, spec, fit_rows[: len(table)], state, entries.notes))
        for spec in specs:
            entries.notes.append(
                f"The model was not trained on {name}.{spec.column}, and ignores it."
            )
        return columns
