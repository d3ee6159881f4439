"""Tables whose columns have types: frames of pandas, Polars and Arrow, and Parquet files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from heddle.ingest.cells.engine import select
from heddle.ingest.cells.table import Part, check_cell_sizes, find_columns
from heddle.ingest.cells.values import TEXT, is_text
from heddle.ingest.files.encoding import byte_blocks
from heddle.ingest.files.limits import refuse_too_large
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError


def read_parquet(path: Path, wanted: Sequence[str] | None) -> Part:
    from pyarrow import parquet

    stored = pa.BufferReader(b"".join(byte_blocks(path))) if path.suffix.lower() == ".gz" else path
    try:
        # Spark's INT96 times would wrap around in nanoseconds, which end in the year 2262.
        with parquet.ParquetFile(
            stored, coerce_int96_timestamp_unit="us", pre_buffer=False, buffer_size=1 << 20
        ) as file:
            names, count = file.schema_arrow.names, file.metadata.num_rows
            needed = {names[i] for i in find_columns(str(path), names, wanted or names)}
            refuse_too_large(path, count)

            def tables() -> Iterator[pa.Table]:
                columns, first = sorted(needed, key=names.index), 1
                batches = file.iter_batches(pieces.ROWS, columns=columns) if count else ()
                for batch in batches or [file.read(columns)]:
                    table = typed_part(str(path), batch, wanted, first).columns
                    if first == 1:
                        refuse_too_large(path, count, table.nbytes * count / max(1, len(table)))
                    first += len(table)
                    yield table

            table = pa.concat_tables(pieces.spilled_tables(tables()))
            return Part(str(path), table, np.arange(1, len(table) + 1), header=tuple(names))
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise HeddleError(f"{path} cannot be read as Parquet: {error}") from error


def typed_part(name: str, frame: Any, wanted: Sequence[str] | None, first: int = 1) -> Part:
    """Only the wanted columns are converted, so the others may hold anything. `first` is the
    number of the first row."""
    names, series = _columns(name, frame)
    wanted = wanted or names
    numbers = np.arange(first, first + (len(series[0]) if series else 0))
    columns = {}
    for column, at in zip(wanted, find_columns(name, names, wanted), strict=True):
        cells = _as_arrow(series[at])
        if pa.types.is_dictionary(cells.type):
            kind = large_type(cells.type.value_type)
            cells = cells.cast(pa.dictionary(cells.type.index_type, kind)).cast(kind)
        if cells.type == pa.uuid():
            cells = select("cell::VARCHAR", cells)[0]
        cells = cells.cast(large_type(cells.type))
        if cells.type == TEXT:
            check_cell_sizes(name, column, cells, numbers)
        columns[column] = cells
    return Part(name, pa.table(columns), numbers, header=tuple(names))


def large_type(kind: pa.DataType) -> pa.DataType:
    """With 64-bit offsets for text, so that a column may hold more than 2 GiB of it."""
    if pa.types.is_list(kind) and is_text(kind.value_type):
        return pa.large_list(TEXT)
    return TEXT if is_text(kind) else pa.large_binary() if kind == pa.binary() else kind


def _columns(name: str, frame: Any) -> tuple[list[str], list[Any]]:
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):  # pandas, whose index counts too.
        names = [str(column) for column in frame.columns]
        series = [column for _, column in frame.items()]
        for level, label in enumerate(frame.index.names):
            if label is not None or type(frame.index).__name__ != "RangeIndex":
                is_named = label is not None and str(label) not in names
                names.append(str(label) if is_named else f"__index_level_{level}__")
                series.append(frame.index.get_level_values(level))
        return names, series
    if hasattr(frame, "get_columns"):  # Polars.
        return frame.columns, frame.get_columns()
    try:
        table = pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise HeddleError(f"{name}: expected a path or a data frame: {error}") from error
    return table.column_names, table.columns


def _as_arrow(series: Any) -> pa.Array | pa.ChunkedArray:
    """A column of mixed kinds becomes text."""
    if isinstance(series, pa.ChunkedArray):
        return series
    if hasattr(series, "to_arrow") and not series.dtype.is_object():
        return series.to_arrow()
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        empty = series.isna() if hasattr(series, "isna") else series.is_null()
        return pa.array([cell_text(cell) for cell in series], TEXT, mask=np.array(empty))


def cell_text(cell: Any) -> str:
    """A float that is a whole number loses its `.0`, so that it joins the same id elsewhere."""
    whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return str(int(cell) if whole else cell)
