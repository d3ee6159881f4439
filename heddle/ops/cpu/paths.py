"""Gather, multiply and sum in one walk, and both gradients in another."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from heddle.ops.cpu.edge_stream import next_edges, set_slots, walk_arrays, walk_cost
from heddle.ops.cpu.runtime import ParallelKernel, as_array, helper
from heddle.ops.cpu.vectors import Vectors, geometry
from heddle.ops.path_types import QueryRows, SeenEdges

_I64 = ir.IntType(64)
# Neighbouring edges add to the same row, and each would wait for the last. So several take turns.
STRANDS = 4


@intrinsic
def _add_product(_: Any, c: Any, i: Any, a: Any, j: Any, b: Any, k: Any) -> Any:
    """`c[i] += a[j] * b[k]`, for C-contiguous matrices of one width."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, _ = geometry(context, c.dtype)
        ops = Vectors(builder, context.get_value_type(c.dtype), c.dtype.bitwidth, lanes)
        arrays = [context.make_array(c)(context, builder, array) for array in args[::2]]
        width = builder.extract_value(arrays[0].shape, 1)
        rows = [
            builder.gep(array.data, [builder.mul(row, width)])
            for array, row in zip(arrays, args[1::2], strict=True)
        ]

        def emit(column: Any, mask: Any) -> None:
            places = [builder.gep(row, [column]) for row in rows]
            total, left, right = (ops.load(place, 0, mask) for place in places)
            ops.store(ops.multiply_add(left, right, total), places[0], 0, mask)

        whole = builder.and_(width, _I64(-lanes))
        with cgutils.for_range_slice(builder, _I64(0), whole, _I64(lanes)) as (at, _):
            emit(at, None)
        with builder.if_then(builder.icmp_signed("<", whole, width), likely=False):
            emit(whole, ops.first_lanes(builder.sub(width, whole)))
        return context.get_dummy_value()

    return types.void(c, types.int64, a, types.int64, b, types.int64), generate


@helper
def _walk_query(
    query: int,
    incoming: Any,
    outgoing: Any,
    sources: Any,
    targets: Any,
    until: float,
    slots: np.ndarray,
    chunk: np.ndarray,
    tables: Any,
    backward: bool,
) -> None:
    states, vectors, sums, state_grads, vector_grads = tables
    pulls = walk_cost(incoming, targets, query) <= walk_cost(outgoing, sources, query)
    side, walked, others = (incoming, targets, sources) if pulls else (outgoing, sources, targets)
    first = query * (len(vectors) // (len(walked[0]) - 1))
    set_slots(slots, others, query, True)
    cursor, end = (walked[0][query], 0, 0), walked[0][query + 1]
    while cursor[0] < end:
        count, cursor = next_edges(side, walked[1], end, until, slots, 1, cursor, chunk)
        stride = (count + STRANDS - 1) // STRANDS
        for turn in range(stride):
            for strand in range(STRANDS):
                at = np.uint64(turn + strand * stride)
                if at < count:
                    row, edge = np.int64(chunk[0, at]), chunk[1, at]
                    other, vector = np.int64(slots[side[1][edge]]) - 1, first + side[2][edge]
                    source, target = (other, row) if pulls else (row, other)
                    if backward:
                        _add_product(state_grads, source, sums, target, vectors, vector)
                        _add_product(vector_grads, vector, sums, target, states, source)
                    else:
                        _add_product(sums, target, states, source, vectors, vector)
    set_slots(slots, others, query, False)


@ParallelKernel
def _walk(
    task: int,
    tasks: int,
    incoming: Any,
    outgoing: Any,
    until: np.ndarray,
    sources: Any,
    targets: Any,
    slots: np.ndarray,
    chunks: np.ndarray,
    tables: Any,
    backward: bool,
) -> None:
    for query in range(task, len(until), tasks):
        slot, chunk, at = slots[task], chunks[task], until[query]
        _walk_query(query, incoming, outgoing, sources, targets, at, slot, chunk, tables, backward)


def _run(
    tables: list[Tensor], edges: SeenEdges, sources: QueryRows, targets: QueryRows, backward: bool
) -> None:
    arrays = tuple(as_array(table.flatten(0, -2)) for table in tables)
    walk = walk_arrays(edges, sources, targets)
    _walk(len(walk[-1]), *walk, arrays, backward)


def path_sums(
    states: Tensor, vectors: Tensor, edges: SeenEdges, sources: QueryRows, targets: QueryRows
) -> Tensor:
    sums = states.new_zeros(len(targets), states.shape[1])
    _run([states, vectors, sums, sums, sums], edges, sources, targets, False)
    return sums


def path_gradients(
    grad: Tensor,
    states: Tensor,
    vectors: Tensor,
    edges: SeenEdges,
    sources: QueryRows,
    targets: QueryRows,
) -> tuple[Tensor, Tensor]:
    grads = states.new_zeros(states.shape), vectors.new_zeros(vectors.shape)
    _run([states, vectors, grad, *grads], edges, sources, targets, True)
    return grads
