"""`active_within` in prediction: which nodes a forecast is about at a time.

The graph cannot tell, because `forecast.where` may name columns that are no features. So the tables
of the forecast are read once more, and only for a question about all nodes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from heddle.ingest.cells.months import later
from heddle.ingest.cells.origin import Source
from heddle.ingest.cells.table import Table
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.spec.spec import GraphSpec, PredictSpec
from heddle.ingest.tables.entries import Entries
from heddle.ingest.tables.joined import Joined
from heddle.questions.events import forecast_events
from heddle.questions.timing import duration


def activity_rule(spec: GraphSpec, readings: dict[str, Any]) -> PredictSpec | None:
    """The forecast, if it has `active_within`. Without `predict`, it is that of training."""
    if spec.predict:
        return spec.predict if spec.predict.forecast and spec.predict.active_within else None
    question = readings.get("question", {})
    if not (within := question.get("active_within")):
        return None
    keys = question["predict"]["keys"]
    forecast = {"of": keys["forecast.of"], "where": keys.get("forecast.where", {})}
    return PredictSpec.model_validate(
        {key: keys[key] for key in ("node", "horizon")}
        | {"forecast": forecast | {"aggregate": "count"}, "active_within": within}
    )


class _EntriesWithRows(Entries):
    def __init__(
        self, spec: GraphSpec, options: ReadOptions, extend: Callable[[Source, Table], Table]
    ) -> None:
        self._extend = extend
        super().__init__(spec, options)

    def _read(self) -> dict[Source, Table]:
        return {source: self._extend(source, table) for source, table in super()._read().items()}


@dataclass(frozen=True)
class ActiveNodes:
    ids: pa.Array
    nodes: np.ndarray  # Of each matching row, a position in `ids`.
    time: np.ndarray
    within: float

    @staticmethod
    def read(
        spec: GraphSpec,
        rule: PredictSpec,
        options: ReadOptions,
        extend: Callable[[Source, Table], Table],
    ) -> "ActiveNodes":
        """`extend` adds a request's rows to a table."""
        assert rule.forecast and rule.node
        forecast = rule.forecast.model_copy(update={"column": None})
        rule = rule.model_copy(update={"forecast": forecast, "split": None, "weight": None})
        spec = spec.model_copy(update={"predict": rule})
        joined = Joined(_EntriesWithRows(spec, replace(options, with_labels=True), extend))
        events = forecast_events(joined, forecast, str(rule.node), None)
        within = duration(joined.entries, "active_within")
        assert within
        return ActiveNodes(joined.ids[str(rule.node)], events.nodes, events.time, within)

    def __call__(self, now: float) -> pa.Array:
        """Those that training would have made examples of at this time."""
        since = later(np.array([now]), self.within, -1)[0]
        is_active = np.zeros(len(self.ids), bool)
        is_active[self.nodes[(since < self.time) & (self.time <= now)]] = True
        return self.ids.filter(is_active)
