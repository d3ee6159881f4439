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


def _wide(tensor: Tensor) -> Tensor:
    """Sums of half types are kept in float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def reduce_bags(
    inputs: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, reduce: str
) -> Tensor:
    out = inputs.new_empty(len(ptr) - 1, inputs.shape[1])
    return reduce_into(out, inputs, ptr, index, weights, reduce)


def reduce_into(
    out: Tensor, inputs: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, reduce: str
) -> Tensor:
    rows = _wide(inputs.index_select(0, index))
    if weights is not None:
        rows = rows * weights[:, None]
    bags = segment_ids(ptr, len(index))[:, None].expand_as(rows)
    how = "amax" if reduce == "max" else reduce
    return out.copy_(
        rows.new_zeros(out.shape).scatter_reduce_(0, bags, rows, how, include_self=False)
    )


def spread(
    grad: Tensor, ptr: Tensor, index: Tensor, weights: Tensor | None, mean: bool, rows: int
) -> Tensor:
    shares = _wide(grad) / ptr.diff().clamp(min=1)[:, None] if mean else _wide(grad)
    parts = shares.index_select(0, segment_ids(ptr, len(index)))
    if weights is not None:
        parts = parts * weights[:, None]
    return parts.new_zeros(rows, grad.shape[1]).index_add_(0, index, parts).to(grad.dtype)


def spread_max(grad: Tensor, inputs: Tensor, ptr: Tensor, index: Tensor, best: Tensor) -> Tensor:
    bags = segment_ids(ptr, len(index))
    won = _wide(inputs.index_select(0, index) == best.index_select(0, bags))
    ties = won.new_zeros(best.shape).index_add_(0, bags, won).clamp(min=1)
    parts = (grad / ties).index_select(0, bags) * won
    return parts.new_zeros(inputs.shape).index_add_(0, index, parts).to(grad.dtype)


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


def adam_rows(
    table: Tensor,
    mean: Tensor,
    square: Tensor,
    rows: Tensor,
    grad: Tensor,
    *,
    step_size: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """A row may repeat here if its gradient does too: its copies write the same values."""
    weight = table.index_select(0, rows)
    grad = grad.add(weight, alpha=weight_decay)
    first = mean.index_select(0, rows).lerp_(grad, 1 - betas[0])
    second = square.index_select(0, rows).lerp_(grad * grad, 1 - betas[1])
    mean.index_copy_(0, rows, first)
    square.index_copy_(0, rows, second)
    table.index_copy_(0, rows, weight.addcdiv_(first, second.sqrt() + eps, value=-step_size))


def age_sums(times: Tensor, ptr: Tensor, now: Tensor, scales: Tensor) -> Tensor:
    """Over each bag, the sum of `age / (|age| + scale)`, where `age = now[bag] - times[entry]`.

    `times` is float64 `[entries, columns]`, and one that is not finite adds nothing. The result is
    float32 `[bags, columns * scales]`.
    """
    bag = segment_ids(ptr, len(times))
    age = (now.index_select(0, bag)[:, None] - times)[:, :, None]
    encoded = (age / (age.abs() + scales)).nan_to_num(0).flatten(1)
    return encoded.new_zeros(len(now), encoded.shape[1]).index_add_(0, bag, encoded).float()
