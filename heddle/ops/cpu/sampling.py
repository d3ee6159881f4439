"""Neighbour sampling on the CPU: a hop's edges, its bags, and the next hop's rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.ops.cpu import bags, draws, restricted
from heddle.ops.cpu.runtime import as_array, task_count
from heddle.ops.dedup import deduplicate
from heddle.ops.sampling_types import Csc, Numbering, Rules, SampledBags, TypeBags

# Up to this fanout each row gets room for all of it, which saves a pass to count what it takes.
SMALL_FANOUT = 64
PARTS_PER_TASK = 6  # Rows come by type, and those of some types take far longer than others.
_NONE = np.empty(0, np.int64)


def offsets(counts: np.ndarray) -> np.ndarray:
    """The int64 `ptr` of segments with these lengths."""
    ptr = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=ptr[1:])
    return ptr


def _arrays(record: Any) -> Any:
    return type(record)(*(v.numpy() if isinstance(v, Tensor) else v for v in record))


def locate(csc: Csc, edges: Tensor, sorted_runs: bool) -> Tensor:
    """The positions of all copies of `[3, edges]`, ascending."""
    ordered = np.ascontiguousarray(edges.numpy()[:, np.lexsort(edges.numpy())])
    return torch.from_numpy(np.unique(restricted.locate(_arrays(csc), ordered, sorted_runs)))


def draw_edges(
    csc: Csc, nodes: Tensor, fanout: int, each: bool, key: int, rules: Rules | None
) -> bags.Picks:
    """Up to `fanout` in-edges for each of `nodes`, or for `each` of its relations.

    Without `rules`, the draw itself is left to `group_into_bags`, which reads the same memory.
    """
    ids = as_array(nodes)
    if rules is not None:
        return _given(*draw_positions(_arrays(csc), ids, fanout, each, key, _arrays(rules)))
    if fanout <= SMALL_FANOUT and not each:
        ptr = np.arange(len(ids) + 1) * fanout
    else:
        degree = np.empty(len(ids), np.int64)
        draws.count(task_count(len(ids) * 64), _arrays(csc), ids, fanout, each, degree)
        ptr = offsets(degree)
    return bags.Picks(ptr, _NONE, fanout, each, np.uint64(key))


def _given(ptr: np.ndarray, positions: np.ndarray) -> bags.Picks:
    return bags.Picks(ptr, positions, 0, False, np.uint64(0))


def count_positions(csc: Csc, ids: np.ndarray, fanout: int, each: bool, rules: Rules) -> np.ndarray:
    """On NumPy arrays: how many edges each node draws."""
    degree = np.empty(len(ids), np.int64)
    restricted.count(task_count(len(ids) * 64), csc, rules, ids, fanout, each, degree)
    return degree


def draw_positions(
    csc: Csc, ids: np.ndarray, fanout: int, each: bool, key: int, rules: Rules
) -> tuple[np.ndarray, np.ndarray]:
    """On NumPy arrays: each node's `ptr`, and its edges' positions, ascending."""
    tasks, shared = task_count(len(ids) * 64), (csc, rules, ids, fanout, each)
    degree = count_positions(csc, ids, fanout, each, rules)
    ptr = offsets(degree)
    picked = np.empty(ptr[-1], np.int64)
    room = 0 if fanout >= csc.source.shape[0] else degree.max(initial=0)
    # Spare numbers keep the tasks off each other's cache lines.
    scratch = np.zeros((tasks, 64 + room + 32), np.int64), np.empty(ptr[-1])
    restricted.draw(tasks, *shared, np.uint64(key), ptr, picked, *scratch)
    return ptr, picked


def group_into_bags(
    csc: Csc, nodes: Tensor, drawn: Any, numbering: Numbering, with_positions: bool
) -> SampledBags:
    """A node's edges of one segment form a bag.

    `drawn` comes from `draw_edges`, or is each node's `ptr` and its edges' ascending positions.
    """
    picks = drawn if isinstance(drawn, bags.Picks) else _given(*map(as_array, drawn))
    csc, ids, numbering = _arrays(csc), as_array(nodes), _arrays(numbering)
    room, segments, types = picks.ptr[-1], len(numbering.type_of), len(numbering.type_starts) - 1
    tasks = task_count(room * 4)
    listed = bags.ByRow(
        source=np.empty(room, csc.source.dtype),
        position=np.empty(room * with_positions, np.int64),
        bag_end=np.empty(room, np.int64),
        bag_segment=np.empty(room, np.int32),
        bags=np.empty(len(ids), np.int64),
        degree=np.empty(len(ids), np.int64),
        # Spare segments keep the tasks off each other's cache lines.
        totals=np.zeros((1 if tasks == 1 else tasks * PARTS_PER_TASK, segments + 8, 2), np.int64),
    )
    most = 0 if picks.fanout >= len(csc.source) else (picks.ptr[1:] - picks.ptr[:-1]).max(initial=0)
    scratch = np.zeros((tasks, 3, 2 * bags.WAITING + most), np.int64)
    bags.list_by_row(
        tasks, csc, ids, picks, numbering.segment_of, listed, scratch, np.zeros(1, np.int64)
    )

    dst_ptr, edges = offsets(listed.bags), listed.degree.sum()
    out = SampledBags(
        source=np.empty(edges, csc.source.dtype),
        bag_ptr=np.empty(dst_ptr[-1] + types, np.int64),
        bag_dst=np.empty(dst_ptr[-1], np.int32),
        segment_ptr=np.zeros((2, segments + 1), np.int64),
        dst_bags=np.empty(dst_ptr[-1], np.int32),
        dst_ptr=dst_ptr,
        degree=listed.degree,
        position=np.empty(edges * with_positions, np.int64),
    )
    shifts = np.empty((segments, 3), np.int64)
    bags.lay_out(listed, numbering, out, shifts)
    bags.place(tasks, picks.ptr, listed, shifts, out, np.zeros(1, np.int64))
    return SampledBags(*map(torch.from_numpy, out))


def next_rows(
    rows: Tensor, period: int, by_type: Sequence[TypeBags], type_starts: Tensor
) -> tuple[Tensor, Tensor]:
    """The distinct rows among a hop's own `rows` and its sources, ascending.

    A row is `node * period + slot`, and a source takes the slot of the row that it reaches. Also
    returns the int32 place of each of `rows`, and then of each source, among those of its type.
    """
    roots, starts = rows.numpy(), type_starts.numpy() * period
    keys, slots = [roots], roots % period if period > 1 else _NONE
    for start, source, bag_ptr, bag_dst in map(_arrays, by_type):
        keys.append(np.add(source, start, dtype=np.int64))
        if period > 1:
            keys[-1] = keys[-1] * period + slots[bag_dst].repeat(bag_ptr[1:] - bag_ptr[:-1])
    distinct, inverse = deduplicate(torch.from_numpy(np.concatenate(keys)))
    firsts, cuts = distinct.numpy().searchsorted(starts[:-1]), roots.searchsorted(starts)
    counts, places = [*(cuts[1:] - cuts[:-1]), *map(len, keys[1:])], inverse.numpy()
    places -= np.concatenate([firsts, firsts], dtype=np.int32).repeat(counts)
    return distinct, inverse
