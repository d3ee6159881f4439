"""The register-tile micro-kernel of the grouped matrix product, written on LLVM vectors.

A tile of `TILE_ROWS` rows and a few vectors of columns stays in registers for the whole inner
dimension. LLVM lowers the vectors to whatever the CPU has, so nothing here needs AVX.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from heddle.ops.cpu.prefetch import emit_prefetch_step
from heddle.ops.cpu.primitives import emit_prefetch
from heddle.ops.cpu.vectors import Vectors, geometry, multiplies_pairs

TILE_ROWS = 6
_I64 = ir.IntType(64)


@intrinsic
def tile_columns(_: Any, array: Any) -> Any:
    """The width of a whole tile for this array's dtype."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, vectors = geometry(context, array.dtype)
        return _I64(lanes * vectors)

    return types.int64(array), generate


class _Matrix(NamedTuple):
    """LLVM values. Row `i` of the matrix is row `first + i` of the memory, or `rows[first + i]`."""

    start: Any
    row_stride: Any
    column_stride: Any
    rows: Any
    first: Any

    def row(self, builder: Any, number: Any) -> Any:
        number = builder.add(self.first, number)
        if self.rows is not None:
            number = builder.sext(builder.load(builder.gep(self.rows, [number])), _I64)
        return builder.gep(self.start, [builder.mul(number, self.row_stride)])


def _emit_tile(
    ops: Vectors,
    masks: list[Any],
    matrices: list[_Matrix],
    place: Any,
    size: Any,
    add: Any,
    multiply_add: Callable[..., Any],
    prefetch: Callable[[Any], None],
) -> None:
    """One tile with `len(masks)` vectors a row."""
    builder, (a, b, c) = ops.builder, matrices
    (top, column), (rows, _, depth) = place, size
    # Rows past the end repeat the last one, which saves a variant for each remainder.
    last = builder.sub(rows, _I64(1))
    row_numbers = [
        builder.add(top, builder.select(builder.icmp_signed("<", _I64(r), rows), _I64(r), last))
        for r in range(TILE_ROWS)
    ]
    a_rows = [a.row(builder, r) for r in row_numbers]
    c_rows = [builder.gep(c.row(builder, r), [column]) for r in row_numbers]
    cells = [(r, v) for r in range(TILE_ROWS) for v in range(len(masks))]
    sums = {cell: cgutils.alloca_once_value(builder, ops.zero) for cell in cells}
    for r, v in cells:
        emit_prefetch(builder, builder.gep(c_rows[r], [_I64(v * ops.lanes)]))

    with cgutils.for_range(builder, depth) as loop:
        prefetch(loop.index)
        b_row = builder.gep(b.row(builder, loop.index), [column])
        right = [ops.load(b_row, v, mask) for v, mask in enumerate(masks)]
        along = builder.mul(loop.index, a.column_stride)
        for r in range(TILE_ROWS):
            left = ops.splat(builder.load(builder.gep(a_rows[r], [along])))
            for v, vector in enumerate(right):
                builder.store(multiply_add(left, vector, builder.load(sums[r, v])), sums[r, v])
    with builder.if_then(add):
        for r, v in cells:
            before = ops.load(c_rows[r], v, masks[v])
            builder.store(builder.fadd(before, builder.load(sums[r, v])), sums[r, v])
    for r, v in cells:
        ops.store(builder.load(sums[r, v]), c_rows[r], v, masks[v])


def _emit_ahead(builder: Any, start: Any, step: Any) -> None:
    emit_prefetch(builder, builder.gep(start, [builder.mul(step, _I64(TILE_ROWS))]), level=2)


def _generate(context: Any, builder: Any, signature: Any, args: Any, paired: bool) -> Any:
    def data(kind: Any, array: Any) -> Any:
        return (
            None if kind is types.none else context.make_array(kind)(context, builder, array).data
        )

    def matrix(kind: Any, value: Any) -> _Matrix:
        array, offset, row_stride, column_stride, rows, first = cgutils.unpack_tuple(builder, value)
        start = builder.gep(data(kind[0], array), [offset])
        return _Matrix(start, row_stride, column_stride, data(kind[4], rows), first)

    dtype = signature.args[0][0].dtype
    if paired and not multiplies_pairs(context, dtype):
        return context.get_dummy_value()
    lanes, vectors = geometry(context, dtype)
    ops = Vectors(builder, context.get_value_type(dtype), dtype.bitwidth, lanes)
    matrices = [matrix(kind, value) for kind, value in zip(signature.args, args[:3], strict=False)]
    place, size = (cgutils.unpack_tuple(builder, value) for value in args[3:5])
    if signature.args[6] == types.int64:
        ahead = builder.gep(matrices[0].row(builder, _I64(0)), [args[6]])
        prefetch: Callable[[Any], None] = partial(_emit_ahead, builder, ahead)
    else:
        prefetch = emit_prefetch_step(builder, *cgutils.unpack_tuple(builder, args[6]))
    multiply_add = ops.multiply_add_pairs if paired else ops.multiply_add

    def emit(masks: list[Any]) -> None:
        _emit_tile(ops, masks, matrices, place, size, args[5], multiply_add, prefetch)

    with builder.if_else(builder.icmp_signed("==", size[1], _I64(lanes * vectors))) as branches:
        with branches[0]:
            emit([None] * vectors)
        with branches[1]:
            whole = builder.sdiv(builder.sub(size[1], _I64(1)), _I64(lanes))
            for count in range(vectors):
                with builder.if_then(builder.icmp_signed("==", whole, _I64(count))):
                    rest = builder.sub(size[1], _I64(count * lanes))
                    emit([None] * count + [ops.first_lanes(rest)])
    return context.get_dummy_value()


@intrinsic
def multiply_tile(
    _: Any, a: Any, b: Any, c: Any, place: Any, size: Any, add: Any, ahead: Any
) -> Any:
    """`c = a @ b`, or `c += a @ b` if `add`, for one tile of `size` (rows, columns, depth).

    A matrix is a tuple (array, offset, row stride, column stride, rows, first), counted in
    elements; `_Matrix` explains the last two. The column strides of `b` and `c` must be 1.
    `place` is the tile's first row and column.

    `ahead` says what to prefetch, so that memory works while the registers do. It is an offset
    from `a`, of as many elements as the tile reads there, or the arguments of `emit_prefetch_step`.
    """
    return types.void(a, b, c, place, size, types.boolean, ahead), partial(_generate, paired=False)


@intrinsic
def multiply_paired_tile(
    _: Any, a: Any, b: Any, c: Any, place: Any, size: Any, add: Any, ahead: Any
) -> Any:
    """The same, where each element of `a` and `b` holds two bfloat16 that are neighbours in depth.

    Only if `multiplies_pairs`.
    """
    return types.void(a, b, c, place, size, types.boolean, ahead), partial(_generate, paired=True)
