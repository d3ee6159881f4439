"""A hash table that numbers pairs of a node and a time as it first meets them."""

import numpy as np

from heddle.ops.cpu.primitives import mix
from heddle.ops.cpu.runtime import Kernel


@Kernel
def number_pairs(
    table: np.ndarray, nodes: np.ndarray, bits: np.ndarray, count: int, most: int
) -> np.ndarray:
    """The number of each pair. New ones get `count` and up, and -1 once `most` are numbered.

    `table` is int64 `[slots, 3]` and starts as zeros. A slot has a node, the bits of a time, and
    their number plus one. It needs more than `most` slots, and a power of two.
    """
    out, mask = np.empty(len(nodes), np.int64), len(table) - 1
    for i in range(len(nodes)):
        at = np.int64(mix(mix(np.uint64(bits[i]), 0), nodes[i]) >> np.uint64(1)) & mask
        while table[at, 2] and (table[at, 0] != nodes[i] or table[at, 1] != bits[i]):
            at = (at + 1) & mask
        if not table[at, 2] and count < most:
            count += 1
            table[at, 0], table[at, 1], table[at, 2] = nodes[i], bits[i], count
        out[i] = table[at, 2] - 1
    return out
