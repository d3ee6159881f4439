"""Tables in files: finding the files, and reading each by its format."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heddle.data.tables.delimited import read_delimited
from heddle.data.tables.encoding import byte_blocks
from heddle.data.tables.frames import read_parquet, typed_part
from heddle.data.tables.jsonl import read_jsonl
from heddle.data.tables.origin import Source
from heddle.data.tables.table import Part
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


@dataclass(frozen=True)
class FileSource:
    """Files, or a frame in memory."""

    source: Source

    def fingerprint(self) -> tuple[Any, list[Path]] | None:
        files = find_files(self.source)
        return (files, files) if self.source.frame is None else None

    def read(self, columns: Sequence[str] | None) -> list[Part]:
        if self.source.frame is not None:
            return [typed_part(self.source.file, self.source.frame, columns)]
        return [_read_file(path, self.source, columns) for path in find_files(self.source)]


def _read_file(path: Path, source: Source, wanted: Sequence[str] | None) -> Part:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq") or next(byte_blocks(path), b"")[:5] == b"PAR1\x15":
        return read_parquet(path, wanted)
    if next(byte_blocks(path), b"").startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise HeddleError(f"{path} is a zip or Excel file. Save it as CSV or Parquet.")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_jsonl(path, source, wanted)
    return read_delimited(path, source, wanted)
