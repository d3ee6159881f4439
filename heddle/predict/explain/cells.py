"""Cells as they stand in the user's tables.

A graph keeps only encoded inputs, so the tables are read again, once. They may have changed since,
so a cell is shown only if it encodes to what the model read. Otherwise, and for a very large
graph, the value is worked back from those inputs.
"""

import logging
import math
from functools import cached_property

import numpy as np
import pyarrow as pa

from heddle.data.dataset import Dataset, Features
from heddle.data.ids import IdIndex
from heddle.dataset.readers.base import Reader
from heddle.dataset.readers.tables import TablesReader
from heddle.features.encoders import FeatureColumn, encode
from heddle.features.inputs import NamedInput
from heddle.ingest.cells import values
from heddle.ingest.cells.origin import fold
from heddle.ingest.cells.table import Table
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.spec.known import as_known
from heddle.ingest.spec.spec import FeatureSpec
from heddle.ingest.tables.entries import Entries, with_columns
from heddle.ingest.tables.joined import Joined
from heddle.runtime.errors import HeddleError

MAX_ROWS = 5_000_000  # Of all tables together. More would take too long to read for a few cells.
LARGEST_SCALED = 8  # Where the encoder caps a number.

log = logging.getLogger(__name__)


class Cells:
    def __init__(self, reader: Reader, dataset: Dataset) -> None:
        is_tables = isinstance(reader, TablesReader)
        self.spec = as_known(reader.spec, dataset.readings) if is_tables else None  # type: ignore[attr-defined]
        self.size = dataset.graph.num_nodes + sum(table.count for table in dataset.edge_tables)
        self.options = ReadOptions(
            encoders=dataset.encoders,
            readings=dataset.readings,
            with_labels=False,
        )

    @cached_property
    def _tables(self) -> dict[str, tuple[Table, IdIndex | None]]:
        """The feature columns of each entry that has any, and the ids of a node type's rows."""
        if self.spec is None or self.size > MAX_ROWS:
            return {}
        try:
            joined = Joined(Entries(self.spec, self.options))
        except (HeddleError, OSError) as error:
            log.warning("Note: values are worked back from the model's inputs. %s", error)
            return {}
        found: dict[str, tuple[Table, IdIndex | None]] = {
            f"edges.{name}": (table, None) for name, table in joined.edge_tables.items()
        }
        for name, nodes in joined.node_tables.items():
            found[f"nodes.{name}"] = nodes.table, IdIndex(nodes.ids)
        return {
            key: (with_columns(table, names), ids)
            for key, (table, ids) in found.items()
            if (names := {f.column: f.column for f in self._specs(key)})
        }

    def _specs(self, entry: str) -> list[FeatureSpec]:
        assert self.spec is not None
        return [spec for spec in self.spec.entries[entry].features if spec.type != "vector"]

    def value(
        self, entry: str, node_id: str | None, features: Features, row: int, column: NamedInput
    ) -> str | None:
        """The text of the cell behind a row of `features`. None for an empty one, or a vector."""
        if column.state and entry in self._tables:
            table, ids = self._tables[entry]
            at = row if ids is None or node_id is None else int(ids.find(pa.array([node_id]))[0])
            specs = [spec for spec in self._specs(entry) if fold(spec.column) == fold(column.name)]
            if specs and 0 <= at < len(table):
                table = table.take(np.array([at]))
                if _is_what_was_read(table, specs[0], features, row, column):
                    return _text(table, specs[0])
        return worked_back(features, row, column)


def _text(table: Table, spec: FeatureSpec) -> str | None:
    if values.is_list(table.columns[spec.column].type):
        return "|".join(values.lists(table, spec.column, None)[1].to_pylist()) or None
    return values.text(table, spec.column)[0].as_py()


def _is_what_was_read(
    table: Table, spec: FeatureSpec, features: Features, row: int, column: NamedInput
) -> bool:
    again = FeatureColumn(table, spec, np.zeros(1, bool), dict(column.state))
    try:
        if column.dates and features.dates:
            date = features.dates.values.numpy()[row, list(column.dates)]
            return np.array_equal(again.amounts, date, equal_nan=True)
        dense, bags = encode([again], 1)
    except HeddleError:
        return False
    if dense is not None:
        read = _dense(features, row, column)
        return np.allclose(dense.numpy()[0].astype(read.dtype), read, atol=1e-4)
    return bags is not None and bags.tokens.tolist() == tokens_in(features, row, column)


def _dense(features: Features, row: int, column: NamedInput) -> np.ndarray:
    return np.empty(0) if features.dense is None else features.dense.numpy()[row, column.dense]


def tokens_in(features: Features, row: int, column: NamedInput) -> list[int]:
    bags = features.tokens
    tokens = bags.tokens[bags.ptr[row] : bags.ptr[row + 1]].tolist() if bags else []
    return [token - column.tokens.start for token in tokens if token in column.tokens]


def worked_back(features: Features, row: int, column: NamedInput) -> str | None:
    """A number keeps about six digits, and a text only the words that the model knows."""
    state, dense = column.state, _dense(features, row, column)
    if column.dates and features.dates:
        return date_text(float(features.dates.values[row, column.dates[0]]))
    if "vocabulary" in state:
        known = [*tokens_in(features, row, column), *np.flatnonzero(dense)]
        separator = " " if state["type"] == "text" else "|"
        return separator.join(state["vocabulary"][at] for at in known) or None
    if state.get("type") == "degrees":
        return f"{np.expm1(dense.astype(np.float64)).sum():.0f}"
    if "scale" not in state:
        return f"{dense[0]:g}" if len(dense) == 1 else None
    if state["marker"] and dense[-1]:
        return None
    (centre, scale), scaled = state["scale"], float(dense[0])
    number = centre + scale * math.sinh(scaled)
    text = rounded(number, float(np.finfo(dense.dtype).eps) * scale * math.cosh(scaled))
    shown = date_text(float(text)) if state["type"] == "date" else text
    if state.get("from_event"):
        shown = f"{number / DAY:.3g} days after the event"
    return f"{shown}{beyond(scaled, LARGEST_SCALED)}"


def rounded(number: float, error: float) -> str:
    """Without the digits that rounding errors of about this size have touched."""
    return f"{round(number, -math.ceil(math.log10(8 * error))) + 0.0:.15g}"


def beyond(scaled: float, cap: float) -> str:
    return " or more" if scaled >= cap else " or less" if scaled <= -cap else ""


def date_text(seconds: float) -> str | None:
    if not math.isfinite(seconds):
        return None
    return str(np.datetime64(round(seconds), "s")).replace("T", " ").removesuffix(" 00:00:00")
