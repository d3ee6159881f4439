"""The kernel that draws a hop's edges: the very ones of `cpu/draws.py` and `cpu/restricted.py`.

A program has a tile of rows, and steps through their runs. A row's *window* of a run is the range
of ranks (see `exclusion.py`) that it may use. From each window a row takes either its last edges,
which covers taking all of them and taking the latest, or some at random. A row's random picks lie
along the second axis of the tile.

The options are ordinary arguments and not constants, so that the code which the first-use check
runs is the code that serves all of them.
"""

import triton
import triton.language as tl

from heddle.ops.cuda.exclusion import excluded_count, position_of, rank_of
from heddle.ops.cuda.launch import block_of
from heddle.ops.cuda.search import bisect

# The rows of the table of windows. `OPENS` is 1 for the first window of a bag, and `BAG` numbers
# the bags by destination. `FIRST` is the first rank taken, or else -1 less the place in `picked`.
COUNT, OPENS, FIRST, ROW, BAG, TYPE = map(tl.constexpr, range(6))
FIELDS = 6


@triton.jit
def _mix(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """SplitMix64."""
    z = key + (counter.to(tl.int64).to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def _floyd(
    stream: tl.tensor, total: tl.tensor, fanout: tl.tensor, wanted: tl.tensor, lane: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`fanout` distinct numbers below `total` for the `wanted` rows, and the place of each in
    ascending order. The other lanes hold `total`."""
    bound = (total - fanout)[:, None] + lane
    uniform = (_mix(stream[:, None], lane) >> 11).to(tl.int64).to(tl.float64) * 2.0**-53
    tries = (uniform * (bound + 1).to(tl.float64)).to(tl.int64)
    picks, places = total[:, None] + lane * 0, lane * 0
    step, steps = fanout * 0, tl.max(tl.where(wanted, fanout, 0))
    while step < steps:
        pick = tl.sum(tl.where(lane == step, tries, 0), 1)
        taken = tl.sum((picks == pick[:, None]).to(tl.int32), 1) > 0
        chosen = tl.where(taken, total - fanout + step, pick)[:, None]
        place = tl.sum((picks < chosen).to(tl.int32), 1)[:, None]
        places = tl.where(lane == step, place, places + (picks > chosen).to(tl.int32))
        picks = tl.where(lane == step, chosen, picks)
        step += 1
    return picks, places


@triton.jit
def _window(
    edge_ptr: tl.tensor,
    edge_time: tl.tensor,
    excluded: tl.tensor,
    gaps: tl.tensor,
    run: tl.tensor,
    here: tl.tensor,
    now: tl.tensor,
    timed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first rank, its size, and the position at which it stops."""
    start, stop = tl.load(edge_ptr + run, here, 0), tl.load(edge_ptr + run + 1, here, 0)
    if timed != 0:
        stop = bisect(edge_time, now, start, stop, True)
    low = rank_of(start, excluded, gaps)
    return low, rank_of(stop, excluded, gaps) - low, stop


@triton.jit
def _last_times(
    edge_time: tl.tensor,
    excluded: tl.tensor,
    gaps: tl.tensor,
    end: tl.tensor,
    count: tl.tensor,
    lane: tl.tensor,
) -> tl.tensor:
    """The times of the `count` ranks before `end`, latest first, and then -inf."""
    position = position_of(end[:, None] - 1 - lane, excluded, gaps)
    return tl.load(edge_time + position, lane < count[:, None], float("-inf"))


@triton.jit
def _keep_latest(best: tl.tensor, times: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Each of the descending `times` takes the place of the oldest in `best`, if it is later."""
    step = tl.full((), 0, tl.int32)
    oldest, offered = tl.min(best, 1), tl.max(times, 1)
    while tl.max((offered > oldest).to(tl.int32)) > 0:
        place = tl.min(tl.where(best == oldest[:, None], lane, 2**30), 1)
        best = tl.where(lane == place[:, None], tl.maximum(offered, oldest)[:, None], best)
        step += 1
        oldest, offered = tl.min(best, 1), tl.max(tl.where(lane >= step, times, float("-inf")), 1)
    return best


@triton.jit
def _is_untimed(edge_time: tl.tensor, stop: tl.tensor, asked: tl.tensor) -> tl.tensor:
    """A relation without times has no latest edges."""
    return tl.load(edge_time + stop - 1, asked, 0.0) == float("-inf")


@triton.jit(
    do_not_specialize=[
        *("nodes", "row_time", "found", "sizes", "counts", "rows", "types", "room", "columns"),
        *("fanout", "key", "draws", "each", "recent", "timed", "keyed"),
    ]
)
def draw_kernel(
    run_ptr: tl.tensor,
    run_relation: tl.tensor,
    edge_ptr: tl.tensor,
    edge_time: tl.tensor,
    node_key: tl.tensor,
    segment_of: tl.tensor,
    type_of: tl.tensor,
    type_starts: tl.tensor,
    nodes: tl.tensor,
    row_time: tl.tensor,
    excluded: tl.tensor,
    found: tl.tensor,
    roots: tl.tensor,
    sizes: tl.tensor,
    counts: tl.tensor,
    windows: tl.tensor,
    segments: tl.tensor,
    picked: tl.tensor,
    rows: tl.tensor,
    types: tl.tensor,
    room: tl.tensor,
    columns: tl.tensor,
    fanout: tl.tensor,
    key: tl.tensor,
    draws: tl.tensor,
    each: tl.tensor,
    recent: tl.tensor,
    timed: tl.tensor,
    keyed: tl.tensor,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Runs twice, and draws the same both times.

    With no `columns` it counts: each row's windows, bags and edges into `counts[3, 1 + rows]`, and
    each segment's bags and edges into `sizes[segments, 2]`. It also writes `roots`. Then `counts`
    has the running sums, and it fills `windows[FIELDS, columns]`, their `segments`, and `picked`.
    """
    row, writes = block_of(tl.program_id(0), ROWS), columns > 0
    lane = tl.arange(0, LANES)[None, :] + tl.full((ROWS, LANES), 0, tl.int32)
    node = tl.load(nodes + row, row < rows, -1)
    active = (node >= 0) & (node < tl.load(type_starts + types))
    first, last = tl.load(run_ptr + node, active, 0), tl.load(run_ptr + node + 1, active, 0)
    zeros = first * 0
    # For each row, since Triton's interpreter cannot broadcast the result of a scalar comparison.
    has_time, has_key, has_start = zeros + timed > 0, zeros + keyed > 0, zeros + columns > 0
    now = tl.load(row_time + row, active & has_time, 0.0)
    name = tl.where(has_key, tl.load(node_key + node, active & has_key, 0), node)
    row_stream = _mix(key.to(tl.int64).to(tl.uint64), name)
    gaps, runs, limit = excluded_count(found, room), tl.max(last - first), fanout.to(tl.int64)

    # A fanout that the runs share: pick among all windows, or find the oldest time to take.
    total, at_random = zeros, zeros > 0
    picks, places = lane.to(tl.int64), lane
    best = tl.where(lane < limit, float("-inf"), float("inf")).to(tl.float64)
    if (draws != 0) & (each == 0):
        step = runs * 0
        while step < runs:
            low, size, _stop = _window(
                edge_ptr, edge_time, excluded, gaps, first + step, first + step < last, now, timed
            )
            total += size
            if recent != 0:
                tail = tl.minimum(size, limit)
                times = _last_times(edge_time, excluded, gaps, low + size, tail, lane)
                best = _keep_latest(best, times, lane)
            step += 1
        at_random = total > limit
        if recent != 0:
            single = at_random & (last - first == 1) & ~has_key
            at_random = _is_untimed(edge_time, tl.load(edge_ptr + last, single, 0), single)
        leader = tl.load(run_relation + first, at_random & ~has_key, 0)
        picks, places = _floyd(_mix(row_stream, leader), total, limit, at_random, lane)
    oldest = tl.min(best, 1)[:, None]
    ties = limit - tl.sum(((best > oldest) & (lane < limit)).to(tl.int32), 1)  # Go to earlier runs.

    stride = rows.to(tl.int64) + 1
    window_at = tl.load(counts + row, active & has_start, 0)
    bag_at = tl.load(counts + stride + row, active & has_start, 0)
    edge_at = tl.load(counts + 2 * stride + row, active & has_start, 0)
    pool_at, passed, previous, index = edge_at, zeros, zeros - 1, runs * 0
    while index < runs:
        run = first + index
        here = run < last
        start, length, stop = _window(edge_ptr, edge_time, excluded, gaps, run, here, now, timed)
        relation, count = tl.load(run_relation + run, here, 0), tl.minimum(length, limit)
        if (draws != 0) & (each != 0) & writes:
            at_random = length > limit
            if recent != 0:
                end = tl.where(has_key, stop, tl.load(edge_ptr + run + 1, here, 0))
                at_random = _is_untimed(edge_time, end, at_random)
            picks, places = _floyd(_mix(row_stream, relation), length, limit, at_random, lane)
            pool_at, passed = edge_at, zeros
        offset = picks - passed[:, None]
        inside = at_random[:, None] & (offset >= 0) & (offset < length[:, None])
        if (draws != 0) & (each == 0) & (recent != 0):
            latest = _last_times(edge_time, excluded, gaps, start + length, count, lane)
            tied = tl.sum(((latest == oldest) & (lane < count[:, None])).to(tl.int32), 1)
            later = tl.sum((latest > oldest).to(tl.int32), 1)
            count = tl.where(total > limit, later + tl.minimum(tied, ties), count)
            ties = tl.maximum(ties - tied, 0)
        count = tl.where(at_random, tl.sum(inside.to(tl.int32), 1), count)
        used = count > 0
        segment = tl.load(segment_of + relation, used, -1)
        opens = (used & (segment != previous)).to(tl.int64)
        if writes:
            column, width = windows + window_at, columns.to(tl.int64)
            taken = tl.where(at_random, -1 - edge_at, start + length - count)
            tl.store(column + COUNT * width, count, used)
            tl.store(column + OPENS * width, opens, used)
            tl.store(column + FIRST * width, taken, used)
            tl.store(column + ROW * width, row, used)
            tl.store(column + BAG * width, bag_at + opens - 1, used)
            tl.store(column + TYPE * width, tl.load(type_of + segment, used, 0), used)
            tl.store(segments + window_at, segment.to(tl.int32), used)
            tl.store(picked + pool_at[:, None] + places, start[:, None] + offset, inside)
        else:  # Sums of whole numbers, so their order changes nothing.
            tl.atomic_add(sizes + 2 * segment, opens, used, sem="relaxed")
            tl.atomic_add(sizes + 2 * segment + 1, count, used, sem="relaxed")
        window_at, bag_at, edge_at = window_at + used.to(tl.int64), bag_at + opens, edge_at + count
        passed, previous = passed + length, tl.where(used, segment, previous)
        index += 1

    if columns == 0:
        tl.store(counts + 1 + row, window_at, active)
        tl.store(counts + 1 + stride + row, bag_at, active)
        tl.store(counts + 1 + 2 * stride + row, edge_at, active)
        type_start = tl.load(type_starts + bisect(type_starts, node, 1, types, True) - 1)
        tl.store(roots + row, (node - type_start).to(roots.dtype.element_ty), active)
