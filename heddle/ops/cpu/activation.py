"""Layer norm, ReLU and dropout in one pass over the rows, and their gradient in another.

The kernels get addresses, of contiguous tensors of one dtype. An address of 0 stands for None.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from heddle.ops.cpu.dropout import mask_range
from heddle.ops.cpu.primitives import share
from heddle.ops.cpu.rows import address_of, pointer, values_at, vectors_of
from heddle.ops.cpu.runtime import ParallelKernel, task_count

ROWS_AT_ONCE = 16  # Between the norm and the dropout, they stay in the first-level cache.
# The norm's gradient is summed in pieces of rows, which do not depend on the number of threads.
PIECE_ROWS, MOST_PIECES = 256, 64
NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}


class _Row:
    """Emits loops along some rows of one width."""

    def __init__(self, context: Any, builder: Any, dtype: Any, width: Any) -> None:
        self.ops, self.builder, self.width = vectors_of(context, builder, dtype), builder, width
        self._at: tuple[Any, Any] = None, None

    def load(self, address: Any) -> Any:
        return self.ops.load(self._start(address), 0, self._at[1])

    def store(self, address: Any, value: Any) -> None:
        self.ops.store(value, self._start(address), 0, self._at[1])

    def _start(self, address: Any) -> Any:
        return self.builder.gep(pointer(self.ops, address), [self._at[0]])

    def each(self, emit: Callable[[], None]) -> None:
        def at(column: Any, mask: Any) -> None:
            self._at = column, mask
            emit()

        self.ops.along_row(self.width, at)

    def means(self, count: int, emit: Callable[[], Sequence[Any]]) -> list[Any]:
        """Over the row, of each of the vectors that `emit` returns. Every lane holds the mean."""
        builder, ops, real = self.builder, self.ops, self.ops.type.element
        sums = [cgutils.alloca_once_value(builder, ops.zero) for _ in range(count)]

        def add() -> None:
            for total, value in zip(sums, emit(), strict=True):
                inside = self._at[1]
                value = value if inside is None else builder.select(inside, value, ops.zero)
                builder.store(builder.fadd(builder.load(total), value), total)

        self.each(add)
        kind, name = (
            ir.FunctionType(real, [real, ops.type]),
            f"llvm.vector.reduce.fadd.{ops.suffix}",
        )
        reduce = cgutils.get_or_insert_function(builder.module, kind, name)
        totals = (
            builder.call(reduce, [real(0), builder.load(s)], fastmath=["reassoc"]) for s in sums
        )
        return [
            ops.splat(builder.fdiv(total, builder.sitofp(self.width, real))) for total in totals
        ]

    def standardiser(self, row: Any, eps: Any) -> tuple[Callable[[], Any], Any]:
        """What emits the row with mean 0 and variance 1, and one over its deviation."""
        builder, ops = self.builder, self.ops
        (mean,) = self.means(1, lambda: [self.load(row)])

        def centred() -> Any:
            return builder.fsub(self.load(row), mean)

        (variance,) = self.means(1, lambda: [builder.fmul(centred(), centred())])
        root = ops.call(f"llvm.sqrt.{ops.suffix}", ops.type, builder.fadd(variance, ops.splat(eps)))
        gain = builder.fdiv(ops.splat(ops.type.element(1)), root)
        return lambda: builder.fmul(centred(), gain), gain

    def where_positive(self, gate: Any, value: Any) -> Any:
        """A NaN passes, as it does through torch's ReLU."""
        shut = self.builder.fcmp_ordered("<=", gate, self.ops.zero)
        return self.builder.select(shut, self.ops.zero, value)


@intrinsic
def _normalise(_: Any, addresses: Any, width: Any, eps: Any) -> Any:
    """`out = relu(layer_norm(x))` for one row, from the addresses (out, x, weight, bias)."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        out, x, weight, bias = cgutils.unpack_tuple(builder, args[0])
        row = _Row(context, builder, eps, args[1])
        standard, _ = row.standardiser(x, args[2])

        def write() -> None:
            value = row.ops.multiply_add(standard(), row.load(weight), row.load(bias))
            row.store(out, row.where_positive(value, value))

        row.each(write)
        return context.get_dummy_value()

    return types.void(types.UniTuple(types.int64, 4), types.int64, eps), generate


@intrinsic
def _through_gate(_: Any, addresses: Any, width: Any, scale: Any) -> Any:
    """From the addresses (result, grad, out): `result = scale * grad` where `out` is positive."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result, grad, out = cgutils.unpack_tuple(builder, args[0])
        row = _Row(context, builder, scale, args[1])
        factor = row.ops.splat(args[2])

        def write() -> None:
            scaled = builder.fmul(row.load(grad), factor)
            row.store(result, row.where_positive(row.load(out), scaled))

        row.each(write)
        return context.get_dummy_value()

    return types.void(types.UniTuple(types.int64, 3), types.int64, scale), generate


@intrinsic
def _through_norm(_: Any, addresses: Any, width: Any, eps: Any) -> Any:
    """From the addresses (grad, x, weight, of_weight, of_bias): turn one row's `grad` into that of
    `x`, and add to the last two."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        grad, x, weight, of_weight, of_bias = cgutils.unpack_tuple(builder, args[0])
        row = _Row(context, builder, eps, args[1])
        standard, gain = row.standardiser(x, args[2])

        def weighted() -> Any:
            return builder.fmul(row.load(grad), row.load(weight))

        shift, slope = row.means(2, lambda: [weighted(), builder.fmul(weighted(), standard())])

        def write() -> None:
            given, values = row.load(grad), standard()
            rest = builder.fsub(weighted(), row.ops.multiply_add(values, slope, shift))
            row.store(of_weight, row.ops.multiply_add(given, values, row.load(of_weight)))
            row.store(of_bias, builder.fadd(given, row.load(of_bias)))
            row.store(grad, builder.fmul(rest, gain))

        row.each(write)
        return context.get_dummy_value()

    return types.void(types.UniTuple(types.int64, 5), types.int64, eps), generate


@ParallelKernel
def _activate(
    task: int, tasks: int, addresses: Any, rows: int, eps: float, p: float, key: int, room: Any
) -> None:
    (out, x, weight, bias), width, own = addresses, room.shape[2], address_of(room[task])
    (first, last), size = share(rows, task, tasks), width * room.itemsize
    for start in range(first, last, ROWS_AT_ONCE):
        stop = min(start + ROWS_AT_ONCE, last)
        normed = own - start * size if p else out  # Where row 0 would be.
        for row in range(start, stop):
            at = row * size
            _normalise((normed + at, x + at, weight, bias), width, room.dtype.type(eps))
        if p:  # An array from an address has no length, and so is no gate.
            values = values_at(normed, room)
            mask_range(values, values, p, key, values_at(out, room), (start * width, stop * width))


@ParallelKernel
def _gradients(
    task: int, tasks: int, addresses: Any, parts: np.ndarray, eps: float, p: float, sums: Any
) -> None:
    """`parts` has a column for each part of the output: where it ends, and its gradient."""
    (result, x, weight, out), width, real = addresses, sums.shape[2], sums.dtype.type
    size, part = width * sums.itemsize, 0
    first_piece, last_piece = share(len(sums), task, tasks)
    for piece in range(first_piece, last_piece):
        first, last = share(parts[0, -1], piece, len(sums))
        of_weight = address_of(sums) + 2 * piece * size
        for row in range(first, last):
            while row >= parts[0, part]:
                part += 1
            at, grad = row * size, parts[1, part] + (row - (part and parts[0, part - 1])) * size
            _through_gate((result + at, grad, out + at), width, real(1 / (1 - p)))
            if weight:
                of_norm = result + at, x + at, weight, of_weight, of_weight + size
                _through_norm(of_norm, width, real(eps))


def normalised(x: Tensor, weight: Tensor, bias: Tensor, eps: float, p: float, key: int) -> Tensor:
    """`dropout(relu(layer_norm(x)))`, with the mask of `dropout`."""
    (rows, width), out = x.shape, torch.empty_like(x)
    tasks = task_count(rows * width)
    room = np.empty((tasks, ROWS_AT_ONCE, width), NUMPY_TYPES[x.dtype])
    addresses = out.data_ptr(), x.data_ptr(), weight.data_ptr(), bias.data_ptr()
    _activate(tasks, addresses, rows, eps, float(p), key, room)
    return out


def gradients(
    grads: Sequence[Tensor], out: Tensor, p: float, norm: tuple[Tensor, Tensor, float] | None
) -> tuple[Tensor | None, ...]:
    """Of the input, and of the norm's weight and bias, from those of `out`'s parts in turn.

    `norm` is the input, the weight and eps.
    """
    (rows, width), result = out.shape, torch.empty_like(out)
    ends = list(accumulate(grad.shape[0] for grad in grads))
    parts = np.array([ends, [grad.data_ptr() for grad in grads]], np.int64)
    sums = np.zeros((min(rows // PIECE_ROWS or 1, MOST_PIECES), 2, width), NUMPY_TYPES[out.dtype])
    x, weight, eps = (norm[0].data_ptr(), norm[1].data_ptr(), norm[2]) if norm else (0, 0, 0.0)
    addresses = result.data_ptr(), x, weight, out.data_ptr()
    _gradients(task_count(rows * width), addresses, parts, eps, float(p), sums)
    if not norm:
        return result, None, None
    total = sums[0] if len(sums) == 1 else np.add.reduce(sums)
    return result, torch.from_numpy(total[0]), torch.from_numpy(total[1])
