"""How large the blocks of a batch are, and how much memory a layer takes for them."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from heddle.data.graph import Edges, Graph, Relation, build_graph
from heddle.data.sampler import NeighborSampler
from heddle.models.attention import AttentionLayer
from heddle.models.embedding import learned_tables
from heddle.models.gnn import Gnn
from heddle.models.layer import Layer
from heddle.ops import deduplicate
from heddle.ops.segments import segment_ids

MOST_EDGES = 1 << 19  # Of one hop, in a trial. A larger hop is judged from some of its rows.
INDEX_BYTES = 40  # For an edge: the sampler's arrays, and the sorting of its sources.
TRIAL_ROWS, TRIAL_DEGREE = 8, 8
TRIAL_BYTES = 1 << 28
SEED_CHUNK_BYTES = 1 << 25
SEED_CHUNK_SIZE = 4096  # Enough that the fixed costs of a chunk no longer count.


class BlockSize(NamedTuple):
    """Numbers, or tensors that hold them for each node."""

    rows: Any  # Destinations.
    bags: Any
    edges: Any
    sources: Any  # Distinct rows of the input.


@dataclass(frozen=True)
class LayerCost:
    """The bytes that a layer's forward pass takes for each part of a block."""

    row: float
    bag: float
    edge: float
    source: float

    def of(self, size: BlockSize) -> Any:
        return (
            self.row * size.rows
            + self.bag * size.bags
            + self.edge * size.edges
            + self.source * size.sources
        )


def most_drawn(graph: Graph, nodes: Tensor, fanout: int, scope: str) -> BlockSize:
    """For each node, a bound on its own block."""
    first, last = (ptr.index_select(0, nodes) for ptr in (graph.run_ptr, graph.run_ptr[1:]))
    edges = graph.edge_ptr.index_select(0, last) - graph.edge_ptr.index_select(0, first)
    runs = last - first
    if fanout >= 0:
        edges = edges.minimum(fanout * (runs if scope == "relation" else runs.sign()))
    return BlockSize(1, runs.minimum(edges), edges, edges)


def block_sizes(
    sampler: NeighborSampler, seeds: Tensor, time: Tensor | None, scale: float = 1.0
) -> Iterator[BlockSize]:
    """From the seeds outward, for a batch of `scale` times as many seeds.

    With times, a row is a (node, time) pair, so a block may have more rows than the graph nodes.
    """
    graph, random = sampler.graph, np.random.default_rng(0)
    times, slots = (None, 0) if time is None else time.unique(return_inverse=True)
    period = 1 if times is None else len(times)
    most = graph.num_nodes * period * (scale if period > 1 else 1)
    keys = deduplicate(seeds.long() * period + slots).unique_nids
    rows = min(len(keys) * scale, most)
    for hop, fanout in enumerate(sampler.fanouts):
        bound = int(most_drawn(graph, keys // period, fanout, sampler.scope).edges.sum())
        if bound > MOST_EDGES:
            count = math.ceil(len(keys) * MOST_EDGES / bound)
            keys = keys[np.sort(random.choice(len(keys), count, replace=False))]
        row_time = None if times is None else times[keys % period]
        block = sampler.hop(keys // period, fanout, hop, row_time)
        owners, reached = [torch.arange(len(keys))], [keys]
        for bags, start in zip(block.bags, graph.type_starts, strict=False):
            owners.append(bags.dst.long()[segment_ids(bags.bag_ptr, len(bags.index))])
            reached.append((bags.index.long() + start) * period + keys[owners[-1]] % period)
        factor, edges = rows / len(keys), sum(map(len, reached[1:]))
        keys, sources = _distinct(torch.cat(reached), torch.cat(owners), factor)
        sources = min(max(sources, rows), most)
        yield BlockSize(rows, len(block.dst_bags) * factor, edges * factor, sources)
        rows = sources


def _distinct(reached: Tensor, owners: Tensor, factor: float) -> tuple[Tensor, float]:
    """The distinct keys, and how many `factor` times as many owners would reach. Each doubling is
    taken to add the share that the last one did."""
    keys = deduplicate(reached).unique_nids
    if factor == 1:
        return keys, len(keys)
    growth = min(2, len(keys) / len(deduplicate(reached[owners % 2 == 0]).unique_nids))
    return keys, len(keys) * growth ** math.log2(factor)


def layer_costs(model: Gnn, node_counts: tuple[int, ...]) -> tuple[LayerCost, ...]:
    """`model` may be on the meta device. Types of different widths count by their sizes."""
    costs, tried = [], {}
    for number, layer in enumerate(model.layers):
        shape, needs = layer.shape, layer.needs if number else model.needs
        widths = shape.in_channels
        if needs.one_hot_rows:
            widths = tuple(learned_tables(encoder)[0].width for encoder in model.encoders)
        inputs = 4 * float(np.average(widths, weights=np.add(node_counts, 1)))
        outputs, of_edges = 4 * shape.out_channels, 4 * max(shape.edge_channels)
        copies = 2 + model.residual + bool(model.norms) + bool(model.edge_terms)
        # Fixed features and hidden rows are reduced where they lie. Other sources are copied.
        is_gathered = not needs.reduce or (not number and bool(learned_tables(model.encoders)))
        row, bag, edge, source = inputs + copies * outputs, inputs + 2 * of_edges, 0.0, 0.0
        if isinstance(layer, AttentionLayer):
            # A row has its query and what it found. A bag has a query, and its message twice.
            # An edge has a score and a weight for each head.
            row, bag, edge = row + 12 * layer.channels, 12 * layer.channels, 8 * layer.heads
        elif needs.uses_edges and not layer.needs.reduce:
            if shape not in tried:
                tried[shape] = _kept_for_backward(layer)
            edge, source = tried[shape]
            if needs.ordered:  # Measured: an LSTM's peak is what it keeps, and not twice that.
                edge /= 2
        costs.append(
            LayerCost(
                row=row,
                bag=bag,
                edge=INDEX_BYTES + edge + needs.each_edge * of_edges + model.foreign * inputs / 2,
                source=source + is_gathered * inputs,
            )
        )
    return tuple(costs)


def _kept_for_backward(layer: Layer) -> tuple[float, float]:
    """The bytes for each edge and each source, of a layer that does not start by reducing its bags.

    Only its code knows them, so a copy of it runs on tiny blocks. Where that fails or is itself
    too large, an edge is taken to keep four rows as wide as the widest weight.
    """
    edges = TRIAL_ROWS * TRIAL_DEGREE * max(1, len(layer.shape.relations))
    guess = 4 * 4 * max((width for p in layer.parameters() for width in p.shape), default=0)
    if sum(p.nbytes for p in layer.parameters()) + 2 * edges * guess > TRIAL_BYTES:
        return guess, 0
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
            trial = copy.deepcopy(layer).to_empty(device="cpu").train()
            for tensor in trial.state_dict().values():
                tensor.zero_()
            sizes = (1, 1), (2, 1), (1, 2)
            plain, more_edges, more_sources = (_trial(trial, *size) for size in sizes)
    except Exception:  # A user's layer fails in its own way, which its first step will show.
        return guess, 0
    sources = TRIAL_ROWS * len(layer.shape.in_channels)
    return max(0, more_edges - plain) / edges, max(0, more_sources - plain) / sources


def _trial(layer: Layer, edge_factor: int, source_factor: int) -> int:
    """The bytes that autograd keeps of a forward pass in which every relation has edges."""
    shape, needs = layer.shape, layer.needs
    types = [f"{number:09}" for number in range(len(shape.in_channels))]
    ends = np.arange(TRIAL_ROWS * TRIAL_DEGREE * edge_factor) % TRIAL_ROWS
    edges = {
        Relation(types[src], f"{number:09}", types[dst]): Edges(np.sort(ends), ends)
        for number, (src, dst) in enumerate(shape.relations)
    }
    graph = build_graph(dict.fromkeys(types, TRIAL_ROWS), edges)
    sampler = NeighborSampler(
        graph, [-1], by_relation=needs.by_relation, oldest_first=needs.ordered
    )
    block = sampler.hop(torch.arange(graph.num_nodes), -1)
    if needs.each_edge:
        bags = (
            replace(b, edge_attr=torch.zeros(len(b.index), width) if width else None)
            for b, width in zip(block.bags, shape.edge_channels, strict=True)
        )
        block = replace(block, bags=tuple(bags))
    rows = TRIAL_ROWS * source_factor
    sources = [torch.zeros(rows, width, requires_grad=True) for width in shape.in_channels]
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer(sources, block)
    inputs = {source.untyped_storage().data_ptr() for source in sources}
    return sum(size for address, size in kept.items() if address not in inputs)


def seeds_at_once(sampler: NeighborSampler, costs: Sequence[LayerCost], batch_size: int) -> int:
    """How many timed seeds inference takes at once: a batch of training, or more if their
    neighbourhoods are sure to be small."""
    if not costs or min(sampler.fanouts) < 0:
        return batch_size
    draws = len(sampler.graph.relations) if sampler.scope == "relation" else 1
    rows, total = 1, 0.0
    for fanout, cost in zip(sampler.fanouts, reversed(costs), strict=False):
        edges = rows * fanout * draws
        total += cost.of(BlockSize(rows, edges, edges, rows + edges))
        rows += edges
    return max(batch_size, min(SEED_CHUNK_SIZE, int(SEED_CHUNK_BYTES / total)))
