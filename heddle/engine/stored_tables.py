"""Reading learned tables from a checkpoint piece by piece, so that no rank holds a whole one.

A sharded run keeps its tables in a folder that `torch.distributed.checkpoint` wrote. That folder's
`.metadata` is a pickle, which could run code, so it is never read. The checkpoint itself says where
each piece lies, and a piece is a `torch.save` of one tensor.
"""

import io
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from heddle.engine.out_of_memory import lacks_memory
from heddle.runtime.errors import HeddleError
from heddle.runtime.host import advise_pages

PIECE_BYTES = 1 << 22
_MARK = "table_folder"  # The key by which a table's record is known.


class Piece(NamedTuple):
    file: str
    offset: int
    length: int
    digest: str


@dataclass(frozen=True)
class StoredTable:
    folder: Path  # Beside the checkpoint.
    shape: tuple[int, int]
    pieces: tuple[Piece, ...]  # In the order of their rows.

    def record(self) -> dict[str, Any]:
        pieces = list(map(list, self.pieces))
        return {_MARK: self.folder.name, "shape": list(self.shape), "pieces": pieces}

    def read(self, piece: Piece) -> Tensor:
        path = self.folder / Path(piece.file).name
        try:
            with path.open("rb") as file:
                file.seek(piece.offset)
                content = io.BytesIO(file.read(piece.length))
            rows = torch.load(content, map_location="cpu", weights_only=True)
            if piece_digest(rows) != piece.digest:
                raise ValueError("another digest")
        except FileNotFoundError as error:
            raise HeddleError(
                f"{path} is missing. The learned tables of a sharded run lie in folders beside its "
                "checkpoints, so copy all of checkpoints/."
            ) from error
        except Exception as error:  # Damaged bytes can raise an error of any kind.
            if lacks_memory(error):
                raise
            raise HeddleError(f"{path} is damaged.") from error
        return rows

    def whole(self) -> Tensor:
        table = torch.empty(self.shape)
        for start, rows in pieces_of(self):
            table[start : start + len(rows)] = rows
        return table


def piece_digest(rows: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(rows.contiguous().numpy().data)


def piece_rows(width: int) -> int:
    return max(1, PIECE_BYTES // (4 * max(1, width)))


def pieces_of(table: StoredTable | Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each piece's first row, and its rows."""
    if isinstance(table, Tensor):
        step = piece_rows(table.shape[1])
        for start in range(0, len(table), step):
            rows = table[start : start + step].clone()
            release(table)
            yield start, rows
        return
    start = 0
    for rows in map(table.read, table.pieces):
        yield start, rows
        start += len(rows)


def mark_as_mapped(tensor: Tensor) -> Tensor:
    tensor.untyped_storage().is_mapped = True  # type: ignore[attr-defined]
    return tensor


def release(tensor: Tensor) -> None:
    """Drop from the process the pages of a mapped tensor, which must not have been written to."""
    if hasattr(tensor.untyped_storage(), "is_mapped") and hasattr(mmap, "MADV_DONTNEED"):
        advise_pages(tensor.data_ptr(), tensor.nbytes, mmap.MADV_DONTNEED)


def replacing(value: Any, wanted: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    """Apply `function` to what is `wanted` inside dictionaries and lists."""
    if wanted(value):
        return function(value)
    if isinstance(value, dict):
        return {key: replacing(item, wanted, function) for key, item in value.items()}
    if isinstance(value, list):
        return [replacing(item, wanted, function) for item in value]
    return value


def map_tables(contents: Any, function: Callable[[StoredTable], Any]) -> Any:
    return replacing(contents, lambda value: isinstance(value, StoredTable), function)


def tables_in(contents: Any) -> list[StoredTable]:
    found: list[StoredTable] = []
    map_tables(contents, found.append)
    return found


def with_tables(stored: Any, path: Path) -> Any:
    """The contents of the checkpoint at `path`, with a `StoredTable` for each record of one."""

    def table(record: dict[str, Any]) -> StoredTable:
        folder = path.resolve().parent / Path(record[_MARK]).name
        pieces = tuple(Piece(*parts) for parts in record["pieces"])
        return StoredTable(folder, tuple(record["shape"]), pieces)

    return replacing(stored, lambda value: isinstance(value, dict) and _MARK in value, table)


def check_tables(contents: Any) -> None:
    """Raises `HeddleError` if a piece is missing or damaged."""
    for table in tables_in(contents):
        for piece in table.pieces:
            table.read(piece)
