"""`torch.optim.Adam(fused=True)`, through its function. The class imports torch's compiler, which
adds more than a second to the start of every run."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

BETAS, EPS = (0.9, 0.999), 1e-8
STATE = "exp_avg", "exp_avg_sq", "step"


def adam_step(
    weights: list[Tensor],
    state: MutableMapping[Tensor, Any],
    group: dict[str, Any],
    decoupled: bool,
) -> None:
    """Apply the gradients of `weights`. `state` and `group` are as in the class."""
    for weight in weights:
        if not state.get(weight):
            zeros = torch.zeros_like(weight), torch.zeros_like(weight)
            count = weight.new_zeros((), dtype=torch.float32)
            state[weight] = dict(zip(STATE, (*zeros, count), strict=True))
    means, squares, counts = ([state[weight][name] for weight in weights] for name in STATE)
    grads: list[Any] = [weight.grad for weight in weights]
    options = {"lr": group["lr"], "weight_decay": group["weight_decay"], "eps": EPS}
    options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "fused": True}
    options |= {"decoupled_weight_decay": decoupled, "amsgrad": False, "maximize": False}
    adam(weights, grads, means, squares, [], counts, **options)
