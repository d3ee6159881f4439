"""Numbering the nodes of a subgraph in the order in which they are met."""

import numpy as np
import torch
from torch import Tensor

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


def number_in_order(known: Tensor, met: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """`known`, continued with the new keys among `met`, and the place there of each key of `met`.

    A key that `known` repeats has its first place.
    """
    keys = torch.from_numpy(np.concatenate([known, *met], dtype=np.int64))
    distinct, rank = deduplicate(keys)
    numbers = np.empty(len(keys) - len(known), np.int64)
    number_of = np.full(len(distinct), -1, np.int32)
    count = _number(keys.numpy(), rank.numpy(), len(known), number_of, numbers)
    return keys[:count], list(torch.from_numpy(numbers).split_with_sizes([len(m) for m in met]))
