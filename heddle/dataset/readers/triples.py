"""The reader for a knowledge graph: a folder of train, valid and test files of triples."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.data.dataset import SPLITS, EdgeTarget, RawGraph, RawNodes, SplitRule
from heddle.data.graph import Edges, Relation
from heddle.dataset.readers.base import FileReaderSettings, Reader
from heddle.ingest.cells import values
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.origin import Source, fold
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.files.delimited import UnevenRowError
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.sources import read_table
from heddle.ingest.spec.table_spec import SPLIT_NAMES
from heddle.ingest.tables.edges import group_by
from heddle.ingest.tables.nodes import join_ids
from heddle.runtime.errors import HeddleError, SuspectDataError
from heddle.runtime.options import setting

NODE_TYPE = "entity"
_NAMES = {"train": "train", "valid": "valid|val|dev", "test": "test"}
_HEADERS = {
    "h": "head|subject|source|src|from|start|h|s",
    "r": "relation|relationship|predicate|rel|r|p|edge|type|kind|label",
    "t": "tail|object|target|dst|to|end|o|t",
}
# What further columns may be called.
_FURTHER = {
    "time": "(time|date|day|year|ts|t)(_?(stamp|time|id|step))?",
    "truth": "labels?|y|truth|(is_)?(true|valid|positive|correct)|target|class|flag",
}
_FORM = "Give a head, a relation and a tail on each row, with tabs between them"
_ORDERS = ("hrt", "htr", "rht", "rth", "thr", "trh")


def triples_graph(
    triples: list[values.Cells], split: np.ndarray | None = None, time: np.ndarray | None = None
) -> tuple[RawNodes, dict[Relation, Edges]]:
    """The nodes and relations of (head, relation, tail) columns."""
    heads, relations, tails = triples
    ids, (src, dst) = join_ids(pa.array([], values.TEXT), [heads, tails], [True, True])
    names, edges = values.distinct(relations), Edges(src, dst, time=time, split=split)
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
    """Each row is a head, a relation and a tail, and perhaps a time or a mark of true or false.
    With only a train file, the split is random, or by that time."""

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
        stored = options.readings or {}
        parts = [_read_triples(path, self.order, notes) for path in self.files.values()]
        splits = np.array([SPLITS.index(name) for name in self.files], np.int8)
        table = pa.concat_tables(parts, promote_options="default")
        table = table.append_column("split", pa.array(splits.repeat([*map(len, parts)])))
        drops_false = stored.get("drops_false", not stored)
        table = _true_triples(table, notes) if drops_false else table
        split, clock = table["split"].to_numpy(), Clock(dict(stored.get("clock", {})))
        time = self._times(table, clock, notes) if clock.state or not stored else None
        columns = [values.whole(table[role]) for role in "hrt"]
        if not (stored or options.accepts_suspect):
            self._refuse_rounded(columns[0], columns[2])
        reading = stored.get("ids", {}).get(NODE_TYPE, {}) | {"literal_ids": True}
        columns[::2] = _entity_ids(columns[0], columns[2], reading)
        nodes, edges = triples_graph(columns, split.copy(), time)
        timed = time is not None
        rule = SplitRule("given" if len(parts) > 1 else "time" if timed else "random")
        names = "head", "tail", "relation", "time" if timed else None
        target = EdgeTarget(tuple(edges), rule, columns=names, repeats=timed)
        warnings = _order_warnings(columns) if self.order == "auto" else ()
        readings = {"ids": {NODE_TYPE: reading}, "drops_false": drops_false}
        readings |= {"clock": clock.state} if timed else {}
        raw = RawGraph({NODE_TYPE: nodes}, edges, target, notes=tuple(notes), warnings=warnings)
        return replace(raw, readings=readings)

    def _refuse_rounded(self, heads: pa.Array, tails: pa.Array) -> None:
        """A tail may be an amount such as 5.9E+24, so tails count only where most look rounded."""
        for cells, share in ((heads, 0.0), (tails, 0.5)):
            rounded = values.rounded_ids(cells)
            if len(rounded) and pc.mean(pc.is_in(cells, rounded)).as_py() > share:
                raise SuspectDataError(
                    f"{self.files['train'].parent}: the id {values.shown(rounded[0])} has lost its "
                    "last digits, as a long number does in a spreadsheet, so different ids have "
                    "become one. Export the triples again as text. If the ids are meant as "
                    "written, describe the files in a graph.yaml, with `literal_ids: true`."
                )

    def _times(self, triples: pa.Table, clock: Clock, notes: list[str]) -> np.ndarray | None:
        """Numbers without a header are times only if the splits follow one another in them."""
        name = next((name for name in ("time", "fourth") if name in triples.column_names), None)
        if name is None:
            return None
        folder, is_trained = self.files["train"].parent, bool(clock.state)
        source = Source(Path(), str(folder), frame=pa.table({"time": triples[name]}))
        try:
            time = clock.read(read_table(source, None, []), "time")
        except HeddleError as error:
            raise HeddleError(f"{error} {_as_tables(folder)}") from error
        split = triples["split"].to_numpy()
        spans = [
            (time[split == part].min(), time[split == part].max()) for part in np.unique(split)
        ]
        in_order = all(a[1] <= b[0] and a[0] < b[1] for a, b in pairwise(spans))
        is_sure = name == "time" or clock.is_calendar or (in_order and len(spans) > 1)
        if not (is_sure or is_trained):
            raise HeddleError(
                f"{folder}: the fourth column is neither a mark of true and false nor, for "
                f"certain, a time. {_FORM}, or name the columns in a header. {_as_tables(folder)}"
            )
        if in_order or is_trained:
            notes += clock.describe()
            return time
        notes.append("Left out the triples' times, because the splits are not in their order.")
        return None


def _as_tables(folder: Path) -> str:
    return (
        f"To say more, describe the files in a graph.yaml, with `relation: 1` and `time: 3`. "
        f"`heddle-init {folder}` proposes one."
    )


def _true_triples(triples: pa.Table, notes: list[str]) -> pa.Table:
    """Benchmarks of triple classification list false triples too, which are no edges."""
    for name in {"truth", "fourth"}.intersection(triples.column_names):
        marks = pc.utf8_lower(triples[name]).fill_null("1")
        for word, number in (("yes", "1"), ("no", "0")):
            marks = pc.if_else(pc.equal(marks, word), number, marks)
        source = Source(Path(), "triples", frame=pa.table({name: marks}), decimal=".")
        amounts = numbers(read_table(source, None, []), name, invalid_is_missing=True)[0]
        is_mark = np.isin(amounts, (1, 0, -1))
        if name == "truth" and not is_mark.all():
            cell = values.shown(marks[int(is_mark.argmin())])
            raise HeddleError(
                f"The triples' column of labels holds {cell}. "
                "Mark each triple with 1 or -1, or with true or false, or remove the column."
            )
        if is_mark.all():
            is_true = amounts == 1
            is_unused = name == "fourth" and not is_true.any()
            if not (is_true.all() or is_unused):
                notes.append(f"Left out {(~is_true).sum():,} triples that are marked as false.")
                triples = triples.filter(is_true)
            triples = triples.drop_columns(name)
    return triples


def _entity_ids(heads: pa.Array, tails: pa.Array, reading: dict[str, Any]) -> list[pa.Array]:
    """The heads and tails of all files read `1.0` alike. `reading` keeps what was decided."""
    ends = Source(Path(), "triples", frame=pa.table({"head": heads, "tail": tails}))
    table = replace(read_table(ends, None, []), readings={"head": reading, "tail": reading})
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


def _read_triples(path: Path, order: str, notes: list[str]) -> pa.Table:
    """The columns h, r and t, and any `time` and `truth`, or `fourth` where there is no header."""
    source = Source(path.parent, path.name, header=False, quoted=".csv" in path.name.lower())
    source = replace(source, literal_ids=True)  # `_refuse_rounded` looks at all files.
    try:
        table = read_table(source, None, notes)
    except UnevenRowError as error:
        raise HeddleError(f"{error.problem} {_FORM}.") from error
    table = _below_title(table, notes)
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
    if not header and len(names) > 3 and _is_counter(cells[names[0]]):
        del names[0]
    if not header and len(names) == 5 and len(pc.unique(cells[names[4]])) == 1:
        del names[4]  # Temporal graphs are published with a last column that is always 0.
    roles = header or dict(zip(names, [*"hrt", "fourth"], strict=False))
    if not 3 <= len(names) <= len(roles):
        raise HeddleError(f"{path} has {len(names)} columns. {_FORM}, or name those in a header.")
    for name in [name for name in cells if name not in roles] if header else ():
        if "truth" not in roles.values() and _holds_signs(cells[name][first:]):
            roles[name] = "truth"
    if unused := [str(int(name) + 1) for name in cells if name not in roles]:
        notes.append(f"{path.name}: left out column {', '.join(unused)}, counting from 1.")
    parts = [name for name, role in roles.items() if role in ("h", "r", "t")]
    for name in parts:
        empty = as_mask(cells[name].is_null())
        table.refuse(empty, name, "this part of the triple is empty. Fill it in.")
    roles |= {} if order == "auto" else dict(zip(parts, order, strict=True))
    return pa.table({role: cells[name][first:] for name, role in roles.items()})


def _below_title(table: Table, notes: list[str]) -> Table:
    """A spreadsheet pads a title to the table's width. Only a header shows that it is one."""
    first = table.take(np.arange(min(20, len(table))))
    top = {name: values.whole(values.text(first, name)) for name in first.columns.column_names}
    filled = np.sum([as_mask(cells.is_valid()) for cells in top.values()], axis=0)
    start = int((filled > 2).argmax()) if len(table) else 0
    if not (start and _header({name: cells[start:] for name, cells in top.items()})):
        return table
    notes.append(f"{table.source.file}: skipped the text above the header.")
    return table.take(np.arange(start, len(table)))


def _header(cells: dict[str, pa.Array]) -> dict[str, str]:
    """The columns that the first row names, with their roles. Empty if that row is data."""
    top = {name: column[0].as_py() for name, column in cells.items() if column[0].is_valid}
    if [*top.values()] == ["0", "1", "2"] and len(cells) == 4:  # pandas' names, beside its index.
        return dict(zip(top, "hrt", strict=True))
    roles: dict[str, str] = {}
    for role, words in (_HEADERS | _FURTHER).items():
        for word in [words] if role in _FURTHER else words.split("|"):  # The plainest name first.
            pattern = rf":?({word})(_(id|name|type|entity|node))?(\(.*\))?"
            free = (name for name in top if name not in roles and role not in roles.values())
            if name := next(
                (name for name in free if re.fullmatch(pattern, fold(top[name]))), None
            ):
                roles[name] = role
    if not {*roles.values()} >= {*"hrt"}:
        return {}
    return {name: roles[name] for name in top if name in roles}


def _holds_signs(column: pa.Array) -> bool:
    """Whether it marks rows with 1 and -1, whatever it is called."""
    return set(pc.unique(column)[:3].to_pylist()) in ({"1", "-1"}, {"+1", "-1"})


def _is_counter(column: pa.Array) -> bool:
    steps = pa.array(np.arange(len(column) + 1)).cast(values.TEXT)
    return column.equals(steps[:-1]) or column.equals(steps[1:])
