"""The reader for a knowledge graph: a folder of train, valid and test files of triples."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.data.dataset import SPLITS, EdgeTarget, RawGraph, RawNodes, SplitRule
from heddle.data.graph import Edges, Relation
from heddle.dataset.readers.base import FileReaderSettings, Reader
from heddle.ingest.cells import values
from heddle.ingest.cells.origin import Source, fold
from heddle.ingest.cells.table import as_mask
from heddle.ingest.files.delimited import UnevenRowError
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.sources import read_table
from heddle.ingest.spec.table_spec import SPLIT_NAMES
from heddle.ingest.tables.edges import group_by
from heddle.ingest.tables.nodes import join_ids
from heddle.runtime.errors import HeddleError
from heddle.runtime.options import setting

NODE_TYPE = "entity"
_NAMES = {"train": "train", "valid": "valid|val|dev", "test": "test"}
_HEADERS = {
    "h": "head|subject|source|src|from|start|h|s",
    "r": "relation|relationship|predicate|rel|edge|type|label|kind|r|p",
    "t": "tail|object|target|dst|to|end|t|o",
}
_FORM = "Give a head, a relation and a tail on each row, with tabs between them"
_ORDERS = ("hrt", "htr", "rht", "rth", "thr", "trh")


def triples_graph(
    triples: list[values.Cells], split: np.ndarray | None = None
) -> tuple[RawNodes, dict[Relation, Edges]]:
    """The nodes and relations of (head, relation, tail) columns."""
    heads, relations, tails = triples
    ids, (src, dst) = join_ids(pa.array([], values.TEXT), [heads, tails], [True, True])
    names, edges = values.distinct(relations), Edges(src, dst, split=split)
    groups = zip(
        names.to_pylist(), group_by(values.codes(relations, names), len(names)), strict=True
    )
    by_relation = {Relation(NODE_TYPE, name, NODE_TYPE): edges.take(rows) for name, rows in groups}
    return RawNodes(len(ids), ids, embedding_min_degree=0), by_relation


@dataclass
class TriplesSettings(FileReaderSettings):
    order: str = setting(
        "auto",
        "Triples: the order of head, relation and tail; auto is a header's, or else hrt.",
        choices=("auto", *_ORDERS),
    )

    def open(self) -> Reader:
        return TriplesReader(self.location, self.order)


class TriplesReader(Reader):
    """Each row is a head, a relation and a tail. With only a train file, the split is random."""

    def __init__(self, folder: Path, order: str = "auto") -> None:
        self.order = order
        present = sorted(folder.iterdir()) if folder.is_dir() else []
        self.files: dict[str, Path] = {}
        for split, names in _NAMES.items():
            pattern = rf"(?i)({names})(\.(txt|tsv|csv))?(\.gz)?"
            matches = [path for path in present if re.fullmatch(pattern, path.name)]
            if len(matches) > 1:
                raise HeddleError(
                    f"data.path: {matches[0]} and {matches[1]} are one split. Keep one."
                )
            self.files |= {split: matches[0]} if matches else {}
        if "train" not in self.files:
            raise HeddleError(
                f"data.path: {folder} is not a folder with a train.txt, .tsv or .csv."
            )

    def inputs(self) -> tuple[Any, list[Path]]:
        return [self.files, self.order], list(self.files.values())

    def _sources_for(self, file: Path) -> list[Source]:
        names_a_split = file.name.lower().partition(".")[0] in SPLIT_NAMES
        return [Source(Path(), str(self.files["train"].parent))] if names_a_split else []

    def read(self, options: ReadOptions) -> RawGraph:
        notes: list[str] = []
        parts = [_read_triples(path, self.order, notes) for path in self.files.values()]
        numbers = np.array([SPLITS.index(name) for name in self.files], np.int8)
        split = numbers.repeat([len(heads) for heads, _, _ in parts])
        columns = [pa.concat_arrays(list(column)) for column in zip(*parts, strict=True)]
        reading = dict((options.readings or {}).get("ids", {}).get(NODE_TYPE, {}))
        columns[::2] = _entity_ids(columns[0], columns[2], reading)
        nodes, edges = triples_graph(columns, split)
        rule = SplitRule("given" if len(parts) > 1 else "random")
        target = EdgeTarget(tuple(edges), rule, columns=("head", "tail", "relation", None))
        warnings = _order_warnings(columns) if self.order == "auto" else ()
        raw = RawGraph({NODE_TYPE: nodes}, edges, target, notes=tuple(notes), warnings=warnings)
        return replace(raw, readings={"ids": {NODE_TYPE: reading}})


def _entity_ids(heads: pa.Array, tails: pa.Array, reading: dict[str, Any]) -> list[pa.Array]:
    """The heads and tails of all files read `1.0` alike. `reading` keeps what was decided."""
    ends = Source(Path(), "triples", frame=pa.table({"head": heads, "tail": tails}))
    table = replace(read_table(ends, None, []), readings={"head": reading})
    values.settle_ids([(table, "head", None), (table, "tail", None)])
    return [values.whole(values.ids(table, name)) for name in ("head", "tail")]


def _order_warnings(triples: list[pa.Array]) -> tuple[str, ...]:
    """A knowledge graph has far fewer relations than entities."""
    heads, relations, tails = (len(pc.unique(column)) for column in triples)
    if relations < 10 or relations < 2 * min(heads, tails):
        return ()
    place, order = ("third", "htr") if tails <= heads else ("first", "rht")
    return (
        f"The triples have {relations:,} relations, but their {place} column has only "
        f"{min(heads, tails):,} values and looks like the relation. If it is, set "
        f"data.order={order}. If it is not, data.order=hrt ends this warning.",
    )


def _read_triples(path: Path, order: str, notes: list[str]) -> list[pa.Array]:
    source = Source(path.parent, path.name, header=False, quoted=".csv" in path.name.lower())
    try:
        table = read_table(source, None, notes)
    except UnevenRowError as error:
        raise HeddleError(f"{error.problem} {_FORM}.") from error
    # How `1.0` is read is settled later, for all files together.
    cells = {n: values.whole(values.written_ids(table, n)) for n in table.columns.column_names}
    cells = {name: column for name, column in cells.items() if column.null_count < len(table)}
    # A quote is part of a name, as in a literal, unless the program quoted every cell.
    if all(pc.all(pc.match_substring_regex(c, '^".*"$')).as_py() for c in cells.values()):
        cells = {name: pc.utf8_slice_codeunits(c, 1, -1) for name, c in cells.items()}
    header = _header(cells)
    if header:
        notes.append(f"{path.name}: took the first row as a header.")
    names, first = [*(header or cells)], int(bool(header))
    if len(names) == 4 and _is_counter(cells[names[0]]):
        del names[0]
    if len(names) != 3:
        raise HeddleError(f"{path} has {len(names)} columns. {_FORM}, or name those in a header.")
    if unused := [str(int(name) + 1) for name in cells if name not in names]:
        notes.append(f"{path.name}: left out column {', '.join(unused)}, counting from 1.")
    for name in names:
        empty = as_mask(cells[name].is_null())
        table.refuse(empty, name, "this part of the triple is empty. Fill it in.")
    if order == "auto":
        order = "".join(header.values()) or "hrt"
    return [cells[names[order.index(role)]][first:] for role in "hrt"]


def _header(cells: dict[str, pa.Array]) -> dict[str, str]:
    """The three columns that the first row names, with their roles. Empty if that row is data."""
    top = {name: column[0].as_py() for name, column in cells.items() if column[0].is_valid}
    if [*top.values()] == ["0", "1", "2"] and len(cells) == 4:  # pandas' names, beside its index.
        return dict(zip(top, "hrt", strict=True))
    roles = {
        name: role
        for name, word in top.items()
        for role, words in _HEADERS.items()
        if re.fullmatch(rf":?({words})(_(id|name|type|entity|node))?(\(.*\))?", fold(word))
    }
    return roles if sorted(roles.values()) == ["h", "r", "t"] else {}


def _is_counter(column: pa.Array) -> bool:
    steps = pa.array(np.arange(len(column) + 1)).cast(values.TEXT)
    return column.equals(steps[:-1]) or column.equals(steps[1:])
