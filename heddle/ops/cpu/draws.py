"""Drawing in-edges uniformly, without replacement.

The graph is the CSC of `heddle.data.graph`: a node owns runs, and a run holds the node's in-edges
of one relation. A node's draw depends only on the key and the node.
"""

import numpy as np

from heddle.ops.cpu.primitives import lowest_bit, mix, prefetch, share
from heddle.ops.cpu.runtime import ParallelKernel, helper
from heddle.ops.sampling_types import Csc

# Up to this many positions, a draw marks its picks in 64 words of 64 bits.
BITMAP_SIZE = 64 * 64


@helper
def uniform(key: np.uint64, counter: int) -> float:
    """A number in [0, 1)."""
    return float(np.int64(mix(key, counter) >> np.uint64(11))) * 2.0**-53


@helper
def choose(
    key: np.uint64,
    first: int,
    total: int,
    count: int,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write a uniform subset of `count` of the `total` positions from `first`, ascending.

    Floyd's algorithm: pick `i` is uniform up to `total - count + i`, or that bound if it is taken.
    `scratch` holds 64 zeros, which are zeros again afterwards, and then room for `count` numbers.
    """
    if count == total:
        for i in range(count):
            out[i] = first + i
        return
    for i in range(count):
        out[i] = int(uniform(key, i) * (total - count + i + 1))
    if total <= 64:
        _settle_in_word(first, total, count, out)
    elif total <= BITMAP_SIZE:
        _settle_in_bitmap(first, total, count, scratch, out)
    else:
        _settle_by_rank(first, total, count, scratch[64:], out)


@helper
def _settle_in_word(first: int, total: int, count: int, out: np.ndarray) -> None:
    """The bitmap in one register. A pick that is taken sets the bit of its bound."""
    word = 0
    for i in range(count):
        bit = 1 << out[i]
        word |= bit | np.int64(word & bit != 0) << total - count + i
    for i in range(count):
        out[i] = first + lowest_bit(word)
        word &= word - 1


@helper
def _settle_in_bitmap(
    first: int, total: int, count: int, words: np.ndarray, out: np.ndarray
) -> None:
    used = 0  # A bit for each word that has a pick.
    for i in range(count):
        pick = out[i]
        pick = total - count + i if words[np.uint64(pick >> 6)] >> (pick & 63) & 1 else pick
        words[np.uint64(pick >> 6)] |= 1 << (pick & 63)
        used |= 1 << (pick >> 6)
    for i in range(count):
        at = lowest_bit(used)
        word = words[np.uint64(at)]
        out[i] = first + 64 * at + lowest_bit(word)
        words[np.uint64(at)] = word = word & (word - 1)
        used ^= np.int64(word == 0) << at


@helper
def _settle_by_rank(first: int, total: int, count: int, picks: np.ndarray, out: np.ndarray) -> None:
    # The inner loops vectorise and never branch.
    for i in range(count):
        pick, seen = out[i], 0
        for j in range(i):
            seen += picks[j] == pick
        picks[i] = total - count + i if seen else pick
    for i in range(count):
        pick, rank = picks[i], 0
        for j in range(count):
            rank += picks[j] < pick
        out[np.uint64(rank)] = first + pick


@helper
def prefetch_runs(csc: Csc, nodes: np.ndarray, i: int) -> None:
    """Ask for what the nodes after the i-th will read: first their offsets, then their runs."""
    prefetch(csc.run_ptr, nodes[min(i + 16, len(nodes) - 1)])
    run = csc.run_ptr[nodes[min(i + 8, len(nodes) - 1)]]
    prefetch(csc.edge_ptr, run)
    prefetch(csc.run_relation, run)


@helper
def _count_nodes(
    csc: Csc, nodes: np.ndarray, fanout: int, each: bool, degree: np.ndarray, span: tuple[int, int]
) -> None:
    for i in range(span[0], span[1]):
        prefetch_runs(csc, nodes, i)
        first, last = csc.run_ptr[nodes[i]], csc.run_ptr[nodes[i] + 1]
        stride = 1 if each else max(1, last - first)
        degree[i] = 0
        for run in range(first, last, stride):
            degree[i] += min(fanout, csc.edge_ptr[run + stride] - csc.edge_ptr[run])


@ParallelKernel
def count(
    task: int, tasks: int, csc: Csc, nodes: np.ndarray, fanout: int, each: bool, degree: np.ndarray
) -> None:
    _count_nodes(csc, nodes, fanout, each, degree, share(len(nodes), task, tasks))
