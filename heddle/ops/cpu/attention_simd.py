"""Attention's work on a bag's entries, for four heads at a time, on LLVM vectors.

A *quad* is one value for each of those heads. All arguments are addresses, as in `rows`. `table` is
(address, width), and `entries` is (address of int32 row numbers or 0, start, stop).
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from heddle.ops.cpu.rows import emit_rows, pointer, vectors_of
from heddle.ops.cpu.vectors import Vectors, geometry

QUAD = 4
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_PAIR, _TRIPLE = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)


def _quads_of(context: Any, builder: Any, dtype: Any) -> Vectors:
    return Vectors(builder, context.get_value_type(dtype), dtype.bitwidth, QUAD)


def _shuffled(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def _sums_of_lanes(builder: Any, vectors: list[Any]) -> Any:
    """A quad, from four vectors. Each round adds neighbours, and so halves the number of values."""
    while len(vectors) > 1 or vectors[0].type.count > QUAD:
        lanes = vectors[0].type.count * min(2, len(vectors))
        vectors = [
            builder.fadd(*(_shuffled(builder, a, b, list(range(n, lanes, 2))) for n in (0, 1)))
            for a, b in zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        ]
    return vectors[0]


@intrinsic
def add_dots(_: Any, out: Any, first: Any, table: Any, entries: Any, heads: Any, like: Any) -> Any:
    """Write a quad for each entry: that of `first`, plus its row times each head's vector.

    `first` is (address, stride), and `heads` is (address, stride, count). Beyond `count`, the last
    head repeats.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ops, quads = (make(context, builder, like.dtype) for make in (vectors_of, _quads_of))
        ops = ops if ops.lanes > QUAD else quads  # `_sums_of_lanes` needs four lanes at least.
        (before, step), (_, width), _, (vectors, stride, count) = (
            cgutils.unpack_tuple(builder, value) for value in args[1:5]
        )
        last, starts = builder.sub(count, _I64(1)), []
        for number in map(_I64, range(QUAD)):
            number = builder.select(builder.icmp_signed("<", number, last), number, last)
            starts.append(builder.gep(pointer(ops, vectors), [builder.mul(number, stride)]))
        with emit_rows(ops, args[2], args[3]) as (row, number):
            sums = [cgutils.alloca_once_value(builder, ops.zero) for _ in starts]

            def emit(column: Any, mask: Any) -> None:
                value = ops.load(builder.gep(row, [column]), 0, mask)
                for start, total in zip(starts, sums, strict=True):
                    other = ops.load(builder.gep(start, [column]), 0, mask)
                    builder.store(ops.multiply_add(value, other, builder.load(total)), total)

            ops.along_row(width, emit)
            dots = _sums_of_lanes(builder, [builder.load(total) for total in sums])
            own = builder.gep(pointer(ops, before), [builder.mul(number, step)])
            target = builder.gep(pointer(ops, args[0]), [builder.mul(number, _I64(QUAD))])
            quads.store(builder.fadd(dots, quads.load(own, 0, None)), target, 0, None)
        return context.get_dummy_value()

    return types.void(types.int64, _PAIR, _PAIR, _TRIPLE, _TRIPLE, like), generate


@intrinsic
def pool(_: Any, heads: Any, weights: Any, table: Any, entries: Any, add: Any, like: Any) -> Any:
    """Write or add each head's sum of the entries' rows, under the quads at `weights`.

    `heads` is (address, stride, count).
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ops, (_, most) = vectors_of(context, builder, like.dtype), geometry(context, like.dtype)
        out, stride, count = cgutils.unpack_tuple(builder, args[0])

        def emit(column: Any, masks: list[Any]) -> None:
            cells = [(head, v) for head in range(QUAD) for v in range(len(masks))]
            sums = {cell: cgutils.alloca_once_value(builder, ops.zero) for cell in cells}
            with emit_rows(ops, args[2], args[3]) as (row, number):
                values = [ops.load(builder.gep(row, [column]), *own) for own in enumerate(masks)]
                quad = builder.gep(pointer(ops, args[1]), [builder.mul(number, _I64(QUAD))])
                for head in range(QUAD):
                    weight = ops.splat(builder.load(builder.gep(quad, [_I64(head)])))
                    for v, value in enumerate(values):
                        total = sums[head, v]
                        builder.store(ops.multiply_add(weight, value, builder.load(total)), total)
            for head in range(QUAD):
                with builder.if_then(builder.icmp_signed("<", _I64(head), count), likely=True):
                    offset = builder.add(builder.mul(_I64(head), stride), column)
                    own = [sums[head, v] for v in range(len(masks))]
                    ops.write(own, builder.gep(pointer(ops, out), [offset]), masks, args[4])

        ops.in_groups(builder.extract_value(args[2], 1), (most, 1), emit)
        return context.get_dummy_value()

    return types.void(_TRIPLE, types.int64, _PAIR, _TRIPLE, types.boolean, like), generate


def _emit_exp(ops: Vectors, x: Any) -> Any:
    """For `x` up to about 0. In float32 it is a polynomial, good to the last bit or two."""
    builder = ops.builder
    if not isinstance(ops.type.element, ir.FloatType):
        return ops.call(f"llvm.exp.{ops.suffix}", ops.type, x)

    def real(value: float) -> Any:
        return ir.Constant(ops.type, value)

    # Adding this rounds to a whole number, which then stands in the low bits.
    rounder, whole = real(1.5 * 2**23 + 127), ir.VectorType(_I32, QUAD)
    moved = ops.multiply_add(x, real(1 / math.log(2)), rounder)
    rest, power = x, builder.fsub(moved, rounder)
    for part in (0.693359375, math.log(2) - 0.693359375):  # The first product is exact.
        rest = ops.multiply_add(power, real(-part), rest)
    series = real(1 / math.factorial(7))
    for degree in reversed(range(7)):
        series = ops.multiply_add(series, rest, real(1 / math.factorial(degree)))
    scale = builder.shl(builder.bitcast(moved, whole), ir.Constant(whole, 23))
    value = builder.fmul(series, builder.bitcast(scale, ops.type))
    # Far below any rounding of the sum, and before subnormal products, which are slow.
    return builder.select(builder.fcmp_ordered("<", x, real(-60.0)), ops.zero, value)


def _emit_fold(ops: Vectors, total: Any, count: Any, step: Callable[..., Any], *at: Any) -> None:
    """`total = step(total, *pointers)` for each of `count` quads at each of the addresses."""
    builder = ops.builder
    held = cgutils.alloca_once_value(builder, ops.load(pointer(ops, total), 0, None))
    with cgutils.for_range(builder, count) as loop:
        offset = builder.mul(loop.index, _I64(QUAD))
        quads = (builder.gep(pointer(ops, address), [offset]) for address in at)
        builder.store(step(builder.load(held), *quads), held)
    ops.store(builder.load(held), pointer(ops, total), 0, None)


@intrinsic
def activate(_: Any, scores: Any, count: Any, largest: Any, slope: Any) -> Any:
    """A leaky ReLU in place. The quad `largest` rises to the largest results."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ops = _quads_of(context, builder, slope)

        def step(most: Any, quad: Any) -> Any:
            value = ops.load(quad, 0, None)
            is_positive = builder.fcmp_ordered(">", value, ops.zero)
            value = builder.select(is_positive, value, builder.fmul(value, ops.splat(args[3])))
            ops.store(value, quad, 0, None)
            return builder.select(builder.fcmp_ordered(">", value, most), value, most)

        _emit_fold(ops, args[2], args[1], step, args[0])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, slope), generate


@intrinsic
def exponentiate(
    _: Any, out: Any, scores: Any, count: Any, less: Any, total: Any, like: Any
) -> Any:
    """`out = exp(scores - less)`, whose sum is added to `total`. Those two are one quad each."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ops = _quads_of(context, builder, like.dtype)
        shift = ops.load(pointer(ops, args[3]), 0, None)

        def step(so_far: Any, target: Any, quad: Any) -> Any:
            value = _emit_exp(ops, builder.fsub(ops.load(quad, 0, None), shift))
            ops.store(value, target, 0, None)
            return builder.fadd(so_far, value)

        _emit_fold(ops, args[4], args[2], step, *args[:2])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 5, like), generate


@intrinsic
def to_score_gradients(
    _: Any, grads: Any, weights: Any, scores: Any, count: Any, total: Any, slope: Any
) -> Any:
    """Multiply `grads` by the weights and the ReLU's slope, and add their sum to `total`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ops = _quads_of(context, builder, slope)

        def step(so_far: Any, *quads: Any) -> Any:
            grad, weight, score = (ops.load(quad, 0, None) for quad in quads)
            value, is_positive = (
                builder.fmul(grad, weight),
                builder.fcmp_ordered(">", score, ops.zero),
            )
            value = builder.select(is_positive, value, builder.fmul(value, ops.splat(args[5])))
            ops.store(value, quads[0], 0, None)
            return builder.fadd(so_far, value)

        _emit_fold(ops, args[4], args[3], step, *args[:3])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 5, slope), generate
