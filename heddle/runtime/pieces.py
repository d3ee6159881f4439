"""Columns that may be too long for memory: worked on in pieces, and kept in temporary files.

A short column is one piece and stays in memory, so all sizes take the same way. A long one is
*spilled*: written to a nameless file in the cache folder, and mapped. It is then used as any array
is, and the system may drop its pages. The file goes with the array, or with a killed process.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa

from heddle.runtime.errors import HeddleError
from heddle.runtime.files import cache_root
from heddle.runtime.host import release_freed_memory

ROWS = 1 << 21  # Of a piece.
HELD_BYTES = 1 << 26  # A column or table of more is spilled.
_FEW_TO_SORT = 2000  # Up to here, NumPy's own `lexsort` is quicker.


def spans(count: int, size: int | None = None) -> Iterator[slice]:
    """At least one, so that an empty column gives an empty result of the right type."""
    step = size or ROWS
    return (slice(at, min(at + step, count)) for at in range(0, max(1, count), step))


def spans_of(sizes: np.ndarray) -> Iterator[slice]:
    """Of groups with these sizes, so that each span holds about a piece and cuts no group."""
    ends = sizes.cumsum()
    cuts = np.unique(ends.searchsorted(np.arange(ROWS, ends[-1] if len(ends) else 0, ROWS)) + 1)
    bounds = [0, *cuts[cuts < len(sizes)].tolist(), len(sizes)]
    return map(slice, bounds, bounds[1:])


def is_long(count: int) -> bool:
    return count > ROWS


def scratch_file() -> IO[bytes]:
    """Not in the system's temporary folder, which is often held in memory."""
    with writing():
        return tempfile.TemporaryFile(dir=cache_root(), buffering=1 << 16)


@contextmanager
def writing() -> Iterator[None]:
    """For ordinary writes to a `scratch_file`. Under a map, a full disk would kill the process."""
    try:
        yield
    except OSError as error:
        raise HeddleError(
            f"A table too large for memory cannot be written to {cache_root()}: {error}. "
            "Free some space, or choose another folder with HEDDLE_CACHE_DIR."
        ) from error


def _mapped(file: IO[bytes]) -> mmap.mmap:
    with writing(), file:
        file.flush()
        release_freed_memory()
        return mmap.mmap(file.fileno(), 0)


class Column:
    """Collects the pieces of an array, from the top."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def append(self, part: np.ndarray) -> None:
        self._parts.append(part)
        self._bytes += part.nbytes
        if self._bytes > HELD_BYTES:
            self._file = self._file or scratch_file()
            with writing():
                self._file.writelines(np.ascontiguousarray(held).data for held in self._parts)
            self._parts = [part[:0].copy()]

    def finish(self) -> np.ndarray:
        first = self._parts[0]
        if self._file is None:
            return first if len(self._parts) == 1 else np.concatenate(self._parts)
        return np.frombuffer(_mapped(self._file), first.dtype).reshape(-1, *first.shape[1:])


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    """As `np.concatenate`, of one or more parts of one type. A short lone part is not copied."""
    column = Column()
    for part in parts:
        column.append(part)
    return column.finish()


def joined_columns(parts: Iterable[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """As `joined`, where each part is a piece of several columns."""
    columns: list[Column] = []
    for part in parts:
        columns = columns or [Column() for _ in part]
        for column, piece in zip(columns, part, strict=True):
            column.append(piece)
    return [column.finish() for column in columns]


def spilled(array: np.ndarray) -> np.ndarray:
    """The same values, for an array that is kept while other work is done."""
    if array.nbytes <= HELD_BYTES:
        return array
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    is_mapped = isinstance(getattr(base, "obj", base), mmap.mmap)
    return array if is_mapped else joined(array[span] for span in spans(len(array)))


def rowwise(function: Callable[..., np.ndarray], *columns: Any) -> np.ndarray:
    """`function(*columns)`, where each row of the result depends only on that row of each."""
    if not is_long(len(columns[0])):
        return function(*columns)
    return joined(function(*(c[span] for c in columns)) for span in spans(len(columns[0])))


def take(values: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """`values[rows]`, for positions, flags or a span."""
    if isinstance(rows, slice) or not is_long(len(rows)):
        return values[rows]
    if rows.dtype == bool:
        return rowwise(np.ndarray.__getitem__, values, rows)
    return rowwise(values.__getitem__, rows)


def count_each(numbers: np.ndarray, size: int) -> np.ndarray:
    """`np.bincount` of numbers below `size`, which makes no 64-bit copy of them all."""
    counts = np.zeros(size, np.int64)
    for span in spans(len(numbers)):
        counts += np.bincount(numbers[span], minlength=size)
    return counts


def spilled_tables(tables: Iterable[pa.Table]) -> list[pa.Table]:
    """The same tables. Those past the first `HELD_BYTES` share one file."""
    held, size, ends, file = [], 0, [0], None
    for table in tables:
        if (size := size + table.nbytes) <= HELD_BYTES:
            held.append(table)
            continue
        file = file or scratch_file()
        with writing(), pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
        ends.append(file.tell())
    if file is None:
        return held
    whole = pa.py_buffer(_mapped(file))
    streams = (whole[start:stop] for start, stop in pairwise(ends))
    return held + [pa.ipc.open_stream(stream).read_all() for stream in streams]


def cellwise(function: Callable[[Any], Any], cells: Any) -> Any:
    """As `rowwise`, from Arrow's cells to others."""
    if not is_long(len(cells)):
        return function(cells)
    parts = (pa.table({"cell": function(cells[span])}) for span in spans(len(cells)))
    return pa.concat_tables(spilled_tables(parts))["cell"]


def lexsort(keys: Sequence[np.ndarray]) -> np.ndarray:
    """`np.lexsort`, several times quicker, since NumPy sorts keys of 16 bits without comparing."""
    if len(keys[0]) <= _FEW_TO_SORT:
        return np.lexsort(keys)
    digits = [digit for key in keys for digit in _digits(key)]
    return np.lexsort(digits) if digits else np.arange(len(keys[0]))


def _digits(key: np.ndarray) -> Iterator[np.ndarray]:
    """Those in which the values differ, from the lowest. They order the values as NumPy does."""
    if key.dtype.kind == "f":
        bits = np.where(np.isnan(key), np.nan, key + np.float64(0)).view(np.int64)
        key = bits ^ (bits >> 63 & 2**63 - 1)  # The bits of a negative number run backwards.
    above_least = key.astype(np.uint64)
    above_least -= key.min().astype(np.uint64)
    differing = int(np.bitwise_or.reduce(above_least))
    while differing:
        shift = (differing & -differing).bit_length() - 1
        yield (above_least >> np.uint64(shift)).astype(np.uint16)
        differing &= -1 << shift + 16


def sorted_pieces(keys: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """`lexsort(keys)`, one piece after another. No value of the last key is in two of them."""
    if not is_long(count := len(keys[-1])):
        yield lexsort(keys)
        return
    sample, parts = np.sort(keys[-1][:: max(1, ROWS // 512)]), -(-count // ROWS)
    bounds = np.unique(sample[np.arange(1, parts) * len(sample) // parts])
    kind = np.min_scalar_type(parts)
    piece = rowwise(lambda key: bounds.searchsorted(key, "right").astype(kind), keys[-1])
    for number in range(len(bounds) + 1):
        if len(rows := np.flatnonzero(piece == number)):
            yield rows[lexsort([key[rows] for key in keys])]
