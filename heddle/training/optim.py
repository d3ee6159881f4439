"""Adam: torch's for the layers, and one that touches only the rows in use for learned tables."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from heddle.models.embedding import SparseTable
from heddle.ops.cpu.adam import adam_rows
from heddle.settings import TrainerSettings

BETAS, EPS = (0.9, 0.999), 1e-8


def sparse_tables(module: nn.Module) -> list[SparseTable]:
    return [part for part in module.modules() if isinstance(part, SparseTable)]


def dense_parameters(module: nn.Module) -> list[nn.Parameter]:
    tables = {id(table.weight) for table in sparse_tables(module)}
    return [p for p in module.parameters() if id(p) not in tables and p.numel()]


class Optimizer:
    def __init__(self, module: nn.Module, settings: TrainerSettings) -> None:
        self.settings, self.steps = settings, 0
        self.dense = torch.optim.Adam(
            dense_parameters(module), settings.lr, BETAS, EPS, settings.weight_decay, fused=True
        )
        self.tables = sparse_tables(module)
        self.moments: list[Tensor] = [
            table.weight.new_zeros(2, *table.weight.shape) for table in self.tables
        ]

    @property
    def lr(self) -> float:
        return self.dense.param_groups[0]["lr"]

    def step(self, scale: float = 1.0) -> None:
        """Apply the gradients, with the learning rates times `scale`, and clear them."""
        self.dense.param_groups[0]["lr"] = self.settings.lr * scale
        self.dense.step()
        self.dense.zero_grad()
        self.steps += 1
        correction = scale * math.sqrt(1 - BETAS[1] ** self.steps) / (1 - BETAS[0] ** self.steps)
        for table, (mean, square) in zip(self.tables, self.moments, strict=True):
            if gradient := table.take_gradient():
                rows, grad = gradient
                adam_rows(
                    table.weight,
                    mean,
                    square,
                    rows.long(),
                    grad,
                    step_size=(self.settings.embedding_lr or self.settings.lr) * correction,
                    betas=BETAS,
                    eps=EPS,
                    weight_decay=self.settings.embedding_weight_decay,
                )

    def state_dict(self) -> dict[str, Any]:
        return {"dense": self.dense.state_dict(), "moments": self.moments, "steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dense.load_state_dict(state["dense"])
        self.moments, self.steps = state["moments"], state["steps"]
