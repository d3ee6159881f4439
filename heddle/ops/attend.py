"""`attend`: a layer's attention, with one softmax over all of a destination's edges."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from heddle.ops.attention import BagLayout, Projections, attend_bags
from heddle.ops.cpu import attention as fused
from heddle.ops.cpu import spread
from heddle.ops.matmul import segment_matmul
from heddle.ops.reduce import segment_reduce
from heddle.ops.softmax import segment_softmax
from heddle.ops.tangents import refuse_tangents
from heddle.ops.term_types import DIFFERENTIABLE, Attending, Destinations


def attend(
    sources: Sequence[Attending],
    queries: Tensor,
    to: Destinations,
    slope: float = 1.0,
    backend: str = "auto",
) -> Tensor:
    """For each head of each destination with query `q`, over its entries `e` in segments `s`:

        row[e] = [rows[index[e]]; edge_attr[e]]
        score[e] = leaky_relu(q @ key[s] @ row[e] + q @ query_shift[s] + shift[s], slope)
        out = sum_e softmax(score)[e] * (row[e] @ value[s] + value_bias[s])

    `queries` and the result are `[destinations, heads, channels]`, and the result is at least
    float32. A node without edges gets zeros. `slope` is above 0 and at most 1. Nothing is checked
    here: the indices come from the sampler.
    """
    if not queries.is_cpu or any(source.rows.shape[0] >= 2**31 for source in sources):
        return attend_in_steps(sources, queries, to, slope, backend)
    tensors = [queries, *(part for source in sources for part in source[:DIFFERENTIABLE])]
    refuse_tangents(*tensors)
    dtype = torch.promote_types(queries.dtype, torch.float32)
    given = ((s.index.int(), s.bag_ptr.long(), s.ptr.long(), s.dst.int()) for s in sources)
    layouts = [[part.contiguous() for part in layout] for layout in given]
    wide = (None if part is None else part.to(dtype).contiguous() for part in tensors)
    return _Fused.apply(layouts, slope, *wide)


def _sources(layouts: list[Any], tensors: Sequence[Any]) -> list[Attending]:
    return [
        Attending(*tensors[number * DIFFERENTIABLE : (number + 1) * DIFFERENTIABLE], *layout)
        for number, layout in enumerate(layouts)
    ]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layouts: list[Any], slope: float, queries: Tensor, *rest: Any) -> Tensor:
        out, logs, scores = fused.forward(_sources(layouts, rest), queries, slope)
        ctx.layouts, ctx.slope = layouts, slope
        ctx.save_for_backward(queries, logs, out, *scores, *rest)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_tangents(grad)
        queries, logs, out, *rest = ctx.saved_tensors
        sources, wanted = _sources(ctx.layouts, rest[len(ctx.layouts) :]), ctx.needs_input_grad[3:]
        state = queries, logs, (grad * out).sum(2), grad.contiguous()
        dst, found = torch.cat([source.dst for source in sources]), []
        of_bags = grad.new_empty(len(dst), grad.shape[1] * grad.shape[2])
        parts = of_bags.split([source.dst.shape[0] for source in sources])
        for number, (source, scores, part) in enumerate(zip(sources, rest, parts, strict=False)):
            its_wanted = wanted[number * DIFFERENTIABLE : (number + 1) * DIFFERENTIABLE]
            found += fused.backward(source, scores, state, ctx.slope, its_wanted, part)
        of_queries = spread(of_bags, torch.arange(len(dst) + 1), dst, None, False, len(grad))
        return None, None, of_queries.view(grad.shape), *found


def attend_in_steps(
    sources: Sequence[Attending], queries: Tensor, to: Destinations, slope: float, backend: str
) -> Tensor:
    """Each bag has a softmax of its own. Weighting the bags by the softmax of their `logsumexp`
    makes that one softmax over all of a destination's edges."""
    parts = [_within_bags(source, queries, slope, backend) for source in sources]
    messages, logs = map(torch.cat, zip(*parts, strict=True))
    order = to.dst_bags.long()
    shares = segment_softmax(logs.index_select(0, order), to.dst_ptr)
    shares = torch.empty_like(shares).index_copy(0, order, shares)
    messages = (messages * shares[:, :, None]).flatten(1)
    return segment_reduce(messages, to.dst_ptr, to.dst_bags).view(queries.shape)


def _within_bags(
    source: Attending, queries: Tensor, slope: float, backend: str
) -> tuple[Tensor, Tensor]:
    singly = torch.arange(len(source.dst) + 1, device=queries.device)
    rows = segment_reduce(queries.flatten(1), singly, source.dst)
    weight = source.query_shift.permute(1, 2, 0).diag_embed(dim1=1, dim2=3).flatten(1, 2)
    shifts = segment_matmul(rows, source.ptr, weight, backend=backend)
    if source.shift is not None:  # Not as a bias, whose gradient would copy a host's `ptr` over.
        ones = rows.new_ones(len(rows), 1)
        shifts = shifts + segment_matmul(ones, source.ptr, source.shift.T[:, None], backend=backend)
    key, rows = source.key, rows.unflatten(1, queries.shape[1:])
    if key.dim() == 3:
        key, rows = key[:, :, None], rows.new_ones(*rows.shape[:2], 1)
    layout = BagLayout(source.ptr, source.bag_ptr, source.index)
    projections = Projections(key, source.value, source.value_bias)
    return attend_bags(
        source.rows, source.edge_attr, layout, rows, shifts, projections, slope, backend
    )
