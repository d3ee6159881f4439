"""Tables in files: finding the files, and reading each by its format."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from heddle.ingest.cells.origin import SPLIT_COLUMN, Source, fold
from heddle.ingest.cells.table import Part
from heddle.ingest.cells.values import TEXT
from heddle.ingest.files.adjacency import read_adjacency
from heddle.ingest.files.delimited import read_delimited
from heddle.ingest.files.encoding import byte_blocks
from heddle.ingest.files.excel import read_sheet
from heddle.ingest.files.frames import read_parquet, typed_part
from heddle.ingest.files.jsonl import read_jsonl
from heddle.ingest.files.limits import refuse_too_large
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError, suggest
from heddle.runtime.host import memory_limit, size

_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def find_files(source: Source) -> list[Path]:
    """Each part's file, files of a folder, or matches of a glob, in order of name."""
    return [path for path, _ in _files_and_splits(source)]


def _files_and_splits(source: Source) -> list[tuple[Path, str]]:
    if source.frame is not None:
        return []
    parts = source.parts or [(source.file, "")]
    return [(path, split) for file, split in parts for path in _matches(source.folder, file)]


def _matches(folder: Path, file: str) -> list[Path]:
    if (path := folder / file).is_file():
        return [path]
    pattern = file if path.exists() else file.replace("\\", "/")
    if pattern.startswith("~/"):
        pattern = str(Path(pattern).expanduser())
    path = folder / pattern
    if path.is_file():
        return [path]
    if path.is_dir():
        matches = folder_contents(path)
    else:
        names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
        matches = [folder / name for name in names if not name.endswith("_SUCCESS")]
    if files := sorted(_tables_among(matches)):
        return files
    beside = sorted(p.name for p in path.parent.iterdir()) if path.parent.is_dir() else []
    if path.is_dir():
        raise HeddleError(f"The folder {path} holds no file, and no partition such as year=2024.")
    raise HeddleError(f"No file matches {path}. {suggest(path.name, beside)}")


def folder_contents(folder: Path) -> list[Path]:
    """Without markers, such as Spark's _SUCCESS."""
    return [path for path in folder.iterdir() if not path.name.startswith((".", "_"))]


def _tables_among(paths: Sequence[Path]) -> Iterator[Path]:
    """The files but for Excel's locks or, where there are none, those of the partitions."""
    files = [path for path in paths if path.is_file() and not path.name.startswith("~$")]
    yield from files
    for path in () if files else paths:
        if "=" in path.name and path.is_dir():
            yield from _tables_among(folder_contents(path))


def files_fingerprint(source: Source) -> tuple[Any, list[Path]] | None:
    """None for a frame."""
    found = _files_and_splits(source)
    return (found, [path for path, _ in found]) if source.frame is None else None


def read_parts(source: Source, wanted: Sequence[str] | None) -> list[Part]:
    """The wanted columns, or all of them, of each file or of a frame in memory."""
    if source.frame is not None:
        return [typed_part(source.file, source.frame, wanted)]
    files, parts = _files_and_splits(source), list[Part]()
    splits: dict[Path, str] = {}

    def tables() -> Iterator[pa.Table]:
        count = size = 0
        for path, split in files:
            if splits.setdefault(path.resolve(), split) != split:
                raise HeddleError(f"{path} is in two splits. Give each split files of its own.")
            implied = _partitions(path, source.folder)
            if any(name for _, name in source.parts):
                implied[SPLIT_COLUMN] = split or None
            part = _read_with(implied, path, source, wanted)
            count, size = count + len(part.columns), size + part.columns.nbytes
            refuse_too_large(source.folder / source.file, count, size)
            parts.append(replace(part, columns=None, row_numbers=pieces.spilled(part.row_numbers)))
            yield part.columns

    found = pieces.spilled_tables(tables()) if len(files) > 1 else list(tables())
    return [replace(part, columns=table) for part, table in zip(parts, found, strict=True)]


def _partitions(path: Path, base: Path) -> dict[str, str | None]:
    """The columns that folders such as year=2024 stand for."""
    folders = (path.relative_to(base) if path.is_relative_to(base) else path).parent.parts
    pairs = [unquote(name).partition("=") for name in folders if "=" in name]
    return {key: None if value == _HIVE_NULL else value for key, _, value in pairs}


def _read_with(
    implied: dict[str, str | None], path: Path, source: Source, wanted: Sequence[str] | None
) -> Part:
    """The file, with the columns that its place implies. A column of its own comes first."""
    of_folders = tuple(implied)
    if wanted is not None:
        folded = {fold(key): value for key, value in implied.items()}
        asked = [name for name in wanted if fold(name) in folded]
        implied = {name: folded[fold(name)] for name in asked if not _has(path, source, name)}
    stored = [name for name in wanted or () if name not in implied]
    part = _read_file(path, source, stored or None)
    columns = dict(zip(part.columns.column_names, part.columns.columns, strict=True))
    for name, value in implied.items():
        columns.setdefault(name, pa.repeat(pa.scalar(value, TEXT), len(part.row_numbers)))
    chosen = pa.table({name: columns[name] for name in wanted or columns})
    return replace(part, columns=chosen, header=(*part.header, *of_folders))


def _has(path: Path, source: Source, column: str) -> bool:
    try:
        return column != SPLIT_COLUMN and bool(_read_file(path, source, [column]))
    except HeddleError:  # Any other fault shows when the file is read.
        return False


def _read_file(path: Path, source: Source, wanted: Sequence[str] | None) -> Part:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    start = next(byte_blocks(path, held=False), b"")[:5]
    try:
        if suffix in (".parquet", ".pq") or start == b"PAR1\x15":
            return read_parquet(path, wanted)
        if start.startswith(_WORKBOOK_STARTS):
            return read_sheet(path, source, wanted)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return read_jsonl(path, source, wanted)
        if source.list_from is not None:
            return read_adjacency(path, source, source.list_from, wanted)
        return read_delimited(path, source, wanted)
    except MemoryError:
        raise HeddleError(
            f"{path}: the columns in use need more than the {size(memory_limit())} of "
            "memory that there is. Use fewer rows or columns, or more memory."
        ) from None
