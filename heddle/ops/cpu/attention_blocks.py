"""What both passes of `attend` do with a block of bags, whose term is as in `term_blocks`."""

from typing import Any, NamedTuple

import numpy as np

from heddle.ops.cpu.attention_simd import QUAD, add_dots, pool
from heddle.ops.cpu.prefetch import ONE, prefetch_queued
from heddle.ops.cpu.rows import address_of
from heddle.ops.cpu.runtime import helper
from heddle.ops.cpu.term_blocks import (
    INDEX,
    LEAD,
    ROWS,
    SEGMENTS,
    STRIDE,
    WIDTH,
    ask_beyond,
    first_entry,
    multiply,
)

PIECE = 64  # Entries summed at a time. A hub is then a sum of sums, which loses less to rounding.


class Heads(NamedTuple):
    """Sizes, and the addresses of an `Attending`'s tensors, where 0 stands for None."""

    count: int  # type: ignore[assignment]
    channels: int  # Of one head's query and message.
    extra: int  # The width of `edge_attr`.
    entries: int
    is_queried: int  # Whether `key` has a row for each channel of the query.
    edge_attr: int
    key: int
    value: int
    value_bias: int
    query_shift: int
    shift: int
    scores: int  # [quads of heads, entries, 4], after the ReLU


@helper
def own_part(term: np.ndarray, address: int, head: int, segment: int, size: int) -> int:
    """In a tensor of `[heads, segments, size bytes]`."""
    return address + (head * term[SEGMENTS] + segment) * size


@helper
def by_head(
    term: np.ndarray,
    heads: Heads,
    rows: tuple[int, int, int],
    weights: tuple[int, int],
    out: tuple[int, int, int, int],
    size: tuple[int, int, int],
    add: bool,
    ahead: tuple[int, int, int],
    like: np.ndarray,
) -> None:
    """A product for each head, as `multiply` takes them.

    `rows` and `out` are an address, a row stride and a stride between heads, and `out` then has its
    row numbers. `weights` is the address of `[heads, segments, depth, columns]`, and the segment.
    """
    (_, columns, depth), (queue, place, end), item = size, ahead, like.itemsize
    amount = (end - place) // heads.count
    for head in range(heads.count):
        a = rows[0] + head * rows[2] * item, rows[1], np.int64(1)
        b = own_part(term, weights[0], head, weights[1], depth * columns * item), columns
        c = out[0] + head * out[2] * item, out[1], out[3]
        own = queue, place + head * amount, place + (head + 1) * amount
        multiply(a, b, c, size, add, None, own, like)


@helper
def scoring_rate(term: np.ndarray, start: int, stop: int, count: int, products: int) -> int:
    """How much of a list of `count` to ask for at each entry, so that memory is never idle.

    Each of a bag's `products` takes about as long as the work on five entries.
    """
    entries = first_entry(term, stop) - first_entry(term, start)
    return ONE * count // max(1, entries + 5 * products * (stop - start))


@helper
def entry_dots(
    term: np.ndarray,
    heads: Heads,
    out: int,
    first: int,
    vectors: tuple[int, int, int],
    span: tuple[int, int],
    lists: Any,
    asking: tuple[int, int, int, int],
    like: np.ndarray,
) -> int:
    """`add_dots` from the quad `first`, over the rows and edge inputs of a span of entries.

    `asking` is a place in the prefetch list, the rate for each entry, and the entries that were
    not on the last list. Returns the place reached.
    """
    (queue, near), (place, rate, asked, end) = lists, asking
    k, size, none = term[WIDTH], like.itemsize, np.int64(0)
    for entry in range(span[0], span[1], STRIDE):
        until, own = min(entry + STRIDE, span[1]), out + (entry - span[0]) * QUAD * size
        place = prefetch_queued(queue, place, rate * (until - entry))
        ask_beyond(near, term, max(asked, entry + LEAD), min(end, until + LEAD), size)
        add_dots(own, (first, none), (term[ROWS], k), (term[INDEX], entry, until), vectors, like)
        if heads.extra:
            rest, table = (
                (vectors[0] + k * size, vectors[1], vectors[2]),
                (heads.edge_attr, heads.extra),
            )
            add_dots(own, (own, none + QUAD), table, (none, entry, until), rest, like)
    return place


@helper
def entry_sums(
    term: np.ndarray,
    heads: Heads,
    out: tuple[int, int, int],
    weights: int,
    span: tuple[int, int],
    add: bool,
    like: np.ndarray,
) -> None:
    """`pool` over the rows and edge inputs of a span of entries."""
    k, (first, last) = term[WIDTH], span
    pool(out, weights, (term[ROWS], k), (term[INDEX], first, last), add, like)
    if heads.extra:
        rest, table = (out[0] + k * like.itemsize, out[1], out[2]), (heads.edge_attr, heads.extra)
        pool(rest, weights, table, (np.int64(0), first, last), add, like)


@helper
def nothing_ahead(like: np.ndarray) -> tuple[Any, ...]:
    return address_of(like), np.int64(0), np.int64(0)
