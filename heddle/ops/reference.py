"""The operators in plain torch. They define the kernels' results, and serve other devices."""

from itertools import pairwise

import torch
from torch import Tensor

from heddle.ops.segments import segment_ids


def product(inputs: Tensor, ptr: Tensor, other: Tensor, bias: Tensor | None) -> Tensor:
    out = inputs.new_empty(len(inputs), other.shape[2])
    for segment, (start, stop) in enumerate(pairwise(ptr.tolist())):
        if start < stop:
            torch.mm(inputs[start:stop], other[segment], out=out[start:stop])
            if bias is not None:
                out[start:stop] += bias[segment]
    return out


def outer(left: Tensor, right: Tensor, ptr: Tensor) -> Tensor:
    out = left.new_empty(len(ptr) - 1, left.shape[1], right.shape[1])
    for segment, (start, stop) in enumerate(pairwise(ptr.tolist())):
        torch.mm(left[start:stop].T, right[start:stop], out=out[segment])
    return out


def reduce_bags(
    inputs: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, reduce: str
) -> Tensor:
    rows = inputs.index_select(0, index)
    if weights is not None:
        rows = rows * weights[:, None]
    bags = segment_ids(ptr, len(index))[:, None].expand_as(rows)
    out = inputs.new_zeros(len(ptr) - 1, inputs.shape[1])
    how = "amax" if reduce == "max" else reduce
    return out.scatter_reduce_(0, bags, rows, how, include_self=False)


def spread(
    grad: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, mean: bool, rows: int
) -> Tensor:
    if mean:
        grad = grad / ptr.diff().clamp(min=1)[:, None]
    parts = grad.index_select(0, segment_ids(ptr, len(index)))
    if weights is not None:
        parts = parts * weights[:, None]
    return grad.new_zeros(rows, grad.shape[1]).index_add_(0, index, parts)


def spread_max(grad: Tensor, inputs: Tensor, ptr: Tensor, index: Tensor, best: Tensor) -> Tensor:
    bags = segment_ids(ptr, len(index))
    won = (inputs.index_select(0, index) == best.index_select(0, bags)).to(grad.dtype)
    ties = best.new_zeros(best.shape).index_add_(0, bags, won).clamp(min=1)
    parts = (grad / ties).index_select(0, bags) * won
    return inputs.new_zeros(inputs.shape).index_add_(0, index, parts)


def mask(inputs: Tensor, gate: Tensor | None, p: float, key: int) -> Tensor:
    low = 2**32 - 1
    z = torch.arange(inputs.numel(), device=inputs.device).view(inputs.shape)
    z = (z * 0x9E3779B9 + (key & low)) & low
    z = ((z ^ (z >> 16)) * 0x85EBCA6B) & low
    z = ((z ^ (z >> 13) ^ (key >> 32)) * 0xC2B2AE35) & low
    dropped = (z ^ (z >> 16)) < int(p * 2**32)
    if gate is not None:
        dropped |= gate <= 0
    return (inputs * (1 / (1 - p))).masked_fill(dropped, 0).contiguous()
