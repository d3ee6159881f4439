"""What follows a hidden layer: its norm, ReLU and dropout, and the split into node types.

On the CPU this is one kernel in each direction. On a GPU it is torch's norm and the dropout kernel,
which are one launch each already.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from heddle.ops.cpu import activation as fused
from heddle.ops.dropout import dropout


def activate(
    inputs: Tensor, norm: nn.LayerNorm | None, p: float, key: int, counts: Sequence[int] = ()
) -> Sequence[Tensor]:
    """`dropout(relu(norm(inputs)))` of a matrix, in parts of `counts` rows, or else in one part."""
    weight, bias, eps = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    is_fused = inputs.is_cpu and inputs.dtype in fused.NUMPY_TYPES
    if not is_fused or (weight is not None and weight.dtype != inputs.dtype):
        return _parts(dropout(inputs if norm is None else norm(inputs), p, key, relu=True), counts)
    if torch.is_grad_enabled():
        return _Activate.apply(inputs.contiguous(), weight, bias, (eps, p, key), counts)
    return _parts(_forward(inputs.contiguous(), weight, bias, (eps, p, key)), counts)


def _parts(rows: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
    return rows.split_with_sizes(counts) if len(counts) > 1 else (rows,)


def _forward(inputs: Tensor, weight: Any, bias: Any, numbers: tuple[float, float, int]) -> Tensor:
    if weight is None:
        return dropout(inputs, *numbers[1:], relu=True)
    return fused.normalised(inputs, weight, bias, *numbers)


class _Activate(torch.autograd.Function):
    """It makes the parts itself, so that their gradients need not be joined."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Any, bias: Any, numbers: Any, counts: Any) -> Any:
        out, ctx.numbers = _forward(inputs, weight, bias, numbers), numbers
        ctx.save_for_backward(out, None if weight is None else inputs, weight)
        return _parts(out, counts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (out, inputs, weight), (eps, p, _) = ctx.saved_tensors, ctx.numbers
        norm = None if weight is None else (inputs, weight, eps)
        return *fused.gradients([grad.contiguous() for grad in grads], out, p, norm), None, None
