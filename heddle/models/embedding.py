"""Learned tables whose gradients and updates touch only the rows that a step used."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.batch import Lookup
from heddle.data.huge_pages import with_huge_pages
from heddle.data.transfer import send, staging
from heddle.ops import deduplicate
from heddle.ops.dispatch import kernels_for
from heddle.ops.segments import offsets
from heddle.runtime.ranks import ALONE, Ranks
from heddle.runtime.slices import Slices

AT_ONCE_BYTES = 1 << 24  # Of a sharded table's other rows, while it is drawn or evaluated.
_holders = ContextVar("holders", default=ALONE)


@contextmanager
def divided_among(ranks: Ranks) -> Iterator[None]:
    """A table that is made within this holds only this rank's share of its rows."""
    token = _holders.set(ranks)
    try:
        yield
    finally:
        _holders.reset(token)


@dataclass(frozen=True)
class AdamStep:
    step_size: float  # With both bias corrections.
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class LearnedTable(nn.Module):
    """A table of rows that learn. It keeps its own gradient and Adam's state, row by row.

    A sharded one has only the rows in `part`, both in `weight` and in `moments`.
    """

    def __init__(self, rows: int, width: int, std: float) -> None:
        super().__init__()
        self.rows, self.width, self.holders = rows, width, _holders.get()
        self.weight = nn.Parameter(self._drawn(std))
        self.nbytes = rows * width * self.weight.element_size()
        self.moments = torch.empty(0)  # [2, rows, width], from `start_training` on
        self.slices: Slices | None = None  # Likewise, for a sharded one.
        self.gradients: list[tuple[Tensor, Tensor]] = []  # Of each read: rows, and their gradient.

    @property
    def part(self) -> slice:
        return self.holders.part(self.rows)

    @property
    def _rows_at_once(self) -> int:
        return max(1, min(AT_ONCE_BYTES // (4 * self.width), self.rows // self.holders.size))

    def _drawn(self, std: float) -> Tensor:
        """A rank draws all rows and keeps its own, so that it starts as a replica would.

        torch draws normal values in sixteens. Blocks of whole sixteens, of which the last is not
        shorter than one, therefore give the same values as a single call.
        """
        part = self.part
        held = with_huge_pages(torch.empty(part.stop - part.start, self.width))
        if self.holders.size == 1 or held.is_meta:
            return held.normal_(std=std)
        starts = range(0, max(1, self.rows - 15), 16 * max(1, self._rows_at_once // 16))
        for start, stop in zip(starts, [*starts[1:], self.rows], strict=True):
            block = torch.empty(stop - start, self.width).normal_(std=std)
            copy_overlap(held, part.start, block, start)
        return held

    def make_whole(self) -> None:
        """Before training, turn a sharded table into a replica. All ranks call this."""
        if self.holders.size > 1:
            held = self.weight.detach()
            parts = self.holders.gather_rows(held, self.holders.gather(len(held)))
            self.weight, self.holders = nn.Parameter(torch.cat(parts)), ALONE

    def forward(self, lookup: Lookup, device: torch.device | None = None) -> Tensor:
        """The weighted sum of each bag of a lookup, which the loader has made ahead of the step."""
        device = device or self.weight.device
        if self.slices and not torch.is_grad_enabled():
            return send(self._sums_in_turns(lookup, self.slices), device)
        return _ReadBags.apply(self.weight, lookup, device, self.gradients, self.slices)

    def _sums_in_turns(self, lookup: Lookup, slices: Slices) -> Tensor:
        """Inference takes every neighbour, so a single chunk may need all rows of the table."""
        held, weights = slices.held, _weights(lookup, slices.held)
        total = held.new_zeros(len(lookup.ptr) - 1, self.width)
        sums, step = torch.empty_like(total), self._rows_at_once
        for start in range(0, len(lookup.ids), step):
            inside = (lookup.index >= start) & (lookup.index < start + step)
            bags = offsets(inside)[lookup.ptr], lookup.index[inside] - start
            rows = slices.read(lookup.ids[start : start + step])
            shares = None if weights is None else weights[inside]
            total += kernels_for(held).reduce_into(sums, rows, *bags, shares, "sum")
        return total

    def start_training(self, ranks: Ranks, moments: int = 2) -> None:
        """Once the table is on its device. Adam keeps two `moments`."""
        if self.holders.size > 1:
            self.slices = Slices(self.weight, self.rows, ranks.exchange)
        else:
            ranks.copy_lead_([self.weight])
        self.moments = with_huge_pages(self.weight.new_empty(moments, *self.weight.shape)).zero_()

    def take_gradients(self) -> list[tuple[Tensor, Tensor]]:
        """For each read since the last call, its distinct rows and their gradient. At least one."""
        none = self.weight.detach()[:0]
        gradients = self.gradients.copy() or [(none.new_empty(0, dtype=torch.int64), none)]
        self.gradients.clear()
        return gradients

    def take_gradient(self) -> tuple[Tensor, Tensor]:
        """The rows used since the last call, and the summed gradient of each."""
        return sum_row_gradients(self.take_gradients())

    @torch.no_grad()
    def update(self, rows: Tensor, grad: Tensor, step: AdamStep) -> None:
        if len(rows):
            kernels_for(grad).adam_rows(self.weight, *self.moments, rows.long(), grad, **vars(step))


def learned_tables(module: nn.Module) -> list[LearnedTable]:
    return [part for part in module.modules() if isinstance(part, LearnedTable)]


def named_tables(module: nn.Module) -> dict[str, LearnedTable]:
    """By the name that each one's weight has in the `state_dict`."""
    parts = module.named_modules()
    return {f"{name}.weight": part for name, part in parts if isinstance(part, LearnedTable)}


def whole_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """Those of the `state_dict`, with all rows of a sharded table."""
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    return shapes | {name: (part.rows, part.width) for name, part in named_tables(module).items()}


def count_parameters(module: nn.Module) -> int:
    elsewhere = sum(part.rows * part.width - part.weight.numel() for part in learned_tables(module))
    return sum(weight.numel() for weight in module.parameters()) + elsewhere


def copy_overlap(target: Tensor, target_start: int, source: Tensor, source_start: int) -> None:
    """Both are spans of one table's rows. Copy those that they have in common."""
    first = max(target_start, source_start)
    if (count := min(target_start + len(target), source_start + len(source)) - first) > 0:
        rows = source.narrow(0, first - source_start, count)
        target.narrow(0, first - target_start, count).copy_(rows)


def dense_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Those that torch's optimiser updates."""
    tables = {id(table.weight) for table in learned_tables(module)}
    return [p for p in module.parameters() if id(p) not in tables and p.numel() and p.requires_grad]


def place_module(module: nn.Module, tables: torch.device, rest: torch.device) -> None:
    """Move the learned tables to one device, and all else to another."""
    if isinstance(module, LearnedTable):
        module.to(tables)
    elif learned_tables(module):
        module._apply(lambda tensor: tensor.to(rest), recurse=False)
        for child in module.children():
            place_module(child, tables, rest)
    else:
        module.to(rest)


def sum_row_gradients(gradients: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Merge (distinct rows, their gradients) pairs into one, in a fixed order.

    Off the host, counting the distinct rows would mean a read-back. There a row keeps its repeats,
    and each has the whole sum.
    """
    if len(gradients) == 1:
        return gradients[0]
    rows = torch.cat([read for read, _ in gradients])
    if rows.is_cpu:
        rows, slots = deduplicate(rows)
    else:
        slots = torch.searchsorted(rows.sort().values, rows)
    total = gradients[0][1].new_zeros(len(rows), gradients[0][1].shape[1])
    parts = slots.long().split([len(read) for read, _ in gradients])
    for part, (_, grad) in zip(parts, gradients, strict=True):
        total.index_add_(0, part, grad)
    return rows, total if rows.is_cpu else total.index_select(0, slots)


class _ReadBags(torch.autograd.Function):
    """Reduces straight from the table, and spreads the gradient over only the rows read."""

    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        lookup: Lookup,
        device: torch.device,
        gradients: list[Any],
        slices: Slices | None,
    ) -> Tensor:
        ctx.lookup, ctx.gradients = lookup, gradients
        if slices:
            table, index = slices.read(lookup.ids), lookup.index
        else:
            index = lookup.ids.index_select(0, lookup.index)
        bags = lookup.ptr, index, _weights(lookup, table)
        out = staging((len(lookup.ptr) - 1, table.shape[1]), table, device)
        return send(kernels_for(table).reduce_into(out, table, *bags, "sum"), device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        lookup = ctx.lookup
        grad = send(grad, lookup.ids.device)
        bags = lookup.ptr, lookup.index, _weights(lookup, grad)
        rows = kernels_for(grad).spread(grad, *bags, False, len(lookup.ids))
        ctx.gradients.append((lookup.ids, rows))
        return None, None, None, None, None


def _weights(lookup: Lookup, like: Tensor) -> Tensor | None:
    return None if lookup.weights is None else lookup.weights.to(like.dtype)
