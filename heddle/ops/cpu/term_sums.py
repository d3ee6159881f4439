"""The forward pass of `sum_products`.

A task takes a range of the output at a time, and adds every term's bags to it in order. So the
number of threads changes no bit. While it multiplies one block of bags, it prefetches the next.
"""

from typing import Any

import numpy as np

from heddle.ops.cpu.prefetch import ONE, enqueue, prefetch_queued
from heddle.ops.cpu.primitives import share, take_ticket
from heddle.ops.cpu.rows import address_of, scale_values
from heddle.ops.cpu.runtime import ParallelKernel, helper
from heddle.ops.cpu.term_blocks import (
    BAGS,
    BIAS,
    DST,
    FIRST,
    KEPT,
    WEIGHT,
    WIDTH,
    Paired,
    destination,
    enqueue_rows,
    multiply,
    next_in_range,
    paired_left,
    paired_right,
    paired_width,
    sum_bags,
)


@helper
def _start_rows(terms: np.ndarray, out: np.ndarray, low: int, high: int, zeros: Any) -> None:
    """Each row's bias, or zeros."""
    m, one = out.shape[1], out.dtype.type(1)
    for term in terms:
        if term[BIAS]:
            for row in range(max(low, term[FIRST]), min(high, term[FIRST] + term[BAGS])):
                scale_values(address_of(out[row]), term[BIAS], m, one, False)
                low = row + 1
    for row in range(low, high):
        scale_values(address_of(out[row]), address_of(zeros), m, one, False)


@helper
def _add_range(
    terms: np.ndarray, out: np.ndarray, span: tuple[int, int], room: Any, paired: Paired
) -> None:
    floats, lists, numbers, zeros = room
    (low, high), m, size, queue = span, out.shape[1], out.itemsize, lists[0]
    sums, left, right = address_of(floats[0]), address_of(floats[1]), address_of(floats[2])
    _start_rows(terms, out, low, high, zeros)
    none, in_pairs = np.int64(0), np.int64(0)  # The weight that `right` holds.
    coming = next_in_range(terms, (none, none - 1, none, none, none), low, high, size)
    while coming[0] < len(terms):
        (number, segment, start, stop, _), count = coming, np.int64(0)
        coming = next_in_range(terms, coming, low, high, size)
        if coming[0] < len(terms):
            term, first, last = terms[coming[0]], coming[2], coming[3]
            count, row_size = (
                enqueue_rows(queue, count, term, first, last, size),
                term[WIDTH] * size,
            )
            if term[KEPT]:
                count = enqueue(
                    queue, count, term[KEPT] + first * row_size, (last - first) * row_size
                )
        term, bags = terms[number], stop - start
        k = term[WIDTH]
        target = term[KEPT] + start * k * size if term[KEPT] else sums
        rows = sum_bags(term, start, stop, target, lists[1], zeros)
        if not term[WEIGHT]:
            for bag in range(bags):
                row = address_of(out) + destination(term, start + bag) * m * size
                scale_values(row, rows + bag * m * size, m, out.dtype.type(1), True)
            prefetch_queued(queue, none, ONE * count)
            continue
        weight, stride, depth = term[WEIGHT] + segment * k * m * size, k, k
        if paired is not None:
            if in_pairs != weight:
                paired_right(right, weight, k, m, zeros)
            in_pairs, weight, stride, depth = weight, right, paired_width(k), (k + 1) // 2
            rows = paired_left(left, rows, bags, k, zeros)
        result = address_of(out), m, term[DST] + 4 * start
        if not term[DST]:
            result = address_of(out[term[FIRST] + start]), m, address_of(numbers)
        ahead, a = (address_of(queue), none, ONE * count), (rows, stride, none + 1)
        multiply(a, (weight, m), result, (bags, m, depth), True, paired, ahead, zeros)


@helper
def _add_ranges(
    terms: np.ndarray, out: np.ndarray, ranges: int, tickets: np.ndarray, room: Any, paired: Paired
) -> None:
    ticket = take_ticket(tickets)
    while ticket < ranges:
        _add_range(terms, out, share(len(out), ticket, ranges), room, paired)
        ticket = take_ticket(tickets)


@ParallelKernel
def add_terms(
    task: int,
    tasks: int,
    terms: np.ndarray,
    out: np.ndarray,
    ranges: int,
    tickets: np.ndarray,
    floats: np.ndarray,
    lists: np.ndarray,
    numbers: np.ndarray,
    zeros: np.ndarray,
    paired: Paired,
) -> None:
    _add_ranges(terms, out, ranges, tickets, (floats[task], lists[task], numbers, zeros), paired)
