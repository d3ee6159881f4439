"""Numbering the nodes of a subgraph in the order in which they are met."""

from itertools import accumulate, pairwise

import numpy as np
import torch

from heddle.ops.cpu.runtime import Kernel
from heddle.ops.dedup import deduplicate


@Kernel
def _number(
    keys: np.ndarray, rank: np.ndarray, known: int, number_of: np.ndarray, numbers: np.ndarray
) -> int:
    for i in range(known - 1, -1, -1):
        number_of[np.uint64(rank[i])] = i
    count = known
    for i in range(known, len(keys)):  # No branch: whether a key is new cannot be foreseen.
        at = np.uint64(rank[i])
        is_new = number_of[at] < 0
        numbers[i - known] = number_of[at] = count if is_new else number_of[at]
        keys[np.uint64(count)] = keys[i]
        count += is_new
    return count


def number_in_order(
    known: np.ndarray, met: list[np.ndarray], bound: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """`known`, continued with the new keys among `met`, and the place there of each key of `met`.

    All keys are below `bound`. A key that `known` repeats has its first place.
    """
    keys = np.concatenate([known, *met], dtype=np.int64)
    if bound <= min(16 * len(keys), 2**31):  # A table of all keys then costs less than a sort.
        rank = keys.astype(np.int32)
    else:
        distinct, inverse = deduplicate(torch.from_numpy(keys))
        bound, rank = len(distinct), inverse.numpy()
    numbers = np.empty(len(keys) - len(known), np.int64)
    count = _number(keys, rank, len(known), np.full(bound, -1, np.int32), numbers)
    ends = [0, *accumulate(map(len, met))]
    return keys[:count], [numbers[start:stop] for start, stop in pairwise(ends)]
