"""Reading scattered rows of a file, without the GIL."""

import numpy as np
from numba import types

from heddle.ops.cpu.runtime import Kernel

_pread = types.ExternalFunction("pread", types.int64(types.int32, *[types.int64] * 3))


@Kernel
def read_rows(descriptor: int, offset: int, rows: np.ndarray, out: np.ndarray) -> bool:
    """Fill uint8 `out` with the file's `rows`. Neighbours share a call. False if a read fails."""
    size, last = out.shape[1], 0
    while last < len(rows):
        first, last = last, last + 1
        while last < len(rows) and rows[last] == rows[last - 1] + 1:
            last += 1
        target, source = np.int64(out.ctypes.data) + first * size, offset + rows[first] * size
        done, wanted = 0, (last - first) * size
        while done < wanted:
            count = _pread(np.int32(descriptor), target + done, wanted - done, source + done)
            if count <= 0:
                return False
            done += count
    return True
