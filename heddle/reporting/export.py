"""Writing results as Parquet or CSV."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from heddle.runtime.files import atomic_write

# What a spreadsheet would start a formula with, in either width. A plain number is no formula.
_FORMULA = r"^(?:[\t\r\n]|[\s\p{Z}]*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
_NUMBER = r"^-\d+(\.\d+)?$"


def write_tables(path: Path, tables: Iterable[pa.Table], suffix: str = "") -> None:
    """Write the tables one after another. The file appears only when it is whole.

    Its format goes by `suffix`, or else by its own.
    """
    from pyarrow import csv, parquet

    as_csv = (suffix or path.suffix).lower() == ".csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as scratch, ExitStack() as stack:
        writer = None
        for table in map(_for_spreadsheets, tables) if as_csv else tables:
            if writer is None:
                kind = csv.CSVWriter if as_csv else parquet.ParquetWriter
                writer = stack.enter_context(kind(str(scratch), table.schema))
            writer.write_table(table)


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    """Flat columns, in which users' text cannot run as a formula."""
    columns: dict[str, pa.Array] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_fixed_size_list(column.type):
            width = column.type.list_size
            columns |= {f"{name}_{i}": pc.list_element(column, i) for i in range(width)}
            continue
        cells = pc.binary_join(column, "|") if pa.types.is_list(column.type) else column
        columns[name] = _inert(cells) if pa.types.is_string(cells.type) else cells
    return pa.table(list(columns.values()), names=_inert(pa.array(list(columns))).to_pylist())


def _inert(cells: pa.Array) -> pa.Array:
    risky = pc.and_not(*(pc.match_substring_regex(cells, rule) for rule in (_FORMULA, _NUMBER)))
    return pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)
