"""Small pieces that several kernels use."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from heddle.ops.cpu.runtime import helper


def emit_prefetch(builder: Any, address: Any, level: int = 1) -> None:
    """Ask for a line to be read into this level of the data cache. Any address is harmless."""
    i32, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [pointer, i32, i32, i32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, pointer), i32(0), i32(4 - level), i32(1)])


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Ask for the cache line of a flat element offset."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        emit_prefetch(builder, builder.gep(data, [args[1]]))
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


@intrinsic
def prefetch_row(_: Any, matrix: Any, row: Any) -> Any:
    """Ask for up to eight lines of a row. The hardware follows a longer row by itself.

    They go to the second level, which can wait for more lines at once than the first: a random row
    of 512 bytes then takes 41 ns on Zen 4, and not 63.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, i64 = context.make_array(matrix)(context, builder, args[0]), ir.IntType(64)
        width = builder.extract_value(array.shape, 1)
        start, line = (
            builder.gep(array.data, [builder.mul(args[1], width)]),
            512 // matrix.dtype.bitwidth,
        )
        for column in range(0, 8 * line, 2 * line):
            with builder.if_then(builder.icmp_signed("<", i64(column), width)):
                for offset in (column, column + line):
                    emit_prefetch(builder, builder.gep(start, [i64(offset)]), level=2)
        # A row that starts within a line ends in one more.
        end = builder.select(builder.icmp_signed("<", width, i64(8 * line)), width, i64(8 * line))
        emit_prefetch(builder, builder.gep(start, [builder.sub(end, i64(1))]), level=2)
        return context.get_dummy_value()

    return types.void(matrix, types.int64), generate


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The position of the lowest set bit."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate


@intrinsic
def take_ticket(_: Any, counter: Any) -> Any:
    """`counter[0]`, which goes up by one. No two threads get the same number."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate


@helper
def count_below(values: np.ndarray, limit: float, low: int, high: int, inclusive: bool) -> int:
    """The first position in [low, high) whose value passes `limit`. The values ascend."""
    while low < high:
        middle = (low + high) >> 1
        value = values[np.uint64(middle)]
        below = (value < limit) | (inclusive & (value == limit))
        low, high = (middle + 1 if below else low), (high if below else middle)
    return low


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
    return total * task // tasks, total * (task + 1) // tasks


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
