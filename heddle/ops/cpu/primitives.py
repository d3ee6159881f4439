"""Small pieces that several kernels use."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from heddle.ops.cpu.runtime import helper


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Ask for the cache line of a flat element offset. An offset out of range is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        i32, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), pointer)
        kind = ir.FunctionType(ir.VoidType(), [pointer, i32, i32, i32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, i32(0), i32(3), i32(1)])  # Read, keep, data cache.
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


@helper
def prefetch_row(matrix: np.ndarray, row: int) -> None:
    """Ask for the start of a row. The hardware follows a longer row by itself."""
    width = matrix.shape[1]
    for column in range(0, min(width, 128), 16):
        prefetch(matrix, row * width + column)


@helper
def mix(key: np.uint64, counter: int) -> np.uint64:
    """SplitMix64: output number `counter` of the random stream that `key` names."""
    z = key + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@helper
def share(total: int, task: int, tasks: int) -> tuple[int, int]:
    """The range of `total` items that falls to one task."""
    number: Any = np.int64(task)  # `prange` counts in unsigned integers.
    return total * number // tasks, total * (number + 1) // tasks


@helper
def share_segments(ptr: np.ndarray, task: int, tasks: int) -> tuple[int, int]:
    """The range of whole segments that falls to one task, balanced by their lengths."""
    first, last = share(ptr[-1] + len(ptr) - 1, task, tasks)
    return _segment_at(ptr, first), _segment_at(ptr, last)


@helper
def _segment_at(ptr: np.ndarray, cost: int) -> int:
    low, high = 0, len(ptr) - 1
    while low < high:
        middle = (low + high) // 2
        if ptr[middle] + middle < cost:
            low = middle + 1
        else:
            high = middle
    return low
