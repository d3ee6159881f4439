"""`report.by`: the metrics for each value of a column of the examples' table.

The graph keeps only what the model reads, so the tables are read again for these columns.
"""

from typing import Any, cast

import numpy as np
import pyarrow as pa

from heddle.data.dataset import TRAIN, Dataset
from heddle.dataset.readers.base import Reader
from heddle.dataset.readers.tables import TablesReader
from heddle.engine.paths import open_inference
from heddle.features.encoders import commonest
from heddle.ingest.cells import values
from heddle.ingest.cells.numbers import parse_numbers
from heddle.ingest.cells.origin import fold
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.spec.spec import GraphSpec
from heddle.ingest.tables.entries import Entries
from heddle.ingest.tables.joined import Joined
from heddle.runtime.errors import HeddleError, suggest
from heddle.settings import Settings
from heddle.tasks.labelled import LabelledTask
from heddle.training.trainer import Trainer
from heddle.training.weak_spots import LARGE, weak_spots

MAX_VALUES = 200  # Of more, the rarer ones are measured together.
MAX_NUMBERS = 50  # More distinct numbers are put into ranges.
RANGES = 5
EMPTY, OTHER = "(empty)", "(other)"

Segments = dict[str, tuple[list[str], np.ndarray]]  # By column: its values, and each example's.


def entries_with_columns(settings: Settings, reader: Reader, dataset: Dataset) -> dict[str, str]:
    """The key of the entry that has each column. It reads no table, so call it before slow work."""
    if not settings.report.by:
        return {}
    examples, error = dataset.examples, settings.report.error
    has_labels = examples and examples.labels and settings.task.kind != "unsupervised"
    if not (isinstance(reader, TablesReader) and examples and has_labels):
        raise error("by", "this needs a graph.yaml that predicts a column or a node's forecast.")
    if not (settings.trainer.evaluate and (examples.split > TRAIN).any()):
        raise error("by", "this needs validation or test rows, and trainer.evaluate=true.")
    spec, headers = reader.spec, dataset.readings["headers"]
    assert spec.predict is not None
    keys = dict.fromkeys([*spec.predict.entries, *(f"nodes.{t}" for t in examples.node_types)])
    names = {key: [*headers[key], *_computed(spec, key)] for key in keys if key in headers}
    found = {}
    for column in settings.report.by:
        if not (holders := [key for key in names if fold(column) in names[key]]):
            hint = suggest(column, [name for key in names for name in names[key]])
            raise error("by", f"there is no column '{column}' in {' or '.join(keys)}. {hint}")
        found[column] = holders[0]
    return found


def _computed(spec: GraphSpec, key: str) -> list[str]:
    return list(getattr(spec.entries.get(key, spec.predict), "compute", ()))


def read_segments(settings: Settings, reader: Reader, dataset: Dataset) -> Segments:
    if not (keys := entries_with_columns(settings, reader, dataset)):
        return {}
    assert isinstance(reader, TablesReader)
    options = ReadOptions(
        task=settings.task.kind, encoders=dataset.encoders, readings=dataset.readings
    )
    joined, found = Joined(Entries(reader.spec, options, also=keys)), {}
    for column, key in keys.items():
        table, rows = _rows_in(joined, key, dataset)
        found[column] = _grouped(table, column, rows)
    return found


def _rows_in(joined: Joined, key: str, dataset: Dataset) -> tuple[Table, np.ndarray]:
    """An entry's table, and each example's row in it, or -1."""
    examples, predict, (kind, _, name) = (
        dataset.examples,
        joined.entries.predict,
        key.partition("."),
    )
    assert examples and predict
    types = examples.node_types[: len(examples.nodes)]
    ends = [
        values.codes(dataset.ids_at(nodes), joined.ids[node_type])
        for nodes, node_type in zip(examples.nodes, types, strict=True)
    ]
    if kind == "nodes":
        table, nodes = joined.node_tables[name].table, ends[types.index(name)]
        return table, np.where(nodes < len(table), nodes, -1)
    if kind == "edges":
        edges = joined.edges[name]
        edges = edges.take(edges.rows.argsort(kind="stable"))
        return joined.edge_tables[name], edges.rows[_matched(ends, [edges.src, edges.dst])]
    table = joined.entries.tables[key]
    listed = [joined.find(types[0], table, str(predict.id), predict.to)]
    if predict.time and examples.time is not None:
        ends.append(examples.time.numpy())
        listed.append(joined.entries.clock.read(table, predict.time))
    return table, _matched(ends, listed)


def _matched(wanted: list[np.ndarray], listed: list[np.ndarray]) -> np.ndarray:
    """The position of each wanted key among the listed ones. Examples keep their table's order, so
    the repeats of a key pair up in turn."""
    keys = [parts[0] + 1j * (parts[1] if parts[1:] else 0) for parts in (wanted, listed)]
    ours, theirs = (key.argsort(kind="stable") for key in keys)  # As pairs of numbers.
    asked, known = keys[0][ours], keys[1][theirs]
    at = known.searchsorted(asked) + np.arange(len(asked)) - asked.searchsorted(asked)
    if at.max() >= len(known) or (known[at] != asked).any():
        raise HeddleError("report.by: the examples' table changed while it was read. Run again.")
    return theirs[at][ours.argsort()]


def _grouped(table: Table, column: str, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The names of the segments in the order to show them, and the number of each row's."""
    cells = values.text(table, column).take(pa.array(rows, mask=rows < 0))
    names, is_empty = commonest(cells, MAX_VALUES), as_mask(cells.is_null())
    if len(names) > MAX_NUMBERS:
        amounts = parse_numbers(table, column, values.without_missing_marks(cells))
        if (known := np.isfinite(amounts)).sum() >= 0.9 * (~is_empty).sum():
            starts = np.unique(
                np.quantile(amounts[known], np.arange(RANGES) / RANGES, method="lower")
            )
            codes = np.where(known, starts.searchsorted(amounts, "right") - 1, len(starts))
            parts = (amounts[codes == at] for at in range(len(starts)))
            spans = (dict.fromkeys(f"{end:.10g}" for end in (p.min(), p.max())) for p in parts)
            return [*map(" to ".join, spans), EMPTY], codes
    codes = values.codes(cells, pa.array(names, values.TEXT))
    return [*names, OTHER, EMPTY], np.where(codes >= 0, codes, len(names) + is_empty)


def measure_segments(trainer: Trainer, segments: Segments) -> dict[str, Any]:
    """For the summary, on all test rows, or else on validation. Every rank calls this."""
    if not segments:
        return {}
    task, found, weak = cast(LabelledTask, trainer.task), {}, []
    rows = task.examples.rows[split := task.splits[-1]].numpy()
    measure = task.outcomes(open_inference(trainer.pipeline), split).measure
    # ROC AUC may look well on a segment in which few of the flagged cases are right.
    also = ["average_precision"] if task.labels.positive is not None else []
    for column, (names, codes) in segments.items():
        parts = (np.flatnonzero(codes[rows] == at) for at in range(len(names)))
        groups = [(name, part) for name, part in zip(names, parts, strict=True) if len(part)]
        found[column] = {name: measure(part) | {"count": len(part)} for name, part in groups}
        large = [(name, part) for name, part in groups if len(part) >= LARGE * len(rows)]
        for metric in dict.fromkeys([trainer.item_metric, *also]):
            spots = weak_spots(measure, task.values.numpy()[rows], large, metric)
            large = [group for group in large if all(spot["name"] != group[0] for spot in spots)]
            weak += [{"column": column} | spot for spot in spots]
    return {"segments": found, "weak_spots": weak}
