"""A list of the memory that the next block of work will read.

A kernel prefetches the list little by little while it computes on this block. Asking for all of it
at once would stall, since a core can wait for only some dozens of lines.

An entry is the address of a cache line, and in its low bits the number of lines from there, up to
four. A place in the list is counted in `ONE`s, so that a step can move by part of an entry.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from heddle.ops.cpu.primitives import emit_prefetch
from heddle.ops.cpu.runtime import helper

ONE = 1 << 16
QUEUE_LENGTH = 2048  # Half a megabyte at most, which a second-level cache can hold.
_I64 = ir.IntType(64)


def _emit_entry(builder: Any, entry: Any) -> None:
    """Always four prefetches, spread over the entry's lines."""
    step = builder.shl(builder.and_(entry, _I64(7)), _I64(4))
    for number in range(4):
        address = builder.add(entry, builder.mul(step, _I64(number)))
        emit_prefetch(builder, builder.inttoptr(address, _I64.as_pointer()), level=2)


def emit_prefetch_step(builder: Any, address: Any, place: Any, rate: Any) -> Callable[[Any], None]:
    """Returns what emits a step of a loop, which moves by `rate` from `place` in the list."""
    entries = builder.inttoptr(address, _I64.as_pointer())
    due = cgutils.alloca_once_value(builder, place)
    done = cgutils.alloca_once_value(builder, builder.ashr(place, _I64(16)))

    def emit(_: Any) -> None:
        builder.store(builder.add(builder.load(due), rate), due)
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        at = builder.load(done)
        is_due = builder.icmp_signed("<", at, builder.ashr(builder.load(due), _I64(16)))
        builder.cbranch(is_due, body, after)
        builder.position_at_end(body)
        _emit_entry(builder, builder.load(builder.gep(entries, [at])))
        builder.store(builder.add(at, _I64(1)), done)
        builder.branch(test)
        builder.position_at_end(after)

    return emit


@intrinsic
def prefetch_queued(_: Any, queue: Any, place: Any, amount: Any) -> Any:
    """Prefetch `amount` of the list from `place`, and return the place after that."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(queue)(context, builder, args[0]).data
        emit_prefetch_step(builder, builder.ptrtoint(data, _I64), args[1], args[2])(None)
        return builder.add(args[1], args[2])

    return types.int64(queue, types.int64, types.int64), generate


@helper
def enqueue(queue: np.ndarray, count: int, address: int, size: int) -> int:
    """Add `size` bytes to a list of `count` entries, as far as they fit. Returns the new count."""
    line, stop = address >> 6, (address + size + 63) >> 6
    while line < stop and count < QUEUE_LENGTH:
        queue[np.uint64(count)] = (line << 6) | min(4, stop - line)
        line, count = line + 4, count + 1
    return count


@intrinsic
def touch(_: Any, address: Any) -> Any:
    """Prefetch one line, and so have its address translated.

    A translation that is not cached stalls the arithmetic around it. Several that are asked for
    together overlap, so each scattered row is touched as it is put on the list.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, builder.inttoptr(args[0], _I64.as_pointer()), level=2)
        return context.get_dummy_value()

    return types.void(types.int64), generate
