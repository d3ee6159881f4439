"""Adam: torch's for the layers, and each learned table's own for the rows in use."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.transfer import map_tensors
from heddle.models.embedding import AdamStep, dense_parameters, learned_tables
from heddle.runtime.ranks import ALONE, Ranks
from heddle.runtime.slices import Slices
from heddle.settings import TrainerSettings
from heddle.training import dense_adam
from heddle.training.dense_adam import BETAS, DenseAdam
from heddle.training.distributed import mean_row_gradients
from heddle.training.stored_weights import load_rows


class Optimizer:
    def __init__(self, module: nn.Module, settings: TrainerSettings, ranks: Ranks = ALONE) -> None:
        self.settings, self.ranks, self.steps = settings, ranks, 0
        self._weights: list[Tensor] = list(dense_parameters(module))
        self.dense = DenseAdam(self._weights, settings.lr, settings.weight_decay)
        self.tables = learned_tables(module)
        for table in self.tables:
            table.start_training(ranks)
        self._moments = [
            [Slices(moment, table.rows, ranks.exchange) for moment in table.moments]
            if table.slices
            else table.moments
            for table in self.tables
        ]
        self.averages = [weight.detach().clone() for weight in self._weights if settings.average]

    @property
    def lr(self) -> float:
        return self.dense.lr

    @torch.no_grad()
    def step(self, scale: float = 1.0) -> None:
        """Apply the gradients, with the learning rates times `scale`, and clear them."""
        settings = self.settings
        self.dense.lr = settings.lr * scale
        self.dense.step()
        self.steps += 1
        if self.averages:
            # A short memory at first, so that the initial weights are soon forgotten.
            decay = min(settings.average, self.steps / (self.steps + 4))
            torch._foreach_lerp_(self.averages, self._weights, 1 - decay)
        correction = scale * math.sqrt(1 - BETAS[1] ** self.steps) / (1 - BETAS[0] ** self.steps)
        rate = (settings.embedding_lr or settings.lr) * correction
        step = AdamStep(rate, BETAS, dense_adam.EPS, settings.embedding_weight_decay)
        gradients = mean_row_gradients(self.tables, self.ranks)
        for table, (rows, grad) in zip(self.tables, gradients, strict=True):
            table.update(rows, grad, step)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this, the layers have their averaged weights, if `trainer.average` is set."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for average, weight in zip(self.averages, self._weights, strict=False):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)

    def state_dict(self) -> dict[str, Any]:
        rest = {"moments": self._moments, "averages": self.averages, "steps": self.steps}
        return {"dense": self.dense.state_dict(), **rest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Every rank calls this, and only the first one's `state` counts."""

        def small_parts() -> tuple[Any, ...]:
            parts = state["dense"], state["steps"], state["averages"]
            return map_tensors(parts, Tensor.clone)  # They may be mapped from a file.

        dense, self.steps, averages = self.ranks.lead(small_parts)
        self.dense.load_state_dict(dense)
        for average, values in zip(self.averages, averages, strict=True):
            average.copy_(values)
        stored = state["moments"] if self.ranks.leads else [(None, None)] * len(self.tables)
        for table, moments in zip(self.tables, stored, strict=True):
            for moment, values in zip(table.moments, moments, strict=True):
                load_rows(moment, table.part, values, self.ranks)
