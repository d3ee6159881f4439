"""The register-tile micro-kernel of the grouped matrix product, written on LLVM vectors.

A tile of `TILE_ROWS` rows and a few vectors of columns stays in registers for the whole inner
dimension. LLVM lowers the vectors to whatever the CPU has, so nothing here needs AVX.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TILE_ROWS = 6
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _geometry(context: Any, dtype: Any) -> tuple[int, int]:
    """Lanes per vector and vectors per tile row: 24 of 32 registers, or 12 of 16."""
    triple, _, features = context.codegen().magic_tuple()
    features = features.split(",")
    if "+avx512f" in features:
        bits, vectors = 512, 4
    elif "+avx" in features:
        bits, vectors = 256, 2
    else:
        bits, vectors = 128, 4 if triple.startswith(("aarch64", "arm64")) else 2
    return bits // dtype.bitwidth, vectors


@intrinsic
def tile_columns(_: Any, array: Any) -> Any:
    """The width of a whole tile for this array's dtype."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, vectors = _geometry(context, array.dtype)
        return _I64(lanes * vectors)

    return types.int64(array), generate


class _Vectors:
    """Emits operations on vectors of one type."""

    def __init__(self, builder: Any, scalar: Any, bits: int, lanes: int) -> None:
        self.builder, self.lanes, self.align = builder, lanes, bits // 8
        self.type = ir.VectorType(scalar, lanes)
        self.zero = ir.Constant(self.type, None)
        self.suffix = f"v{lanes}f{bits}"

    def splat(self, value: Any) -> Any:
        empty = ir.Constant(ir.VectorType(value.type, self.lanes), ir.Undefined)
        first = self.builder.insert_element(empty, value, _I32(0))
        lane_zero = ir.Constant(ir.VectorType(_I32, self.lanes), None)
        return self.builder.shuffle_vector(first, empty, lane_zero)

    def first_lanes(self, count: Any) -> Any:
        lanes = ir.Constant(ir.VectorType(_I32, self.lanes), list(range(self.lanes)))
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(count, _I32)))

    def load(self, row: Any, vector: int, mask: Any) -> Any:
        at = self._address(row, vector)
        if mask is None:
            return self.builder.load(at, align=self.align)
        name = f"llvm.masked.load.{self.suffix}.p0"
        return self._call(name, self.type, at, _I32(self.align), mask, self.zero)

    def store(self, value: Any, row: Any, vector: int, mask: Any) -> None:
        at = self._address(row, vector)
        if mask is None:
            self.builder.store(value, at, align=self.align)
        else:
            name = f"llvm.masked.store.{self.suffix}.p0"
            self._call(name, ir.VoidType(), value, at, _I32(self.align), mask)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._call(f"llvm.fmuladd.{self.suffix}", self.type, a, b, c)

    def _address(self, row: Any, vector: int) -> Any:
        at = self.builder.gep(row, [_I64(vector * self.lanes)])
        return self.builder.bitcast(at, self.type.as_pointer())

    def _call(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, args)


def _emit_tile(
    ops: _Vectors, masks: list[Any], a: Any, b: Any, c: Any, size: Any, add: Any
) -> None:
    """One tile with `len(masks)` vectors a row. A matrix is (start, row stride, column stride)."""
    builder = ops.builder
    rows, _, depth = size
    # Rows past the end repeat the last one, which saves a variant for each remainder.
    last = builder.sub(rows, _I64(1))
    row_numbers = [
        builder.select(builder.icmp_signed("<", _I64(r), rows), _I64(r), last)
        for r in range(TILE_ROWS)
    ]
    a_rows = [builder.gep(a[0], [builder.mul(r, a[1])]) for r in row_numbers]
    c_rows = [builder.gep(c[0], [builder.mul(r, c[1])]) for r in row_numbers]
    cells = [(r, v) for r in range(TILE_ROWS) for v in range(len(masks))]
    sums = {cell: cgutils.alloca_once_value(builder, ops.zero) for cell in cells}

    with cgutils.for_range(builder, depth) as loop:
        b_row = builder.gep(b[0], [builder.mul(loop.index, b[1])])
        right = [ops.load(b_row, v, mask) for v, mask in enumerate(masks)]
        along = builder.mul(loop.index, a[2])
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
def multiply_tile(_: Any, a: Any, b: Any, c: Any, size: Any, add: Any) -> Any:
    """`c = a @ b`, or `c += a @ b` if `add`, for one tile of `size` (rows, columns, depth).

    A matrix is a tuple (array, offset, row stride, column stride), counted in elements. The
    column strides of `b` and `c` must be 1.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def matrix(kind: Any, value: Any) -> tuple[Any, ...]:
            array, offset, *strides = cgutils.unpack_tuple(builder, value)
            data = context.make_array(kind[0])(context, builder, array).data
            return builder.gep(data, [offset]), *strides

        dtype = a[0].dtype
        lanes, vectors = _geometry(context, dtype)
        ops = _Vectors(builder, context.get_value_type(dtype), dtype.bitwidth, lanes)
        matrices = [matrix(kind, value) for kind, value in zip((a, b, c), args, strict=False)]
        shape = cgutils.unpack_tuple(builder, args[3])
        columns = shape[1]

        def emit(masks: list[Any]) -> None:
            _emit_tile(ops, masks, matrices[0], matrices[1], matrices[2], shape, args[4])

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

    return types.void(a, b, c, size, types.boolean), generate
