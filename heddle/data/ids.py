"""Finding nodes by the user's ids."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Searching for one id costs about as much as hashing this many.
SEARCH_COST = 1000
FEW_ROWS = 16
MOST_IN_DICT = 50_000  # More ids would take too long to put there, for one question.
_TEXTS = pa.large_string(), pa.string()


def take(values: pa.Array, rows: np.ndarray) -> pa.Array:
    """`values.take(rows)`. For a few rows, slices are several times quicker."""
    if not 0 < len(rows) <= FEW_ROWS:
        return values.take(rows)
    cells = [values.slice(row, 1) for row in rows.tolist()]
    return cells[0] if len(cells) == 1 else pa.concat_arrays(cells)


class IdIndex:
    """Distinct ids. Without any, a row's id is its position."""

    def __init__(self, ids: pa.Array | None, count: int = 0) -> None:
        self._given, self._count = ids, count

    @cached_property
    def ids(self) -> pa.Array:
        ids = pa.array(np.arange(self._count)) if self._given is None else self._given
        return ids.cast(pa.large_string())

    @cached_property
    def _positions(self) -> dict[str, int]:
        ids = self.ids.to_pylist()
        return dict(zip(reversed(ids), reversed(range(len(ids))), strict=True))

    @cached_property
    def _ascending(self) -> np.ndarray:
        return pc.sort_indices(self.ids).to_numpy()

    def find(self, wanted: pa.Array) -> np.ndarray:
        """Each id's position, or -1. After the first call, the work follows the ids asked for."""
        if len(wanted) <= FEW_ROWS and len(self.ids) <= MOST_IN_DICT and wanted.type in _TEXTS:
            return np.array([self._positions.get(id_, -1) for id_ in wanted.to_pylist()], np.int64)
        if len(wanted) * SEARCH_COST >= len(self.ids):
            found = pc.index_in(wanted.cast(pa.large_string()), value_set=self.ids)
            return found.fill_null(-1).to_numpy().astype(np.int64)
        return np.array([self._search(text) for text in wanted.to_pylist()], np.int64)

    @cached_property
    def _text(self) -> Callable[[int], bytes]:
        """A row's id, straight from Arrow's buffers."""
        _, offsets, data = self.ids.buffers()
        ptr, text = (
            np.frombuffer(offsets, np.int64, offsets.size // 8).data[self.ids.offset :],
            memoryview(data or b""),
        )
        return lambda row: text[ptr[row] : ptr[row + 1]].tobytes()

    def _search(self, text: str | None) -> int:
        order = self._ascending.data
        at = bisect_left(order, wanted := (text or "").encode(), key=self._text)
        return int(order[at]) if at < len(order) and self._text(order[at]) == wanted else -1
