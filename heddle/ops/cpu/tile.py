"""The register-tile micro-kernel of the grouped matrix product, written on LLVM vectors.

A tile of `TILE_ROWS` rows and a few vectors of columns stays in registers for the whole inner
dimension. LLVM lowers the vectors to whatever the CPU has, so nothing here needs AVX.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from heddle.ops.cpu.primitives import emit_prefetch
from heddle.ops.cpu.vectors import Vectors, geometry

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
    ops: Vectors, masks: list[Any], matrices: list[_Matrix], place: Any, size: Any, add: Any
) -> None:
    """One tile with `len(masks)` vectors a row."""
    builder, (a, b, c) = ops.builder, matrices
    (top, column, ahead), (rows, _, depth) = place, size
    # Rows past the end repeat the last one, which saves a variant for each remainder.
    last = builder.sub(rows, _I64(1))
    row_numbers = [
        builder.add(top, builder.select(builder.icmp_signed("<", _I64(r), rows), _I64(r), last))
        for r in range(TILE_ROWS)
    ]
    a_first = a.row(builder, _I64(0))
    a_rows = [a.row(builder, r) for r in row_numbers]
    c_rows = [builder.gep(c.row(builder, r), [column]) for r in row_numbers]
    cells = [(r, v) for r in range(TILE_ROWS) for v in range(len(masks))]
    sums = {cell: cgutils.alloca_once_value(builder, ops.zero) for cell in cells}
    for r, v in cells:
        emit_prefetch(builder, builder.gep(c_rows[r], [_I64(v * ops.lanes)]))

    with cgutils.for_range(builder, depth) as loop:
        coming = builder.add(ahead, builder.mul(loop.index, _I64(TILE_ROWS)))
        emit_prefetch(builder, builder.gep(a_first, [coming]), level=2)
        b_row = builder.gep(b.row(builder, loop.index), [column])
        right = [ops.load(b_row, v, mask) for v, mask in enumerate(masks)]
        along = builder.mul(loop.index, a.column_stride)
        for r in range(TILE_ROWS):
            left = ops.splat(builder.load(builder.gep(a_rows[r], [along])))
            for v, vector in enumerate(right):
                builder.store(ops.multiply_add(left, vector, builder.load(sums[r, v])), sums[r, v])
    with builder.if_then(add):
        for r, v in cells:
            before = ops.load(c_rows[r], v, masks[v])
            builder.store(builder.fadd(before, builder.load(sums[r, v])), sums[r, v])
    for r, v in cells:
        ops.store(builder.load(sums[r, v]), c_rows[r], v, masks[v])


@intrinsic
def multiply_tile(_: Any, a: Any, b: Any, c: Any, place: Any, size: Any, add: Any) -> Any:
    """`c = a @ b`, or `c += a @ b` if `add`, for one tile of `size` (rows, columns, depth).

    A matrix is a tuple (array, offset, row stride, column stride, rows, first), counted in
    elements; `_Matrix` explains the last two. The column strides of `b` and `c` must be 1.

    `place` is the tile's first row and column, and an offset from `a` at which to prefetch as many
    elements as the tile reads of `a`, so that memory works while the registers do.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def data(kind: Any, array: Any) -> Any:
            return (
                None
                if kind is types.none
                else context.make_array(kind)(context, builder, array).data
            )

        def matrix(kind: Any, value: Any) -> _Matrix:
            array, offset, row_stride, column_stride, rows, first = cgutils.unpack_tuple(
                builder, value
            )
            start = builder.gep(data(kind[0], array), [offset])
            return _Matrix(start, row_stride, column_stride, data(kind[4], rows), first)

        dtype = a[0].dtype
        lanes, vectors = geometry(context, dtype)
        ops = Vectors(builder, context.get_value_type(dtype), dtype.bitwidth, lanes)
        matrices = [matrix(kind, value) for kind, value in zip((a, b, c), args, strict=False)]
        where, shape = (cgutils.unpack_tuple(builder, value) for value in args[3:5])
        columns = shape[1]

        def emit(masks: list[Any]) -> None:
            _emit_tile(ops, masks, matrices, where, shape, args[5])

        with builder.if_else(builder.icmp_signed("==", columns, _I64(lanes * vectors))) as branches:
            with branches[0]:
                emit([None] * vectors)
            with branches[1]:
                whole = builder.sdiv(builder.sub(columns, _I64(1)), _I64(lanes))
                for count in range(vectors):
                    with builder.if_then(builder.icmp_signed("==", whole, _I64(count))):
                        rest = builder.sub(columns, _I64(count * lanes))
                        emit([None] * count + [ops.first_lanes(rest)])
        return context.get_dummy_value()

    return types.void(a, b, c, place, size, types.boolean), generate
