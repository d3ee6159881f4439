"""Matrices that may be larger than memory: mapped from files, and handled in blocks of rows.

Maps are read-only, so ranks share their pages and no memory limit counts them as allocated.
"""

import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from heddle.data.huge_pages import with_huge_pages
from heddle.runtime import pieces
from heddle.runtime.host import memory_limit

BLOCK_BYTES = 1 << 24
_FEW_BYTES = 1 << 10  # As in the rows of a request.


class Backing(NamedTuple):
    """Where a matrix lies, row after row."""

    file: IO[bytes]
    offset: int


def _remember(array: np.memmap, backing: Backing) -> None:
    array.backing = backing  # type: ignore[attr-defined]
    weakref.finalize(array, backing.file.close)


def backing_of(array: np.ndarray) -> Backing | None:
    """None unless `array` is the whole of a matrix that this module mapped."""
    whole: Any = array
    while whole is not None and not hasattr(whole, "backing"):
        if isinstance(whole, Tensor):
            whole = getattr(whole.untyped_storage(), "array", None)
        else:
            whole = getattr(whole, "base", None)
    same = whole is not None and (whole.shape, whole.dtype) == (array.shape, array.dtype)
    return whole.backing if same and array.flags.c_contiguous else None


def map_npy(path: Path) -> np.ndarray:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(array, np.memmap) and array.ndim == 2 and array.flags.c_contiguous and array.size:
        _remember(array, Backing(path.open("rb"), array.offset))
    return array


def as_tensor(array: np.ndarray) -> Tensor:
    """Also of a read-only array. Writing to that tensor would kill the process."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensor = torch.from_numpy(array)
    tensor.untyped_storage().array = array  # type: ignore[attr-defined]  # For `backing_of`.
    return tensor


def _spans(count: int, row_bytes: int) -> Iterator[slice]:
    step = max(1, BLOCK_BYTES // max(1, row_bytes))
    return (slice(start, min(start + step, count)) for start in range(0, max(1, count), step))


def _rows(matrix: np.ndarray, span: slice) -> np.ndarray:
    """A mapped matrix is read through its file, which leaves none of its pages in the process."""
    rows, backing = matrix[span], backing_of(matrix)
    if backing is None:
        return rows
    backing.file.seek(backing.offset + span.start * matrix.strides[0])
    return np.frombuffer(backing.file.read(rows.nbytes), rows.dtype).reshape(rows.shape)


def row_blocks(matrix: np.ndarray) -> Iterator[np.ndarray]:
    return (_rows(matrix, span) for span in _spans(len(matrix), matrix[:1].nbytes))


def save_npy(path: Path, array: np.ndarray) -> None:
    """`np.save` of a C-contiguous array, without touching a map."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.writelines(block.tobytes() for block in row_blocks(array))


class RowWriter:
    """A matrix that is filled from the top: in memory or, past a budget in bytes, in a file."""

    def __init__(self, count: int, budget: int | None = None) -> None:
        self.count, self.filled = count, 0
        self.budget = memory_limit() // 8 if budget is None else min(budget, memory_limit() // 8)
        self.matrix = torch.empty(0)
        self.file: IO[bytes] | None = None

    def append(self, rows: Tensor) -> None:
        if not self.filled:
            spills = self.count * rows[:1].nbytes > self.budget
            shape = 0 if spills else self.count, rows.shape[1]
            self.matrix = with_huge_pages(torch.empty(shape, dtype=rows.dtype, device="cpu"))
            self.file = pieces.scratch_file() if spills else None
        if self.file is None:
            self.matrix[self.filled : self.filled + len(rows)] = rows
        else:
            with pieces.writing():
                self.file.write(rows.cpu().contiguous().numpy().data)
                self.file.flush()
        self.filled += len(rows)

    def finish(self) -> Tensor:
        if self.file is None:
            return self.matrix
        shape = self.count, self.matrix.shape[1]
        array = np.memmap(self.file, self.matrix.numpy().dtype, "r", 0, shape)
        _remember(array, Backing(self.file, 0))
        return as_tensor(array)


def join_columns(parts: Sequence[np.ndarray], count: int, dtype: type = np.float32) -> Tensor:
    """Matrices side by side, with zeros below those that have fewer than `count` rows."""
    first = parts[0]
    if len(parts) == 1 and (len(first), first.dtype) == (count, dtype) and first.flags.c_contiguous:
        return as_tensor(first)
    if sum(part.nbytes for part in parts) < _FEW_BYTES and all(len(p) == count for p in parts):
        with np.errstate(over="ignore"):
            joined: np.ndarray = np.concatenate(parts, axis=1, dtype=dtype, casting="unsafe")
        return torch.from_numpy(np.ascontiguousarray(joined))
    ends, writer = np.cumsum([part.shape[1] for part in parts]), RowWriter(count)
    for span in _spans(count, 4 * int(ends[-1])):
        block: np.ndarray = np.zeros((span.stop - span.start, ends[-1]), dtype)
        for part, end in zip(parts, ends, strict=True):
            rows = _rows(part, span)
            with np.errstate(over="ignore"):
                block[: len(rows), end - part.shape[1] : end] = rows
        writer.append(torch.from_numpy(block))
    return writer.finish()


def take_rows(matrix: np.ndarray, positions: np.ndarray) -> np.ndarray:
    writer = RowWriter(len(positions))
    for span in _spans(len(positions), matrix[:1].nbytes):
        writer.append(torch.from_numpy(matrix[positions[span]]))
    return writer.finish().numpy()


def first_not_finite(matrix: np.ndarray) -> int | None:
    """The first row that holds NaN or an infinity."""
    start = 0
    for block in row_blocks(matrix):
        if not (finite := np.isfinite(block)).all():
            return start + int(finite.all(axis=1).argmin())
        start += len(block)
    return None
