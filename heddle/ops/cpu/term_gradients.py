"""The backward pass of `sum_products`.

Each segment's bags are cut into *units*, whose size does not depend on the number of threads. A
task takes a unit at a time, and sums its part of the weight's gradient. The parts are then added in
order.
"""

from typing import Any

import numpy as np

from heddle.ops.cpu.prefetch import ONE, enqueue
from heddle.ops.cpu.primitives import take_ticket
from heddle.ops.cpu.rows import address_of, matrix_at, scale_values, sum_rows
from heddle.ops.cpu.runtime import Kernel, ParallelKernel, helper
from heddle.ops.cpu.sparse_rows import add_sparse_product
from heddle.ops.cpu.term_blocks import (
    DEGREE,
    KEPT,
    OF_BAGS,
    OF_BIAS,
    OF_WEIGHT,
    SEGMENTS,
    WEIGHT,
    WIDTH,
    Paired,
    block_end,
    degree_share,
    destination_rows,
    enqueue_destinations,
    enqueue_rows,
    multiply,
    paired_left,
    paired_right,
    paired_width,
    segment_start,
    sum_bags,
)
from heddle.ops.cpu.transpose import transpose

# A unit's columns. The last is where its part of the weight's gradient goes.
TERM, SEGMENT, START, STOP, PART = range(5)
# Skipping the gradient's zeros pays for rows so wide, in a unit of so many bags.
SPARSE_WIDTH, SPARSE_BAGS = 64, 32


@Kernel
def plan_units(terms: np.ndarray, length: int, units: np.ndarray, parts: np.ndarray, m: int) -> int:
    """A segment's first unit writes the gradient itself. An empty segment has one too."""
    count = spare = 0
    for number in range(len(terms)):
        term = terms[number]
        for segment in range(term[SEGMENTS]):
            start, stop = segment_start(term, segment), segment_start(term, segment + 1)
            for first in range(start, max(stop, start + 1), length):
                unit = units[count]
                unit[TERM], unit[SEGMENT] = number, segment
                unit[START], unit[STOP] = first, min(first + length, stop)
                unit[PART] = term[OF_WEIGHT] + segment * term[WIDTH] * m * parts.itemsize
                if first > start:
                    unit[PART], spare = address_of(parts[spare]), spare + 1
                count += 1
    return count


@helper
def _next_block(
    terms: np.ndarray, units: np.ndarray, tickets: np.ndarray, unit: int, start: int, size: int
) -> tuple[int, int, int]:
    """A unit, and its block from `start` or else the first of a unit that no task has taken."""
    if unit < 0 or start >= units[unit, STOP]:
        unit = take_ticket(tickets)
        if unit >= len(units):
            return unit, start, start
        start = units[unit, START]
    term, stop = terms[units[unit, TERM]], units[unit, STOP]
    return unit, start, block_end(term, start, stop, 0 if term[KEPT] else size)


@helper
def _enqueue_block(queue: np.ndarray, term: np.ndarray, start: int, stop: int, grad: Any) -> int:
    size, count = grad.itemsize, np.int64(0)
    row_size = term[WIDTH] * size
    count = enqueue_destinations(queue, count, term, start, stop, grad)
    if term[OF_BAGS]:
        count = enqueue(queue, count, term[OF_BAGS] + start * row_size, (stop - start) * row_size)
    if term[KEPT]:
        return enqueue(queue, count, term[KEPT] + start * row_size, (stop - start) * row_size)
    return enqueue_rows(queue, count, term, start, stop, size)


@helper
def _units_gradients(
    terms: np.ndarray,
    units: np.ndarray,
    grad: np.ndarray,
    of_bias: np.ndarray,
    tickets: np.ndarray,
    room: Any,
    paired: Paired,
    sparse: bool,
) -> None:
    floats, lists, numbers, zeros = room
    m, size, queue, in_order = grad.shape[1], grad.itemsize, lists[0], address_of(numbers)
    sums, left, right = address_of(floats[0]), address_of(floats[1]), address_of(floats[2])
    packed, transposed = address_of(floats[3]), address_of(floats[4])
    flipped = address_of(floats[5])  # The transpose of a unit's part, where that skips zeros.
    none, one, unscaled = np.int64(0), np.int64(1), grad.dtype.type(1)
    coming = _next_block(terms, units, tickets, none - 1, none, size)
    while coming[0] < len(units):
        (number, start, stop), count = coming, none
        coming = _next_block(terms, units, tickets, number, stop, size)
        if coming[0] < len(units):
            count = _enqueue_block(queue, terms[units[coming[0], TERM]], coming[1], coming[2], grad)
        unit, bags = units[number], stop - start
        term, adds = terms[unit[TERM]], start > unit[START]
        k = term[WIDTH]
        if term[OF_BAGS] and bags and not adds:
            weight = term[WEIGHT] + unit[SEGMENT] * k * m * size
            target = transposed if paired is None else right
            transpose(matrix_at(target, m, k, zeros), matrix_at(weight, k, m, zeros))
            if paired is not None:
                paired_right(transposed, right, m, k, zeros)
        rows = term[KEPT] + start * k * size
        if not term[KEPT]:
            rows = sum_bags(term, start, stop, sums, lists[1], zeros)
        grads = destination_rows(term, start, stop, grad, packed)
        if term[OF_BIAS]:
            sum_rows(address_of(of_bias[number]), (grads, m), (none, none, bags), unscaled, adds)

        end = ONE * count
        middle = end // 2 if term[OF_BAGS] else end
        ahead = address_of(queue), none, middle
        if sparse and k >= SPARSE_WIDTH and unit[STOP] - unit[START] >= SPARSE_BAGS:
            add_sparse_product(flipped, (grads, m), (rows, k), bags, adds, left, ahead, zeros)
            if stop == unit[STOP]:
                transpose(matrix_at(unit[PART], k, m, zeros), matrix_at(flipped, m, k, zeros))
        else:
            a, b, depth = (rows, one, k), (grads, m), bags
            if paired is not None:
                a, depth = (paired_right(left, rows, bags, k, zeros), one, k), (bags + 1) // 2
                b = paired_right(right, grads, bags, m, zeros), m
            multiply(a, b, (unit[PART], m, in_order), (k, m, depth), adds, paired, ahead, zeros)
        if not term[OF_BAGS]:
            continue

        a, depth, target = (grads, m, one), m, term[OF_BAGS] + start * k * size
        if paired is not None:
            a, depth = (
                (paired_left(left, grads, bags, m, zeros), paired_width(m), one),
                (m + 1) // 2,
            )
        ahead, c = (address_of(queue), middle, end), (target, k, in_order)
        multiply(a, (transposed, k), c, (bags, k, depth), False, paired, ahead, zeros)
        for bag in range(bags if term[DEGREE] else 0):
            scale = degree_share(term, start + bag, zeros)
            scale_values(target + bag * k * size, target + bag * k * size, k, scale, False)


@Kernel
def add_parts(terms: np.ndarray, units: np.ndarray, of_bias: np.ndarray) -> None:
    m, one = of_bias.shape[1], of_bias.dtype.type(1)
    for number in range(len(units)):
        unit, term = units[number], terms[units[number, TERM]]
        values, adds = term[WIDTH] * m, unit[START] > segment_start(term, unit[SEGMENT])
        if adds:
            whole = term[OF_WEIGHT] + unit[SEGMENT] * values * of_bias.itemsize
            scale_values(whole, unit[PART], values, one, True)
        if term[OF_BIAS]:
            scale_values(term[OF_BIAS], address_of(of_bias[number]), m, one, adds)


@ParallelKernel
def term_gradients(
    task: int,
    tasks: int,
    terms: np.ndarray,
    grad: np.ndarray,
    units: np.ndarray,
    of_bias: np.ndarray,
    tickets: np.ndarray,
    floats: np.ndarray,
    lists: np.ndarray,
    numbers: np.ndarray,
    zeros: np.ndarray,
    paired: Paired,
    sparse: bool,
) -> None:
    room = floats[task], lists[task], numbers, zeros
    _units_gradients(terms, units, grad, of_bias, tickets, room, paired, sparse)
