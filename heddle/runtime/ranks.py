"""The processes of one job, and what they do together. With one process, all of it is free.

Every rank must make the same calls in the same order. Tensors on the host go through gloo, and
those on a GPU through NCCL. With sharded tables, a rank that comes to one of these calls first
hands out rows to those that are still computing, so no other code needs to know of them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from heddle.runtime.errors import HeddleError
from heddle.runtime.slices import Exchange, share

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # Among those on this host.
    local_size: int = 1
    exchange: Exchange = field(default_factory=Exchange, compare=False, repr=False)

    @property
    def leads(self) -> bool:
        """The first rank alone reads and writes the run folder."""
        return self.rank == 0

    def part(self, count: int) -> slice:
        """This rank's share of `count` items."""
        return share(count, self.rank, self.size)

    def gather(self, value: T) -> list[T]:
        """Every rank's small Python value."""
        values = [value] * self.size
        if self.size > 1:
            self.exchange.serve()
            distributed.all_gather_object(values, value)
        return values

    def lead(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank. All get its result, or raise the user's mistake."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome[0] = action()
            except (HeddleError, OSError) as error:
                outcome[0] = HeddleError(str(error))
        self.exchange.serve()
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], HeddleError):
            raise outcome[0]
        return outcome[0]

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            self.exchange.serve()
            distributed.all_reduce(tensor)
        return tensor

    def max_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            self.exchange.serve()
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor

    def copy_lead_(self, tensors: Sequence[Tensor]) -> None:
        self.exchange.serve()
        for tensor in tensors if self.size > 1 else ():
            if tensor.numel():
                distributed.broadcast(tensor.detach(), 0)

    def gather_rows(self, rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Every rank's rows, given how many each has."""
        padded = rows.new_empty(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        self.exchange.serve()
        distributed.all_gather(parts, padded)
        return [part[:count] for part, count in zip(parts, counts, strict=True)]

    def map(self, function: Callable[[T], Tensor], items: Sequence[T]) -> Iterator[Tensor]:
        """`function` of each item in order, on every rank. Each is computed by one rank."""
        if self.size == 1:
            yield from map(function, items)
            return
        for start in range(0, len(items), self.size):
            turn = items[start : start + self.size]
            made = function(turn[self.rank]) if self.rank < len(turn) else torch.empty(0)
            kinds = self.gather((made.shape, made.dtype, made.device.type))
            for owner, (shape, dtype, device) in enumerate(kinds[: len(turn)]):
                mine = owner == self.rank
                result = (
                    made.contiguous() if mine else torch.empty(shape, dtype=dtype, device=device)
                )
                if result.numel():
                    distributed.broadcast(result, owner)
                yield result


ALONE = Ranks()
