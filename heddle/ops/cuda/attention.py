"""Attention within bags, in float32. `heddle.ops.reference` says what each function returns.

One program takes one head of one bag. It passes over the bag's rows for their scores, and again for
their sum. A barrier lies between the passes, since a thread reads scores that others have stored.
The forward pass shares out long bags, which inference meets, as `parts` says. The backward pass
does not, since it meets only sampled bags.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from heddle.ops.cuda import parts
from heddle.ops.cuda.launch import bounds, launch
from heddle.ops.cuda.parts import arrives_last, own_part, room_for_parts, slot_of
from heddle.ops.cuda.reduce import COLUMNS, ENTRIES, spread


@triton.jit
def _rows(source: tl.tuple, entry: tl.tensor, used: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`[entries, columns]` of the entries' rows of `x`, joined with theirs of `edge_attr`."""
    x, edge_attr, index, rows, k, width = source
    row, column = tl.load(index + entry, used, 0).to(tl.int64)[:, None], column[None, :]
    in_x = used[:, None] & (row >= 0) & (row < rows) & (column < k)
    in_attr = used[:, None] & (column >= k) & (column < width)
    attr = tl.load(edge_attr + entry[:, None] * (width - k) + column - k, in_attr, 0.0)
    return attr + tl.load(x + row * k + column, in_x, 0.0)


@triton.jit
def _dots(
    source: tl.tuple, entry: tl.tensor, used: tl.tensor, vector: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    dots, width = tl.zeros(entry.shape, tl.float32), source[5]
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS).to(tl.int64)
        values = tl.load(vector + column, column < width, 0.0)
        dots += tl.sum(_rows(source, entry, used, column) * values[None, :], 1)
    return dots


@triton.jit
def _pool(
    source: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    weights: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Stores the sum of the entries' rows, each times `weights[entry * stride]`."""
    width = source[5]
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS).to(tl.int64)
        total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
        for first in range(start, stop, ENTRIES):
            entry = first + tl.arange(0, ENTRIES).to(tl.int64)
            weight = tl.load(weights + entry * stride, entry < stop, 0.0)
            total += weight[:, None] * _rows(source, entry, entry < stop, column)
        tl.store(out + column, tl.sum(total, 0), column < width)


@triton.jit
def _join_parts(
    slots: tl.tensor,
    stride: tl.tensor,
    window: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A slot has a part's weighted sum, its largest score, and its total of powers below that.
    Stores the bag's weighted sum, and returns its largest score and its total."""
    lane = tl.arange(0, ENTRIES).to(tl.int64)
    largest, total = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, count, ENTRIES):
        slot, used = slots + slot_of(window, first + lane) * stride, first + lane < count
        maxima = tl.load(slot + width, used, float("-inf"), cache_modifier=".cg")
        totals = tl.load(slot + width + 1, used, 0.0, cache_modifier=".cg")
        larger = tl.maximum(largest, tl.max(maxima, 0))
        total = total * tl.exp(largest - larger) + tl.sum(totals * tl.exp(maxima - larger), 0)
        largest = larger
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS).to(tl.int64)
        sums = tl.zeros((ENTRIES, COLUMNS), tl.float32)
        for first in range(0, count, ENTRIES):
            slot, used = slots + slot_of(window, first + lane) * stride, first + lane < count
            maxima = tl.load(slot + width, used, float("-inf"), cache_modifier=".cg")
            totals = tl.load(slot + width + 1, used, 0.0, cache_modifier=".cg")
            filled = used[:, None] & (column < width)[None, :]
            rows = tl.load(slot[:, None] + column[None, :], filled, 0.0, cache_modifier=".cg")
            sums += (totals * tl.exp(maxima - largest) / total)[:, None] * rows
        tl.store(out + column, tl.sum(sums, 0), column < width)
    return largest, total


@triton.jit
def _store_weights(
    weights: tl.tensor,
    scores: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    largest: tl.tensor,
    total: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    for first in range(start, stop, ENTRIES):
        entry = first + tl.arange(0, ENTRIES).to(tl.int64)
        score = tl.load(scores + entry * stride, entry < stop, float("-inf"), cache_modifier=".cg")
        tl.store(weights + entry * stride, tl.exp(score - largest) / total, entry < stop)


@triton.jit(do_not_specialize=["ticket", "bags", "entries", "rows"])
def attend_kernel(
    x: tl.tensor,
    edge_attr: tl.tensor,
    ptr: tl.tensor,
    index: tl.tensor,
    probes: tl.tensor,
    shifts: tl.tensor,
    sums: tl.tensor,
    log_totals: tl.tensor,
    scores: tl.tensor,
    weights: tl.tensor,
    slots: tl.tensor,
    counters: tl.tensor,
    ticket: tl.tensor,
    bags: tl.tensor,
    slope: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    LONG: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bag, start, stop, part = own_part(ptr, bags, entries, LONG, False)
    if part >= 0:
        head, heads = tl.program_id(1).to(tl.int64), tl.num_programs(1)
        source, offset = (x, edge_attr, index, rows, k, width), (head * bags + bag) * width
        shift = tl.load(shifts + bag * heads + head)
        low, high = start + part * LONG, tl.minimum(start + (part + 1) * LONG, stop)
        largest, total = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
        for first in range(low, high, ENTRIES):
            entry = first + tl.arange(0, ENTRIES).to(tl.int64)
            score = _dots(source, entry, entry < high, probes + offset, COLUMNS) + shift
            score = tl.where(entry < high, tl.where(score > 0, score, slope * score), float("-inf"))
            tl.store(scores + entry * heads + head, score, entry < high)
            larger = tl.maximum(largest, tl.max(score, 0))
            total = total * tl.exp(largest - larger) + tl.sum(tl.exp(score - larger), 0)
            largest = larger
        tl.debug_barrier()
        _store_weights(weights + head, scores + head, heads, low, high, largest, total, ENTRIES)
        tl.debug_barrier()
        count = (stop - start + LONG - 1) // LONG
        finishes = count <= 1
        if count <= 1:
            _pool(source, low, high, weights + head, heads, sums + offset, ENTRIES, COLUMNS)
        else:
            window, stride, own_slots = (
                start // LONG,
                heads * (width + 2),
                slots + head * (width + 2),
            )
            slot = own_slots + slot_of(window, part) * stride
            _pool(source, low, high, weights + head, heads, slot, ENTRIES, COLUMNS)
            tl.store(slot + width, largest)
            tl.store(slot + width + 1, total)
            finishes = arrives_last(counters + window * heads + head, ticket, count)
            if finishes:
                largest, total = _join_parts(
                    own_slots, stride, window, count, width, sums + offset, ENTRIES, COLUMNS
                )
                _store_weights(
                    weights + head, scores + head, heads, start, stop, largest, total, LONG
                )
        if finishes:
            tl.store(log_totals + bag * heads + head, largest + tl.log(tl.maximum(total, 1.0)))


@triton.jit(do_not_specialize=["entries", "rows"])
def attend_gradients_kernel(
    x: tl.tensor,
    edge_attr: tl.tensor,
    ptr: tl.tensor,
    index: tl.tensor,
    scores: tl.tensor,
    weights: tl.tensor,
    grad_sums: tl.tensor,
    grad_logs: tl.tensor,
    sums: tl.tensor,
    shares: tl.tensor,
    grad_shifts: tl.tensor,
    grad_weights: tl.tensor,
    slope: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bag, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    bags, heads = tl.num_programs(0), tl.num_programs(1)
    source, offset = (x, edge_attr, index, rows, k, width), (head * bags + bag) * width
    start, stop = bounds(ptr, bag, entries)
    means = tl.zeros((ENTRIES,), tl.float32)
    for first in range(start, stop, ENTRIES):
        entry = first + tl.arange(0, ENTRIES).to(tl.int64)
        dots = _dots(source, entry, entry < stop, grad_sums + offset, COLUMNS)
        tl.store(grad_weights + entry * heads + head, dots, entry < stop)
        means += dots * tl.load(weights + entry * heads + head, entry < stop, 0.0)
    mean, grad_log = tl.sum(means, 0), tl.load(grad_logs + bag * heads + head)
    tl.debug_barrier()
    totals = tl.zeros((ENTRIES,), tl.float32)
    for first in range(start, stop, ENTRIES):
        entry = first + tl.arange(0, ENTRIES).to(tl.int64)
        at, used = entry * heads + head, entry < stop
        weight = tl.load(weights + at, used, 0.0)
        grad = weight * (tl.load(grad_weights + at, used, 0.0) - mean + grad_log)
        grad = tl.where(tl.load(scores + at, used, 0.0) > 0, grad, slope * grad)
        tl.store(shares + 2 * entry * heads + head, weight, used)
        tl.store(shares + 2 * entry * heads + heads + head, grad, used)
        totals += grad
    tl.store(grad_shifts + bag * heads + head, tl.sum(totals, 0))
    tl.debug_barrier()
    for half in tl.static_range(2):
        part = half * heads + head
        out = sums + (part * bags + bag) * width
        _pool(source, start, stop, shares + part, 2 * heads, out, ENTRIES, COLUMNS)


def _launch(
    kernel: Any, grid: tuple[int, int], args: tuple[Any, ...], slope: float, **constants: int
) -> None:
    x, edge_attr, _, index, *_ = args
    launch(
        kernel,
        grid,
        *(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args),
        *(float(slope), len(index), *x.shape, x.shape[1] + edge_attr.shape[1]),
        ENTRIES=ENTRIES,
        COLUMNS=COLUMNS,
        **constants,
    )


def attend(
    inputs: Tensor,
    edge_attr: Tensor,
    ptr: Tensor,
    index: Tensor,
    probes: Tensor,
    shifts: Tensor,
    slope: float,
) -> tuple[Tensor, ...]:
    heads, bags, width = probes.shape
    by_entry = len(index), heads
    results = tuple(map(inputs.new_empty, (probes.shape, shifts.shape, by_entry, by_entry)))
    given = inputs, edge_attr, ptr, index, probes, shifts
    grid, room = room_for_parts(inputs, bags, len(index), heads, heads * (width + 2))
    _launch(attend_kernel, grid, (*given, *results, *room, bags), slope, LONG=parts.LONG)
    return results


def attend_gradients(
    inputs: Tensor,
    edge_attr: Tensor,
    ptr: Tensor,
    index: Tensor,
    scores: Tensor,
    weights: Tensor,
    grad_sums: Tensor,
    grad_logs: Tensor,
    slope: float,
) -> tuple[Tensor, ...]:
    heads, bags, width = grad_sums.shape
    shapes = (2 * heads, bags, width), (len(index), 2 * heads), (bags, heads)
    results, scratch = tuple(map(inputs.new_empty, shapes)), weights.new_empty(weights.shape)
    given = inputs, edge_attr, ptr, index, scores, weights, grad_sums, grad_logs
    _launch(attend_gradients_kernel, (bags, heads), (*given, *results, scratch), slope)
    return results


def spread_heads(out: Tensor, grad: Tensor, ptr: Tensor, index: Tensor, shares: Tensor) -> Tensor:
    return out.add_(spread(grad, ptr, index, shares, False, len(out)))
