"""Small conversions between the lengths, offsets and entries of segments, on any device."""

import numpy as np
import torch
from torch import Tensor

FEW_RANGES = 4096


def offsets(lengths: Tensor) -> Tensor:
    """The int64 `ptr` of segments with these lengths."""
    ptr = torch.zeros(len(lengths) + 1, dtype=torch.int64, device=lengths.device)
    torch.cumsum(lengths, 0, out=ptr[1:])
    return ptr


def segment_ids(ptr: Tensor, total: int) -> Tensor:
    """The segment of each of the `total` entries."""
    return torch.repeat_interleave(ptr.diff().long(), output_size=total)


def ranges(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """All of `range(start, start + length)` laid end to end, and their `ptr`."""
    if starts.is_cpu and starts.shape[0] <= FEW_RANGES:  # Torch would wake its threads for these.
        counts, ends = lengths.numpy(), np.zeros(starts.shape[0] + 1, np.int64)
        np.add.accumulate(counts, dtype=np.int64, out=ends[1:])
        entries = (starts.numpy() - ends[:-1]).repeat(counts)
        entries += np.arange(len(entries))
        return torch.from_numpy(entries), torch.from_numpy(ends)
    ptr = offsets(lengths)
    total = int(ptr[-1])
    shift = (starts - ptr[:-1]).repeat_interleave(lengths, output_size=total)
    return shift.add_(torch.arange(total, device=ptr.device)), ptr


def select_segments(ptr: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of some segments, and the `ptr` of the selection."""
    starts = ptr.index_select(0, segments)
    return ranges(starts, ptr[1:].index_select(0, segments) - starts)


def concatenate(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, without the copy where only one tensor has anything in it."""
    filled = [tensor for tensor in tensors if tensor.shape[dim]] or tensors[:1]
    return filled[0] if len(filled) == 1 else torch.cat(filled, dim)
