"""From a hop's sources to the next hop's rows, without a read-back."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from heddle.ops.cuda.launch import block_of, launch
from heddle.ops.cuda.search import bisect
from heddle.ops.sampling_types import TypeBags

BLOCK = 256


@triton.jit(
    do_not_specialize=["source", "bag_ptr", "bag_dst", "keys", "edges", "bags", "start", "period"]
)
def key_kernel(
    source: tl.tensor,
    bag_ptr: tl.tensor,
    bag_dst: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    edges: tl.tensor,
    bags: tl.tensor,
    start: tl.tensor,
    period: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    edge = block_of(tl.program_id(0), BLOCK)
    here = edge < edges
    key = (tl.load(source + edge, here, 0).to(tl.int64) + start) * period
    if period > 1:
        dst = tl.load(bag_dst + bisect(bag_ptr, edge, 1, bags, True) - 1, here, 0)
        key += tl.load(rows + dst, here, 0) % period
    tl.store(keys + edge, key, here)


@triton.jit(do_not_specialize=["count", "types", "period"])
def distinct_kernel(
    keys: tl.tensor,
    order: tl.tensor,
    rises: tl.tensor,
    type_starts: tl.tensor,
    distinct: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    types: tl.tensor,
    period: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The keys ascend, and `rises[i - 1]` numbers the i-th among the distinct ones."""
    at = block_of(tl.program_id(0), BLOCK)
    here = at < count
    key, number = tl.load(keys + at, here, 0), tl.load(rises + at - 1, here & (at > 0), 0)
    is_last = (at == count - 1) | (tl.load(rises + at, at < count - 1, 0) > number)
    tl.store(distinct + number, key, here & is_last)
    beyond = tl.load(type_starts + types) * period + at * 0
    tl.store(distinct + at, beyond, here & (at > tl.load(rises + count - 2, count > 1, 0)))
    type_start = tl.load(type_starts + bisect(type_starts, key // period, 1, types, True) - 1)
    first = bisect(keys, type_start * period, 0, count, False)
    place = number - tl.load(rises + first - 1, here & (first > 0), 0)
    tl.store(places + tl.load(order + at, here, 0), place.to(tl.int32), here)


def next_rows(
    rows: Tensor, period: int, bags: Sequence[TypeBags], type_starts: Tensor
) -> tuple[Tensor, Tensor]:
    """As on the CPU, but the host does not learn how many rows are distinct. The rest of the room
    is filled with rows of the node after the last, which `sample_bags` leaves out."""
    sizes = [len(rows), *(len(of_type.source) for of_type in bags)]
    keys = rows.new_empty(count := sum(sizes))
    roots, *parts = keys.split(sizes)
    roots.copy_(rows)
    for (start, *tensors), part in zip(bags, parts, strict=True):
        grid, numbers = (
            (triton.cdiv(len(part), BLOCK),),
            (len(part), len(tensors[2]), start, period),
        )
        launch(key_kernel, grid, *tensors, rows, part, *numbers, BLOCK=BLOCK)
    keys, order = keys.sort()
    rises = (keys[1:] != keys[:-1]).cumsum(0)
    out = torch.empty_like(keys), torch.empty_like(keys, dtype=torch.int32)
    given, grid = (keys, order, rises, type_starts), (triton.cdiv(count, BLOCK),)
    launch(distinct_kernel, grid, *given, *out, count, len(bags), period, BLOCK=BLOCK)
    return out
