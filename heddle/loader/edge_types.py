"""The edges of one of PyG's edge types, arranged for the sampling kernels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.huge_pages import move_to_huge_pages
from heddle.ops.checks import check_index, require
from heddle.ops.cpu.sampling import count_positions, draw_positions
from heddle.ops.sampling_types import RECENT, UNIFORM, WEIGHTED, Csc, Rules
from heddle.ops.segments import offsets

_NO_IDS, _NO_VALUES = np.empty(0, np.int64), np.empty(0)


@dataclass(frozen=True)
class EdgeType:
    """A CSC in which each destination has one run. PyG gives each edge type its own fanouts."""

    csc: Csc
    edge_id: Tensor  # Each edge's position in `edge_index`.
    strategy: int
    # The kernels compare times as float64, which would round nanoseconds, so they get ranks.
    times: Tensor | None  # The distinct times, ascending.
    time_rank: Tensor | None
    weight_sums: Tensor | None

    @staticmethod
    def of(
        name: str,
        edge_index: Tensor,
        sizes: tuple[int, int],
        time: Tensor | None,
        weight: Tensor | None,
        latest: bool,
    ) -> "EdgeType":
        """From tensors on the host. `time` and `weight` have one value for each edge."""
        src, dst = edge_index
        for ids, size in zip(edge_index, sizes, strict=True):
            check_index(f"the edge_index of {name}", ids, size)
        times = rank = sums = None
        if time is None:
            is_sorted = bool((dst[1:] >= dst[:-1]).all())
            order = torch.arange(len(dst)) if is_sorted else dst.argsort(stable=True)
        else:
            require(not time.isnan().any(), f"the times of {name} must not hold NaN")
            time, order = time.sort(stable=True)
            times, rank = time.unique_consecutive(return_inverse=True)
            by_node = dst[order].argsort(stable=True)
            order, rank = order[by_node], rank[by_node].double()
        if weight is not None:
            weight = weight.double()
            is_valid = bool((weight.isfinite() & (weight >= 0)).all())
            require(is_valid, f"the weights of {name} must be finite, and not negative")
            # Otherwise one node's huge weights would round away those of the nodes after it.
            most = weight.new_full(sizes[1:], 1e-300).scatter_reduce_(0, dst.long(), weight, "amax")
            sums = torch.cat([weight.new_zeros(1), (weight / most[dst])[order].cumsum(0)])
        csc = Csc(
            run_ptr=torch.arange(sizes[1] + 1),
            run_relation=torch.zeros(sizes[1], dtype=torch.int32),
            edge_ptr=offsets(dst.bincount(minlength=sizes[1])),
            source=_narrowed(src, sizes[0]).index_select(0, order),
        )
        edge_id = _narrowed(order, len(order))
        move_to_huge_pages(*csc, edge_id)
        strategy = WEIGHTED if sums is not None else UNIFORM
        strategy = RECENT if latest and times is not None else strategy
        return EdgeType(csc, edge_id, strategy, times, rank, sums)

    def draw(
        self, nodes: np.ndarray, time: np.ndarray | None, fanout: int, key: int, replace: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """How many edges each of `nodes` draws up to its `time`, and their sources and ids."""
        csc: Any = Csc(*(part.numpy() for part in self.csc))
        values = self.time_rank, self.weight_sums
        rank, sums = (_NO_VALUES if own is None else own.numpy() for own in values)
        limit: np.ndarray = _NO_VALUES
        if self.times is not None and time is not None:
            limit = self.times.numpy().searchsorted(time, "right") - 1.0
        # With a key for each row, a node that two subgraphs share draws anew in each.
        rules = Rules(self.strategy, rank, limit, _NO_IDS, sums, np.arange(len(nodes)))
        if replace and fanout > 0:
            counts, positions = _draw_with_replacement(csc, nodes, fanout, key, rules)
        else:
            fanout = len(csc.source) if fanout < 0 else min(fanout, len(csc.source))
            ptr, positions = draw_positions(csc, nodes, fanout, True, key, rules)
            counts = ptr[1:] - ptr[:-1]
        return counts, csc.source.take(positions), self.edge_id.numpy().take(positions)


def _narrowed(ids: Tensor, size: int) -> Tensor:
    return ids.to(torch.int32 if size < 2**31 else torch.int64)


def _draw_with_replacement(
    csc: Csc, nodes: np.ndarray, fanout: int, key: int, rules: Rules
) -> tuple[np.ndarray, np.ndarray]:
    allowed = count_positions(csc, nodes, len(csc.source), True, rules)
    has_edges = allowed > 0
    start = csc.edge_ptr[nodes[has_edges], None]
    stop = start + allowed[has_edges, None]
    if rules.strategy == RECENT:
        start = np.maximum(start, stop - fanout)
    random = np.random.default_rng(key).random((len(start), fanout))
    if rules.strategy == WEIGHTED:
        sums = rules.weight_sums
        points = sums[start] + random * (sums[stop] - sums[start])
        positions = (sums.searchsorted(points, "right") - 1).clip(start, stop - 1)
    else:
        positions = start + (random * (stop - start)).astype(np.int64)
    return has_edges * fanout, positions.ravel()
