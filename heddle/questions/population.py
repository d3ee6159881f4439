"""`predict.for`: who is asked about, in training and in prediction."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.data.dataset import ASKED
from heddle.ingest.cells.table import Table
from heddle.ingest.tables.joined import Joined
from heddle.ingest.tables.where import matching


def asked_rows(joined: Joined, key: str, table: Table) -> np.ndarray:
    """Which rows of the entry at `key` meet `for`. Without it, all do."""
    entries = joined.entries
    kept = matching(table, conditions := joined.spec.entries[key].asked_for, entries.warnings)
    if conditions and not entries.trained:
        if not kept.any():
            raise entries.error("predict.for", f"no row of {table.source.file} meets this.")
        entries.notes.append(f"`for` asks about {kept.sum():,} of the {len(kept):,} rows of {key}.")
    return kept


def asked_nodes(joined: Joined, node_type: str) -> np.ndarray:
    """For each node of a type. One that only edges name has no cells, so does not meet `for`."""
    count = len(joined.ids[node_type])
    if not joined.spec.nodes[node_type].asked_for:
        return np.ones(count, bool)
    kept = asked_rows(joined, f"nodes.{node_type}", joined.node_tables[node_type].table)
    return np.pad(kept, (0, count - len(kept)))


def only_asked_labels(joined: Joined, key: str, table: Table, column: str) -> Table:
    """With an empty label in each row that is not asked about."""
    if not joined.spec.entries[key].asked_for:
        return table
    kept = asked_rows(joined, key, table)
    cells = pc.take(table.columns[column], pa.array(np.arange(len(kept)), mask=~kept))
    return table.with_column(column, cells)


def asked_ids(joined: Joined) -> dict[str, tuple[pa.Array, pa.Array]]:
    """As a key of `Dataset.keys`, under which each id that is asked about finds itself."""
    for name, node in joined.spec.nodes.items():
        if node.asked_for:
            ids = joined.ids[name].filter(asked_nodes(joined, name))
            return {ASKED: (ids, ids)}
    return {}
