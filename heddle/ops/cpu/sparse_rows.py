"""`factors.T @ rows`, where most of the factors are zero.

After a ReLU and dropout of a half, so are three quarters of a layer's gradient. Each column of the
factors becomes a word with a bit for each row, and only the rows whose bits are set are added.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from heddle.ops.cpu.prefetch import emit_prefetch_step
from heddle.ops.cpu.rows import pointer, vectors_of
from heddle.ops.cpu.runtime import helper
from heddle.ops.cpu.vectors import Vectors

ROWS = 48  # At a time. They fit one word, and at 128 columns the first-level cache.
_I64 = ir.IntType(64)


@intrinsic
def _mark_nonzeros(_: Any, words: Any, factors: Any, count: Any, like: Any) -> Any:
    """An int64 for each column of `factors`, which is (address, width), from `count` rows."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ops = vectors_of(context, builder, like.dtype)
        narrow, wide = (Vectors(builder, ir.IntType(n), n, ops.lanes) for n in (32, 64))
        (start, width), rows = cgutils.unpack_tuple(builder, args[1]), args[2]
        middle = builder.select(builder.icmp_signed("<", rows, _I64(32)), rows, _I64(32))

        def half(column: Any, mask: Any, low: Any, high: Any) -> Any:
            """Lanes of 32 bits take half as many instructions. The last row is shifted in first."""
            bits = cgutils.alloca_once_value(builder, narrow.zero)
            with cgutils.for_range(builder, builder.sub(high, low)) as loop:
                row = builder.sub(builder.sub(high, _I64(1)), loop.index)
                at = builder.add(builder.mul(row, width), column)
                values = ops.load(builder.gep(pointer(ops, start), [at]), 0, mask)
                is_set = builder.sext(builder.fcmp_unordered("!=", values, ops.zero), narrow.type)
                before = builder.load(bits)
                builder.store(builder.sub(builder.add(before, before), is_set), bits)
            return builder.zext(builder.load(bits), wide.type)

        def emit(column: Any, mask: Any) -> None:
            low, high = half(column, mask, _I64(0), middle), half(column, mask, middle, rows)
            word = builder.or_(low, builder.shl(high, wide.splat(_I64(32))))
            wide.store(word, builder.gep(pointer(wide, args[0]), [column]), 0, None)

        ops.along_row(width, emit)
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, 2), types.int64, like), generate


@intrinsic
def _add_marked(
    _: Any, out: Any, words: Any, factors: Any, rows: Any, add: Any, ahead: Any, like: Any
) -> Any:
    """`ahead` is a prefetch list, a place in it, and the rate for each value of `out`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ops = vectors_of(context, builder, like.dtype)
        (left, m), (right, k), (queue, place, rate) = (
            cgutils.unpack_tuple(builder, args[number]) for number in (2, 3, 5)
        )

        def cell(start: Any, row: Any, width: Any, column: Any) -> Any:
            return builder.gep(pointer(ops, start), [builder.add(builder.mul(row, width), column)])

        def emit(column: Any, masks: list[Any]) -> None:
            begin = builder.add(place, builder.mul(builder.mul(rate, m), column))
            length = _I64(len(masks) * ops.lanes) if masks[0] is None else builder.sub(k, column)
            prefetch = emit_prefetch_step(builder, queue, begin, builder.mul(rate, length))
            with cgutils.for_range(builder, m) as loop:
                prefetch(None)
                at = builder.gep(builder.inttoptr(args[1], _I64.as_pointer()), [loop.index])
                word = cgutils.alloca_once_value(builder, builder.load(at))
                sums = [cgutils.alloca_once_value(builder, ops.zero) for _ in masks]
                test, body, after = (builder.append_basic_block() for _ in range(3))
                builder.branch(test)
                builder.position_at_end(test)
                bits = builder.load(word)
                builder.cbranch(builder.icmp_signed("!=", bits, _I64(0)), body, after)
                builder.position_at_end(body)
                row = builder.cttz(bits, ir.IntType(1)(1))
                builder.store(builder.and_(bits, builder.sub(bits, _I64(1))), word)
                factor = ops.splat(builder.load(cell(left, row, m, loop.index)))
                for v, (total, mask) in enumerate(zip(sums, masks, strict=True)):
                    value = ops.load(cell(right, row, k, column), v, mask)
                    builder.store(ops.multiply_add(factor, value, builder.load(total)), total)
                builder.branch(test)
                builder.position_at_end(after)
                ops.write(sums, cell(args[0], loop.index, k, column), masks, args[4])

        ops.in_groups(k, (8, 4, 1), emit)
        return context.get_dummy_value()

    pair, triple = (types.UniTuple(types.int64, count) for count in (2, 3))
    return types.void(types.int64, types.int64, pair, pair, types.boolean, triple, like), generate


@helper
def add_sparse_product(
    out: int,
    factors: tuple[int, int],
    rows: tuple[int, int],
    count: int,
    add: bool,
    words: int,
    ahead: tuple[int, int, int],
    like: np.ndarray,
) -> None:
    """`out = factors.T @ rows`, or `+=` if `add`. Both are (address, width) of `count` rows.

    `words` is the address of room for an int64 for each factor of a row, and for 16 more. `ahead`
    is that of a prefetch list, and the places between which to ask for it.
    """
    (left, m), (right, k), (queue, place, end) = factors, rows, ahead
    rate = (end - place) // max(1, (count + ROWS - 1) // ROWS * m * k)
    for first in range(0, count, ROWS):
        own, theirs = (left + first * m * like.itemsize, m), (right + first * k * like.itemsize, k)
        _mark_nonzeros(words, own, min(ROWS, count - first), like)
        _add_marked(out, words, own, theirs, add or first > 0, (queue, place, rate), like)
        place += rate * m * k
