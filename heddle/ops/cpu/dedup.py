"""Distinct ids by a radix sort of (id, position) pairs packed into one integer."""

import numpy as np
import torch
from torch import Tensor

from heddle.ops.cpu.runtime import Kernel, as_array

# The counts of one digit stay in the first-level cache.
MAX_DIGIT_BITS = 11


@Kernel
def _unique(
    ids: np.ndarray,
    position_bits: int,
    digit_bits: int,
    counts: np.ndarray,
    keys: np.ndarray,
    spare: np.ndarray,
    unique: np.ndarray,
    inverse: np.ndarray,
) -> int:
    digit_mask = (1 << digit_bits) - 1
    for i in range(len(ids)):
        keys[i] = (np.int64(ids[i]) << position_bits) | i
    for digit in range(len(counts)):
        shift = position_bits + digit * digit_bits
        for i in range(len(keys)):
            counts[digit, np.uint64((keys[i] >> shift) & digit_mask)] += 1
        total = 0
        for value in range(digit_mask + 1):
            counts[digit, value], total = total, total + counts[digit, value]
        for i in range(len(keys)):
            bucket = np.uint64((keys[i] >> shift) & digit_mask)
            spare[np.uint64(counts[digit, bucket])] = keys[i]
            counts[digit, bucket] += 1
        keys, spare = spare, keys
    local, previous = -1, -1
    for i in range(len(keys)):
        value = keys[i] >> position_bits
        local += value != previous
        unique[np.uint64(local)] = previous = value
        inverse[np.uint64(keys[i] & ((1 << position_bits) - 1))] = local
    return local + 1


def radix_unique(ids: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """`torch.unique` with its inverse, for ids in [0, largest] that fit 63 bits with a position."""
    values, bits = as_array(ids), max(1, largest.bit_length())
    digits = -(-bits // MAX_DIGIT_BITS)
    digit_bits = -(-bits // digits)
    counts = np.zeros((digits, 1 << digit_bits), np.int64)
    keys, spare = np.empty((2, len(values)), np.int64)
    unique, inverse = np.empty_like(values), np.empty(len(values), np.int32)
    position_bits = len(values).bit_length()
    count = _unique(values, position_bits, digit_bits, counts, keys, spare, unique, inverse)
    return torch.from_numpy(unique[:count]), torch.from_numpy(inverse)
