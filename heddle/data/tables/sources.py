"""From a source to a table: finding its files, and reading each by its format."""

import glob
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from heddle.data.tables.delimited import read_delimited
from heddle.data.tables.encoding import byte_blocks
from heddle.data.tables.jsonl import read_jsonl
from heddle.data.tables.spec import Source
from heddle.data.tables.table import Part, Table, check_cell_sizes, find_columns
from heddle.data.tables.values import is_text, plain_text
from heddle.errors import HeddleError, suggest


def find_files(source: Source) -> list[Path]:
    """The file, the files of a folder, or the matches of a glob, in order of name."""
    if source.frame is not None:
        return []
    pattern = (
        source.file if (source.folder / source.file).exists() else source.file.replace("\\", "/")
    )
    if pattern.startswith("~/"):
        pattern = str(Path(pattern).expanduser())
    path = source.folder / pattern
    if path.is_file():
        return [path]
    if path.is_dir():  # As Spark writes them, beside markers such as _SUCCESS.
        matches = [p for p in path.iterdir() if not p.name.startswith((".", "_"))]
    else:
        names = glob.glob(pattern, root_dir=source.folder, recursive=True)  # noqa: PTH207
        matches = [source.folder / name for name in names]
    if files := sorted(match for match in matches if match.is_file()):
        return files
    beside = sorted(p.name for p in path.parent.iterdir()) if path.parent.is_dir() else []
    raise HeddleError(f"No file matches {path}. {suggest(path.name, beside)}")


def read_table(source: Source, wanted: Sequence[str] | None, notes: list[str]) -> Table:
    """The wanted columns, or all of them. What was skipped or assumed is added to `notes`."""
    wanted = wanted and list(dict.fromkeys(wanted))
    if source.frame is None:
        parts = [_read_file(path, source, wanted) for path in find_files(source)]
    else:
        parts = [_typed_part(source.file, source.frame, wanted)]
    notes.extend(note for part in parts for note in part.notes)
    notes.extend(f"{part.name} has no rows." for part in parts if not len(part.row_numbers))
    sizes = np.array([0, *(len(part.row_numbers) for part in parts[:-1])])
    return Table(
        source,
        _concatenate([part.columns for part in parts]),
        tuple(part.name for part in parts),
        sizes.cumsum(),
        np.concatenate([part.row_numbers for part in parts]),
        any(part.decimal_comma_likely for part in parts),
    )


def _read_file(path: Path, source: Source, wanted: Sequence[str] | None) -> Part:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq") or next(byte_blocks(path), b"")[:5] == b"PAR1\x15":
        return _read_parquet(path, wanted)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_jsonl(path, source, wanted)
    return read_delimited(path, source, wanted)


def _read_parquet(path: Path, wanted: Sequence[str] | None) -> Part:
    from pyarrow import parquet

    gzipped = path.suffix.lower() == ".gz"
    try:
        with parquet.ParquetFile(
            pa.BufferReader(b"".join(byte_blocks(path))) if gzipped else path
        ) as file:
            names = file.schema_arrow.names
            needed = {names[i] for i in find_columns(str(path), names, wanted or names)}
            return _typed_part(str(path), file.read(sorted(needed, key=names.index)), wanted)
    except (pa.ArrowException, OSError) as error:
        raise HeddleError(f"{path} cannot be read as Parquet: {error}") from error


def _typed_part(name: str, frame: pa.Table, wanted: Sequence[str] | None) -> Part:
    wanted = wanted or frame.column_names
    numbers = np.arange(1, frame.num_rows + 1)
    columns = {}
    for column, at in zip(wanted, find_columns(name, frame.column_names, wanted), strict=True):
        cells = frame[at]
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if is_text(cells.type):
            cells = cells.cast(pa.large_string())
            check_cell_sizes(name, column, cells, numbers)
        columns[column] = cells
    return Part(name, pa.table(columns), numbers)


def _concatenate(tables: list[pa.Table]) -> pa.Table:
    """Where files disagree on a column's type, it becomes text, which loses nothing."""
    for name in tables[0].column_names:
        kinds = {table[name].type for table in tables if name in table.column_names}
        if len(kinds) > 1 and not any(pa.types.is_nested(kind) for kind in kinds):
            tables = [
                t.set_column(t.column_names.index(name), name, plain_text(t[name])) for t in tables
            ]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise HeddleError(f"The files of one table disagree on a column's type: {error}") from error
