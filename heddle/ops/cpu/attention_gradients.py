"""The backward pass of `attend`, for one source type.

The bags are cut into *units* within segments, whose size does not depend on the number of threads.
A task takes a unit at a time, and sums that unit's part of the weights' gradients.
"""

from typing import Any, NamedTuple

import numpy as np

from heddle.ops.cpu.attention_blocks import (
    PIECE,
    Heads,
    by_head,
    entry_dots,
    entry_sums,
    nothing_ahead,
    own_part,
    scoring_rate,
)
from heddle.ops.cpu.attention_simd import QUAD, exponentiate, to_score_gradients
from heddle.ops.cpu.prefetch import ONE
from heddle.ops.cpu.primitives import prefetch_row, share, take_ticket
from heddle.ops.cpu.reduce import AHEAD
from heddle.ops.cpu.rows import address_of, dot, scale_values, values_at
from heddle.ops.cpu.runtime import ParallelKernel, helper
from heddle.ops.cpu.term_blocks import (
    WIDTH,
    block_end,
    destination,
    destination_rows,
    enqueue_destinations,
    enqueue_rows,
    first_entry,
    most_wished,
    multiply,
)

SEGMENT, START, STOP = range(3)  # A unit's columns.


class Outputs(NamedTuple):
    """Addresses. The weights' gradients start as zeros, and have a part for each unit."""

    value: int  # [units, heads, channels, width], which is transposed
    key: int  # [units, heads, channels or 1, width]
    value_bias: int  # [units, heads, channels]
    query_shift: int  # [units, heads, channels]
    shift: int  # [units, heads]
    queries: int  # [bags, heads, channels]
    # What the rows' gradients are made of, for the bags of these units alone; or else 0.
    vectors: int  # [bags, 2 * heads, width]: the gradient of each head's sum, then its probe
    shares: int  # [entries, 2 * heads]: each head's weight, then the gradient of its score
    # These two are read.
    value_transposed: int
    key_transposed: int


@helper
def _add_outers(
    heads: Heads, left: int, right: int, out: int, size: Any, ahead: Any, numbers: int, like: Any
) -> None:
    """`out[h] += left[:, h].T @ right[:, h]`, where `size` is (channels, width, bags)."""
    (d, width, _), (queue, place, end), item = size, ahead, like.itemsize
    amount = (end - place) // heads.count
    for head in range(heads.count):
        a = left + head * d * item, np.int64(1), heads.count * d
        b, c = (right + head * width * item, heads.count * width), out + head * d * width * item
        own = queue, place + head * amount, place + (head + 1) * amount
        multiply(a, b, (c, width, numbers), size, True, None, own, like)


@helper
def _block_gradients(
    term: np.ndarray,
    heads: Heads,
    of: Outputs,
    block: Any,
    state: Any,
    room: Any,
    count: int,
    slope: Any,
) -> None:
    (queries, logs, means, grad), (floats, quads, lists, numbers) = state, room
    (unit, segment, start, stop, first_bag), like, size = block, quads[0], grad.itemsize
    bags, d, width = stop - start, heads.channels, term[WIDTH] + heads.extra
    wide, narrow, in_order = heads.count * width, heads.count * d, address_of(numbers)
    first_quad, total, of_total = quads[0], quads[1], quads[2]
    weights, of_scores = address_of(quads[4]), address_of(quads[4 + PIECE])
    own_queries = destination_rows(term, start, stop, queries, address_of(floats[0]))
    own_grad = destination_rows(term, start, stop, grad, address_of(floats[1]))
    sums, of_probes = address_of(floats[2]), address_of(floats[3])
    of_sums, stride, idle = address_of(floats[4]), wide, nothing_ahead(like)
    if of.vectors:
        of_sums, stride = of.vectors + (start - first_bag) * 2 * wide * size, 2 * wide
    rate, listed = scoring_rate(term, start, stop, count, 2), address_of(lists[0])
    place, shape = rate * 5 * bags, (bags, width, d)
    rows, weight = (own_grad, narrow, d), (of.value_transposed, segment)
    result, ahead = (of_sums, stride, width, in_order), (listed, np.int64(0), place)
    by_head(term, heads, rows, weight, result, shape, False, ahead, like)
    if of.vectors and heads.is_queried:
        rows, result = (own_queries, narrow, d), (of_sums + wide * size, stride, width, in_order)
        by_head(term, heads, rows, (heads.key, segment), result, shape, False, idle, like)

    asked, end = first_entry(term, start) + most_wished(term, size), first_entry(term, stop)
    for bag in range(bags):
        first, last = first_entry(term, start + bag), first_entry(term, start + bag + 1)
        row = destination(term, start + bag)
        for head in range(0, heads.count, QUAD):
            some = min(QUAD, heads.count - head)
            for lane in range(QUAD):
                own = head + min(lane, some - 1)
                first_quad[lane], total[lane], of_total[lane] = -means[row, own], 0, 0
                if heads.value_bias:
                    bias = own_part(term, heads.value_bias, own, segment, d * size)
                    first_quad[lane] += dot(
                        own_grad + (bag * narrow + own * d) * size, bias, d, like
                    )
            vectors = of_sums + (bag * stride + head * width) * size, width, some
            less = address_of(logs) + (row * logs.shape[1] + head) * size
            offset = (bag * wide + head * width) * size
            of_keys = of_probes + offset
            if not heads.is_queried:
                of_keys = of.key + (unit * wide + head * width) * size
            for entry in range(first, max(last, first + 1), PIECE):
                until, adds = min(entry + PIECE, last), entry > first
                span, asking = (entry, until), (place, 0 if head else rate, asked, end)
                place = entry_dots(
                    term,
                    heads,
                    of_scores,
                    address_of(first_quad),
                    vectors,
                    span,
                    lists,
                    asking,
                    like,
                )
                scores, length = (
                    heads.scores + (head * heads.entries + entry * QUAD) * size,
                    until - entry,
                )
                exponentiate(weights, scores, length, less, address_of(total), like)
                to_score_gradients(of_scores, weights, scores, length, address_of(of_total), slope)
                entry_sums(term, heads, (sums + offset, width, some), weights, span, adds, like)
                adds |= not heads.is_queried
                entry_sums(term, heads, (of_keys, width, some), of_scores, span, adds, like)
                for number in range(length if of.shares else 0):
                    at = (entry + number - first_entry(term, first_bag)) * 2 * heads.count + head
                    for lane in range(some):
                        shares = values_at(of.shares, like)
                        shares[at + lane] = quads[4 + number, lane]
                        shares[at + heads.count + lane] = quads[4 + PIECE + number, lane]
            for lane in range(some):
                own = head + lane
                at, part = (bag * narrow + own * d) * size, (unit * narrow + own * d) * size
                vector = own_part(term, heads.query_shift, own, segment, d * size)
                of_query = of.queries + start * narrow * size + at
                scale_values(of_query, vector, d, of_total[lane], False)
                scale_values(of.query_shift + part, own_queries + at, d, of_total[lane], True)
                values_at(of.shift, like)[unit * heads.count + own] += of_total[lane]
                if heads.value_bias:
                    scale_values(of.value_bias + part, own_grad + at, d, total[lane], True)
                if of.vectors and not heads.is_queried:
                    probe = of_sums + (bag * stride + wide + own * width) * size
                    key = own_part(term, heads.key, own, segment, width * size)
                    scale_values(probe, key, width, like.dtype.type(1), False)

    part, shape = unit * narrow * width * size, (d, width, bags)
    ahead = listed, place, max(place, ONE * count)
    _add_outers(heads, own_grad, sums, of.value + part, shape, ahead, in_order, like)
    if heads.is_queried:
        _add_outers(heads, own_queries, of_probes, of.key + part, shape, idle, in_order, like)
        rows, weight = (of_probes, wide, width), (of.key_transposed, segment)
        result = of.queries + start * narrow * size, narrow, d, in_order
        by_head(term, heads, rows, weight, result, (bags, d, width), True, idle, like)


@helper
def _units_gradients(
    term: np.ndarray,
    heads: Heads,
    of: Outputs,
    units: np.ndarray,
    state: Any,
    tickets: np.ndarray,
    room: Any,
    slope: Any,
) -> None:
    queries, grad, queue = state[0], state[3], room[2][0]
    first_bag, size, unit = units[0, START], grad.itemsize, take_ticket(tickets)
    while unit < len(units):
        start, end = units[unit, START], units[unit, STOP]
        stop = block_end(term, start, end, size)
        while start < end:
            after = block_end(term, stop, end, size)
            count = enqueue_destinations(queue, np.int64(0), term, stop, after, queries)
            count = enqueue_destinations(queue, count, term, stop, after, grad)
            count = enqueue_rows(queue, count, term, stop, after, size)
            block = unit, units[unit, SEGMENT], start, stop, first_bag
            _block_gradients(term, heads, of, block, state, room, count, slope)
            start, stop = stop, after
        unit = take_ticket(tickets)


@ParallelKernel
def attention_gradients(
    task: int,
    tasks: int,
    terms: np.ndarray,
    heads: Heads,
    of: Outputs,
    units: np.ndarray,
    queries: np.ndarray,
    logs: np.ndarray,
    means: np.ndarray,
    grad: np.ndarray,
    tickets: np.ndarray,
    floats: np.ndarray,
    quads: np.ndarray,
    lists: np.ndarray,
    numbers: np.ndarray,
    slope: Any,
) -> None:
    room = floats[task], quads[task], (lists[task, 0], lists[task, 1]), numbers
    state = queries, logs, means, grad
    _units_gradients(terms[0], heads, of, units, state, tickets, room, slope)


@helper
def _spread_rows(
    vectors: np.ndarray,
    column: int,
    ptr: np.ndarray,
    index: np.ndarray,
    shares: np.ndarray,
    out: np.ndarray,
    rows: tuple[int, int],
) -> None:
    # Every task reads all entries and keeps those of its own rows: no sort and no atomics.
    for bag in range(len(ptr) - 1):
        for entry in range(ptr[bag] - ptr[0], ptr[bag + 1] - ptr[0]):
            coming = index[min(entry + AHEAD, len(index) - 1)]
            if rows[0] <= coming < rows[1]:
                prefetch_row(out, coming)
            if rows[0] <= index[entry] < rows[1]:
                target = address_of(out[index[entry]])
                for own in range(shares.shape[1]):
                    source = address_of(vectors[bag, own]) + column * out.itemsize
                    scale_values(target, source, out.shape[1], shares[entry, own], True)


@ParallelKernel
def spread_vectors(
    task: int,
    tasks: int,
    vectors: np.ndarray,
    column: int,
    ptr: np.ndarray,
    index: np.ndarray,
    shares: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out[index[e]] += shares[e] @ vectors[bag of e]`, of the columns from `column`."""
    _spread_rows(vectors, column, ptr, index, shares, out, share(len(out), task, tasks))
