"""Neighbour sampling in plain torch, for a graph on any device.

It draws the very edges that the kernels in `cpu/` and `cuda/` draw, and is their reference; those
in `cpu/` describe the arguments. It reads sizes back from the device, and never an id.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from heddle.ops.dedup import deduplicate
from heddle.ops.sampling_types import (
    RECENT,
    UNIFORM,
    WEIGHTED,
    Csc,
    Numbering,
    Rules,
    SampledBags,
    TypeBags,
)
from heddle.ops.segments import offsets, ranges, segment_ids, select_segments


def _mix(key: Tensor | int, counter: Tensor) -> Tensor:
    """SplitMix64 on int64, whose products wrap as those of uint64 do."""

    def folded(z: Tensor, bits: int) -> Tensor:
        return z ^ ((z >> bits) & ((1 << (64 - bits)) - 1))

    z = (counter.long() + 1) * (0x9E3779B97F4A7C15 - 2**64) + key
    z = folded(z, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return folded(folded(z, 27) * (0x94D049BB133111EB - 2**64), 31)


def _uniform(key: Tensor, counter: Tensor) -> Tensor:
    return ((_mix(key, counter) >> 11) & (2**53 - 1)).double() * 2.0**-53


def _bisect(values: Tensor, limit: Tensor, low: Tensor, high: Tensor, inclusive: bool) -> Tensor:
    """For each range [low, high), the first position whose value passes its `limit`."""
    for _ in range(int((high - low).max()).bit_length() if low.numel() else 0):
        middle = (low + high) // 2
        value = values[middle.clamp(max=len(values) - 1)]
        below = (value <= limit if inclusive else value < limit) & (low < high)
        low, high = torch.where(below, middle + 1, low), torch.where(below, high, middle)
    return low


def locate(csc: Csc, edges: Tensor, sorted_runs: bool) -> Tensor:
    source, relation, node = edges.to(csc.source.device)
    first, last = csc.run_ptr[node], csc.run_ptr[node + 1]
    runs = [_bisect(csc.run_relation, relation, first, last, side) for side in (False, True)]
    start, stop = (csc.edge_ptr[run] for run in runs)
    if sorted_runs:
        start, stop = (_bisect(csc.source, source, start, stop, side) for side in (False, True))
        return ranges(start, stop - start)[0].unique()
    found, nodes = start < stop, len(csc.run_ptr)
    wanted, distinct = (runs[0] * nodes + source)[found], runs[0][found].unique()
    positions, ptr = select_segments(csc.edge_ptr, distinct)
    keys = distinct[segment_ids(ptr, len(positions))] * nodes + csc.source[positions]
    return positions[torch.isin(keys, wanted)]


@dataclass(frozen=True)
class _Pools:
    """The edges to draw from. A pool is the windows that share one fanout, and a window is the part
    of a run that its row may see."""

    start: Tensor  # [windows]
    stop: Tensor
    shift: Tensor  # [windows], from an edge's position to its number in a race by weight
    before: Tensor  # [windows + 1], how many allowed edges the earlier windows hold
    ptr: Tensor  # [pools + 1], each pool's windows
    stream: Tensor  # [pools], the random key
    count: Tensor  # [pools], how many edges to draw
    total: Tensor  # [pools], of how many


def draw_edges(
    csc: Csc, nodes: Tensor, fanout: int, each: bool, key: int, rules: Rules | None
) -> tuple[Tensor, Tensor]:
    none = nodes.new_empty(0)
    rules = rules or Rules(UNIFORM, none, none, none, none, none)
    runs, row_ptr = select_segments(csc.run_ptr, nodes)
    if len(runs) == 0:
        return row_ptr, none
    row = segment_ids(row_ptr, len(runs))
    start, stop = csc.edge_ptr[runs], csc.edge_ptr[runs + 1]
    if len(rules.row_time):
        stop = _bisect(rules.edge_time, rules.row_time[row], start, stop, True)
    before = offsets(_allowed_below(rules, stop) - _allowed_below(rules, start))
    ptr = torch.arange(len(runs) + 1, device=runs.device) if each else row_ptr.unique_consecutive()
    leader, total = ptr[:-1], before[ptr].diff()
    keyed, relation = len(rules.row_key) > 0, csc.run_relation[runs].long()
    row_stream = _mix(key, (rules.row_key if keyed else nodes)[row[leader]])
    stream = _mix(row_stream, relation[leader] * (each or not keyed))
    shift = (relation << 40) - start if keyed else torch.zeros_like(start)
    pools = _Pools(start, stop, shift, before, ptr, stream, total.clamp(max=fanout), total)

    slots = offsets(pools.count)
    picked = _draw_uniformly(pools, slots, rules, fanout)
    if rules.strategy != UNIFORM:
        special = (pools.count > 0) & (pools.count < total)
        if rules.strategy == RECENT and (each or not keyed):
            # A relation without times has no latest edges.
            latest = rules.edge_time[
                (stop[leader] if keyed else csc.edge_ptr[runs[leader] + 1]) - 1
            ]
            special &= (ptr.diff() > 1) | (latest > -torch.inf)
        if len(chosen := special.nonzero().squeeze(1)):
            drawn = nodes.new_full((len(chosen), fanout), -1)
            if rules.strategy == WEIGHTED:
                _draw_by_weight(pools, chosen, rules, drawn)
            _take_best(pools, chosen, rules, drawn)
            places = slots[chosen, None] + torch.arange(fanout, device=runs.device)
            picked[places] = drawn.sort().values
    return slots[torch.searchsorted(ptr, row_ptr)], picked


def _allowed_below(rules: Rules, positions: Tensor) -> Tensor:
    return positions - torch.searchsorted(rules.excluded, positions)


def _draw_uniformly(pools: _Pools, slots: Tensor, rules: Rules, fanout: int) -> Tensor:
    numbers, _ = ranges(pools.before[pools.ptr[:-1]], pools.count)
    partial = (pools.count < pools.total).nonzero().squeeze(1)
    if len(partial) and fanout:  # Floyd's algorithm, for all pools at once.
        steps = torch.arange(fanout, device=slots.device)
        bounds = pools.total[partial, None] - fanout + steps
        picks = (_uniform(pools.stream[partial, None], steps) * (bounds + 1)).long()
        for i in range(1, fanout):
            taken = (picks[:, :i] == picks[:, i, None]).any(1)
            picks[:, i] = torch.where(taken, bounds[:, i], picks[:, i])
        numbers[slots[partial, None] + steps] += picks.sort().values - steps
    window = torch.searchsorted(pools.before, numbers, right=True) - 1
    rank = _allowed_below(rules, pools.start)[window] + numbers - pools.before[window]
    gaps = rules.excluded - torch.arange(len(rules.excluded), device=slots.device)
    return rank + torch.searchsorted(gaps, rank, right=True)


def _is_excluded(rules: Rules, edges: Tensor) -> Tensor:
    return _allowed_below(rules, edges + 1) == _allowed_below(rules, edges)


def _draw_by_weight(pools: _Pools, chosen: Tensor, rules: Rules, drawn: Tensor) -> None:
    """Fill `drawn` from the left with the distinct edges of a bounded number of tries."""
    sums, first, last = rules.weight_sums, pools.ptr[chosen, None], pools.ptr[chosen + 1, None]
    weights, fanout = sums[pools.stop] - sums[pools.start], drawn.shape[1]
    # One window at a time, so that the sums round as they do in the kernel.
    windows = [(first + i).minimum(last - 1) for i in range(int((last - first).max()))]
    parts = [weights[window] * (first + i < last) for i, window in enumerate(windows)]
    left = _uniform(pools.stream[chosen, None], torch.arange(4 * fanout, device=drawn.device))
    left = left * sum(parts)
    hit, within = torch.full_like(left, -1, dtype=torch.int64), left
    for window, part in zip(windows, parts, strict=True):
        here = (hit < 0) & (left >= 0) & (left < part)
        hit, within, left = hit.where(~here, window), within.where(~here, left), left - part
    start, stop = pools.start[hit], pools.stop[hit]
    tries = _bisect(sums, sums[start] + within, start + 1, stop, True) - 1

    ordered, order = tries.masked_fill((hit < 0) | _is_excluded(rules, tries), -1).sort(stable=True)
    new = ordered.diff(prepend=torch.full_like(first, -1)) > 0
    new = torch.zeros_like(new).scatter_(1, order, new)
    slot = new.cumsum(1) - 1
    pool, attempt = (new & (slot < fanout)).nonzero().unbind(1)
    drawn[pool, slot[pool, attempt]] = tries[pool, attempt]


def _take_best(pools: _Pools, chosen: Tensor, rules: Rules, drawn: Tensor) -> None:
    """Fill the rest of `drawn` with the latest edges, or the winners of a race by weight."""
    short, fanout = (drawn[:, -1] < 0).nonzero().squeeze(1), drawn.shape[1]
    windows, window_ptr = select_segments(pools.ptr, chosen[short])
    stop = pools.stop[windows]
    lengths = stop - pools.start[windows]
    if rules.strategy == RECENT:
        lengths = lengths.minimum(fanout + lengths - pools.before.diff()[windows])
    backwards, ptr = ranges(1 - stop, lengths)
    edges, owner = -backwards, short[segment_ids(ptr[window_ptr], len(backwards))]
    free = ~_is_excluded(rules, edges)
    if rules.strategy == RECENT:
        scores = rules.edge_time[edges]
    else:
        size = len(rules.weight_sums)
        taken = (short[:, None] * size + drawn[short]).flatten()
        free &= ~torch.isin(owner * size + edges, taken)
        weight = (rules.weight_sums[edges + 1] - rules.weight_sums[edges]).clamp(min=1e-300)
        race = _mix(pools.stream[chosen], torch.full_like(chosen, -1))
        runners = edges + pools.shift[windows][segment_ids(ptr, len(edges))]
        scores = torch.log1p(-_uniform(race[owner], runners)) / weight
    edges, owner, scores = edges[free], owner[free], scores[free]
    order = scores.argsort(descending=True, stable=True)
    owner, by_owner = owner[order].sort(stable=True)
    place = torch.arange(len(owner), device=owner.device) - torch.searchsorted(owner, owner)
    slot = place + (drawn >= 0).sum(1)[owner]
    fits = slot < fanout
    drawn[owner[fits], slot[fits]] = edges[order[by_owner]][fits]


def group_into_bags(
    csc: Csc,
    nodes: Tensor,
    drawn: tuple[Tensor, Tensor],
    numbering: Numbering,
    with_positions: bool,
) -> SampledBags:
    (ptr, picked), rows = drawn, max(1, len(nodes))
    segment_of, type_of, type_starts = numbering
    runs = torch.searchsorted(csc.edge_ptr, picked, right=True) - 1
    keys = segment_of[csc.run_relation[runs]] * rows + segment_ids(ptr, len(picked))
    keys, order = keys.sort(stable=True)
    picked, starts = picked[order], type_starts[type_of[keys // rows]]
    keys, lengths = keys.unique_consecutive(return_counts=True)
    bag_dst, types, ends = keys % rows, type_of[keys // rows], offsets(lengths)
    bag_ptr = ends.new_zeros(len(keys) + len(type_starts) - 1)
    places = torch.arange(1, len(keys) + 1, device=ptr.device) + types
    bag_ptr[places] = ends[1:] - ends[torch.searchsorted(types, types)]
    bag_at = torch.searchsorted(keys, torch.arange(len(type_of) + 1, device=ptr.device) * rows)
    by_dst, dst_bags = bag_dst.sort(stable=True)
    return SampledBags(
        source=csc.source[picked] - starts.to(csc.source.dtype),
        bag_ptr=bag_ptr,
        bag_dst=bag_dst.int(),
        segment_ptr=torch.stack([bag_at, ends[bag_at]]).cpu(),
        dst_bags=dst_bags.int(),
        dst_ptr=torch.searchsorted(by_dst, torch.arange(len(nodes) + 1, device=ptr.device)),
        degree=ptr.diff(),
        position=picked if with_positions else picked[:0],
    )


def next_rows(
    rows: Tensor, period: int, bags: Sequence[TypeBags], type_starts: Tensor
) -> tuple[Tensor, Tensor]:
    keys = [rows]
    for start, source, bag_ptr, bag_dst in bags:
        keys.append((source.long() + start) * period)
        if period > 1:
            keys[-1] += (rows[bag_dst] % period)[segment_ids(bag_ptr, len(source))]
    distinct, places = deduplicate(torch.cat(keys))
    starts = type_starts * period
    firsts = torch.searchsorted(distinct, starts, out_int32=True)
    return distinct, places - firsts[torch.searchsorted(starts, distinct, right=True) - 1][places]
