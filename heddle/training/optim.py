"""The optimiser: torch's rules for the layers, and the same for the rows that a step used."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.transfer import map_tensors
from heddle.models.embedding import AdamStep, LearnedTable, dense_parameters, learned_tables
from heddle.runtime.ranks import ALONE, Ranks
from heddle.runtime.slices import Slices
from heddle.settings import TrainerSettings
from heddle.training import dense_adam
from heddle.training.distributed import mean_row_gradients
from heddle.training.stored_weights import load_rows

log = logging.getLogger(__name__)


class Optimizer(torch.optim.Optimizer):
    """The first parameter group holds the layers, and the second the learned tables.

    It overrides each method of torch's class that would import torch's compiler.

    Args:
        decay_steps: The step at which the learning rates reach zero, if they fall.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: TrainerSettings,
        ranks: Ranks = ALONE,
        decay_steps: int | None = None,
    ) -> None:
        self.settings, self.ranks, self.decay_steps = settings, ranks, decay_steps
        self.steps, self.lr = 0, settings.lr  # `lr` is the layers' at the last step.
        # With `trainer.accumulate`: whether more batches belong to the step in hand.
        self.is_midway = False
        self._weights: list[Tensor] = list(dense_parameters(module))
        self.tables, self._adam = learned_tables(module), dense_adam.Adam()
        for table in self.tables:
            table.start_training(ranks, moments=0 if settings.optimizer == "sgd" else 2)
        self._moments = [
            [Slices(moment, table.rows, ranks.exchange) for moment in table.moments]
            if table.slices
            else table.moments
            for table in self.tables
        ]
        self.averages = [weight.detach().clone() for weight in self._weights if settings.average]
        of_tables = {
            "params": [table.weight for table in self.tables],
            "lr": settings.embedding_lr or settings.lr,
            "weight_decay": settings.embedding_weight_decay,
        }
        groups: list[dict[str, Any]] = [{"params": self._weights}, of_tables]
        rates = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        super().__init__(groups, {**rates, "betas": dense_adam.BETAS})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        weights = [given] if isinstance(given, Tensor) else list(given)
        self.param_groups.append(self.defaults | param_group | {"params": weights})

    @property
    def _dense_groups(self) -> list[dict[str, Any]]:
        return [self.param_groups[0], *self.param_groups[2:]]

    @property
    def _dense_weights(self) -> list[Tensor]:
        return [weight for group in self._dense_groups for weight in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not self.is_midway:
            for weight in self._dense_weights:
                weight.grad = None if set_to_none or weight.grad is None else weight.grad.zero_()
            for table in self.tables:
                table.gradients.clear()

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        self.update()
        return loss

    def update(self) -> None:
        """`step`, without the hooks and the profiler's record that torch wraps it in."""
        if not self.is_midway:
            self._update()

    def _scale(self) -> float:
        """Of all learning rates, at the coming step."""
        if self.steps == self.decay_steps:
            log.warning("Warning: trainer.lr_decay has reached zero, so no weight moves any more.")
        left = max(0.0, 1 - self.steps / self.decay_steps) if self.decay_steps else 1.0
        return left * min(1.0, (self.steps + 1) / max(1, self.settings.warmup_steps))

    @torch.no_grad()
    def _update(self) -> None:
        settings, scale = self.settings, self._scale()
        self.steps, self.lr = self.steps + 1, self.param_groups[0]["lr"] * scale
        gradients = mean_row_gradients(self.tables, self.ranks)
        if settings.grad_clip:
            self._clip(settings.grad_clip, gradients)
        for group in self._dense_groups:
            self._update_layers(group | {"lr": group["lr"] * scale})
        if self.averages:
            # A short memory at first, so that the initial weights are soon forgotten.
            decay = min(settings.average, self.steps / (self.steps + 4))
            torch._foreach_lerp_(self.averages, self._weights, 1 - decay)
        for table, (rows, grad) in zip(self.tables, gradients, strict=True):
            self._update_rows(table, rows, grad, scale)

    def _update_layers(self, group: dict[str, Any]) -> None:
        """A weight without a gradient stays as it is."""
        if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
            return
        if self.settings.optimizer == "sgd":
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(weights, [weight.grad for weight in weights], alpha=-group["lr"])
        else:
            self._adam.step(weights, self.state, group, self.settings.optimizer == "adamw")

    def _update_rows(self, table: LearnedTable, rows: Tensor, grad: Tensor, scale: float) -> None:
        group, kind = self.param_groups[1], self.settings.optimizer
        lr, decay, betas = group["lr"], group["weight_decay"], group["betas"]
        if kind == "sgd" or (kind == "adamw" and decay):
            used = table.weight.index_select(0, rows).mul_(1 - lr * scale * decay)
            used = used.sub_(grad, alpha=lr * scale) if kind == "sgd" else used
            table.weight.index_copy_(0, rows.long(), used)
        if kind != "sgd":
            correction = (
                scale * math.sqrt(1 - betas[1] ** self.steps) / (1 - betas[0] ** self.steps)
            )
            step = AdamStep(lr * correction, betas, dense_adam.EPS, decay * (kind == "adam"))
            table.update(rows, grad, step)

    def _clip(self, most: float, of_tables: list[tuple[Tensor, Tensor]]) -> None:
        """Scale all gradients so that their joint norm is at most `most`. Nothing is read back."""
        dense = [weight.grad for weight in self._dense_weights if weight.grad is not None]
        total = torch.nn.utils.get_total_norm(dense).square()
        for table, (rows, grad) in zip(self.tables, of_tables, strict=True):
            squares = grad.square().sum(1)
            if not rows.is_cpu:  # There a row may be repeated, with its whole gradient each time.
                ordered = rows.sort().values
                ends = [torch.searchsorted(ordered, rows, right=side) for side in (False, True)]
                squares /= ends[1] - ends[0]
            part = self.ranks.sum_(squares.sum()) if table.slices else squares.sum()
            total = total + part.to(total.device) if dense else total.to(part.device) + part
        factor = (most / (total.sqrt() + 1e-6)).clamp(max=1)
        for grad in (*dense, *(grad for _, grad in of_tables)):
            grad.mul_(factor.to(grad.device))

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
        for average, weight in zip(
            self.averages if self.steps else (), self._weights, strict=False
        ):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)

    def state_dict(self) -> dict[str, Any]:
        weights = enumerate(self._dense_weights)
        dense = {number: self.state[weight] for number, weight in weights if self.state.get(weight)}
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self.param_groups]
        rest = {"moments": self._moments, "averages": self.averages, "steps": self.steps}
        return {"dense": {"state": dense, "groups": groups}, **rest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank calls this, and only the first one's `state_dict` counts."""

        def small_parts() -> tuple[Any, ...]:
            parts = state_dict["dense"], state_dict["steps"], state_dict["averages"]
            return map_tensors(parts, Tensor.clone)  # They may be mapped from a file.

        (dense, self.steps, averages), weights = self.ranks.lead(small_parts), self._dense_weights
        self.state.clear()
        self._adam = dense_adam.Adam()
        for number, state in dense["state"].items():
            weight = weights[number]
            self.state[weight] = {name: state[name].to(weight.device) for name in dense_adam.STATE}
        for group, stored in zip(self.param_groups, dense.get("groups", ()), strict=False):
            group.update(stored)
        for average, values in zip(self.averages, averages, strict=True):
            average.copy_(values)
        for number, table in enumerate(self.tables):
            for which, moment in enumerate(table.moments):
                values = state_dict["moments"][number][which] if self.ranks.leads else None
                load_rows(moment, table.part, values, self.ranks)
