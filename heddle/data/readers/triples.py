"""The reader for a knowledge graph: a folder of train, valid and test files of triples."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.data.dataset import SPLITS, EdgeChoice, RawGraph, RawNodes, SplitRule
from heddle.data.graph import Edges, Relation
from heddle.data.readers.base import PathSettings, Reader, ReadOptions
from heddle.data.tables import values
from heddle.data.tables.edges import group_by
from heddle.data.tables.nodes import join_ids
from heddle.data.tables.origin import Source
from heddle.data.tables.sources import read_table
from heddle.data.tables.table import as_mask
from heddle.errors import HeddleError

NODE_TYPE = "entity"
_NAMES = {"train": "train", "valid": "valid|val|dev", "test": "test"}
_HEADERS = {
    **dict.fromkeys(("head", "subject", "source", "src", "h", "s"), 0),
    **dict.fromkeys(("relation", "predicate", "rel", "r", "p"), 1),
    **dict.fromkeys(("tail", "object", "target", "dst", "t", "o"), 2),
}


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
class TriplesSettings(PathSettings):
    def open(self) -> Reader:
        return TriplesReader(self.location)


class TriplesReader(Reader):
    """Each row is a head, a relation and a tail. With only a train file, the split is random."""

    def __init__(self, folder: Path) -> None:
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
        return self.files, list(self.files.values())

    def read(self, options: ReadOptions) -> RawGraph:
        notes: list[str] = []
        parts = [_read_triples(path, notes) for path in self.files.values()]
        numbers = np.array([SPLITS.index(name) for name in self.files], np.int8)
        split = numbers.repeat([len(heads) for heads, _, _ in parts])
        columns = [pa.concat_arrays(list(column)) for column in zip(*parts, strict=True)]
        nodes, edges = triples_graph(columns, split)
        rule = SplitRule("given" if len(parts) > 1 else "random")
        choice = EdgeChoice(tuple(edges), rule, columns=("head", "tail", "relation", None))
        return RawGraph({NODE_TYPE: nodes}, edges, choice, notes=tuple(notes))


def _read_triples(path: Path, notes: list[str]) -> list[pa.Array]:
    source = Source(path.parent, path.name, header=False, quoted=".csv" in path.name.lower())
    table = read_table(source, None, notes)
    cells = {name: values.whole(values.ids(table, name)) for name in table.columns.column_names}
    names = [name for name, column in cells.items() if column.null_count < len(table)]
    if len(names) != 3:
        raise HeddleError(
            f"{path} has {len(names)} columns. Give a head, a relation and a tail on each row, "
            "with tabs between them."
        )
    for name in names:
        if cells[name].null_count:
            row = int(as_mask(cells[name].is_null()).argmax())
            raise table.error(row, name, "this part of the triple is empty. Fill it in.")
    columns = [cells[name] for name in names]
    # A quote is part of a name, as in a literal, unless the program quoted every cell.
    if all(pc.all(pc.match_substring_regex(column, '^".*"$')).as_py() for column in columns):
        columns = [pc.utf8_slice_codeunits(column, 1, -1) for column in columns]
    roles = [_HEADERS.get(column[0].as_py().lower()) for column in columns]
    if set(roles) != {0, 1, 2}:
        return columns
    notes.append(f"{path.name}: took the first row as a header.")
    return [columns[roles.index(role)][1:] for role in range(3)]
