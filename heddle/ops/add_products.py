"""The CPU's grouped product fused with the sum into destinations, so that no message is stored."""

from typing import Any

import torch
from torch import Tensor

from heddle.ops.cpu import matmul as kernels
from heddle.ops.matmul import is_autocast


def can_fuse(inputs: Tensor, backend: str) -> bool:
    wide = inputs.dtype in (torch.float32, torch.float64)
    return backend in ("auto", "grouped") and inputs.is_cpu and wide and not is_autocast(inputs)


def add_products(out: Tensor, rows: Tensor, inputs: Tensor, ptr: Tensor, other: Tensor) -> Tensor:
    """`out.index_add_(0, rows, segment_matmul(inputs, ptr, other))`.

    `out` is contiguous, and the int32 `rows` ascend within each segment. Nothing is checked here:
    the arguments come from the sampler.
    """
    return _AddProducts.apply(out, rows, inputs, ptr, other)


class _AddProducts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, out: Tensor, rows: Tensor, inputs: Tensor, ptr: Tensor, other: Tensor
    ) -> Tensor:
        if inputs.shape[0]:
            kernels.add_product(out, rows, inputs, ptr, other)
        ctx.mark_dirty(out)
        ctx.save_for_backward(rows, inputs, ptr, other)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, inputs, ptr, other = ctx.saved_tensors
        needs, grad = ctx.needs_input_grad, grad.contiguous()
        if not inputs.shape[0]:
            return grad, None, torch.empty_like(inputs), None, torch.zeros_like(other)
        return (
            grad,
            None,
            kernels.product(grad, ptr, other.mT, None, rows) if needs[2] else None,
            None,
            kernels.outer(inputs, grad, ptr, rows) if needs[4] else None,
        )
