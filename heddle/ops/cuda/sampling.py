"""One hop of neighbour sampling, uniform or by recency, with one read-back.

The rows are drawn once to count what they take. The host reads those sizes, and the rows are drawn
again into a table of the windows that they use. Sorted by segment, that table gives the bags, and
each edge finds its own window by a search, so a hub is shared among programs.

No program reads what its own launch writes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from heddle.ops.cuda.draws import BAG, FIELDS, FIRST, ROW, TYPE, draw_kernel
from heddle.ops.cuda.exclusion import Excluded, excluded_count, locate, position_of
from heddle.ops.cuda.launch import block_of, launch
from heddle.ops.cuda.next_rows import next_rows
from heddle.ops.cuda.search import bisect
from heddle.ops.sampling_types import Csc, Numbering, SampledBags

__all__ = ["DrawRules", "can_draw", "locate", "next_rows", "sample_bags"]

# A program of the draw holds a tile of this many picks, and gives each row at least so many lanes.
TILE, FEWEST_LANES = 512, 32
BLOCK = 256


class DrawRules(NamedTuple):
    """`Rules` describes these."""

    fanout: int  # -1 takes every edge.
    each: bool
    recent: bool
    key: int
    edge_time: Tensor | None = None
    row_time: Tensor | None = None
    node_key: Tensor | None = None  # int64 [nodes], from which each row takes its `row_key`
    excluded: Excluded | None = None


def can_draw(csc: Csc, fanout: int) -> bool:
    """A row's picks must fit a tile, unless it takes every edge."""
    return not TILE < fanout < len(csc.source)


@triton.jit(do_not_specialize=["columns"])
def bag_kernel(
    windows: tl.tensor,
    ends: tl.tensor,
    bag_ptr: tl.tensor,
    bag_dst: tl.tensor,
    dst_bags: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`ends` has the running sums of the windows' edges and bags. A bag's last window writes it."""
    window, width = block_of(tl.program_id(0), BLOCK), columns.to(tl.int64)
    bag = tl.load(ends + width + window, window < width, 0) - 1
    following = tl.load(ends + width + window + 1, window + 1 < width, -1) - 1
    here = (window < width) & (following != bag)
    types = windows + TYPE * width
    own_type = tl.load(types + window, here, 0)
    first = bisect(types, own_type, 0, width, False)
    end = tl.load(ends + window, here, 0) - tl.load(ends + first - 1, here & (first > 0), 0)
    tl.store(bag_ptr + bag + own_type + 1, end, here)
    tl.store(bag_dst + bag, tl.load(windows + ROW * width + window, here, 0).to(tl.int32), here)
    tl.store(dst_bags + tl.load(windows + BAG * width + window, here, 0), bag.to(tl.int32), here)


@triton.jit(do_not_specialize=["found", "edges", "columns", "room", "with_positions"])
def edge_kernel(
    windows: tl.tensor,
    ends: tl.tensor,
    picked: tl.tensor,
    excluded: tl.tensor,
    found: tl.tensor,
    source: tl.tensor,
    type_starts: tl.tensor,
    sources: tl.tensor,
    positions: tl.tensor,
    edges: tl.tensor,
    columns: tl.tensor,
    room: tl.tensor,
    with_positions: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    edge, width = block_of(tl.program_id(0), BLOCK), columns.to(tl.int64)
    here, window = edge < edges, bisect(ends, edge, 0, width, True)
    within = edge - tl.load(ends + window - 1, here & (window > 0), 0)
    first = tl.load(windows + FIRST * width + window, here, 0)
    rank = tl.where(first < 0, tl.load(picked + (within - 1 - first), first < 0, 0), first + within)
    position = position_of(rank, excluded, excluded_count(found, room))
    start = tl.load(type_starts + tl.load(windows + TYPE * width + window, here, 0))
    local = tl.load(source + position, here, 0) - start
    tl.store(sources + edge, local.to(sources.dtype.element_ty), here)
    if with_positions != 0:
        tl.store(positions + edge, position, here)


def _exclusion(draw: DrawRules, none: Tensor) -> tuple[Tensor, Tensor]:
    return (draw.excluded.positions, draw.excluded.found) if draw.excluded else (none, none)


def _draw(csc: Csc, nodes: Tensor, draw: DrawRules, numbering: Numbering, *out: Tensor) -> None:
    """`out` are the kernel's arguments from `roots` to `picked`."""
    edges, none = len(csc.source), nodes.new_empty(0)
    fanout = edges if draw.fanout < 0 else min(draw.fanout, edges)
    draws = 0 < fanout < edges
    lanes = max(FEWEST_LANES, triton.next_power_of_2(fanout) if draws else 0)
    edge_time, row_time = (
        none.double() if t is None else t for t in (draw.edge_time, draw.row_time)
    )
    keyed, (excluded, found) = draw.node_key is not None, _exclusion(draw, none)
    launch(
        draw_kernel,
        (triton.cdiv(len(nodes), TILE // lanes),),
        *(*csc[:3], edge_time, draw.node_key if keyed else none, *numbering),
        *(nodes, row_time.contiguous(), excluded, found, *out),
        *(len(nodes), len(numbering.type_starts) - 1, len(excluded), out[3].shape[-1]),
        *(fanout, draw.key),
        *map(int, (draws, draw.each, draw.recent, draw.row_time is not None, keyed)),
        ROWS=TILE // lanes,
        LANES=lanes,
    )


class _Counts(NamedTuple):
    roots: Sequence[Tensor]
    ptr: Tensor  # int64 [3, rows + 1], each row's windows, bags and edges
    degree: Tensor
    segment_ptr: Tensor
    windows: int


def _count(csc: Csc, nodes: Tensor, draw: DrawRules, numbering: Numbering) -> _Counts:
    """The hop's read-back."""
    none, roots = nodes.new_empty(0), csc.source.new_empty(len(nodes))
    parts = [3 * (len(nodes) + 1), 2 * (len(numbering.type_of) + 1)]
    counts, sizes = nodes.new_zeros(sum(parts)).split(parts)
    _draw(csc, nodes, draw, numbering, roots, sizes[2:], counts, none, none.int(), none)
    ptr = counts.view(3, -1).cumsum(1)
    excluded, found = _exclusion(draw, none)
    asked = sizes, torch.searchsorted(nodes, numbering.type_starts), ptr[0, -1:], found
    sizes, type_rows, windows, found = torch.cat(asked).cpu().split([len(part) for part in asked])
    if draw.excluded and int(found) > len(excluded):
        draw.excluded.make_room(int(found))
        return _count(csc, nodes, draw, numbering)
    rows = int(type_rows[-1])
    by_type, degree = roots[:rows].split(type_rows.diff().tolist()), counts.view(3, -1)[2, 1:]
    return _Counts(by_type, ptr, degree[:rows], sizes.view(-1, 2).T.cumsum(1), int(windows))


def sample_bags(
    csc: Csc, nodes: Tensor, draw: DrawRules, numbering: Numbering, with_positions: bool
) -> tuple[SampledBags, Sequence[Tensor]]:
    """The CPU's `draw_edges` and `group_into_bags` in one, and `nodes` as ids within each type.

    `nodes` are int64 and ascend. Any at the end that lie beyond the graph are left out.
    """
    nodes, none = nodes.contiguous(), nodes.new_empty(0)
    counted = _count(csc, nodes, draw, numbering)
    columns, (bags, edges) = counted.windows, counted.segment_ptr[:, -1].tolist()
    out = SampledBags(
        source=csc.source.new_empty(edges),
        bag_ptr=nodes.new_zeros(bags + len(counted.roots)),
        bag_dst=nodes.new_empty(bags, dtype=torch.int32),
        segment_ptr=counted.segment_ptr,
        dst_bags=nodes.new_empty(bags, dtype=torch.int32),
        dst_ptr=counted.ptr[1, : len(counted.degree) + 1],
        degree=counted.degree,
        position=nodes.new_empty(edges if with_positions else 0),
    )
    if not edges:
        return out, counted.roots
    windows, picked = nodes.new_empty(FIELDS, columns), nodes.new_empty(edges)
    segments = nodes.new_empty(columns, dtype=torch.int32)
    _draw(csc, nodes, draw, numbering, out.source, none, counted.ptr, windows, segments, picked)
    windows = windows.index_select(1, segments.sort(stable=True).indices)
    ends = windows[:2].cumsum(1)
    tensors = windows, ends, out.bag_ptr, out.bag_dst, out.dst_bags
    launch(bag_kernel, (triton.cdiv(columns, BLOCK),), *tensors, columns, BLOCK=BLOCK)
    excluded, found = _exclusion(draw, none)
    launch(
        edge_kernel,
        (triton.cdiv(edges, BLOCK),),
        *(windows, ends, picked, excluded, found, csc.source, numbering.type_starts),
        *(out.source, out.position, edges, columns, len(excluded), int(with_positions)),
        BLOCK=BLOCK,
    )
    return out, counted.roots
