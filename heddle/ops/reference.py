"""The operators in plain torch. They define the kernels' results, and serve other devices."""

from itertools import pairwise

import torch
from torch import Tensor

from heddle.ops.path_types import QueryRows, SeenEdges
from heddle.ops.segments import segment_ids, select_segments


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


def _softmax(scores: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor]:
    """With the logarithm of each segment's sum of exponentials."""
    entries, bags = torch.arange(len(scores), device=ptr.device), segment_ids(ptr, len(scores))
    largest = reduce_bags(scores, ptr, entries, None, "max")
    powers = (scores - largest.index_select(0, bags)).exp()
    totals = reduce_bags(powers, ptr, entries, None, "sum")
    return powers / totals.index_select(0, bags), largest + totals.log()


def softmax(scores: Tensor, ptr: Tensor) -> Tensor:
    return _softmax(_wide(scores), ptr)[0].to(scores.dtype)


def _dots(rows: Tensor, ptr: Tensor, vectors: Tensor) -> Tensor:
    """`[entries, heads]`: each entry's row times its bag's vector for each head."""
    bags = segment_ids(ptr, len(rows))
    return torch.stack([(rows * head.index_select(0, bags)).sum(1) for head in vectors], dim=1)


def _pooled(rows: Tensor, ptr: Tensor, weights: Tensor) -> Tensor:
    """`[heads, bags, width]`: each bag's sum of rows, under each head's weights."""
    entries = torch.arange(len(rows), device=ptr.device)
    return torch.stack([reduce_bags(rows, ptr, entries, head, "sum") for head in weights.T])


def attend(
    inputs: Tensor,
    edge_attr: Tensor,
    ptr: Tensor,
    index: Tensor,
    probes: Tensor,
    shifts: Tensor,
    slope: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Attention within each bag, in float32 or float64.

    An entry's row is `inputs[index[e]]` joined with `edge_attr[e]`. Its score for head `h` is
    `leaky_relu(row @ probes[h, bag] + shifts[bag, h], slope)`.

    Returns:
        The weighted sums `[heads, bags, width]`, the `logsumexp` of the scores `[bags, heads]`,
        and the scores and their softmax, each `[entries, heads]`.
    """
    rows = torch.cat([inputs.index_select(0, index), edge_attr], dim=1)
    scores = _dots(rows, ptr, probes) + shifts.index_select(0, segment_ids(ptr, len(index)))
    scores = torch.nn.functional.leaky_relu(scores, slope)
    weights, log_totals = _softmax(scores, ptr)
    return _pooled(rows, ptr, weights), log_totals, scores, weights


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
) -> tuple[Tensor, Tensor, Tensor]:
    """From the gradients of the first two results of `attend`.

    Returns:
        `[2 * heads, bags, width]`: the weighted sums again, and then the gradient of `probes`.
        `[entries, 2 * heads]`: `weights`, and then the gradient of the scores before their ReLU.
        `[bags, heads]`: the gradient of `shifts`.
    """
    rows = torch.cat([inputs.index_select(0, index), edge_attr], dim=1)
    entries, bags = torch.arange(len(index), device=ptr.device), segment_ids(ptr, len(index))
    grad = _dots(rows, ptr, grad_sums)
    means = reduce_bags(weights * grad, ptr, entries, None, "sum")
    grad = weights * (grad - means.index_select(0, bags) + grad_logs.index_select(0, bags))
    grad = torch.where(scores > 0, grad, slope * grad)
    shares = torch.cat([weights, grad], dim=1)
    return _pooled(rows, ptr, shares), shares, reduce_bags(grad, ptr, entries, None, "sum")


def spread_heads(out: Tensor, grad: Tensor, ptr: Tensor, index: Tensor, shares: Tensor) -> Tensor:
    """`out[index[e]] += sum_h shares[e, h] * grad[h, bag of e]`."""
    for head, weights in zip(grad, shares.T, strict=True):
        out += spread(head, ptr, index, weights, False, len(out))
    return out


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


def scale_columns(rows: Tensor, numbers: Tensor, most: float) -> Tensor:
    """`numbers` has each column's centre, scale, and its mean and gain after asinh. The result is
    within `most` from 0, and 0 where a value is missing."""
    centre, scale, mean, gain = numbers
    return ((((rows - centre) / scale).asinh() - mean) * gain).nan_to_num(0).clamp(-most, most)


def path_edges(edges: SeenEdges, sources: QueryRows, targets: QueryRows) -> tuple[Tensor, ...]:
    """Of each edge that carries a message: its query, relation, source row and target row."""
    side, nodes = edges.incoming, len(edges.incoming.ptr) - 1
    at, ptr = select_segments(side.ptr, targets.nodes)
    target = segment_ids(ptr, len(at))
    query = segment_ids(targets.ptr, len(targets))[target]
    keys = segment_ids(sources.ptr, len(sources)) * nodes + sources.nodes
    wanted = query * nodes + side.neighbour[at]
    seen = torch.isin(wanted, keys) & ~torch.isin(at, side.hidden)
    if len(side.time):
        seen &= side.time[at] <= edges.until[query]
    source = torch.searchsorted(keys, wanted[seen])
    return query[seen], side.relation[at[seen]].long(), source, target[seen]


def path_sums(
    states: Tensor, vectors: Tensor, edges: SeenEdges, sources: QueryRows, targets: QueryRows
) -> Tensor:
    query, relation, source, target = path_edges(edges, sources, targets)
    out = states.new_zeros(len(targets), states.shape[1])
    return out.index_add(0, target, states[source] * vectors[query, relation])


def path_gradients(
    grad: Tensor,
    states: Tensor,
    vectors: Tensor,
    edges: SeenEdges,
    sources: QueryRows,
    targets: QueryRows,
) -> tuple[Tensor, Tensor]:
    query, relation, source, target = path_edges(edges, sources, targets)
    of_vectors = grad[target] * states[source]
    return (
        torch.zeros_like(states).index_add(0, source, grad[target] * vectors[query, relation]),
        torch.zeros_like(vectors).index_put((query, relation), of_vectors, accumulate=True),
    )
