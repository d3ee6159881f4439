"""All that learns, as one module that takes a batch of the loader."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.batch import Batch
from heddle.engine.pipeline import Pipeline
from heddle.models.embedding import dense_parameters, learned_tables
from heddle.ops.precision import bfloat16_products
from heddle.runtime.errors import HeddleError
from heddle.training.distributed import average_gradients, mean_row_gradients
from heddle.training.optim import Optimizer


@dataclass(frozen=True)
class Step:
    """One rank's batch. With `trainer.accumulate`, several of these make one update."""

    batch: Batch
    targets: tuple[Any, ...]  # What the task's loss takes after the outputs.
    items: int  # Of the whole update, on all ranks together.
    counts: bool  # False for a batch that has no items, and runs one only to keep in step.
    seconds: dict[str, float]  # Spent on preparing it.
    is_last: bool  # Among those of its update.


class Network(nn.ModuleDict):
    """The `model` and its task's `head`. A backward pass ends with the ranks' mean gradients.

    Heddle's `optimizer` reads a learned table's gradient row by row. Without it, a backward pass
    fills in the table's `grad`, which any other optimiser reads.
    """

    def __init__(self, pipeline: Pipeline, head: nn.Module) -> None:
        self._device, self._ranks = pipeline.placement.compute, pipeline.ranks
        super().__init__({"model": pipeline.model, "head": head.to(self._device)})
        self._is_low = pipeline.settings.trainer.precision == "bf16"
        self._dense, self._tables = dense_parameters(self), learned_tables(self)
        self._ranks.copy_lead_([*self._dense])
        self.optimizer: Optimizer | None = None
        self._versions = 0

    def forward(self, step: Step) -> Tensor:
        """A row of outputs for each seed."""
        model: Any = self["model"]
        if model.foreign:  # So that its own dropout repeats when a run resumes.
            torch.manual_seed(step.batch.key)
        with bfloat16_products(self._device, self._is_low):
            outputs = model(step.batch)
        self._ranks.exchange.serve()  # The caller's own collectives may come next.
        outputs = outputs.float() if self._is_low else outputs
        if not outputs.requires_grad:
            return outputs
        if self.optimizer:
            self._refuse_skipped_tables()
            self.optimizer.is_midway = not step.is_last
        if not self.optimizer or (step.is_last and self._ranks.size > 1):
            engine = torch.autograd.Variable._execution_engine
            outputs.register_hook(lambda _: engine.queue_callback(self._finish_backward))
        return outputs

    def summed_loss(self, step: Step) -> Tensor:
        head: Any = self["head"]
        loss = head.loss(self(step), *step.targets)
        self._ranks.exchange.serve()
        return loss if step.counts else loss * 0

    def share(self, summed_loss: Tensor, step: Step) -> Tensor:
        """Its gradients add up to those of the mean loss of the whole update."""
        return summed_loss / (step.items / self._ranks.size)

    @torch.no_grad()
    def _finish_backward(self) -> None:
        average_gradients(self._dense, self._ranks)
        if self.optimizer:
            return
        gradients = mean_row_gradients(self._tables, self._ranks)
        for table, (rows, grad) in zip(self._tables, gradients, strict=True):
            if table.weight.requires_grad:
                whole = torch.zeros_like(table.weight).index_copy_(0, rows.long(), grad)
                table.weight.grad = (
                    whole if table.weight.grad is None else whole + table.weight.grad
                )

    def _refuse_skipped_tables(self) -> None:
        before, self._versions = self._versions, sum(weight._version for weight in self._dense)
        if before != self._versions and any(table.gradients for table in self._tables):
            raise HeddleError(
                "The layers were updated, and the learned tables were not. After job.optimizer(), "
                "only that optimiser steps the tables. Step it, or do not call job.optimizer()."
            )
