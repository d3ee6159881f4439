"""Matrices whose rows are divided among the ranks, and reading the rows that others hold.

Ranks do not read equally often: they get different numbers of the chunks of inference. So reads go
in rounds. In each, a rank asks for rows of one matrix, or for nothing, and all hand out what they
are asked for. A rank that has finished goes on with empty rounds until no rank asks any more.
"""

import weakref
from typing import TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")
_NOTHING = -1


def share(count: int, rank: int, size: int) -> slice:
    return slice(count * rank // size, count * (rank + 1) // size)


class Exchange:
    """The divided matrices of one job. Every rank must make them in the same order."""

    def __init__(self) -> None:
        self.matrices: list[weakref.ref[Slices]] = []

    def serve(self) -> None:
        """Hand out rows until every rank has come here."""
        while self.matrices and self.round(_NOTHING, None):
            pass

    def round(self, number: int, ids: Tensor | None) -> dict[int, Tensor]:
        """For each matrix that any rank asked about, the rows that this rank asked for."""
        size = distributed.get_world_size()
        counts = [0] * size if ids is None else self._matrix(number).counts(ids)
        requests = _swapped([(number, count) for count in counts])
        found = {}
        for asked in sorted({theirs for theirs, _ in requests} - {_NOTHING}):
            matrix = self._matrix(asked)
            wanted = [count * (theirs == asked) for theirs, count in requests]
            mine, sent = ids, counts
            if mine is None or asked != number:
                mine, sent = matrix.held.new_empty(0, dtype=torch.int64), [0] * size
            local = _all_to_all(mine.long(), sent, wanted) - matrix.part.start
            found[asked] = _all_to_all(matrix.held.index_select(0, local), wanted, sent)
        return found

    def _matrix(self, number: int) -> "Slices":
        matrix = self.matrices[number]()
        assert matrix is not None, "one rank has dropped a table that another still reads"
        return matrix


class Slices:
    """A matrix of `rows` rows, of which this rank has `held`, its `share` of them."""

    def __init__(self, held: Tensor, rows: int, exchange: Exchange) -> None:
        self.held, self.shape, self._exchange = held.detach(), (rows, held.shape[1]), exchange
        size = distributed.get_world_size()
        self.parts = [share(rows, rank, size) for rank in range(size)]
        self.part = self.parts[distributed.get_rank()]
        self._bounds = torch.tensor([0, *(part.stop for part in self.parts)], device=held.device)
        self._number = len(exchange.matrices)
        exchange.matrices.append(weakref.ref(self))

    def counts(self, ids: Tensor) -> list[int]:
        """How many of these ascending rows each rank holds."""
        return torch.searchsorted(ids.long(), self._bounds).diff().tolist()

    def read(self, ids: Tensor) -> Tensor:
        """Ascending rows, from whichever ranks hold them. Any rank may call this at any time."""
        return self._exchange.round(self._number, ids)[self._number]

    def deliver(self, ids: Tensor, values: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Send a value for each of some ascending rows to the row's rank. All ranks call this
        together, and each gets from every rank the positions in `held`, and their values."""
        self._exchange.serve()
        sent = self.counts(ids)
        coming = _swapped(sent)
        local = _all_to_all(ids.long(), sent, coming) - self.part.start
        values = _all_to_all(values, sent, coming)
        return list(zip(local.split(coming), values.split(coming), strict=True))


def _swapped(numbers: list[T]) -> list[T]:
    """Each rank gets its own entry from every rank."""
    mine = torch.tensor(numbers)
    distributed.all_to_all_single(theirs := torch.empty_like(mine), mine)
    return theirs.tolist()


def _all_to_all(rows: Tensor, sent: list[int], coming: list[int]) -> Tensor:
    out = rows.new_empty(sum(coming), *rows.shape[1:])
    distributed.all_to_all_single(out, rows.contiguous(), coming, sent)
    return out
