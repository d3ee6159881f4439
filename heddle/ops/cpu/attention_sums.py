"""The forward pass of `attend`, for one source type.

Each destination has the largest score that it has met, and under that its weights' total and its
messages' sum. A bag with a larger score scales both down, so one softmax spans all types. A task
takes a range of destinations at a time, so the number of threads changes no bit.
"""

from typing import Any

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
from heddle.ops.cpu.attention_simd import QUAD, activate, exponentiate
from heddle.ops.cpu.prefetch import ONE
from heddle.ops.cpu.primitives import share, take_ticket
from heddle.ops.cpu.rows import address_of, dot, scale_values, values_at
from heddle.ops.cpu.runtime import ParallelKernel, helper
from heddle.ops.cpu.term_blocks import (
    DST,
    SEGMENTS,
    WIDTH,
    Place,
    ask_beyond,
    destination,
    destination_rows,
    enqueue_destinations,
    enqueue_rows,
    first_entry,
    most_wished,
    next_in_range,
)


@helper
def _attend_block(
    term: np.ndarray, heads: Heads, block: Place, state: Any, room: Any, count: int, slope: Any
) -> None:
    (queries, largest, totals, out), (floats, quads, lists, numbers) = state, room
    (_, segment, start, stop, _), like, size = block, quads[0], out.itemsize
    bags, d, width = stop - start, heads.channels, term[WIDTH] + heads.extra
    probes, sums, wide = address_of(floats[1]), address_of(floats[2]), heads.count * width
    shift, most, scale, total = quads[0], quads[1], quads[2], quads[3]
    weights, none = address_of(quads[4]), np.int64(0)
    own_queries = destination_rows(term, start, stop, queries, address_of(floats[0]))
    keys = own_part(term, heads.key, 0, segment, width * size), none, term[SEGMENTS] * width
    if heads.is_queried:
        keys, rows = (probes, wide, width), (own_queries, heads.count * d, d)
        result, shape = (probes, wide, width, address_of(numbers)), (bags, width, d)
        weight = heads.key, segment
        by_head(term, heads, rows, weight, result, shape, False, nothing_ahead(like), like)
    place, rate = none, scoring_rate(term, start, stop, count, 1)
    asked, end = first_entry(term, start) + most_wished(term, size), first_entry(term, stop)
    for bag in range(bags):
        first, last = first_entry(term, start + bag), first_entry(term, start + bag + 1)
        row = destination(term, start + bag)
        for head in range(0, heads.count, QUAD):
            some = min(QUAD, heads.count - head)
            for lane in range(QUAD):
                own = head + min(lane, some - 1)
                query = own_queries + (bag * heads.count + own) * d * size
                vector = own_part(term, heads.query_shift, own, segment, d * size)
                shift[lane], most[lane] = dot(query, vector, d, like), largest[row, head + lane]
                if heads.shift:
                    shift[lane] += values_at(heads.shift, like)[own * term[SEGMENTS] + segment]
            scores = heads.scores + (head * heads.entries + first * QUAD) * size
            vectors = keys[0] + (bag * keys[1] + head * keys[2]) * size, keys[2], some
            asking, span = (place, 0 if head else rate, asked, end), (first, last)
            place = entry_dots(
                term, heads, scores, address_of(shift), vectors, span, lists, asking, like
            )
            activate(scores, last - first, address_of(most), slope)
            before, less = (
                address_of(largest) + (row * largest.shape[1] + head) * size,
                address_of(most),
            )
            exponentiate(address_of(scale), before, 1, less, address_of(shift), like)

            result3, whole = (
                (sums + (bag * wide + head * width) * size, width, some),
                address_of(total),
            )
            for entry in range(first, max(last, first + 1), PIECE):
                until, adds = min(entry + PIECE, last), entry > first
                if last - first > most_wished(term, size):  # They may have left the cache again.
                    ask_beyond(lists[1], term, until, min(until + PIECE, last), size)
                shift[0] = shift[1] = shift[2] = shift[3] = 0
                own_scores = scores + (entry - first) * QUAD * size
                exponentiate(weights, own_scores, until - entry, less, address_of(shift), like)
                scale_values(whole, address_of(shift), QUAD, like.dtype.type(1), adds)
                entry_sums(term, heads, result3, weights, (entry, until), adds, like)
            for lane in range(QUAD):
                largest[row, head + lane] = most[lane]
                totals[row, head + lane] = totals[row, head + lane] * scale[lane] + total[lane]
            for lane in range(some):
                target = address_of(out) + (row * heads.count + head + lane) * d * size
                scale_values(target, target, d, scale[lane], False)
                if heads.value_bias:
                    bias = own_part(term, heads.value_bias, head + lane, segment, d * size)
                    scale_values(target, bias, d, total[lane], True)
    result = address_of(out), heads.count * d, d, term[DST] + 4 * start
    ahead, weight = (address_of(lists[0]), place, ONE * count), (heads.value, segment)
    by_head(term, heads, (sums, wide, width), weight, result, (bags, d, width), True, ahead, like)


@helper
def _attend_ranges(
    terms: np.ndarray,
    heads: Heads,
    state: Any,
    ranges: int,
    tickets: np.ndarray,
    room: Any,
    slope: Any,
) -> None:
    term, queries, out, queue = terms[0], state[0], state[3], room[2][0]
    none, size, ticket = np.int64(0), out.itemsize, take_ticket(tickets)
    while ticket < ranges:
        low, high = share(len(out), ticket, ranges)
        coming = next_in_range(terms, (none, none - 1, none, none, none), low, high, size)
        while coming[0] == 0:
            block, coming = coming, next_in_range(terms, coming, low, high, size)
            count = enqueue_destinations(queue, none, term, coming[2], coming[3], queries)
            count = enqueue_destinations(queue, count, term, coming[2], coming[3], out)
            count = enqueue_rows(queue, count, term, coming[2], coming[3], size)
            _attend_block(term, heads, block, state, room, count, slope)
        ticket = take_ticket(tickets)


@ParallelKernel
def attend_term(
    task: int,
    tasks: int,
    terms: np.ndarray,
    heads: Heads,
    queries: np.ndarray,
    largest: np.ndarray,
    totals: np.ndarray,
    out: np.ndarray,
    ranges: int,
    tickets: np.ndarray,
    floats: np.ndarray,
    quads: np.ndarray,
    lists: np.ndarray,
    numbers: np.ndarray,
    slope: Any,
) -> None:
    room = floats[task], quads[task], (lists[task, 0], lists[task, 1]), numbers
    _attend_ranges(terms, heads, (queries, largest, totals, out), ranges, tickets, room, slope)
