"""Attention over bags of rows, with the keys' and values' weights of each bag's segment.

Neither keys nor values are ever made. `query @ (W x)` is `(query @ W) @ x`, so a bag's query
becomes a *probe* for the rows as they are. And the values' weight is applied after the rows'
weighted sum. That is two products for each bag, and none for each entry.

The probes and the sums have a row for each head of each bag. So they are not kept for the backward
pass, which makes them again. These are the steps for a GPU; ops/cpu/attention.py fuses them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from heddle.ops.dispatch import kernels_for
from heddle.ops.matmul import backend_module
from heddle.ops.tangents import refuse_tangents


class BagLayout(NamedTuple):
    """As in `Bags`. `ptr` is where the backend reads it."""

    ptr: Tensor
    bag_ptr: Tensor
    index: Tensor  # type: ignore[assignment]


class Projections(NamedTuple):
    """For each head and segment. `width` is that of an input row and an `edge_attr` together."""

    key: Tensor  # [heads, segments, query width, width]
    value: Tensor  # [heads, segments, width, out]
    value_bias: Tensor | None = None  # [heads, segments, out]


def attend_bags(
    inputs: Tensor,
    edge_attr: Tensor | None,
    layout: BagLayout,
    queries: Tensor,
    shifts: Tensor,
    projections: Projections,
    slope: float = 1.0,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """For each head `h` of each bag `b` in segment `s`, over the bag's entries `e`:

        row[e] = [inputs[index[e]]; edge_attr[e]]
        score[e] = leaky_relu(queries[b, h] @ key[h, s] @ row[e] + shifts[b, h], slope)
        out[b, h] = sum_e softmax(score)[e] * row[e] @ value[h, s] + value_bias[h, s]

    `slope` is above 0 and at most 1. Nothing is checked here: the layout comes from the sampler.

    Returns:
        `out`, and `logsumexp(score)` as `[bags, heads]`, by which several bags can share one
        softmax. Both are at least float32.
    """
    if edge_attr is None:
        edge_attr = inputs.new_empty(layout.index.shape[0], 0)
    tensors = inputs, edge_attr, queries, shifts, *projections
    refuse_tangents(*tensors)
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    wide = (None if tensor is None else tensor.to(dtype).contiguous() for tensor in tensors)
    return _AttendBags.apply(layout, slope, backend, *wide)


class _Products:
    """For each head and segment. They take rows in order of head, and then of bag."""

    def __init__(self, layout: BagLayout, heads: int, backend: str, like: Tensor) -> None:
        ptr, count = layout.ptr, len(layout.bag_ptr) - 1
        ends = ptr[1:] + count * torch.arange(heads, device=ptr.device)[:, None]
        self._code, self._ptr = backend_module(backend, like, torch.cat([ptr[:1], ends.flatten()]))

    def __call__(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False
    ) -> Tensor:
        weight = weight.flatten(0, 1).mT if transposed else weight.flatten(0, 1)
        bias = None if bias is None else bias.flatten(0, 1)
        out = self._code.product(rows.flatten(0, 1), self._ptr, weight, bias)
        return out.unflatten(0, rows.shape[:2])

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        out = self._code.outer(left.flatten(0, 1), right.flatten(0, 1), self._ptr)
        return out.unflatten(0, (len(left), -1))


def _by_head(values: Tensor) -> Tensor:
    """`[bags, heads, width]` as `[heads, bags, width]`."""
    return values.transpose(0, 1).contiguous()


class _AttendBags(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layout: BagLayout, slope: float, backend: str, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs, edge_attr, queries, shifts, key, value, value_bias = tensors
        ctx.layout, ctx.slope = layout, slope
        ctx.product = product = _Products(layout, len(key), backend, key)
        sums, logs, *by_entry = kernels_for(inputs).attend(
            inputs, edge_attr, *layout[1:], product(_by_head(queries), key), shifts, slope
        )
        ctx.save_for_backward(inputs, edge_attr, queries, key, value, *by_entry)
        return product(sums, value, value_bias).transpose(0, 1).contiguous(), logs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_logs: Tensor) -> tuple[Tensor | None, ...]:
        refuse_tangents(grad_out, grad_logs)
        inputs, edge_attr, queries, key, value, *by_entry = ctx.saved_tensors
        needs, kernels, k = ctx.needs_input_grad[3:], kernels_for(inputs), inputs.shape[1]
        product, (_, bag_ptr, index) = ctx.product, ctx.layout
        grad, queries = _by_head(grad_out), _by_head(queries)
        of_sums = product(grad, value, transposed=True)
        both, shares, of_shifts = kernels.attend_gradients(
            inputs, edge_attr, bag_ptr, index, *by_entry, of_sums, grad_logs, ctx.slope
        )
        sums, of_probes = both.chunk(2)
        of_inputs = of_edges = of_queries = of_bias = None
        if needs[0] or needs[1]:
            both = torch.cat([of_sums, product(queries, key)])
        if needs[0]:
            of_inputs = torch.zeros_like(inputs)
            kernels.spread_heads(of_inputs, both[:, :, :k], bag_ptr, index, shares)
        if needs[1]:
            of_edges = torch.zeros_like(edge_attr)
            each = torch.arange(len(shares), device=shares.device)
            kernels.spread_heads(of_edges, both[:, :, k:], bag_ptr, each, shares)
        if needs[2]:
            of_queries = product(of_probes, key, transposed=True).transpose(0, 1)
        if needs[6]:
            of_bias = product.outer(torch.ones_like(grad[:, :, :1]), grad).squeeze(2)
        of_weights = product.outer(queries, of_probes), product.outer(sums, grad), of_bias
        return None, None, None, of_inputs, of_edges, of_queries, of_shifts, *of_weights
