"""Cutting the blocks of some seeds out of a larger sample. `data/pool.py` lays out the tables."""

import numpy as np

from heddle.ops.cpu.primitives import count_below, lowest_bit, prefetch
from heddle.ops.cpu.runtime import Kernel

# The columns of a block's destinations, and those of its bags, which lie in their order.
FIRST_BAG, LAST_BAG, ROOT = range(3)
SEGMENT, NUMBER, START, STOP = range(4)
AHEAD = 8  # Rows between two reads of which the second depends on the first.


@Kernel
def find_seeds(
    nodes: np.ndarray, times: np.ndarray, seeds: np.ndarray, time: np.ndarray, out: np.ndarray
) -> bool:
    """The place of each (seed, time) among ascending (nodes, times), unless one is not there."""
    for i in range(len(seeds)):
        at = count_below(nodes, seeds[i], 0, len(nodes), False)
        stop = at + 1
        while stop < len(nodes) and nodes[stop] == seeds[i]:
            stop += stop - at
        stop = count_below(nodes, seeds[i], at, min(stop, len(nodes)), True)
        out[i] = at = count_below(times, time[i], at, stop, False)
        if at == stop or times[at] != time[i]:
            return False
    return True


@Kernel
def renumber(entries: np.ndarray, starts: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The distinct `entries`, ascending. Each entry becomes its place among those of its range,
    of which `starts` has the bounds. `places` is room for every value."""
    marks, distinct = np.zeros(starts[-1] // 64 + 1, np.int64), np.empty(len(entries), np.int32)
    for i in range(len(entries)):
        marks[entries[i] >> 6] |= np.int64(1) << (entries[i] & 63)
    count = first = part = 0
    for word in range(len(marks)):
        bits = marks[word]
        while bits:
            value, bits = 64 * word + lowest_bit(bits), bits & (bits - 1)
            while value >= starts[part + 1]:
                part, first = part + 1, count
            distinct[count], places[value] = value, count - first
            count += 1
    for i in range(len(entries)):
        entries[i] = places[entries[i]]
    return distinct[:count]


@Kernel
def select_block(
    rows: np.ndarray, dsts: np.ndarray, bags: np.ndarray, sources: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The block that reaches ascending `rows`. `starts` has each type's first row and segment.

    Returns an int32 and an int64 array, and a row for each with the sizes of its pieces. The first
    has a piece for each type of `index`, of `roots`, of `dst` and of the bags' old numbers, and
    then `dst_bags`. The second has the same of `bag_ptr`, `ptr` and `host_edge_ptr`, and then
    `dst_ptr` and `degree`.
    """
    types, count = starts.shape[1] - 1, len(rows)
    segments = starts[1, types]
    at = np.zeros((segments + 1, 3), np.int64)  # Each segment's next bag and edge, and its type.
    for i in range(count):
        prefetch(dsts, 3 * rows[min(i + 2 * AHEAD, count - 1)])
        prefetch(bags, 4 * dsts[rows[min(i + AHEAD, count - 1)], FIRST_BAG])
        for bag in range(dsts[rows[i], FIRST_BAG], dsts[rows[i], LAST_BAG]):
            prefetch(sources, bags[bag, START])
            at[bags[bag, SEGMENT] + 1, 0] += 1
            at[bags[bag, SEGMENT] + 1, 1] += bags[bag, STOP] - bags[bag, START]
    for segment in range(segments):
        at[segment + 1, 0] += at[segment, 0]
        at[segment + 1, 1] += at[segment, 1]
    all_bags, edges = at[segments, 0], at[segments, 1]
    dst, ptrs = edges + count, all_bags + types
    dst_ptr = ptrs + 2 * (segments + types)
    short, long = (
        np.empty(dst + 3 * all_bags, np.int32),
        np.empty(dst_ptr + 2 * count + 1, np.int64),
    )
    sizes, firsts = np.zeros((2, 4 * types + 1), np.int64), np.zeros(types, np.int64)
    for own in range(types):
        low, high = starts[1, own], starts[1, own + 1]
        for segment in range(low, high + 1):
            long[ptrs + segment + own] = at[segment, 0] - at[low, 0]
            long[ptrs + segments + types + segment + own] = at[segment, 1] - at[low, 1]
            at[segment, 2] = own
        firsts[own], own_bags = at[low, 1], at[high, 0] - at[low, 0]
        long[at[high, 0] + own] = sizes[0, own] = at[high, 1] - at[low, 1]
        before = count_below(rows, starts[0, own], 0, count, False)
        sizes[0, types + own] = count_below(rows, starts[0, own + 1], 0, count, False) - before
        sizes[0, 2 * types + own] = sizes[0, 3 * types + own] = own_bags
        sizes[1, own] = own_bags + 1
        sizes[1, types + own] = sizes[1, 2 * types + own] = high - low + 1
    sizes[0, 4 * types], sizes[1, 3 * types], sizes[1, 3 * types + 1] = all_bags, count + 1, count
    slot = long[dst_ptr] = 0
    for i in range(count):
        degree = 0
        for bag in range(dsts[rows[i], FIRST_BAG], dsts[rows[i], LAST_BAG]):
            segment, start, stop = bags[bag, SEGMENT], bags[bag, START], bags[bag, STOP]
            new, edge, own = at[segment, 0], at[segment, 1], at[segment, 2]
            for entry in range(start, stop):
                short[edge + entry - start] = sources[entry]
            short[dst + new], short[dst + all_bags + new] = i, bags[bag, NUMBER]
            short[dst + 2 * all_bags + slot], long[new + own] = new, edge - firsts[own]
            at[segment, 0], at[segment, 1] = new + 1, edge + stop - start
            slot, degree = slot + 1, degree + stop - start
        short[edges + i] = dsts[rows[i], ROOT]
        long[dst_ptr + i + 1], long[dst_ptr + count + 1 + i] = slot, degree
    return short, long, sizes


@Kernel
def select_bags(
    bags: np.ndarray, ptr: np.ndarray, index: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `ptr`, `index` and `weights` of only some weighted `bags`."""
    ends = np.zeros(len(bags) + 1, np.int64)
    for i in range(len(bags)):
        prefetch(index, ptr[bags[i]])
        prefetch(weights, ptr[bags[i]])
        ends[i + 1] = ends[i] + ptr[bags[i] + 1] - ptr[bags[i]]
    entries, shares = np.empty(ends[-1], index.dtype), np.empty(ends[-1], weights.dtype)
    for i in range(len(bags)):
        for at in range(ends[i], ends[i + 1]):
            old = ptr[bags[i]] + at - ends[i]
            entries[at], shares[at] = index[old], weights[old]
    return ends, entries, shares
