"""Reading scattered rows of a file, without the GIL."""

import numpy as np
from numba import types

from heddle.ops.cpu.runtime import Kernel

GAP, SPAN = 1 << 12, 1 << 16  # Bytes. A call takes as long as copying the first of these.
_pread = types.ExternalFunction("pread", types.int64(types.int32, *[types.int64] * 3))
_memcpy = types.ExternalFunction("memcpy", types.voidptr(types.voidptr, types.voidptr, types.intp))


@Kernel
def read_rows(descriptor: int, offset: int, rows: np.ndarray, out: np.ndarray) -> bool:
    """Fill uint8 `out` with the file's `rows`. Near ones share a call. False if a read fails."""
    size, last = out.shape[1], 0
    span = np.empty(max(SPAN, size), np.uint8)
    while last < len(rows):
        first, last = last, last + 1
        while (
            last < len(rows)
            and 0 <= (rows[last] - rows[last - 1] - 1) * size <= GAP
            and (rows[last] - rows[first] + 1) * size <= SPAN
        ):
            last += 1
        target, source = np.int64(span.ctypes.data), offset + rows[first] * size
        done, wanted = 0, (rows[last - 1] - rows[first] + 1) * size
        while done < wanted:
            count = _pread(np.int32(descriptor), target + done, wanted - done, source + done)
            if count <= 0:
                return False
            done += count
        for at in range(first, last):
            _memcpy(out[at].ctypes.data, span[(rows[at] - rows[first]) * size :].ctypes.data, size)
    return True
