"""The check for a node's column that is declared known from the time of its row's last update.

An export stamps a customer with `last_seen` or `updated_at`. Which update was the last is known
only later, so a cell that appears at that time would tell a forecast that no row follows.
"""

from typing import Any

import numpy as np

from heddle.ingest.cells.time_units import DAY
from heddle.ingest.spec.spec import known_column
from heddle.ingest.tables.joined import Joined
from heddle.questions.timing import known_times

_MOST = 0.95  # Of the nodes, for a column to be taken as such a stamp.
_FEWEST_NODES = 10


def hide_last_updates(joined: Joined, rule: dict[str, Any]) -> None:
    """Adds such columns of the type that is asked about to those that the `rule` hides."""
    predict = joined.spec.predict
    if not (predict and predict.node) or rule["label"]:  # An event is asked before all of its rows.
        return
    key = f"nodes.{predict.node}"
    for feature in joined.spec.nodes[predict.node].features:
        column = known_column(feature.known)
        if column and (table := _table_that_it_ends(joined, predict.node, column)):
            rule["hidden"].setdefault(key, []).append(feature.column)
            joined.entries.warnings.append(
                f"{key}: {feature.column} is left out. Its `known: {column}` comes with or after a "
                f"node's last row of edges.{table}, so it would show that no more rows follow."
            )


def _table_that_it_ends(joined: Joined, node_type: str, column: str) -> str | None:
    stamps = known_times(joined.entries, joined.node_tables[node_type].table, column)
    slack = DAY - 1 if joined.entries.clock.is_calendar else 0  # The stamp may name only the day.
    for name, edge in joined.spec.edges.items():
        edges, time = joined.edges[name], joined.edge_times(name)
        for end, nodes in ((edge.src, edges.src), (edge.dst, edges.dst)):
            if end.type != node_type or time is None:
                continue
            first, last = np.full((2, len(joined.ids[node_type])), np.nan)
            np.fmin.at(first, nodes, time)
            np.fmax.at(last, nodes, time)
            rows = np.flatnonzero((first < last)[: len(stamps)] & np.isfinite(stamps))
            if len(rows) >= _FEWEST_NODES and (stamps[rows] + slack >= last[rows]).mean() >= _MOST:
                return name
    return None
