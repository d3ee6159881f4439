"""The neighbourhoods of many timed seeds, from which each step's are cut out.

Where a draw does not depend on the step, one large sample does the work of many small ones, with
their edge inputs and history. What is cut out of it is what sampling the step's seeds would give.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from heddle.data.batch import EdgeInputs, Lookup, SeedHistory
from heddle.data.blocks import Bags, Block, Sample
from heddle.ops import deduplicate
from heddle.ops.cpu import subsample
from heddle.ops.cpu.sampling import offsets


@dataclass(frozen=True)
class PooledSample(Sample):
    """It comes with these parts of its batch, and without `Bags.edges`."""

    edge_inputs: tuple[EdgeInputs, ...]
    history: SeedHistory | None


class _Level:
    """One block as `subsample` reads it. Its sources are rows of the level `below`, if any."""

    def __init__(self, block: Block, edge_inputs: EdgeInputs, below: "_Level | None") -> None:
        by_type, self.edge_inputs, self.below = block.bags, edge_inputs, below
        counts = block.dst_counts, [len(bags.ptr) - 1 for bags in by_type]
        self.starts = np.stack([offsets(np.array(of_types)) for of_types in counts])
        shifts = below.starts[0] if below else np.zeros(len(by_type), np.int64)

        def as_rows(parts: Sequence[Tensor]) -> np.ndarray:
            shifted = [part.numpy() + shift for part, shift in zip(parts, shifts, strict=False)]
            return np.concatenate(shifted, dtype=np.int32)

        self.sources = as_rows([bags.index for bags in by_type])
        ptr, roots = block.dst_ptr.numpy(), as_rows([bags.roots for bags in by_type])
        self.dsts = np.stack([ptr[:-1], ptr[1:], roots], axis=1, dtype=np.int32)
        sizes = np.concatenate([np.diff(bags.ptr) for bags in by_type])
        numbers = np.concatenate([np.arange(len(bags.dst)) for bags in by_type])
        ends = offsets(np.concatenate([np.diff(bags.bag_ptr) for bags in by_type]))
        columns = [np.arange(len(sizes)).repeat(sizes), numbers, ends[:-1], ends[1:]]
        self.bags = np.stack(columns, axis=1, dtype=np.int32).take(block.dst_bags.numpy(), 0)
        self.places = np.empty(len(self.dsts), np.int32)

    def select(self, rows: np.ndarray) -> list[tuple[Block, EdgeInputs]]:
        """The blocks that reach these ascending rows, input layer first."""
        tables, n, below = (self.dsts, self.bags, self.sources), len(self.edge_inputs), self.below
        short, long, sizes = subsample.select_block(rows, *tables, self.starts)
        (short_sizes, long_sizes), lower = sizes.tolist(), []
        if below:
            sources = short[: sum(short_sizes[: 2 * n])]
            lower = below.select(subsample.renumber(sources, below.starts[0], below.places))
        ints = torch.from_numpy(short).split_with_sizes(short_sizes)
        ptrs = torch.from_numpy(long).split_with_sizes(long_sizes[: 3 * n + 2])
        by_type, edge_inputs = [], []
        for number, parts in enumerate(self.edge_inputs):
            index, roots, dst, chosen = ints[number:-1:n]
            bag_ptr, ptr, edge_ptr = ptrs[number:-2:n]
            by_type.append(Bags(index, bag_ptr, ptr, ptr, dst, roots, host_edge_ptr=edge_ptr))
            edge_inputs.append(tuple([_rows_of(part, chosen) for part in parts]))
        return [*lower, (Block(tuple(by_type), ptrs[-2], ints[-1], ptrs[-1]), tuple(edge_inputs))]


def _rows_of(part: Tensor | Lookup, bags: Tensor) -> Tensor | Lookup:
    if isinstance(part, Tensor):
        return part.index_select(0, bags)
    assert part.weights is not None
    given = bags, part.ptr, part.index, part.weights
    ptr, index, weights = subsample.select_bags(*(tensor.numpy() for tensor in given))
    ids = part.ids.numpy()
    used = subsample.renumber(index, np.array([0, len(ids)]), np.empty(len(ids), np.int32))
    return Lookup(*map(torch.from_numpy, (ids[used], ptr, index, weights)))


class Pool:
    """All of it is on the host. `edge_inputs` have a row for each bag."""

    def __init__(
        self, sample: Sample, edge_inputs: Sequence[EdgeInputs], history: SeedHistory | None
    ) -> None:
        """`sample` and `history` are those of `distinct_seeds`."""
        assert sample.seed_time is not None
        self._seeds, self._type_starts = sample.seeds.numpy(), sample.type_starts
        self._times, self._history, level = sample.seed_time.numpy(), history, None
        for block, inputs in zip(sample.blocks, edge_inputs, strict=True):
            self._last = level = _Level(block, inputs, level)
        self._all = np.array([0, len(self._seeds)])

    def sample(self, seeds: Tensor, time: Tensor) -> PooledSample | None:
        """None if it lacks one of the seeds."""
        found = np.empty(seeds.shape[0], np.int32)
        asked = np.array(seeds.numpy(), np.int64), np.array(time.numpy(), np.float64)
        if not subsample.find_seeds(self._seeds, self._times, *asked, found):
            return None
        history, last = self._history and self._history_of(found, self._history), self._last
        chosen = last.select(subsample.renumber(found, self._all, last.places))
        blocks, edge_inputs = zip(*chosen, strict=True)
        sample = blocks, torch.from_numpy(found), self._type_starts, seeds, time
        return PooledSample(*sample, edge_inputs, history)

    def _history_of(self, rows: np.ndarray, history: SeedHistory) -> SeedHistory:
        starts, by_type, groups = self._last.starts[0].tolist(), list(history.by_type), []
        for number, (first, last) in enumerate(pairwise(starts)):
            if first < last:
                groups.append(((first <= rows) & (rows < last)).nonzero()[0])
                part = by_type[number].numpy().take(rows[groups[-1]] - first, 0)
                by_type[number] = torch.from_numpy(part)
        order = groups[0] if len(groups) == 1 else np.concatenate(groups).argsort()
        return SeedHistory(tuple(by_type), torch.from_numpy(order))


def distinct_seeds(seeds: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """In ascending order of node, and then of time."""
    times, slots = np.unique(time.double().numpy(), return_inverse=True)
    keys = torch.from_numpy(seeds.long().numpy() * len(times) + slots)
    nodes, slots = np.divmod(deduplicate(keys).unique_nids.numpy(), len(times))
    return torch.from_numpy(nodes), torch.from_numpy(times[slots])
