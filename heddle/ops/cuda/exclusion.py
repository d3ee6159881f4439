"""Where the graph holds the edges that a sample must not see.

Samples number the remaining edges in order, and draw among those *ranks*.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from heddle.ops.cuda.launch import block_of, launch
from heddle.ops.cuda.search import bisect
from heddle.ops.sampling_types import Csc

BLOCK, PROGRAMS = 256, 1024
COPIES = 64  # Room for this many copies of each edge, on average, before their number is known.


@triton.jit
def excluded_count(found: tl.tensor, room: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.load(found, room > 0, 0), room)


@triton.jit
def rank_of(position: tl.tensor, excluded: tl.tensor, count: tl.tensor) -> tl.tensor:
    """How many of the edges before `position` are allowed."""
    rank = position
    if count > 0:
        rank -= bisect(excluded, position, 0, count, False)
    return rank


@triton.jit
def position_of(rank: tl.tensor, excluded: tl.tensor, count: tl.tensor) -> tl.tensor:
    position = rank
    if count > 0:
        position += bisect(excluded, rank, 0, count, True, True)
    return position


@triton.jit(do_not_specialize=["groups", "nodes", "sorted_runs"])
def stretch_kernel(
    run_ptr: tl.tensor,
    run_relation: tl.tensor,
    edge_ptr: tl.tensor,
    source: tl.tensor,
    wanted: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    groups: tl.tensor,
    nodes: tl.tensor,
    sorted_runs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The stretch of the graph's edges in which a group's must lie."""
    group = block_of(tl.program_id(0), BLOCK)
    node = tl.load(wanted + group, group < groups, -1)
    here = (node >= 0) & (node < nodes)
    relation = tl.load(wanted + groups + group, here, 0)
    first, last = tl.load(run_ptr + node, here, 0), tl.load(run_ptr + node + 1, here, 0)
    run = bisect(run_relation, relation, first, last, False)
    here = (run < last) & (tl.load(run_relation + run, run < last, 0) == relation)
    start, stop = tl.load(edge_ptr + run, here, 0), tl.load(edge_ptr + run + 1, here, 0)
    if sorted_runs != 0:
        sought = tl.load(wanted + 3 * groups + 1 + group, here, 0)
        start = bisect(source, sought, start, stop, False)
        stop = bisect(source, sought, start, stop, True)
    tl.store(starts + group, start, group < groups)
    tl.store(lengths + group, stop - start, group < groups)


@triton.jit(do_not_specialize=["groups", "room"])
def match_kernel(
    source: tl.tensor,
    wanted: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    groups: tl.tensor,
    room: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The programs share the stretches evenly. Without `room`, each counts its matches; with it,
    `counts` has their running sums, and each writes its own."""
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    total = tl.load(ends + groups - 1)
    first, last = total * program // programs, total * (program + 1) // programs
    done = tl.load(counts + program - 1, (program > 0) & (room > 0), 0)
    ptr, sources = wanted + 2 * groups, wanted + 3 * groups + 1
    while first < last:
        entry = first + tl.arange(0, BLOCK).to(tl.int64)
        here = entry < last
        group = bisect(ends, entry, 0, groups, True)
        before = tl.load(ends + group - 1, here & (group > 0), 0)
        position = tl.load(starts + group, here, 0) + entry - before
        held = tl.load(source + position, here, 0).to(tl.int64)
        low, high = tl.load(ptr + group, here, 0), tl.load(ptr + group + 1, here, 0)
        at = bisect(sources, held, low, high, False)
        matches = (at < high) & (tl.load(sources + at, at < high, 0) == held)
        place = done + tl.cumsum(matches.to(tl.int32), 0) - 1
        tl.store(out + place, position, matches & (place < room))
        done += tl.sum(matches.to(tl.int32), 0)
        first += BLOCK
    tl.store(counts + program, done, room == 0)


class Excluded:
    """The ascending `positions` of all copies of `[3, edges]`, found without a read-back.

    Only the device knows how many were `found`. Whoever reads that back must call `make_room` if
    it is more than `positions` holds.
    """

    def __init__(self, csc: Csc, edges: Tensor, sorted_runs: bool) -> None:
        wanted, groups = _grouped(edges.cpu().numpy(), sorted_runs)
        there = torch.from_numpy(wanted).to(csc.source.device, non_blocking=True)
        starts, lengths = there.new_empty(groups), there.new_empty(groups)
        sizes = groups, len(csc.run_ptr) - 1, int(sorted_runs)
        grid = (triton.cdiv(groups, BLOCK),)
        launch(stretch_kernel, grid, *csc, there, starts, lengths, *sizes, BLOCK=BLOCK)
        self._given, self._groups = (csc.source, there, starts, lengths.cumsum(0)), groups
        self._counts = there.new_empty(min(PROGRAMS, groups // 16 + 1))
        self.make_room(0)
        self._counts = self._counts.cumsum(0)
        self.found = self._counts[-1:]
        self.make_room(COPIES * edges.shape[1])

    def make_room(self, room: int) -> None:
        self.positions = self._counts.new_empty(room)
        tensors = *self._given, self._counts, self.positions
        launch(match_kernel, (len(self._counts),), *tensors, self._groups, room, BLOCK=BLOCK)


def _grouped(edges: np.ndarray, sorted_runs: bool) -> tuple[np.ndarray, int]:
    """Distinct edges in the graph's order, in groups that share a stretch: single edges, or whole
    runs where those are in order of time. One array holds the groups' destinations, relations and
    `ptr`, and then the edges' sources."""
    edges = edges[:, np.lexsort(edges)]
    edges = edges[:, np.r_[True, np.diff(edges).any(0)]]
    firsts = np.flatnonzero(np.r_[True, np.diff(edges[1:]).any(0) | sorted_runs])
    parts = edges[2, firsts], edges[1, firsts], firsts, [edges.shape[1]], edges[0]
    return np.concatenate(parts), len(firsts)


def locate(csc: Csc, edges: Tensor, sorted_runs: bool) -> Excluded | None:
    return Excluded(csc, edges, sorted_runs) if edges.numel() else None
