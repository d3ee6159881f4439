"""`torch.optim.Adam(fused=True)`, through its kernel. The class imports torch's compiler, which
adds more than a second to the start of every run, and sorts its weights again at every step."""

from collections import defaultdict
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

BETAS, EPS = (0.9, 0.999), 1e-8
STATE = "exp_avg", "exp_avg_sq", "step"

State = MutableMapping[Tensor, Any]


class _Together:
    """Weights of one device and dtype. Their counts of steps become views of one tensor."""

    def __init__(self, weights: list[Tensor], state: State) -> None:
        for weight in weights:
            if not state.get(weight):
                zeros = torch.zeros_like(weight), torch.zeros_like(weight)
                count = weight.new_zeros((), dtype=torch.float32)
                state[weight] = dict(zip(STATE, (*zeros, count), strict=True))
        self.weights, self.steps = weights, torch.stack([state[w]["step"] for w in weights])
        for weight, count in zip(weights, self.steps.unbind(), strict=True):
            state[weight]["step"] = count
        self.lists = [[state[weight][name] for weight in weights] for name in STATE]


class Adam:
    """It keeps the lists of its last step. After a change to the state, make a new one."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[list[int], list[_Together]]] = {}  # For each group.

    def step(
        self, weights: list[Tensor], state: State, group: dict[str, Any], decoupled: bool
    ) -> None:
        """Apply the gradients of `weights`. `state` and `group` are as in the class."""
        key, names = id(group["params"]), list(map(id, weights))
        if key not in self._kept or self._kept[key][0] != names:
            by_kind = defaultdict(list)
            for weight in weights:
                by_kind[weight.device, weight.dtype].append(weight)
            self._kept[key] = names, [_Together(alike, state) for alike in by_kind.values()]
        options = {"lr": group["lr"], "weight_decay": group["weight_decay"], "eps": EPS}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1]}
        kernel: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
        for own in self._kept[key][1]:
            own.steps += 1
            grads, (means, squares, counts) = [weight.grad for weight in own.weights], own.lists
            kernel(
                own.weights,
                grads,
                means,
                squares,
                [],
                counts,
                amsgrad=False,
                maximize=False,
                **options,
            )
