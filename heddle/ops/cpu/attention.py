"""`attend` on the CPU: for each source type, one kernel call forward and one backward.

The tensors must be contiguous and of one dtype, with int32 `index` and `dst`, since the kernels get
only their addresses.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from heddle.ops.cpu import term_blocks as columns
from heddle.ops.cpu.attention_blocks import PIECE, Heads
from heddle.ops.cpu.attention_gradients import Outputs, attention_gradients, spread_vectors
from heddle.ops.cpu.attention_simd import QUAD
from heddle.ops.cpu.attention_sums import attend_term
from heddle.ops.cpu.prefetch import QUEUE_LENGTH
from heddle.ops.cpu.reduce import reduce_bags
from heddle.ops.cpu.runtime import task_count
from heddle.ops.cpu.terms import address, range_count, unit_length
from heddle.ops.term_types import Attending

# The rows' gradients need two vectors for each head of each bag. They are made for about so many
# values at a time.
GROUP_VALUES = 1 << 21


def _described(source: Attending, scores: Tensor) -> tuple[np.ndarray, Heads]:
    (heads, segments, width, channels), k = source.value.shape, source.rows.shape[1]
    term = np.zeros((1, columns.KEPT), np.int64)
    term[0, [columns.WIDTH, columns.SEGMENTS, columns.BAGS]] = k, segments, source.dst.shape[0]
    places = [columns.ROWS, columns.INDEX, columns.BAG_PTR, columns.PTR, columns.DST]
    term[0, places] = [part.data_ptr() for part in (source.rows, *source[-4:])]
    sizes = heads, channels, width - k, source.index.shape[0], int(source.key.dim() == 4)
    return term, Heads._make((*sizes, *map(address, (*source[1:7], scores))))


def _room(source: Attending, buffers: int) -> tuple[np.ndarray, ...]:
    """A counter, and each task's buffers, quads and prefetch lists, and row numbers."""
    heads, _, width, channels = source.value.shape
    tasks = task_count(source.index.shape[0] * heads * width)
    values = min(columns.BLOCK, source.dst.shape[0]) * heads * max(width, channels)
    floats = source.rows.new_empty(tasks, buffers, values).numpy()
    quads = source.rows.new_empty(tasks, 4 + 2 * PIECE, QUAD).numpy()
    numbers = np.arange(max(columns.BLOCK, channels), dtype=np.int32)
    lists = np.empty((tasks, 2, QUEUE_LENGTH), np.int64)
    return np.zeros(1, np.int64), floats, quads, lists, numbers


def forward(
    sources: Sequence[Attending], queries: Tensor, slope: float
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The output, and for `backward` the `logsumexp` of each node's scores, and those scores."""
    count, heads, _ = queries.shape
    quads, out = math.ceil(heads / QUAD), torch.zeros_like(queries)
    largest = queries.new_full((count, quads * QUAD), torch.finfo(queries.dtype).min)
    totals = torch.zeros_like(largest)
    state = [part.detach().flatten(1).numpy() for part in (queries, largest, totals, out)]
    scores = [queries.new_empty(quads, source.index.shape[0], QUAD) for source in sources]
    for source, its_scores in zip(sources, scores, strict=True):
        if source.dst.shape[0]:
            room = _room(source, 3)
            # A source type often reaches only some of the destinations, so it takes more ranges.
            ranges = 2 * range_count(source.dst.shape[0], source.value.shape[1], len(room[1]))
            given = *_described(source, its_scores), *state, ranges
            attend_term(len(room[1]), *given, *room, state[0].dtype.type(slope))
    out /= totals[:, :heads, None].clamp(min=1)  # A node's largest weight is 1, if it has an edge.
    return out, largest.add_(totals.log_()), scores


def _units(source: Attending, length: int) -> np.ndarray:
    ptr = source.ptr.numpy()
    cuts = np.union1d(ptr, np.arange(0, ptr[-1], length))
    return np.stack([ptr.searchsorted(cuts[:-1], "right") - 1, cuts[:-1], cuts[1:]], axis=1)


def backward(
    source: Attending,
    scores: Tensor,
    state: Sequence[Tensor],
    slope: float,
    wanted: Sequence[bool],
    of_queries: Tensor,
) -> list[Tensor | None]:
    """The gradients of one source type's tensors. It writes that of each of its bags' queries.

    `state` is the queries, the `logsumexp`, each head's `grad . out`, and the output's gradient.
    """
    (heads, segments, width, channels), bags = source.value.shape, source.dst.shape[0]
    of_rows, of_edges = (
        torch.zeros_like(part) if on and part is not None else None
        for part, on in zip(source[:2], wanted, strict=False)
    )
    spreads, length = of_rows is not None or of_edges is not None, unit_length(bags)
    most = max(1, GROUP_VALUES // (2 * heads * max(1, width))) if spreads else max(1, bags)
    units = _units(source, min(length, max(1, most // 8)) if spreads else length)
    key_shape = source.key.shape[2:]
    shapes = (channels, width), key_shape, (channels,), (channels,), ()
    parts = [source.rows.new_zeros(len(units), heads, *shape) for shape in shapes]
    transposed = source.value.mT.contiguous(), source.key.mT.contiguous()
    arrays = [part.detach().flatten(1).numpy() for part in state]
    groups = np.unique([0, *units[:, 1].searchsorted(np.arange(0, bags, most)), len(units)])
    for first, last in pairwise(groups.tolist()):
        bag_ptr = source.bag_ptr[units[first, 1] : units[last - 1, 2] + 1].numpy()
        vectors = source.rows.new_empty((len(bag_ptr) - 1) * spreads, 2 * heads, width)
        shares = source.rows.new_empty((bag_ptr[-1] - bag_ptr[0]) * spreads, 2 * heads)
        outputs = Outputs(
            *(address(part, first) for part in parts),
            *map(address, (of_queries, *((vectors, shares) if spreads else (None, None)))),
            *map(address, transposed),
        )
        given = *_described(source, scores), outputs, units[first:last], *arrays
        room = _room(source, 5)
        attention_gradients(len(room[1]), *given, *room, arrays[0].dtype.type(slope))
        entries, tasks = slice(bag_ptr[0], bag_ptr[-1]), task_count(shares.numel() * width)
        if of_rows is not None:
            index = source.index[entries].numpy()
            spread_vectors(
                tasks, vectors.numpy(), 0, bag_ptr, index, shares.numpy(), of_rows.numpy()
            )
        if of_edges is not None:
            each, k = np.arange(len(shares), dtype=np.int32), source.rows.shape[1]
            target = of_edges[entries].numpy()
            spread_vectors(tasks, vectors.numpy(), k, bag_ptr, each, shares.numpy(), target)

    by_segment = torch.from_numpy(units[:, 0].searchsorted(np.arange(segments + 1)))
    in_order = torch.arange(len(units), dtype=torch.int32)
    of_value, of_key, of_bias, of_query_shift, of_shift = (
        reduce_bags(part.flatten(1), by_segment, in_order, None, "sum")
        .view(segments, *part.shape[1:])
        .transpose(0, 1)
        for part in parts
    )
    found = of_rows, of_edges, of_key, of_value.mT, of_bias, of_query_shift, of_shift
    return [grad if on else None for grad, on in zip(found, wanted, strict=True)]
