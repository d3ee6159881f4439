"""Explicit vectors for the kernels. LLVM lowers them to whatever the CPU has."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I32, _I64 = ir.IntType(32), ir.IntType(64)
FLOAT16, BFLOAT16 = types.uint16, types.int16  # Numba has no half types, so these hold their bits.


def geometry(context: Any, dtype: Any) -> tuple[int, int]:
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


def multiplies_pairs(context: Any, dtype: Any) -> bool:
    """Whether float32 products gain from being taken in pairs of bfloat16.

    AMD's processors take twice as many so. Intel's have the instruction too, but are documented to
    run it at no more than the rate of float32.
    """
    _, name, features = context.codegen().magic_tuple()
    has_pairs = {"+avx512f", "+avx512bf16"} <= set(features.split(","))
    return has_pairs and name.startswith("znver") and dtype == types.float32


class Vectors:
    """Emits operations on vectors of one type."""

    def __init__(self, builder: Any, scalar: Any, bits: int, lanes: int) -> None:
        self.builder, self.lanes, self.align = builder, lanes, bits // 8
        self.type = ir.VectorType(scalar, lanes)
        self.zero = ir.Constant(self.type, None)
        self.suffix = f"v{lanes}{'i' if isinstance(scalar, ir.IntType) else 'f'}{bits}"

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
        return self.call(name, self.type, at, _I32(self.align), mask, self.zero)

    def store(self, value: Any, row: Any, vector: int, mask: Any) -> None:
        at = self._address(row, vector)
        if mask is None:
            self.builder.store(value, at, align=self.align)
        else:
            name = f"llvm.masked.store.{self.suffix}.p0"
            self.call(name, ir.VoidType(), value, at, _I32(self.align), mask)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(f"llvm.fmuladd.{self.suffix}", self.type, a, b, c)

    def multiply_add_pairs(self, a: Any, b: Any, c: Any) -> Any:
        """Each float32 lane of `a` and `b` holds two bfloat16, and both products are added."""
        return self.instruction("vdpbf16ps $2, $1, $0", "=v,v,v,0", a, b, c)

    def instruction(self, text: str, constraints: str, *args: Any) -> Any:
        """For those on bfloat16, a type that llvmlite does not have."""
        binding.initialize_native_asmparser()
        code = ir.InlineAsm(ir.FunctionType(self.type, [self.type] * len(args)), text, constraints)
        return self.builder.call(code, args, attrs=("nounwind", "readnone"))

    def along_row(self, width: Any, emit: Callable[[Any, Any], None]) -> None:
        """`emit(column, mask)` for each whole vector of a row, and with a mask for the rest."""
        builder = self.builder
        whole = builder.and_(width, _I64(-self.lanes))
        with cgutils.for_range_slice(builder, _I64(0), whole, _I64(self.lanes)) as (column, _):
            emit(column, None)
        with builder.if_then(builder.icmp_signed("<", whole, width)):
            emit(whole, self.first_lanes(builder.sub(width, whole)))

    def in_groups(
        self, width: Any, counts: tuple[int, ...], emit: Callable[[Any, list[Any]], None]
    ) -> None:
        """`emit(column, masks)` for groups of whole vectors of a row, and for the rest. The
        groups' sizes, `counts`, are falling powers of two."""
        builder, done = self.builder, _I64(0)
        for count in counts:
            step = count * self.lanes
            end = builder.and_(width, _I64(-step))
            with cgutils.for_range_slice(builder, done, end, _I64(step)) as (column, _):
                emit(column, [None] * count)
            done = end
        with builder.if_then(builder.icmp_signed("<", done, width)):
            emit(done, [self.first_lanes(builder.sub(width, done))])

    def write(self, sums: list[Any], row: Any, masks: list[Any], add: Any) -> None:
        """Store the variables `sums` along a row, or add them to it."""
        builder = self.builder
        with builder.if_then(add):
            for v, (total, mask) in enumerate(zip(sums, masks, strict=True)):
                builder.store(builder.fadd(builder.load(total), self.load(row, v, mask)), total)
        for v, (total, mask) in enumerate(zip(sums, masks, strict=True)):
            self.store(builder.load(total), row, v, mask)

    def _address(self, row: Any, vector: int) -> Any:
        at = self.builder.gep(row, [_I64(vector * self.lanes)])
        return self.builder.bitcast(at, self.type.as_pointer())

    def call(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, args)


def _emit_widen(builder: Any, bits: Any, dtype: Any) -> Any:
    """`widen` for one value or a vector. It shifts, since not every CPU converts."""
    if dtype not in (FLOAT16, BFLOAT16):
        return bits
    lanes = getattr(bits.type, "count", None)
    whole, real = (ir.VectorType(t, lanes) if lanes else t for t in (_I32, ir.FloatType()))
    number, bits = partial(ir.Constant, whole), builder.sext(bits, whole)
    if dtype == BFLOAT16:
        return builder.bitcast(builder.shl(bits, number(16)), real)
    moved = builder.and_(builder.shl(bits, number(13)), number(0x8FFFFFFF - 2**32))
    # The largest exponent stands for infinity and NaN. The product corrects any other's bias.
    is_largest = builder.icmp_signed("==", builder.and_(bits, number(0x7C00)), number(0x7C00))
    moved = builder.select(is_largest, builder.or_(moved, number(0x7F800000)), moved)
    return builder.fmul(builder.bitcast(moved, real), ir.Constant(real, 2.0**112))


@intrinsic
def widen(_: Any, value: Any) -> Any:
    """A float as it is, and the bits of a `FLOAT16` or `BFLOAT16` as a float32."""
    kind = types.float32 if value in (FLOAT16, BFLOAT16) else value
    return kind(value), lambda context, builder, _, args: _emit_widen(builder, args[0], value)


@intrinsic
def scale_row(_: Any, out: Any, to: Any, x: Any, row: Any, weight: Any, add: Any) -> Any:
    """`out[to] = weight * widen(x[row])`, or `+=` if `add`, for C-contiguous matrices.

    The compiler's own loop spends longer on checks for overlap than on so short a row.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, _ = geometry(context, out.dtype)
        wide, stored = (
            Vectors(builder, context.get_value_type(a.dtype), a.dtype.bitwidth, lanes)
            for a in (out, x)
        )
        arrays = [context.make_array(a)(context, builder, args[i]) for a, i in ((out, 0), (x, 2))]
        width = builder.extract_value(arrays[1].shape, 1)
        rows = [
            builder.gep(a.data, [builder.mul(i, width)])
            for a, i in zip(arrays, args[1::2], strict=False)
        ]
        factor = wide.splat(args[4])

        def emit(column: Any, mask: Any, adds: bool) -> None:
            target, source = (builder.gep(start, [column]) for start in rows)
            value = _emit_widen(builder, stored.load(source, 0, mask), x.dtype)
            before = wide.load(target, 0, mask) if adds else wide.zero
            wide.store(wide.multiply_add(factor, value, before), target, 0, mask)

        with builder.if_else(args[5]) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    wide.along_row(width, partial(emit, adds=adds))
        return context.get_dummy_value()

    return types.void(out, types.int64, x, types.int64, out.dtype, types.boolean), generate
