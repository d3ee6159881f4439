"""Adam: torch's for the layers, and one that touches only the rows in use for learned tables."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from heddle.models.embedding import sparse_tables, with_huge_pages
from heddle.ops.dispatch import kernels_for
from heddle.ranks import ALONE, Ranks
from heddle.settings import TrainerSettings
from heddle.training.distributed import mean_row_gradients

BETAS, EPS = (0.9, 0.999), 1e-8


def dense_parameters(module: nn.Module) -> list[nn.Parameter]:
    tables = {id(table.weight) for table in sparse_tables(module)}
    return [p for p in module.parameters() if id(p) not in tables and p.numel()]


class Optimizer:
    def __init__(self, module: nn.Module, settings: TrainerSettings, ranks: Ranks = ALONE) -> None:
        self.settings, self.ranks, self.steps = settings, ranks, 0
        self.dense = torch.optim.Adam(
            dense_parameters(module), settings.lr, BETAS, EPS, settings.weight_decay, fused=True
        )
        self.tables = sparse_tables(module)
        self.moments: list[Tensor] = [
            with_huge_pages(table.weight.new_empty(2, *table.weight.shape)).zero_()
            for table in self.tables
        ]

    @property
    def lr(self) -> float:
        return self.dense.param_groups[0]["lr"]

    @torch.no_grad()
    def step(self, scale: float = 1.0) -> None:
        """Apply the gradients, with the learning rates times `scale`, and clear them."""
        self.dense.param_groups[0]["lr"] = self.settings.lr * scale
        self.dense.step()
        self.dense.zero_grad()
        self.steps += 1
        correction = scale * math.sqrt(1 - BETAS[1] ** self.steps) / (1 - BETAS[0] ** self.steps)
        gradients = mean_row_gradients(self.tables, self.ranks)
        for table, (mean, square), gradient in zip(
            self.tables, self.moments, gradients, strict=True
        ):
            if gradient:
                rows, grad = gradient
                kernels_for(grad).adam_rows(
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
        self.steps = state["steps"]
        for own, stored in zip(self.moments, state["moments"], strict=True):
            own.copy_(stored)
