"""An edge table as pairs of ids, and then as the edges of one or more relations."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.data.graph import Edges, Relation
from heddle.ingest.cells import values
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.spec.spec import EdgeSpec, EndSpec
from heddle.runtime import pieces
from heddle.runtime.host import memory_limit

MAX_RELATIONS = 100_000
_BYTES_PER_EDGE = 64


@dataclass(frozen=True)
class End:
    """The ids at one end of a table's edges, ordered by row."""

    spec: EndSpec
    rows: np.ndarray | None  # None where every row has exactly one id.
    ids: values.Cells
    columns: np.ndarray | None  # Which of the end's columns each id is from, if it has several.
    keys: values.Cells | None = None  # With `to`, what was written. An unknown one has the id "".


def read_end(table: Table, spec: EndSpec) -> End:
    parts = [_read_column(table, column, spec.separator) for column in spec.columns]
    if len(parts) == 1:
        return End(spec, *parts[0], None)
    rows = np.concatenate([np.arange(len(table)) if r is None else r for r, _ in parts])
    order = np.argsort(rows, kind="stable")
    ids = pa.concat_arrays([values.whole(ids) for _, ids in parts])
    columns = np.repeat(np.arange(len(parts)), [len(ids) for _, ids in parts])
    return End(spec, rows[order], ids.take(order), columns[order])


def _read_column(
    table: Table, column: str, separator: str | None
) -> tuple[np.ndarray | None, values.Cells]:
    if separator or values.is_list(table.columns[column].type):
        return values.listed_ids(table, column, separator)
    ids = values.ids(table, column)
    if ids.null_count == 0:
        return None, ids
    rows = pieces.spilled(np.flatnonzero(as_mask(ids.is_valid())))
    return rows, pieces.cellwise(pc.drop_null, ids)


@dataclass(frozen=True)
class TableEdges:
    """A table's edges, each with the row that it came from."""

    rows: np.ndarray
    src: np.ndarray
    dst: np.ndarray

    def take(self, which: np.ndarray) -> "TableEdges":
        return TableEdges(*(pieces.take(part, which) for part in (self.rows, self.src, self.dst)))


def pair_up(
    name: str, table: Table, ends: list[tuple[End, np.ndarray]], most: int, notes: list[str]
) -> TableEdges:
    """Every source of a row with every destination of it, for `most` edges where that multiplies
    them. `ends` carry their ids' positions."""
    (src_end, src), (dst_end, dst) = ends
    all_rows = pieces.spilled(np.arange(len(table), dtype=np.int32))
    if src_end.rows is None and dst_end.rows is None:
        return TableEdges(all_rows, src, dst)
    src_rows, dst_rows = (all_rows if end.rows is None else end.rows for end, _ in ends)
    counts = pieces.count_each(dst_rows, len(table))
    by_row = pieces.spilled(counts * pieces.count_each(src_rows, len(table)))
    limit = min(most, memory_limit() // _BYTES_PER_EDGE)
    if (total := by_row.sum()) > max(limit, len(src) + len(dst)):
        raise table.error(
            int(by_row.argmax()),
            dst_end.spec.columns[0],
            f"each id at one end is joined to each at the other, which makes {by_row.max():,} "
            f"edges of this row and {total:,} of edges.{name}, more than the limit of {limit:,}. "
            "Make the rows nodes, and join each list to them in a table of edges of its own.",
        )
    if empty := np.count_nonzero(by_row == 0):
        notes.append(f"edges.{name}: {empty:,} rows have an empty end, so they are no edge.")
    if by_row.max(initial=0) <= 1:  # Some cells are empty, and none has several ids.
        from_src, from_dst = ((by_row > 0)[rows] for rows in (src_rows, dst_rows))
        return TableEdges(*map(pieces.take, (src_rows, src, dst), (from_src, from_src, from_dst)))
    repeats = counts[src_rows]
    shift = (counts.cumsum() - counts)[src_rows] - (repeats.cumsum() - repeats)
    partners = np.repeat(shift, repeats) + np.arange(total)
    return TableEdges(np.repeat(src_rows, repeats), np.repeat(src, repeats), dst[partners])


def refuse_dangling(name: str, table: Table, end: End, dangling: np.ndarray) -> None:
    if not dangling.any():
        return
    at = int(dangling.argmax())
    written = (end.ids if end.keys is None else end.keys)[at]
    cell, fix = values.shown(written), "Add it there, or set"
    if written.as_py().lower() in values.MISSING:
        fix = f"If it stands for an empty cell, set `missing: [{cell}]`. Else add it there, or set"
    raise table.error(
        at if end.rows is None else int(end.rows[at]),
        end.spec.columns[0 if end.columns is None else end.columns[at]],
        f"the {end.spec.type} {end.spec.to or 'id'} {cell} is not in the file of "
        f"nodes.{end.spec.type} ({dangling.sum():,} such ids). {fix} `dangling: drop` "
        f"{'' if end.spec.to else 'or `dangling: add` '}under edges.{name}.",
    )


def by_relation(
    name: str, spec: EdgeSpec, table: Table, found: TableEdges, by_row: dict[str, np.ndarray]
) -> dict[Relation, Edges]:
    """One relation, or with a `relation` column one for each value, named `table:value`.

    `by_row` holds the other fields of `Edges`, with a value for each row of the table.
    """
    by_edge = {key: pieces.take(cells, found.rows) for key, cells in by_row.items()}
    edges = Edges(found.src, found.dst, row=found.rows, **by_edge)
    if spec.relation is None:
        return {Relation(spec.src.type, name, spec.dst.type): edges}
    cells = values.text(table, spec.relation)
    names = values.distinct(cells)
    if len(names) > MAX_RELATIONS:
        raise table.column_error(
            spec.relation, f"{len(names):,} relations are more than the limit of {MAX_RELATIONS:,}."
        )
    relations = values.codes(cells, names)[found.rows]
    if (relations < 0).any():
        row = int(found.rows[relations.argmin()])
        raise table.error(row, spec.relation, "this edge has no relation. Give it one.")
    return {
        Relation(spec.src.type, f"{name}:{value}", spec.dst.type): edges.take(which)
        for value, which in zip(names.to_pylist(), group_by(relations, len(names)), strict=True)
    }


def read_weights(table: Table, column: str) -> np.ndarray:
    weights, _ = numbers(table, column)
    invalid = ~(weights > 0)
    table.refuse(
        invalid,
        column,
        f"an edge's weight must be a number above zero ({invalid.sum():,} such rows). "
        f"Leave those rows out with `where: {{{column}: {{above: 0}}}}`, or keep them by "
        "naming the column under `features` and not as `weight`.",
    )
    return weights


def group_by(keys: np.ndarray, count: int) -> list[np.ndarray]:
    """For each number below `count`, the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.bincount(keys, minlength=count).cumsum())[:-1]
