"""Warnings about tables that load, but probably do not mean what the graph makes of them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.origin import Source, fold, same_table
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.cells.time_units import infer_unit
from heddle.ingest.databases.source import first_rows
from heddle.ingest.files.file_source import find_files
from heddle.ingest.sources import read_table
from heddle.ingest.tables.joined import Joined
from heddle.runtime.errors import HeddleError, Misleading

_SAMPLE = 500
_HUB_EDGES, _HUB_SHARE = 20, 0.01
_MAX_SEARCHED_ROWS, _MAX_SEARCHED_BYTES = 5_000_000, 256 << 20
_TIME_NAME = re.compile(r"(^|_)(ts|day|month|year|at)$|time$|edat$|date|timestamp|unix|epoch")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WRITTEN_DATE = (
    r"(?i)^([a-z]+,? )?([12]\d{3}[-/.]\d\d?[-/.]\d\d?|[12]\d{3}-[01]\d|"
    r"\d\d?[-/.]\d\d?[-/.]([12]\d)?\d\d|"
    rf"(\d\d?\w*[-/. ]+)?{_MONTH}[-/. ]+(\d\d?\w*,? )?(\d\d)?\d\d)([ T,]|$)"
)
_BY_TIME = "`split: {by: time}` measures the model as it will be used."


def doubtful_classes(classes: Sequence[str]) -> Iterator[tuple[list[str], str]]:
    """The names that may not be classes of their own, each group with its cause and fix."""
    spellings: dict[str, list[str]] = {}
    for name in classes:
        spellings.setdefault(name.casefold(), []).append(name)
        is_sign = name == "-" and "+" in classes
        if name.lower() in values.MISSING and not is_sign:
            yield [name], f"'{name}' is a class. {_missing_hint(name)}"
    for names in spellings.values():
        if len(names) > 1:
            problem = f"the classes '{names[0]}' and '{names[1]}' differ only in letter case."
            yield names, f"{problem} If they are one class, spell them alike."


def placeholder_hubs(joined: Joined) -> Iterator[str]:
    """Nodes such as `NULL` that no table lists, and that several edges name."""
    for node_type, ids in joined.ids.items():
        listed = len(joined.node_tables[node_type].ids) if node_type in joined.node_tables else 0
        marks = as_mask(values.without_missing_marks(ids[listed:]).is_null())
        for node in listed + np.flatnonzero(marks):
            for name, spec in joined.spec.edges.items():
                ends = (spec.src, joined.edges[name].src), (spec.dst, joined.edges[name].dst)
                count = sum((nodes == node).sum() for end, nodes in ends if end.type == node_type)
                if count > 1:
                    cell = ids[node].as_py()
                    problem = f"edges.{name}: {count:,} edges meet at a {node_type} named '{cell}'."
                    problem += f" {_missing_hint(cell)}"
                    is_common = count >= max(_HUB_EDGES, _HUB_SHARE * len(joined.edges[name].src))
                    if is_common and _is_answered(joined, name, node_type):
                        problem = Misleading(f"{problem} If it is an id, set `literal_ids: true`.")
                    yield problem


def _is_answered(joined: Joined, name: str, node_type: str) -> bool:
    """Whether the model would forecast for such a node of this table, or recommend it."""
    if not (predict := joined.entries.predict) or joined.spec.edges[name].literal_ids:
        return False
    if predict.forecast:
        return predict.node == node_type
    return name in predict.edges and not predict.column


def _missing_hint(cell: str) -> str:
    return f"If it stands for an empty cell, set `missing: ['{cell}']` beside `file`."


def shared_ids(joined: Joined) -> Iterator[str]:
    """Types that have most of the smaller one's ids in common, and so may be one type."""
    by_size = sorted((name for name, ids in joined.ids.items() if len(ids) >= 5),
                     key=lambda name: (len(joined.ids[name]), name))  # fmt: skip
    if len(by_size) < 2:
        return
    samples = {name: _spread(joined.ids[name]) for name in by_size[:-1]}
    sampled = pa.concat_arrays(list(samples.values()))
    held = {name: ids.filter(pc.is_in(ids, sampled)) for name, ids in joined.ids.items()}
    # An edge from a column to itself says that two types have the same ids on purpose.
    twins = [
        {edge.src.type, edge.dst.type}
        for edge in joined.spec.edges.values()
        if edge.src.columns == edge.dst.columns
    ]
    for small, large in combinations(by_size, 2):
        shared = samples[small].filter(pc.is_in(samples[small], held[large]))
        if 2 * len(shared) <= len(samples[small]) or {small, large} in twins:
            continue
        same_key = _key_names(joined, small) & _key_names(joined, large)
        if not same_key and pc.all(pc.match_substring_regex(shared, r"^\d{1,15}$")).as_py():
            typical = np.median(values.floats(shared))
            if typical <= max(2000, 2 * len(joined.ids[large])):  # Both only count their rows.
                continue
        yield (
            f"About {len(shared) / len(samples[small]):.0%} of the {small} ids are also {large} "
            f"ids, such as {values.shown(values.distinct(shared)[0])}. If they are the same "
            "things, give them one `type`, or else the graph is cut in two."
        )


def _key_names(joined: Joined, node_type: str) -> set[str]:
    """The names such as `customer_id` that the columns of a type's ids have."""
    ends = [end for edge in joined.spec.edges.values() for end in (edge.src, edge.dst)]
    names = [column for end in ends if end.type == node_type for column in end.columns]
    folded = map(fold, [joined.spec.nodes[node_type].id, *names])
    generic = r"(src|dst|source|target|from|to|start|end|node|parent|child)?_?id"
    return {name for name in folded if name.endswith("id") and not re.fullmatch(generic, name)}


def _spread(cells: pa.Array) -> pa.Array:
    return cells.take(np.arange(0, len(cells), max(1, len(cells) // _SAMPLE)))


def random_split_warnings(joined: Joined) -> Iterator[str]:
    """What says that the rows have an order in time, which a random split ignores."""
    entries = joined.entries
    timed = [key for key, entry in entries.spec.entries.items() if entry.time]
    if entries.predict and entries.predict.time:
        timed.insert(0, "predict")
    if timed:
        yield (
            f"The split is random although {timed[0]} has times, so training sees later labels "
            f"than those it is tested on, and the scores may be too good. {_BY_TIME}"
        )
        return
    unused = [
        f"'{feature.column}' of {entry.source.file}"
        for entry in entries.spec.entries.values()
        for feature in entry.features
        if entry.source and feature.type == "date"
    ]
    checked: list[Source] = []
    for source in entries.sources.values():
        sharing = [key for key, other in entries.sources.items() if same_table(source, other)]
        if not any(same_table(source, other) for other in checked):
            checked.append(source)
            if not source.database and _is_large(entries.tables[sharing[0]]):
                entries.notes.append(f"{source.file} is too large to search for unused dates.")
                continue
            used = {fold(column) for key in sharing for column in entries.columns[key]}
            unused += [f"'{name}' of {source.file}" for name in _ignored_dates(source, used)]
    if unused:
        more = f" and {len(unused) - 4:,} more" if len(unused) > 4 else ""
        yield (
            f"The split is random, and no `time` names the dates in {', '.join(unused[:4])}{more}. "
            "If they say when rows came to be, the model sees the future and the scores are too "
            f"good. Name them as `time`; then {_BY_TIME}"
        )


def _is_large(table: Table) -> bool:
    """Whether reading the table again, with all its columns, would cost more than a moment."""
    size = sum(file.stat().st_size for file in find_files(table.source))
    return len(table) > _MAX_SEARCHED_ROWS or size > _MAX_SEARCHED_BYTES


def _ignored_dates(source: Source, used: set[str]) -> list[str]:
    with suppress(HeddleError):  # Columns that the spec ignores need not be readable.
        table = read_table(first_rows(source, _SAMPLE) if source.database else source, None, [])
        ignored = [name for name in table.columns.column_names if fold(name) not in used]
        return [name for name in ignored if looks_like_dates(table, name)]
    return []


def looks_like_dates(table: Table, column: str) -> bool:
    """Most of the first cells are written as dates, or are numbers under a name such as `ts`."""
    cells = table.columns[column]
    if pa.types.is_nested(cells.type) or cells.null_count == len(cells):
        return False
    sample = table.take(np.flatnonzero(as_mask(cells.is_valid()))[:_SAMPLE])
    with suppress(HeddleError):
        cells = values.text(sample, column)
        if _TIME_NAME.search(fold(column)):
            with suppress(pa.ArrowInvalid):
                return infer_unit(values.floats(cells)) is not None
        written = as_mask(pc.match_substring_regex(cells, _WRITTEN_DATE))
        return bool(2 * written.sum() > len(cells) - cells.null_count)
    return False
