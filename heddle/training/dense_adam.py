"""`torch.optim.Adam(fused=True)`, through its function. The class imports torch's compiler, which
adds more than a second to the start of every run."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

BETAS, EPS = (0.9, 0.999), 1e-8
_STATE = "exp_avg", "exp_avg_sq", "step"


class DenseAdam:
    """Its stored state is that of the class, under `state`."""

    def __init__(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        self.weights, self.lr, self.weight_decay = weights, lr, weight_decay
        self._state: dict[int, list[Tensor]] = {}  # From a weight's first gradient on.

    def step(self) -> None:
        """Apply the gradients, and clear them. A weight without one stays as it is."""
        rows = []
        for number, weight in enumerate(self.weights):
            if (grad := weight.grad) is not None:
                if number not in self._state:
                    count = weight.new_zeros((), dtype=torch.float32)
                    self._state[number] = [*(torch.zeros_like(weight) for _ in range(2)), count]
                rows.append((weight, grad, *self._state[number]))
                weight.grad = None
        if not rows:
            return
        weights, grads, means, squares, counts = map(list, zip(*rows, strict=True))
        rates: dict[str, Any] = {"beta1": BETAS[0], "beta2": BETAS[1], "lr": self.lr, "eps": EPS}
        rates |= {"weight_decay": self.weight_decay, "amsgrad": False, "maximize": False}
        adam(weights, grads, means, squares, [], counts, fused=True, **rates)

    def state_dict(self) -> dict[str, Any]:
        named = {n: dict(zip(_STATE, state, strict=True)) for n, state in self._state.items()}
        return {"state": named}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self._state = {
            number: [state[name].to(self.weights[number].device, copy=True) for name in _STATE]
            for number, state in stored["state"].items()
        }
