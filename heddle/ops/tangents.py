"""Forward-mode differentiation is refused, because `torch.library` would give zeros for it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def refuse_tangents(*tensors: Tensor | None) -> None:
    for tensor in tensors if forward_ad._current_level >= 0 else ():  # In forward mode.
        if tensor is not None and forward_ad.unpack_dual(tensor).primal is not tensor:
            _Probe.apply(tensor)


class _Probe(torch.autograd.Function):
    """torch calls `jvp` if the tensor has a tangent at any level of nested transforms."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        raise NotImplementedError(
            "Heddle's operators have no forward-mode derivatives, which torch.func.jvp and jacfwd "
            "need. Use backward() or torch.autograd.grad."
        )
