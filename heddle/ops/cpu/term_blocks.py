"""What both passes of `sum_products` do with a block of bags: list its memory, sum it, multiply it.

A term is a row of an int64 table, with the columns below. An address of 0 stands for None.
"""

from typing import Any, Literal

import numpy as np

from heddle.ops.cpu.prefetch import ONE, enqueue, prefetch_queued, touch
from heddle.ops.cpu.primitives import count_below
from heddle.ops.cpu.rows import (
    address_of,
    int32_at,
    int64_at,
    pair_across,
    pair_along,
    scale_values,
    sum_rows,
    values_at,
)
from heddle.ops.cpu.runtime import helper
from heddle.ops.cpu.tile import TILE_ROWS, multiply_paired_tile, multiply_tile, tile_columns

# Those of `Term`, then: the first destination of a root term; the degrees to divide by; where the
# bags' sums are kept; the bias; and where the gradients of the weight, bags and bias go.
ROWS, WIDTH, WEIGHT, INDEX, BAG_PTR, MEAN, PTR, SEGMENTS, DST, BAGS = range(10)
FIRST, DEGREE, KEPT, BIAS, OF_WEIGHT, OF_BAGS, OF_BIAS = range(10, 17)

BLOCK = 16 * TILE_ROWS  # Bags at a time.
BLOCK_BYTES = 1 << 17  # Of the rows that they sum, so that two blocks fit the second-level cache.
STRIDE, LEAD = 8, 16  # Entries between two rounds of prefetching, and how far ahead a hub's look.

# A term's number, its segment, the block's first and last bag, and the segment's last in range.
Place = tuple[int, int, int, int, int]
# Whether products are in bfloat16. Numba compiles no branch for them where this is None.
Paired = Literal[True] | None


@helper
def segment_start(term: np.ndarray, segment: int) -> int:
    return int64_at(term[PTR])[segment] if term[PTR] else segment * term[BAGS]


@helper
def first_entry(term: np.ndarray, bag: int) -> int:
    return int64_at(term[BAG_PTR])[bag] if term[BAG_PTR] else bag


@helper
def destination(term: np.ndarray, bag: int) -> int:
    return int32_at(term[DST])[bag] if term[DST] else term[FIRST] + bag


@helper
def block_end(term: np.ndarray, start: int, stop: int, size: int) -> int:
    """Where the block from `start` ends. It has whole tiles, as far as `stop` allows.

    `size` is the bytes of a value, or 0 if the bags' rows will not be read.
    """
    stop = min(stop, start + BLOCK)
    if term[BAG_PTR] and size:
        ptr, most = int64_at(term[BAG_PTR]), BLOCK_BYTES // max(64, term[WIDTH] * size)
        if ptr[stop] - ptr[start] > most:
            bags = count_below(ptr, ptr[start] + most, start, stop, True) - start
            stop = min(stop, start + (bags + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS)
    return stop


@helper
def next_in_range(terms: np.ndarray, place: Place, low: int, high: int, size: int) -> Place:
    """Of those whose destinations are in [low, high). After the last, the term is `len(terms)`."""
    number, segment, _, start, end = place
    while start >= end:
        segment += 1
        while number < len(terms) and segment >= terms[number, SEGMENTS]:
            number, segment = number + 1, 0
        if number == len(terms):
            return number, segment, start, start, start
        term = terms[number]
        if term[DST]:
            dst, last = int32_at(term[DST]), segment_start(term, segment + 1)
            start = count_below(dst, low, segment_start(term, segment), last, False)
            end = count_below(dst, high, start, last, False)
        else:
            start, end = max(0, low - term[FIRST]), min(term[BAGS], high - term[FIRST])
    return number, segment, start, block_end(terms[number], start, end, size), end


@helper
def enqueue_entries(
    queue: np.ndarray, count: int, term: np.ndarray, first: int, last: int, size: int
) -> int:
    """Add the rows of some entries to the list."""
    rows, row_size = term[ROWS], term[WIDTH] * size
    if not term[INDEX]:
        return enqueue(queue, count, rows + first * row_size, (last - first) * row_size)
    index = int32_at(term[INDEX])
    for entry in range(first, last):
        touch(rows + index[np.uint64(entry)] * row_size)
    for entry in range(first, last):
        count = enqueue(queue, count, rows + index[np.uint64(entry)] * row_size, row_size)
    return count


@helper
def most_wished(term: np.ndarray, size: int) -> int:
    """Of a block's entries. A hub has more, and `ask_beyond` asks for those as they come near."""
    return 2 * BLOCK_BYTES // max(64, term[WIDTH] * size)


@helper
def ask_beyond(near: np.ndarray, term: np.ndarray, first: int, last: int, size: int) -> None:
    if first < last:
        prefetch_queued(near, 0, ONE * enqueue_entries(near, 0, term, first, last, size))


@helper
def enqueue_rows(
    queue: np.ndarray, count: int, term: np.ndarray, start: int, stop: int, size: int
) -> int:
    """Add the rows of a block's bags."""
    first, most = first_entry(term, start), most_wished(term, size)
    return enqueue_entries(
        queue, count, term, first, min(first_entry(term, stop), first + most), size
    )


@helper
def enqueue_destinations(
    queue: np.ndarray, count: int, term: np.ndarray, start: int, stop: int, table: np.ndarray
) -> int:
    for bag in range(start, stop):
        row = address_of(table) + destination(term, bag) * table.strides[0]
        count = enqueue(queue, count, row, table.strides[0])
    return count


@helper
def degree_share(term: np.ndarray, bag: int, like: np.ndarray) -> Any:
    degree = int64_at(term[DEGREE])[destination(term, bag)]
    return like.dtype.type(1) / like.dtype.type(max(1, degree))


@helper
def sum_bags(
    term: np.ndarray, start: int, stop: int, out: int, near: np.ndarray, like: np.ndarray
) -> int:
    """Write each bag's scaled sum from `out`, and return where the sums are.

    Nothing of the next block is asked for meanwhile. Summing reads the second-level cache at full
    rate, and those reads would wait behind the prefetches.
    """
    width, size = term[WIDTH], like.itemsize
    if not (term[INDEX] or term[DEGREE]):
        return term[ROWS] + start * width * size
    last, end = first_entry(term, start), first_entry(term, stop)
    table, index, is_mean = (term[ROWS], width), term[INDEX], term[MEAN]
    asked, one = last + most_wished(term, size), like.dtype.type(1)
    for bag in range(start, stop):
        first, last = last, first_entry(term, bag + 1)
        scale = like.dtype.type(1 / (last - first)) if is_mean and last > first else one
        target, entry = out + (bag - start) * width * size, first
        while True:  # An empty bag makes one pass, which writes its zeros.
            until = min(last, max(entry + STRIDE, asked - LEAD))
            if until + LEAD > asked:
                ask_beyond(near, term, asked, min(end, until + LEAD), size)
                asked = until + LEAD
            sum_rows(target, table, (index, entry, until), scale, entry > first)
            entry = until
            if entry == last:
                break
        if term[DEGREE]:
            scale_values(target, target, width, degree_share(term, bag, like), False)
    return out


@helper
def destination_rows(term: np.ndarray, start: int, stop: int, table: np.ndarray, out: int) -> int:
    """The address of the rows of a block's destinations, which are copied to `out` if scattered."""
    if not term[DST]:
        return address_of(table) + (term[FIRST] + start) * table.strides[0]
    one, size = table.dtype.type(1), table.strides[0]
    for bag in range(start, stop):
        row = address_of(table) + destination(term, bag) * size
        scale_values(out + (bag - start) * size, row, table.shape[1], one, False)
    return out


@helper
def multiply(
    a: tuple[int, int, int],
    b: tuple[int, int],
    c: tuple[int, int, int],
    size: tuple[int, int, int],
    add: bool,
    paired: Paired,
    ahead: tuple[int, int, int],
    like: np.ndarray,
) -> None:
    """`multiply_tile` for any size. Each matrix is an address and a row stride. Then `a` has its
    column stride, and `c` the address of its int32 row numbers.

    `ahead` is the address of a prefetch list, and the places between which to ask for it.
    """
    (rows, columns, depth), (queue, place, end), zero = size, ahead, np.int64(0)
    left = values_at(a[0], like), zero, a[1], a[2], None, zero
    right = values_at(b[0], like), zero, b[1], np.int64(1), None, zero
    result = values_at(c[0], like), zero, c[1], np.int64(1), int32_at(c[2]), zero
    width = tile_columns(like)
    steps = (rows + TILE_ROWS - 1) // TILE_ROWS * ((columns + width - 1) // width) * depth
    rate = (end - place) // max(1, steps)
    for column in range(0, columns, width):
        for row in range(0, rows, TILE_ROWS):
            tile = min(TILE_ROWS, rows - row), min(width, columns - column), depth
            if paired is not None:
                multiply_paired_tile(
                    left, right, result, (row, column), tile, add, (queue, place, rate)
                )
            else:
                multiply_tile(left, right, result, (row, column), tile, add, (queue, place, rate))
            place += rate * depth


@helper
def paired_width(width: int) -> int:
    """The stride of `paired_left`."""
    return (width + 31) // 32 * 16


@helper
def paired_left(out: int, rows: int, count: int, width: int, like: np.ndarray) -> int:
    """A matrix whose rows are multiplied, in bfloat16."""
    for row in range(count):
        pair_along(out + 4 * row * paired_width(width), rows + 4 * row * width, width, like)
    return out


@helper
def paired_right(out: int, rows: int, count: int, width: int, zeros: np.ndarray) -> int:
    """A matrix whose columns are multiplied, in bfloat16. An odd last row pairs with `zeros`."""
    for row in range(0, count, 2):
        first = rows + 4 * row * width
        second = first + 4 * width if row + 1 < count else address_of(zeros)
        pair_across(out + 2 * row * width, first, second, width, zeros)
    return out
