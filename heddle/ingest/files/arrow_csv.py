"""Arrow's streaming CSV parser, on text that Python makes.

Arrow reads ahead on a thread of its own. If that thread still holds an object of Python's when the
interpreter exits, the process aborts or hangs. So the parser ends only once it has let go of all.
"""

import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
from pyarrow import csv

from heddle.ingest.cells.values import TEXT
from heddle.ingest.files.encoding import MAX_ROW_BYTES

_PATIENCE = 5  # Seconds. The thread has at most one block to finish.


class _Utf8Stream:
    """Pieces of text as the bytes of a file."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._buffer = blocks, bytearray()

    def read(self, size: int) -> bytes:
        while len(self._buffer) < size and (block := next(self._blocks, None)) is not None:
            self._buffer += block.encode()
        piece = bytes(self._buffer[:size])
        del self._buffer[:size]
        return piece

    def close(self) -> None:
        self._blocks = iter(())


def parse(
    text: Iterator[str], width: int, on_uneven_row: Callable[[csv.InvalidRow], str], **options: Any
) -> Generator[pa.RecordBatch]:
    """Rows of `width` cells of text. Close it, if you stop early. `options` are `ParseOptions`."""
    stream, names = _Utf8Stream(text), [str(i) for i in range(width)]
    lent, returned = list[Any](), SimpleQueue[Any]()

    def lend(function: Callable[..., Any]) -> Callable[..., Any]:
        lent.append(weakref.ref(copy := partial(function), returned.put))
        return copy

    try:
        yield from csv.open_csv(
            # The buffer copies the bytes, so Arrow keeps none of those.
            pa.BufferedInputStream(
                pa.PythonFile(
                    SimpleNamespace(read=lend(stream.read), close=stream.close, closed=False), "r"
                ),
                1,
            ),
            # Arrow numbers uneven rows only when it reads on one thread.
            csv.ReadOptions(column_names=names, use_threads=False, block_size=MAX_ROW_BYTES),
            csv.ParseOptions(invalid_row_handler=lend(on_uneven_row), **options),
            csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT)),
        )
    finally:
        stream.close()
        with suppress(Empty):
            for _ in lent:
                returned.get(timeout=_PATIENCE)
