"""Hashes of ids and values, which stand in for positions so that the order of rows never counts."""

import numpy as np
import pyarrow as pa

from heddle.runtime import pieces

_IDS_AT_ONCE = 1 << 14


def mix(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: uint64 values that look unrelated to `keys`."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))


def id_keys(ids: pa.Array) -> np.ndarray:
    """A uint64 hash of each id's text. Stored runs rely on these values, so they never change."""
    keys = np.empty(len(ids), np.uint64)
    for start in range(0, len(ids), _IDS_AT_ONCE):
        text = ids.slice(start, _IDS_AT_ONCE).cast(pa.large_string())
        ptr = np.frombuffer(text.buffers()[1], np.int64)[text.offset :][: len(text) + 1]
        letters = np.frombuffer(text.buffers()[2] or b"", np.uint8)[ptr[0] : ptr[-1]]
        places = np.arange(ptr[0], ptr[-1]) - np.repeat(ptr[:-1], np.diff(ptr))
        # An id's hash is the sum of a hash of each byte with its place.
        sums = np.zeros(len(letters) + 1, np.uint64)
        np.cumsum(mix((places << 8 | letters).view(np.uint64)), out=sums[1:])
        keys[start : start + len(text)] = np.diff(sums[ptr - ptr[0]])
    return mix(keys)


def row_keys(values: np.ndarray) -> np.ndarray:
    """A uint64 hash of each number of a vector, or of each row of a matrix."""
    from heddle.data.mapped import row_blocks  # Late, since it imports torch.

    matrix = values[:, None] if values.ndim == 1 else values
    places = mix(np.arange(matrix.shape[1], dtype=np.uint64))
    parts = (
        mix(np.nan_to_num(block.astype(np.float64), nan=1e300).view(np.uint64) ^ places).sum(1)
        for block in row_blocks(matrix)
    )
    return pieces.joined(parts)
